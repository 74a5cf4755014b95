"""torch.distributed.checkpoint's folders, parts, and torchrun."""

import os
import pickle
import resource
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from checkpoints import assert_mean, assert_same, load, save_models
from command import CKAVG, ROOT, WRITES, ckavg, fault_env, refused, snapshot, with_each_fault
from formats import read_distributed, read_shards, write_shards

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def fsdp(ranks, *args):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = ROOT / "tests/support/fsdp_train.py"
    subprocess.run(
        [*TORCHRUN, f"--nproc-per-node={ranks}", *where, script, *args], env=LOOPBACK, check=True
    )
    return load(f"{args[1]}.whole.pt")


def test_fsdp_runs_of_different_world_sizes():
    older, newer = fsdp(2, "save", "run/step-9", "1"), fsdp(3, "save", "run/step-10", "2")
    for path in Path("run").glob("*.pt"):
        path.unlink()
    assert ckavg("run", "--last", 2, "-o", "out", "--strict")["keys"] == ["app.model"]
    found = fsdp(4, "load", "out")
    assert_mean(found["model"], [newer["model"], older["model"]])
    assert_same(found["moment"], newer["moment"])

    ckavg("run/step-9", "run/step-10", "-o", "out", "--drop-optimizer")
    found = read_distributed("out")
    assert list(found["app"]) == ["model"] and found["seed"] == ["1"]
    assert_mean(found["app"]["model"], [older["model"], newer["model"]])


def test_weights_at_the_top_as_torchtitan_saves_them():
    def state(n):
        return {
            "w": torch.full((2, 3), float(n)).t(),
            "train_state": {"step": torch.tensor(n)},
            "optimizer": {"m": torch.full((2,), float(n))},
        }

    for n in (3, 1):
        dcp.save(state(n), checkpoint_id=str(n))
    ckavg("3", "1", "-o", "out")
    assert_same(read_distributed("out"), {**state(3), "w": state(2)["w"]})


def change_metadata(change):
    dcp.save({"w": torch.ones(4, 2)}, checkpoint_id="in")
    path = Path("in/.metadata")
    metadata = pickle.loads(path.read_bytes())
    change(metadata, next(iter(metadata.storage_data.values())))
    path.write_bytes(pickle.dumps(metadata, 5))


@pytest.mark.parametrize(
    ("change", "kind", "said"),
    [
        (
            lambda m, s: setattr(s, "transform_descriptors", ["stream.zstd/1"]),
            "unsupported",
            "zstd",
        ),
        (lambda m, s: setattr(s, "relative_path", "a.safetensors"), "unsupported", "safetensors"),
        (lambda m, s: setattr(s, "relative_path", "../a"), "corrupt", "not a file in its folder"),
        (
            lambda m, s: setattr(m.state_dict_metadata["w"], "size", torch.Size([5, 2])),
            "corrupt",
            "parts hold 8",
        ),
        (lambda m, s: m.storage_data.clear(), "corrupt", "no file holds"),
    ],
)
def test_variants_and_gaps_are_refused(change, kind, said):
    change_metadata(change)
    assert said in refused("in", "-o", "out", kind=kind)


def test_unfinished_and_per_rank_saves_are_refused():
    dcp.save({"w": torch.ones(2)}, checkpoint_id="in")
    os.rename("in/.metadata", "in/.metadata.tmp")
    assert "did not finish" in refused("in", "-o", "out", kind="corrupt")
    os.rename("in/.metadata.tmp", "in/__0.metadata")
    assert "each rank" in refused("in", "-o", "out", kind="unsupported")


def make_run(form, steps=(1, 2, 3)):
    for step in steps:
        model = {f"w{i}": torch.randn(100 * (i + 1)) for i in range(6)}
        if form == "shards":
            write_shards(model, f"run/step-{step}", 6)
        else:
            dcp.save(
                {"model": model},
                storage_writer=dcp.FileSystemWriter(f"run/step-{step}", thread_count=6),
            )


SELECTION = ["run", "--last", "2", "--weighting", "ramp"]


def part(index, count, *more):
    return ckavg(*SELECTION, "-o", "out", "--part", f"{index}/{count}", *more)


@pytest.mark.parametrize("count", [1, 3, 12])
def test_parts_give_the_bytes_of_one_process(count):
    make_run("distributed")
    ckavg(*SELECTION, "-o", "single")
    sizes = [part(index, count)["bytes"] for index in range(count)]
    assert not Path("out").exists() and (0 in sizes) == (count == 12)
    assert ckavg("commit", "-o", "out")["bytes"] == sum(sizes)
    assert snapshot("out") == snapshot("single")
    assert sorted(os.listdir()) == ["out", "run", "single"]


def test_commit_names_what_is_wrong():
    make_run("shards")
    assert "no part" in refused("commit", "-o", "out", kind="selection")
    part(1, 4, "--dtype", "half"), part(3, 4), part(2, 4)
    message = refused("commit", "-o", "out", kind="selection")
    assert "missing: 0" in message and "another plan than the latest: 1" in message
    assert "already written" in part(2, 4)["notes"][-1]

    part(0, 4), part(1, 4)
    shutil.rmtree("run/step-3")
    make_run("shards", [3])  # The same names, but other weights.
    assert part(0, 4)["notes"] == []
    assert "another plan than the latest: 1, 2, 3" in refused(
        "commit", "-o", "out", kind="selection"
    )


def test_wrong_parts():
    paths = save_models({"w": torch.ones(1)})
    assert "one file" in refused(*paths, "-o", "x", "--part", "0/2", kind="unsupported")
    for wrong in ("2/2", "1", "a/b", "0/0"):
        refused(*paths, "-o", "x", "--part", wrong, kind="usage")


def test_a_kill_in_a_part_or_a_commit_loses_nothing():
    make_run("shards")
    ckavg(*SELECTION, "-o", "single")

    def only_part_0():
        shutil.rmtree("out", ignore_errors=True)
        shutil.rmtree(".out.ckavg-parts", ignore_errors=True)
        part(0, 2, "--no-fsync")

    for _ in with_each_fault(
        [*SELECTION, "-o", "out", "--part", "1/2"], "signal:9", WRITES, only_part_0
    ):
        part(1, 2, "--no-fsync")
        ckavg("commit", "-o", "out", "--no-fsync")
        assert snapshot("out") == snapshot("single")

    for _ in with_each_fault(
        ["commit", "-o", "out"],
        "signal:9",
        WRITES,
        lambda: (only_part_0(), part(1, 2, "--no-fsync")),
    ):
        if not Path("out").exists():
            ckavg("commit", "-o", "out", "--no-fsync")
        assert snapshot("out") == snapshot("single")


# The first time, part 1 is killed midway with its worker, once the trainer has added a checkpoint.
KILLER = """#!/bin/sh
case "$*" in *--part=1/2*)
  if mkdir killed 2>/dev/null; then
    until [ -e .out.ckavg-parts/part-0.json ]; do sleep 0.1; done
    cp -r run/step-1 run/step-4
    {faults} "{ckavg}" "$@"
    [ -e out ] && touch published-early
    kill -9 $PPID
    exit 1
  fi;;
esac
exec "{ckavg}" "$@"
"""


@pytest.mark.parametrize(
    ("form", "machines", "kill"),
    [(form, 2, kill) for form in ("distributed", "shards") for kill in (False, True)]
    + [("shards", 1, True)],
)
def test_under_torchrun(form, machines, kill):
    make_run(form)
    ckavg(*SELECTION, "-o", "single")
    env = dict(LOOPBACK)
    if kill:
        faults = " ".join(f"{k}={v}" for k, v in fault_env("signal:9", "pwrite", at=2).items())
        Path("killer").write_text(KILLER.format(faults=faults, ckavg=CKAVG))
        Path("killer").chmod(0o755)
        env["CKAVG_EXECUTABLE"] = os.path.abspath("killer")
    agent = [
        *TORCHRUN,
        f"--nnodes={machines}",
        f"--nproc-per-node={2 // machines}",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=test",
        "-m",
        "ckavg.distributed",
        *SELECTION,
        "-o",
        "out",
    ]
    with open("log", "w") as log:
        agents = [subprocess.Popen(agent, env=env, stderr=log) for _ in range(machines)]
    try:
        assert [process.wait(150) for process in agents] == [0] * machines, Path("log").read_text()
    finally:
        for process in agents:
            process.terminate()
    assert snapshot("out") == snapshot("single")
    assert Path("killed").exists() == ("already written" in Path("log").read_text()) == kill
    assert not Path("published-early").exists()


@pytest.mark.parametrize("form", ["distributed", "shards"])
def test_ten_inputs_of_256_files_under_256_descriptors(form):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    for n in range(10):
        model = {f"w{i}": torch.full((2,), float(n)) for i in range(256)}
        if form == "shards":
            write_shards(model, str(n), 256)
        else:
            dcp.save(
                model,
                storage_writer=dcp.FileSystemWriter(
                    str(n), single_file_per_rank=False, sync_files=False
                ),
            )
        assert len(os.listdir(str(n))) > 256
    ckavg(*range(10), "-o", "out", "--no-fsync", preexec_fn=limit)
    found = read_shards("out") if form == "shards" else read_distributed("out")
    assert [tensor[0] for tensor in found.values()] == [4.5] * 256


def test_a_chained_optimizer_is_no_model():
    weight = "decoder.layers.mlp.linear_fc1.weight"
    names = [weight, *(f"chained_{i}.optimizer.state.exp_avg.{weight}" for i in range(2))]
    for value in (1, 3):
        dcp.save(
            {name: torch.full((2, 2), float(value)) for name in names}, checkpoint_id=str(value)
        )
    assert ckavg("1", "3", "-o", "kept")["tensors"] == {"averaged": 1, "kept": 2, "dropped": 0}
    ckavg("1", "3", "-o", "dropped", "--drop-optimizer")
    assert_same(read_distributed("dropped"), {weight: torch.full((2, 2), 2.0)})
