"""What commit 3af25f7 stored still opens and goes on. Its scores are in test_search.py."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from command import ROOT, ckavg, codes, refused, snapshot
from formats import read_shards, write_shards

RING = ["--window", 3, "--max-checkpoints-kept", 2]
WATCH = ["watch", "run", "--save-dir", "watch", *RING, "--poll", 0.01, "--idle-exit", 0]
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(
        ROOT / "tests/fixtures/version-1", ".", dirs_exist_ok=True, copy_function=shutil.copy
    )
    for file in Path("run").glob("*/*"):
        os.utime(file, ns=(0, 0))


def save_step(step, value=None):
    return write_shards(
        {name: torch.full((2,), float(value or step)) for name in "vw"}, f"run/step-{step}"
    )


def ring(step):
    position = ["--epoch", step, "--offset", "None"]
    return ckavg("ring", save_step(step), "--save-dir", "ring", *RING, *position, "--prune-inputs")


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


def as_if_never_moved(folder):
    state = Path(folder, "ckavg-ring.json")
    state.write_text(
        json.dumps({**json.loads(state.read_text()), "folder": os.path.abspath(folder)})
    )


@pytest.mark.parametrize("moved", [True, False])
def test_the_ring_goes_on_averaging_and_pruning(moved):
    if not moved:
        as_if_never_moved("ring")
    results = [ring(step) for step in (4, 5, 6)]
    assert [result["warnings"] for result in results] == [[]] * 3
    assert [len(result["inputs"]) for result in results] == [3, 3, 3]
    assert read_shards(results[-1]["output"])["w"][0] == 5
    assert names("run") == ["step-4", "step-5", "step-6"]
    assert names("ring") == ["averaged_checkpoint5_None", "averaged_checkpoint6_None"]


def test_the_ring_spares_what_was_written_after_its_state():
    as_if_never_moved("ring")
    later = os.stat("ring/ckavg-ring.json").st_mtime + 60
    os.utime(f"run/step-1/{SHARD}", (later, later))  # An edit that the samples would miss.
    assert codes(ring(4)) == ["not-deleted"] and "step-1" in names("run")


def test_watch_goes_on_where_it_was():
    assert ckavg(*WATCH) == {"averages": [], "warnings": [], "diagnostics": []}
    save_step(4)
    (result,) = ckavg(*WATCH)["averages"]
    assert read_shards(result["output"])["w"][0] == 3 and result["warnings"] == []
    assert names("watch") == ["averaged_checkpoint0_3", "averaged_checkpoint0_4"]


def test_watch_tells_a_side_file_from_new_weights():
    as_if_never_moved("watch")
    os.remove("run/step-1/notes.txt")
    assert ckavg(*WATCH)["averages"] == []
    shutil.rmtree("run/step-2")
    save_step(2, value=9)
    later = os.stat("watch/ckavg-ring.json").st_mtime + 60
    os.utime(f"run/step-2/{SHARD}", (later, later))
    (result,) = ckavg(*WATCH)["averages"]
    assert codes(result) == ["resumed"] and read_shards(result["output"])["w"][0] == 5


def test_an_output_is_read_and_replaced():
    assert ckavg("inspect", "output")["record"]["version"] == 1
    assert read_shards(ckavg("output", "-o", "again")["output"])["w"][0] == 2.5
    Path("output/scores.txt").write_text("0.9")
    assert ckavg("run", "--last", 3, "-o", "output")["warnings"] == []
    assert read_shards("output")["w"][0] == 2 and snapshot("output/scores.txt") == b"0.9"


def test_an_output_that_has_changed_is_not_replaced():
    shutil.copytree("output", "edited")
    later = os.stat("edited/ckavg.json").st_mtime + 60
    os.utime("edited/notes.txt", (later, later))
    assert "notes.txt" in refused("run", "--last", 3, "-o", "edited", kind="usage")
    save_file({"w": torch.ones(2)}, f"output/{SHARD}")
    assert SHARD in refused("run", "--last", 3, "-o", "output", kind="usage")


def test_parts_are_finished_and_committed():
    ckavg("run", "--last", 3, "-o", "begun", "--part", "1/2")
    ckavg("run", "--last", 3, "-o", "whole")
    for output in ("begun", "ready"):
        ckavg("commit", "-o", output)
        assert read_shards(output)["w"][0] == 2 and snapshot(output) == snapshot("whole")
