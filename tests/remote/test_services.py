"""Every server keeps the contract of a store, and can hold a ring. tests/servers has more."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import servers
from buckets import in_services
from command import ROOT, ckavg, codes
from contract import check_contract, check_copying, check_names, check_replacing, check_ring

each_server = in_services("minio", "seaweedfs", "aws", "r2", "gcs")


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@each_server
def test_the_contract_a_ring_and_replacing(bucket):
    """In one test, since a server takes seconds to start in each worker that needs it."""
    check_contract(bucket)
    check_ring(bucket)
    check_replacing(bucket)
    check_copying(bucket)
    check_names(bucket)


def test_what_release_4b19b05_left_in_a_bucket_carries_on(s3):
    stored = Path(shutil.copytree(ROOT / "tests/fixtures/bucket-v2", "stored"))
    for key, about in json.loads((stored / "objects.json").read_text()).items():
        kept = s3.put(key, (stored / about["file"]).read_bytes(), about["headers"], about["etag"])
        kept.written = about["written"]
    before = s3.files("out")
    s3.put("out/README.md", b"added")
    assert codes(ckavg(s3.url("run"), "--last", 3, "-o", s3.url("out"))) == []
    assert load(s3.get("out/model.safetensors"))["w"].eq(3).all()
    assert s3.files("out") == {**before, "README.md": b"added"}

    def ring(step):
        options = ["--window", 3, "--max-checkpoints-kept", 1, "--prune-inputs", "--offset", "None"]
        options += ["--save-dir", s3.url("ring"), "--epoch", step]
        return ckavg("ring", s3.url(f"run/step-{step}"), *options)

    repeated, result = ring(3), ring(4)
    assert codes(repeated) == codes(result) == []
    average = load(s3.get(result["output"].removeprefix(s3.url("")) + "/model.safetensors"))
    assert average["w"].equal(torch.full((9000,), 3.0))
    assert {key.split("/")[1] for key in s3.keys("run/")} == {"step-2", "step-3", "step-4"}
    assert len({key.split("/")[1] for key in s3.keys("ring/averaged")}) == 1
