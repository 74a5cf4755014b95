"""Trainers that nobody has seen. The average is right, or ckavg warns or refuses.

CKAVG_INVENTED_TRAINERS sets how many are invented, and CKAVG_FIRST_TRAINER the first seed.
"""

import json
import os
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import torch

from checkpoints import sequential_mean
from command import run
from contents import COUNTER, MEAN, OPTIMIZER, leaves
from trainers import Trainer


def load_output(trainer, name):
    """None if the output lacks that file of the checkpoint."""
    if trainer.layout == "zip":
        archive = zipfile.ZipFile("out")
        assert archive.testzip() is None
        return torch.load(archive.open(name)) if name in archive.namelist() else None
    # A folder with one file of weights gives just that file.
    path = Path("out", name) if Path("out").is_dir() else Path("out")
    if not Path("out").is_dir() and name != next(iter(trainer.files)):
        return None
    return torch.load(path) if path.is_file() else None


def look_up(state, path):
    for key in path:
        try:
            state = state[key]
        except (KeyError, TypeError):
            return None
    return state


def mean_of(tensors):
    is_real = tensors[0].is_floating_point()
    return sequential_mean(tensors) if is_real else sum(tensors) // len(tensors)


def find_fault(trainer, saves, drops_optimizer):
    """`saves` are in the order of the sum, and the first is the donor."""
    for name, tree in trainer.files.items():
        state = load_output(trainer, name)
        for path, leaf in leaves(tree):
            found, tensors = look_up(state, path), [leaf.at(save) for save in saves]
            is_bare_file = state is None and Path("out").is_file() and trainer.layout == "tree"
            if leaf.fate == OPTIMIZER and (drops_optimizer or is_bare_file):
                is_right = found is None
            elif found is None:
                is_right = is_bare_file and leaf.fate != MEAN
            elif leaf.fate == COUNTER:
                is_right = found in (tensors[0], mean_of(tensors))
            elif leaf.fate != MEAN:
                is_frozen = found.is_floating_point() and all(map(tensors[0].equal, tensors))
                is_right = found.equal(tensors[0]) or (
                    is_frozen and found.equal(sequential_mean(tensors))
                )
            else:
                is_right = found.equal(mean_of(tensors))
            if not is_right:
                return f"{name} {path} should be the {leaf.fate}'s"
    return None


def outcome(seed):
    trainer = Trainer(seed)
    trainer.write_run()
    count = trainer.rng.randint(2, 3)
    if trainer.scores_in:
        flags = ["--best", count, *trainer.write_scores()]
        saves = sorted(trainer.saves, key=trainer.losses.get)[:count]
    else:
        flags, saves = ["--last", count], trainer.saves[::-1][:count]
    drops_optimizer = trainer.rng.random() < 0.3
    flags += ["--drop-optimizer"] * drops_optimizer
    output = (
        "out/" if trainer.layout in ("folder", "tree") and trainer.rng.random() < 0.5 else "out"
    )

    done = run("run", *flags, "-o", output, "--no-fsync", "--json")
    result = json.loads(done.stdout)
    fault = None
    if "error" in result:
        assert result["error"]["kind"] in ("selection", "corrupt"), (seed, result)
        verdict = "refused"
    elif result["warnings"]:
        verdict = "warned"
    else:
        fault = find_fault(trainer, saves, drops_optimizer)
        verdict = "wrong" if fault else "right"
    if verdict == "wrong" or (verdict != "right" and not trainer.is_ambiguous):
        print(
            seed, verdict, trainer.layout, flags, fault or result.get("error") or result["warnings"]
        )
    return "ambiguous" if trainer.is_ambiguous else "clear", verdict


@pytest.mark.heavy
def test_the_average_is_right_or_ckavg_objects():
    first = int(os.environ.get("CKAVG_FIRST_TRAINER", 0))
    counts = Counter()
    for seed in range(first, first + int(os.environ.get("CKAVG_INVENTED_TRAINERS", 2000))):
        os.mkdir("trainer")
        os.chdir("trainer")
        counts[outcome(seed)] += 1
        os.chdir("..")
        shutil.rmtree("trainer")
    print(sorted(counts.items()))
    clear = sum(count for (kind, _), count in counts.items() if kind == "clear")
    assert counts["clear", "wrong"] == counts["ambiguous", "wrong"] == 0
    assert counts["clear", "right"] >= 0.95 * clear
