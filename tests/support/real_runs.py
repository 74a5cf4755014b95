"""Checks the average of `run`, which a public trainer wrote, for the tests in tests/public.

They import each library in its own test, so that a missing one fails that test alone.
"""

import os
import sys
from pathlib import Path

import torch

from checkpoints import assert_mean, load, sequential_mean
from command import chosen, ckavg

sys.path.insert(0, str(Path(sys.prefix).parent / "public"))
os.environ.update(HF_HUB_OFFLINE="1", MOSAICML_PLATFORM="false", WANDB_MODE="disabled")


def leaves(node, path=""):
    if not isinstance(node, (dict, list, tuple)):
        return {path: node}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {p: v for key, child in children for p, v in leaves(child, f"{path}{key}/").items()}


def average(inputs):
    """Averages the run into `out`. It must choose `inputs`, in that order, and not warn."""
    result = ckavg("run", "--last", len(inputs), "-o", "out")
    assert result["warnings"] == []
    found = [item["path"] for item in result["inputs"]]
    assert list(map(os.path.realpath, found)) == list(map(os.path.realpath, inputs))


def check(inputs, sets, read=load):
    """The tensors whose paths start with one of `sets` are means. All else is the first input's."""
    found, states = leaves(read("out")), [leaves(read(path)) for path in inputs]
    assert list(found) == list(states[0])
    changed = set()
    for path, value in found.items():
        expected = states[0][path]
        if not torch.is_tensor(value):
            assert repr(value) == repr(expected), path
            continue
        is_donors_counter = not value.is_floating_point() and torch.equal(value, expected)
        if path.startswith(tuple(sets)) and not is_donors_counter:
            expected = sequential_mean([state[path] for state in states])
            if not torch.equal(expected, states[0][path]):
                changed.update(filter(path.startswith, sets))
        assert value.dtype == expected.dtype and torch.equal(value, expected), path
    assert changed == set(sets)


def check_best(scores, *options):
    """`scores` has each checkpoint's name, and more is better."""
    assert chosen("run", "--best", 2, *options) == sorted(scores, key=scores.get, reverse=True)[:2]


def logged(tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {event.step: event.value for event in EventAccumulator("run").Reload().Scalars(tag)}


def assert_loaded(module, inputs, key):
    assert_mean(module.state_dict(), [load(path)[key] for path in inputs])
