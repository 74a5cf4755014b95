"""The models that every format is tried on."""

import math
import random

import torch

from checkpoints import assert_mean
from layouts import EVERY_FORM


def model(seed):
    # The same on any processor, and quick to compress, since some inputs are committed.
    generator = random.Random(seed)

    def draw(*shape):
        return torch.tensor([generator.uniform(-2, 2) for _ in range(math.prod(shape))]).view(shape)

    return {
        "a.weight": draw(7, 301).repeat(43, 1)[:300].clone(),
        "a.bias": draw(5).bfloat16(),
        "b.half": draw(2, 3).half(),
        "b.double": draw().double(),
        "count": torch.tensor([seed, -seed]),
        "empty": torch.empty(0, 2),
        "mask": torch.tensor([seed == 1]),
    }


MODELS = [model(seed) for seed in (1, 2, 4)]
SMALL = [{name: t[:1] for name, t in m.items() if "a." in name or name == "count"} for m in MODELS]


def write(form, models=MODELS):
    for i, state in enumerate(models):
        EVERY_FORM[form][0](state, f"in{i}")
    return [f"in{i}" for i in range(len(models))]


def as_the_others(form):
    """The defaults of these are those of their own tools."""
    keeps_integers = form in ("tensorflow", "saved_model", "npz", "hdf5", "keras")
    keeps_integers |= form.startswith(("orbax", "flax"))
    return ["--integers", "mean", "--metadata-from", "first"] if keeps_integers else []


def read(form, path="out"):
    return EVERY_FORM[form][1](path)


def check(found):
    assert_mean(found, MODELS)
    assert found["count"].tolist() == [2, -2] and found["mask"].item()
