"""How many reads an average takes, and that reading ahead changes no byte."""

import os
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from checkpoints import assert_mean, assert_same, load, save_models
from command import ckavg, fault_env, refused, snapshot
from conformance import write
from formats import FORMATS, read_distributed, write_shards

WAITING = {**fault_env(""), "FAULT_WAIT": "1000"}


def count_reads(*args, env=None):
    """Counts the command's own calls of pread. The kernel's count for this process would also have
    the reads of the loader, of a sanitizer, and of any earlier child that is reaped meanwhile."""
    tally = Path("tally")
    tally.write_bytes(b"")
    ckavg(*args, "--no-fsync", env={**fault_env(""), **(env or {}), "FAULT_TALLY": str(tally)})
    assert tally.stat().st_size > 0
    return tally.stat().st_size


def many_tensors(count=600):
    """Three models whose tensors lie in one order in every format. A legacy file sorts its storages
    by their addresses in memory, and reads are joined only where they are neighbours in a file."""
    models = []
    for _ in range(3):
        tensors = [torch.randn(8, 40) for _ in range(count)]
        tensors.sort(key=lambda tensor: str(tensor.untyped_storage()._cdata))
        models.append({f"w{i}": tensor for i, tensor in enumerate(tensors)})
    return models


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("buffer", ["1", "300kB", "256MiB"])
def test_reads_that_wait_give_the_same_bytes(form, buffer):
    paths = write(form)
    ckavg(*paths, "-o", "quick")
    ckavg(*paths, "-o", "slow", "--buffer", buffer, "--threads", 3, env=WAITING)
    assert snapshot("slow") == snapshot("quick")


@pytest.mark.parametrize("form", ["torch", "legacy", "safetensors", "distributed"])
def test_reads_that_wait_are_joined(form):
    models = many_tensors()
    paths = write(form, models)
    assert count_reads(*paths, "-o", "out", env=WAITING) < 600
    assert_mean(FORMATS[form][1]("out"), models)


def test_planning_reads_no_header_of_a_zip_that_torch_wrote():
    paths = save_models(*many_tensors())
    assert count_reads(*paths, "-o", "out.pt", "--dry-run") < 400


@pytest.mark.parametrize("env", [{}, WAITING])
def test_a_zip_that_was_packed_again_is_read_by_its_headers(env):
    models = many_tensors(200)
    for path in save_models(*models):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(f"repacked{path}", "w") as new:
            for number, name in enumerate(old.namelist()):
                member = zipfile.ZipInfo(name)
                member.extra = b"xx" + (number % 90).to_bytes(2, "little") + bytes(number % 90)
                new.writestr(member, old.read(name))
    ckavg(*(f"repacked{i}.pt" for i in range(3)), "-o", "out.pt", "--no-verify", env=env)
    assert_mean(load("out.pt")["model"], models)


@pytest.mark.parametrize("env", [{}, WAITING])
@pytest.mark.parametrize("shape", [(1500, 1500), (40_000, 30), (30, 40_000), (70, 9, 1300)])
def test_a_transposed_tensor_is_read_in_bands(shape, env):
    models = [{"w": torch.randn(shape).transpose(0, -1)} for _ in range(2)]
    assert count_reads(*save_models(*models), "-o", "out.safetensors", env=env) < 1000
    assert_mean(load_file("out.safetensors"), models)


def test_bands_narrow_to_fit_the_buffer():
    models = [{"w": torch.randn(300, 5000).t()} for _ in range(2)]
    ckavg(*save_models(*models), "-o", "out.safetensors", "--buffer", "1MiB")
    assert_mean(load_file("out.safetensors"), models)
    assert "--buffer" in refused("0.pt", "-o", "out", "--buffer", "lots", kind="usage")


def test_a_part_opens_only_the_data_files_that_it_reads():
    # Distances are measured on the matrices, which every part must agree on.
    models = [
        {"m": torch.randn(9, 9), **{f"v{i}": torch.randn(99) for i in range(7)}} for _ in "ab"
    ]
    for name, model in zip("ab", models):
        writer = dcp.FileSystemWriter(name, thread_count=12)
        state = {"model": model, "optimizer": {f"s{i}": torch.randn(500) for i in range(4)}}
        dcp.save(state, storage_writer=writer)

    files = [path for path in Path("a").glob("*.distcp") if path.stat().st_size > 0]
    needed = dict.fromkeys(files, 0)
    for file in files:
        os.rename(file, "hidden")
        for index in range(4):
            try:
                ckavg("a", "b", "-o", f"{file.name}-out", "--part", f"{index}/4", "--no-fsync")
            except AssertionError as error:
                assert file.name in str(error)
                needed[file] += 1
        os.rename("hidden", file)
    assert sorted(needed.values()) == [1] * 11 + [4]

    for index in range(4):
        ckavg("a", "b", "-o", "out", "--part", f"{index}/4")
    ckavg("commit", "-o", "out")
    assert_mean(read_distributed("out")["model"], models)


def test_a_part_verifies_what_it_only_copies():
    moment = torch.full((500,), 1.25)
    for name in "ab":
        dcp.save({"model": {"w": torch.ones(3)}, "optimizer": {"m": moment}}, checkpoint_id=name)
    data = Path("a/__0_0.distcp")
    data.write_bytes(data.read_bytes().replace(moment.numpy().tobytes(), bytes(2000)))
    with pytest.raises(AssertionError, match="is damaged"):
        ckavg("a", "b", "-o", "out", "--part", "0/1")


@pytest.mark.parametrize("form", ["file", "folder"])
def test_what_is_only_copied_is_shared_with_the_donor_where_that_is_possible(form):
    moments = [torch.randn(size) for size in (262_144, 3, 700_001)]
    for name in "ab":
        model = {"w": torch.randn(100_000)}
        if form == "file":
            torch.save({"model": model, "optimizer": moments, "name": name * 999}, name)
        else:
            torch.save(moments, Path(write_shards(model, name, 1), "optimizer.pt"))
    ckavg("a", "b", "-o", "written")
    ckavg("a", "b", "-o", "shared", env={**fault_env("", mark="did"), "FAULT_SHARES": "1"})
    assert Path("did").exists() and snapshot("shared") == snapshot("written")
    found = load("shared")["optimizer"] if form == "file" else load("shared/optimizer.pt")
    assert_same(found, moments)
    if form == "file":
        assert_same(torch.load("shared", mmap=True)["optimizer"], moments)
