"""What an output only copies from a donor in the same service is copied by the server."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from buckets import in_services
from checkpoints import assert_mean, assert_same, fairseq_state, save
from command import ckavg, refused, snapshot
from s3_stand_in import GCS, RCLONE, Refusal

MIB = 1 << 20
PART = 8 * MIB
OPTIMIZER_BYTES = 40 * MIB
DONOR = "run/checkpoint3.pt"


def state_at(step):
    torch.manual_seed(step)
    state = fairseq_state(step, step)
    state["model"] = {"w": torch.ones(512, 512) + 0.01 * torch.rand(512, 512)}
    size = OPTIMIZER_BYTES // 4 // 10 if step == 3 else 1
    moments = {i: {"exp_avg": torch.rand(size), "exp_avg_sq": torch.rand(size)} for i in range(5)}
    return state | {"last_optimizer_state": {"state": moments, "param_groups": []}}


@pytest.fixture
def inputs():
    """Three checkpoints, of which the donor has a large optimizer. `local.pt` is their average."""
    paths = [save(f"run/checkpoint{step}.pt", state_at(step)) for step in (3, 2, 1)]
    ckavg(*paths, "-o", "local.pt", "--no-fsync")
    assert Path("local.pt").stat().st_size > OPTIMIZER_BYTES
    return paths


def average_in(bucket, inputs, *options):
    return ckavg(*map(bucket.upload, inputs), "-o", bucket.url("out.pt"), *options)


def assert_as_local(bucket):
    assert bucket.get("out.pt") == snapshot("local.pt")
    assert not bucket.unfinished_uploads()


def bytes_uploaded(server):
    return sum(int(headers.get("Content-Length", 0)) for _, _, headers in server.requests)


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def damage(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def member_at(path, offset):
    with zipfile.ZipFile(path) as archive:
        return next(member for member in archive.infolist() if member.header_offset > offset)


def test_torch_loads_an_output_that_keeps_the_donors_members(inputs):
    # The second average has the first as its donor.
    ckavg("local.pt", inputs[1], "-o", "again.pt", "--no-fsync")
    for path in "local.pt", "again.pt":
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        for mmap in False, True:
            found = torch.load(path, mmap=mmap, weights_only=False)
            assert_same(found["last_optimizer_state"], state_at(3)["last_optimizer_state"])
    found = torch.load("local.pt", weights_only=False)
    assert_mean(found["model"], [state_at(step)["model"] for step in (3, 2, 1)])


@in_services("minio", "aws", "r2")
def test_the_optimizer_is_neither_downloaded_nor_uploaded(bucket, proxy, inputs):
    assert average_in(bucket, inputs)["diagnostics"] == ckavg(*inputs, "-o", "b.pt")["diagnostics"]
    assert_as_local(bucket)
    # The parts at the two ends of the optimizer also hold other bytes, and so are sent.
    assert bytes_uploaded(proxy) < 2 * PART + MIB
    assert sum(proxy.body_sizes) < 2 * PART + 8 * MIB


@pytest.mark.parametrize("habits", [GCS, replace(RCLONE, copies_parts=False)])
def test_a_server_that_cannot_copy_parts_gets_them_all(s3, inputs, habits):
    s3.habits = habits
    average_in(s3, inputs)
    assert_as_local(s3)
    assert bytes_uploaded(s3.server) > OPTIMIZER_BYTES
    assert sum(map(is_copy, s3.requests)) == 1


@pytest.mark.parametrize("allowed", [0, 1, 2])
@pytest.mark.parametrize("answer", ["denied", "empty"])
def test_a_part_that_the_server_does_not_copy_is_uploaded(s3, inputs, allowed, answer):
    def intercept(request, serve):
        copies = [each for each in s3.requests if is_copy(each)]
        if request not in copies[allowed:]:
            return serve(request)
        if answer == "denied":
            raise Refusal(403, "AccessDenied")
        return 200, {"ETag": '"d41d8cd98f00b204e9800998ecf8427e"'}, b""

    s3.intercept = intercept
    average_in(s3, inputs)
    assert_as_local(s3)


@pytest.mark.parametrize("heeds_the_condition", [True, False])
def test_a_donor_that_is_replaced_during_the_copy_is_an_error(s3, inputs, heeds_the_condition):
    urls = [s3.upload(path) for path in inputs]
    other = s3.get(DONOR)[::-1]

    def intercept(request, serve):
        with s3.lock:
            if not is_copy(request) or sum(map(is_copy, s3.requests)) < 2:
                return serve(request)
            # With the old ETag on the new bytes, the copy succeeds as if it had no condition.
            old_etag = request.headers["x-amz-copy-source-if-match"].strip('"')
            s3.put(DONOR, other, etag=None if heeds_the_condition else old_etag)
            answer = serve(request)
            s3.put(DONOR, other)
            return answer

    s3.intercept = intercept
    assert "changed" in refused(*urls, "-o", s3.url("out.pt"), kind="io")
    assert s3.keys("out") == []
    assert not s3.unfinished_uploads()


def test_damage_in_a_copied_optimizer_still_fails_its_checksum(s3, inputs):
    member = member_at(DONOR, 16 * MIB)
    damage(DONOR, member.header_offset + MIB)
    assert "damaged" in refused(*inputs, "-o", "b.pt", kind="corrupt")
    average_in(s3, inputs)
    with zipfile.ZipFile(s3.download("out.pt")) as archive:
        assert archive.testzip() == member.filename


def test_a_damaged_header_among_copied_members_is_refused(s3, inputs):
    damage(DONOR, member_at(DONOR, 16 * MIB).header_offset)
    refused(*map(s3.upload, inputs), "-o", s3.url("out.pt"), kind="corrupt")


def test_copied_weights_are_still_verified(s3):
    torch.manual_seed(0)
    frozen = torch.rand(OPTIMIZER_BYTES // 4)
    paths = [save(f"{i}.pt", {"w": torch.ones(9) + i / 99, "frozen": frozen}) for i in (1, 2)]
    options = ["-o", s3.url("out.pt"), "--exclude", "frozen"]
    ckavg(*map(s3.upload, paths), *options)
    assert bytes_uploaded(s3.server) < 2 * PART + MIB
    damage(paths[0], 20 * MIB)
    assert "damaged" in refused(*map(s3.upload, paths), *options, "--overwrite", kind="corrupt")


@in_services("minio", "aws", "gcs")
def test_a_folders_copied_file_is_not_uploaded(bucket, proxy):
    for step in 1, 2:
        folder = Path(f"run/checkpoint-{step}")
        save(folder / "pytorch_model.bin", {"w": torch.ones(4, 4) + step / 99})
        save(folder / "optimizer.pt", {"state": {0: {"exp_avg": torch.rand(3 * MIB)}}})
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    ckavg("run", "--last", 2, "-o", "local")
    ckavg(bucket.upload("run"), "--last", 2, "-o", bucket.url("out"))
    assert bucket.get("out/optimizer.pt") == snapshot("local/optimizer.pt")
    assert bytes_uploaded(proxy) < MIB
    assert not bucket.unfinished_uploads()
