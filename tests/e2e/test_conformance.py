"""What holds for every format."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from checkpoints import assert_mean, assert_same, sequential_mean
from command import READS, WRITES, ckavg, fault_env, refused, run, snapshot, with_each_fault
from conformance import MODELS, SMALL, as_the_others, check, read, write
from formats import FORMATS
from layouts import EVERY_FORM

pytestmark = pytest.mark.parametrize("form", EVERY_FORM)

# These load only into the dtypes that they had.
FIXED_DTYPES = {"tensorflow", "saved_model", "hdf5", "keras", "verl", "safetensors_ranks"}
FIXED_DTYPES |= {"zero2", "zero3", "zero3_in_folder"}


def files_of(path):
    return [file for file in Path(path).rglob("*") if file.is_file()]


def test_the_mean(form):
    ckavg(*write(form), *as_the_others(form), "-o", "out")
    check(read(form))


def test_inputs_of_every_other_format(form):
    write(form)
    for other in EVERY_FORM if form in ("torch", "zero3") else FORMATS:
        EVERY_FORM[other][0](MODELS[1], other)
        ckavg("in0", other, "in2", *as_the_others(form), "-o", "out", "--no-fsync")
        check(read(form))


def test_conversions(form):
    paths = [*write(form), *as_the_others(form)]
    ckavg(*paths, "-o", "out.safetensors")
    check(load_file("out.safetensors"))
    for name in ("torch", "libtorch"):
        ckavg(*paths, "-o", "out.pt", "--format", name)
        check(torch.load("out.pt")["model"])


def test_content_options(form):
    command = [*write(form), *as_the_others(form), "--dtype", "float16", "--exclude", "bias"]
    if form in FIXED_DTYPES:
        refused(*command, "-o", "out", kind="unsupported")
        found = load_file(ckavg(*command, "-o", "out.safetensors")["output"])
    else:
        found = read(form, ckavg(*command, "-o", "out")["output"])
    assert_same(found["a.weight"], sequential_mean([m["a.weight"] for m in MODELS]).half())
    assert_same(found["a.bias"], MODELS[0]["a.bias"])


def test_the_bytes_depend_only_on_the_inputs(form):
    paths = write(form)
    ckavg(*paths, "-o", "first", "--threads", 1)
    ckavg(*map(os.path.abspath, paths), "-o", "second", "--threads", 4, env=fault_env("short"))
    assert snapshot("first") == snapshot("second")


def test_a_copy_of_an_output_is_replaced_but_not_one_with_a_changed_byte(form):
    paths = write(form)
    ckavg(*paths, "-o", "first")
    for file in (file.relative_to("first") for file in files_of("first")):
        shutil.copytree("first", "out", copy_function=shutil.copy)
        ckavg(*paths, "-o", "out", "--dry-run")
        if file.name != "ckavg.json":
            data = bytearray(Path("first", file).read_bytes())
            data[len(data) // 2] ^= 1
            Path("out", file).write_bytes(data)
            assert file.name in refused(*paths, "-o", "out", kind="usage")
        shutil.rmtree("out")
    ckavg("in0", "-o", "first")
    assert_same(read(form, "first")["a.weight"], MODELS[0]["a.weight"])


def test_the_ring_keeps_a_window(form):
    options = ["--window", 2, "--max-checkpoints-kept", 1, "--prune-inputs", "--offset", "None"]
    for epoch, path in enumerate(write(form)):
        result = ckavg("ring", path, "--save-dir", "ring", "--epoch", epoch, *options)
    assert_same(
        read(form, result["output"])["a.weight"],
        sequential_mean([m["a.weight"] for m in (MODELS[2], MODELS[1])]),
    )
    assert sorted(os.listdir()) == ["in1", "in2", "ring"]
    assert list(map(str, Path("ring").glob("averaged*"))) == [result["output"]]


def test_watch_follows_a_run(form):
    Path("run").mkdir()
    for step, state in enumerate(MODELS, 1):
        EVERY_FORM[form][0](state, f"run/step-{step}")
    command = ["watch", "run", "--save-dir", "out", "--window", 3, "--poll", 0.01, "--idle-exit", 0]
    averages = ckavg(*command, "--no-fsync")["averages"]
    assert [len(average["inputs"]) for average in averages] == [1, 2, 3]
    # In a run, a folder with one file of weights stands for that file.
    assert_mean(read("torch" if form == "tree" else form, averages[-1]["output"]), MODELS[::-1])


def test_mismatches(form):
    paths = write(form, [MODELS[0], {**MODELS[1], "a.bias": torch.ones(1, 5)}])
    assert "a.bias" in refused(*paths, "-o", "out", kind="mismatch")
    refused("in0", "-o", "in0", "--overwrite", kind="usage")


def test_truncation(form):
    write(form)
    largest = max(files_of("in1") or [Path("in1")], key=lambda p: p.stat().st_size)
    os.truncate(largest, largest.stat().st_size - 1)
    assert str(largest) in refused("in0", "in1", "-o", "out", kind="corrupt")


def test_inspect(form):
    ckavg(*write(form), "-o", "out", "--weights", "2,1,1")
    described = ckavg("inspect", "out")
    found = {
        t["name"].removeprefix("model."): (t["dtype"], t["shape"])
        for t in described["tensors"]
        if t["role"] != "optimizer"
    }
    assert found == {
        n: (str(t.dtype).removeprefix("torch."), [*t.shape]) for n, t in MODELS[0].items()
    }
    assert described["bytes"]["weights"] == sum(t.nbytes for t in MODELS[0].values())
    if form not in ("legacy", "flax"):  # These have no room for a record.
        assert described["record"]["inputs"][0] == {"name": "in0", "step": None, "weight": 0.5}
        assert os.getcwd() not in json.dumps(described["record"])
    assert "a.weight" in run("inspect", "out").stdout


def test_diff(form):
    write(form)
    torch.save(MODELS[1], "other.pt")
    assert ckavg("diff", "in1", "other.pt")["changed"] == 0
    a, b = (
        torch.cat([t.double().flatten() for t in m.values() if t.is_floating_point()])
        for m in MODELS[:2]
    )
    result = ckavg("diff", "in0", "other.pt")
    assert result["relative_distance"] == pytest.approx(
        ((b - a).norm() / a.norm()).item(), rel=1e-12
    )
    assert result["largest_difference"] == (b - a).abs().max().item()


@pytest.mark.parametrize(
    ("fault", "calls"),
    [
        ("errno:5", READS),
        ("errno:28", WRITES + ",close"),
        ("signal:9", WRITES),
        ("signal:15", "pread,pwrite,fsync"),
    ],
    ids=["read_fails", "write_fails", "killed", "terminated"],
)
@pytest.mark.heavy
def test_any_fault_leaves_the_old_output_or_the_new(form, fault, calls):
    paths = write(form, SMALL[:2])
    ckavg(*paths, "-o", "new")
    command = [*paths, "-o", "out", "--threads", 1]

    def restore():
        ckavg("in0", "-o", "out", "--no-fsync")
        assert not list(Path().glob(".ckavg-staging-*"))

    restore()
    old, new = snapshot("out"), snapshot("new")
    for done in with_each_fault(command, fault, calls, restore):
        assert snapshot("out") in ([new] if done.returncode == 0 else [old, new]), done.stderr
        assert done.returncode in (0, 1, -9, -15)


@pytest.mark.parametrize(
    "meddle",
    ["rm -r in0", "rm -r in0 && cp -r in2 in0", "find in0 -type f -exec truncate -s 99 {} +"],
    ids=["deleted", "replaced", "truncated"],
)
@pytest.mark.heavy
def test_an_input_that_changes_at_any_step_gives_a_whole_average_or_none(form, meddle):
    write(form, SMALL)
    os.rename("in0", "original")
    command = ["in0", "in1", "-o", "out", "--threads", 1, "--no-fsync"]

    def restore(source="original"):
        subprocess.run(f"rm -rf in0 out && cp -r {source} in0", shell=True, check=True)

    whole = []
    for source in ("original", "in2"):
        restore(source)
        ckavg(*command)
        whole.append(snapshot("out"))
    for done in with_each_fault(command, f"shell:{meddle}", "open,pread,pwrite", restore):
        assert snapshot("out") in ([None] if done.returncode else whole), done.stderr
        assert done.returncode == 0 or (done.returncode == 1 and "in0" in done.stderr)
