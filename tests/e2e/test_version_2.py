"""The scores, parts and rings that commit 4b19b05 stored are still recognised."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from command import ROOT, ckavg, codes, snapshot
from formats import read_shards, write_shards

# As in tests/fixtures/write_version_2.py.
OPTIONS = ["--weighting", "ramp", "--dtype", "bf16", "--include", "v|w", "--exclude", "^x"]
OPTIONS += ["--integers", "keep", "--accumulate", "float64", "--align", "--rename", "^v=v"]


@pytest.fixture(autouse=True)
def stored(in_scratch_folder):
    shutil.copytree(
        ROOT / "tests/fixtures/version-2", ".", dirs_exist_ok=True, copy_function=shutil.copy
    )
    for file in [*Path("run").glob("*/*"), *Path().glob("adapter*/*")]:
        os.utime(file, ns=(0, 0))


def search(*arguments):
    stored = ["--scorer-name", "one", "--scores", "scores.json"]
    scorer = ["--", "sh", "-c", "echo 1", "{}"]
    return ckavg("search", *arguments, "--maximize", "-o", "best", *stored, *scorer)["trials"]


def test_scores_are_found_under_the_same_options_alone():
    assert [trial["cached"] for trial in search("run", *OPTIONS)] == [True] * 3
    assert [trial["cached"] for trial in search("run", *OPTIONS[2:])] == [False] * 3


def test_the_scores_of_wrong_adapters_are_not_used():
    trials = search(
        "adapter1", "adapter2", "--strategy", "mix", "--lora", "exact", "--max-evals", 3
    )
    assert {trial["mix"]: trial["cached"] for trial in trials} == {1: False, 0.5: True, 0: False}


def test_parts_are_finished_and_committed():
    command = ["run", "--last", 3, *OPTIONS]
    assert "already written" in ckavg(*command, "-o", "begun", "--part", "0/2")["notes"][-1]
    ckavg(*command, "-o", "begun", "--part", "1/2")
    ckavg("commit", "-o", "begun")
    ckavg(*command, "-o", "whole")
    assert snapshot("begun") == snapshot("whole")


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        (["--save-dir", "running", "--running", "mean"], (1 + 2 + 3 + 6) / 4),
        (["--save-dir", "ring", "--window", 2, "--weighting", "steps"], (1 * 3 + 3 * 6) / 4),
    ],
)
def test_a_ring_goes_on(options, mean):
    path = write_shards({name: torch.full((2,), 6.0) for name in "vwx"}, "run/step-6")
    result = ckavg("ring", path, *options, "--epoch", 6, "--offset", "None")
    assert codes(result) == [] and read_shards(result["output"])["w"][0] == mean
