"""What every server of buckets has to pass."""

import os
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load, save_file

from command import BUILD, ckavg, codes


def write_folder(name, size, value):
    Path(name).mkdir()
    save_file({"w": torch.full((size,), float(value))}, f"{name}/model.safetensors")
    return name


def check_contract(bucket):
    """Runs the C++ tests of what every store promises."""
    done = subprocess.run(
        [BUILD / "bin/unit_tests", "--gtest_filter=AnyStore*"],
        env={**os.environ, "CKAVG_TEST_BUCKET": bucket.url("").rstrip("/")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.count("OK ] AnyStore") >= 9, done.stdout
    assert bucket.keys() and bucket.unfinished_uploads() == []


def check_ring(bucket, warnings=()):
    """Ten steps, whose weights are sent in several parts."""
    options = ["--save-dir", bucket.url("ring"), "--window", 3, "--max-checkpoints-kept", 2]
    for step in range(1, 11):
        folder = write_folder(f"step-{step}", 2_200_000, step)
        Path(folder, "config.json").write_text("{}")
        result = ckavg("ring", bucket.upload(folder), *options, "--epoch", 1, "--offset", step)
        assert codes(result) == list(warnings)
        average = load(bucket.get(f"ring/averaged_checkpoint1_{step}/model.safetensors"))
        assert average["w"].eq(max(step - 1, (step + 1) / 2)).all()
    kept = {key.split("/")[1] for key in bucket.keys("ring/") if "/." not in key}
    assert {name for name in kept if "averaged" in name} == {
        f"averaged_checkpoint1_{step}" for step in (9, 10)
    }


def check_replacing(bucket):
    """A folder and a file, of one part and of several."""
    for size in (4, 2_200_000):
        for value in (1.0, 2.0):
            folder = write_folder(f"in-{size}-{value}", size, value)
            ckavg(folder, "-o", bucket.url("folder"))
            ckavg(f"{folder}/model.safetensors", "-o", bucket.url("file.safetensors"))
            for key in ("folder/model.safetensors", "file.safetensors"):
                assert load(bucket.get(key))["w"].equal(torch.full((size,), value))
    assert set(bucket.files("folder")) == {"ckavg.json", "model.safetensors"}
    assert bucket.unfinished_uploads() == []


def check_copying(bucket):
    """A kept tensor of several parts is the same whether or not the server can copy parts."""
    frozen = torch.rand(7_000_000)
    for value in (1, 3):
        torch.save({"w": torch.full((4,), float(value)), "frozen": frozen}, f"{value}.pt")
    ckavg("1.pt", "3.pt", "-o", "local.pt", "--exclude", "frozen")
    urls = [bucket.upload(name) for name in ("1.pt", "3.pt")]
    ckavg(*urls, "-o", bucket.url("copied.pt"), "--exclude", "frozen")
    assert bucket.get("copied.pt") == Path("local.pt").read_bytes()
    assert torch.load("local.pt")["frozen"].equal(frozen)
    assert bucket.unfinished_uploads() == []


def check_names(bucket):
    """Characters that URLs, signatures, XML or JSON treat specially stay text in a key."""
    for number, name in enumerate(["a b+c", "50%41%", "#?&=;,", "<é'\"模型>", "~!$()*@:[]{}^`|"]):
        for step in 1, 3:
            folder = write_folder(f"named-{number}-{step}", 9000, step)
            Path(folder, f"{name}.txt").write_text(name)
            bucket.upload(folder, f"{name}/step-{step}")
        # The second output replaces the first, so the server copies it from the staging folder.
        for count in 1, 2:
            ckavg(bucket.url(name), "--last", count, "-o", bucket.url(f"means/{name}"))
        files = bucket.files(f"means/{name}")
        assert set(files) == {"ckavg.json", "model.safetensors", f"{name}.txt"}
        assert load(files["model.safetensors"])["w"].eq(2).all()
