"""Soups of several runs, and weights that go by step."""

from pathlib import Path

import numpy
import pytest
import torch
from torch.testing import assert_close

from checkpoints import fairseq_state, load, save
from command import ckavg, codes, refused, run


def make_run(folder, values, losses=None):
    for step, value in values.items():
        extra = {"val_loss": losses[step]} if losses else {}
        save(f"{folder}/checkpoint_1_{step}.pt", fairseq_state(value, step, **extra))


def value_of(*args, warnings=()):
    result = ckavg(*args, "-o", "out.pt", "--no-fsync")
    assert [code for code in codes(result) if code != "unrelated"] == list(warnings)
    return load("out.pt")["model"]["w"][0].item()


def test_the_best_of_each_seed():
    make_run("seed1", {10: 1, 20: 2, 30: 3}, {10: 5.0, 20: 1.0, 30: 2.0})
    make_run("seed2", {10: 10, 20: 20, 30: 30}, {10: 3.0, 20: 9.0, 30: 8.0})
    assert value_of("seed1", "seed2", "--per-run", "--best", 1) == (2 + 10) / 2
    assert value_of("seed1", "seed2", "--per-run", "--last", 2) == (2 + 3 + 20 + 30) / 4
    said = run("seed1", "seed2", "--per-run", "--last", 1, "-o", "x.pt", "--dry-run")
    assert all(f"seed{n}/checkpoint_1_30.pt" in said.stdout + said.stderr for n in (1, 2))


def test_a_run_that_is_too_short_is_named():
    make_run("long", {10: 1, 20: 2})
    make_run("short", {10: 1})
    assert "short" in refused(
        "long", "short", "--per-run", "--last", 2, "-o", "x", kind="selection"
    )


def test_each_run_weighs_the_same_however_long_it_is():
    make_run("a", {10: 1, 20: 1})
    make_run("b", {1000: 3, 2000: 3, 3000: 3})
    assert value_of("a", "b", "--per-run", "--weighting", "steps") == 2


def test_since():
    make_run("run", {10: 1, 20: 2, 30: 4, 40: 6})
    assert value_of("run", "--since", 20) == 4
    assert value_of("run", "--since", 15, "--until", 30) == 3
    assert value_of("run", "--since", 20, "--last", 2) == 5
    refused("run", "--since", 41, "-o", "x", kind="selection")
    refused("run", "--since", 30, "--until", 20, "-o", "x", kind="usage")


UNEVEN = {3: 2.0, 10: -1.0, 12: 5.0, 30: 7.0, 40: 3.0}


def held_at(step):
    """Each checkpoint stands for the steps since the one before it."""
    return UNEVEN[min(saved for saved in UNEVEN if saved >= step)]


def test_steps_gives_the_mean_over_time():
    make_run("run", UNEVEN)
    whole, window = range(1, 41), range(11, 41)
    for selection, steps in [(["--last", 5], whole), (["--last", 3], window)]:
        found = value_of("run", *selection, "--weighting", "steps")
        assert found == pytest.approx(numpy.mean([held_at(step) for step in steps]), rel=1e-6)


@pytest.mark.parametrize("width", [0.05, 0.1, 0.25])
def test_power_agrees_with_the_recursion(width):
    exponent = numpy.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max()
    expected = 0
    for step in range(1, 41):
        decay = (1 - 1 / step) ** (exponent + 1)
        expected = decay * expected + (1 - decay) * held_at(step)
    make_run("run", UNEVEN)
    found = value_of("run", "--last", 5, "--weighting", f"power:{width}")
    assert found == pytest.approx(expected, rel=1e-6)


def test_a_run_whose_early_checkpoints_were_deleted():
    make_run("run", {1000: 1, 1010: 2, 1020: 6})
    by_steps = ["run", "--weighting", "steps"]
    assert value_of(*by_steps, "--last", 3, warnings=["long-first-step"]) < 1.1
    assert value_of(*by_steps, "--since", 990) == pytest.approx(3)


def test_weights_by_step_need_steps():
    paths = [save(f"{name}.pt", {"w": torch.ones(2)}) for name in "ab"]
    assert "step" in refused(*paths, "--weighting", "steps", "-o", "x", kind="selection")
    for bad in ["power:0", "power:0.5", "power", "posthoc:x", "steps:1"]:
        refused(*paths, "--weighting", bad, "-o", "x", kind="usage")


def write_icefall_run(period=4, batches_per_epoch=10, epochs=6):
    """Gives the weights that the running mean sampled, by batch."""
    torch.manual_seed(0)
    weight, mean, samples = torch.randn(50), torch.zeros(50, dtype=torch.float64), {}
    for batch in range(1, batches_per_epoch * epochs + 1):
        weight = weight + 0.01 * torch.randn(50)
        if batch % period == 0:
            samples[batch] = weight.double()
            mean += (weight - mean) * period / batch
        if batch % batches_per_epoch == 0:
            state = {
                "model": {"w": weight, "count": torch.tensor(batch)},
                "model_avg": {"w": mean.float(), "count": torch.tensor(batch)},
                "optimizer": None,
                "sampler": None,
                "batch_idx_train": batch,
                "average_period": period,
                "best_train_loss": 1.0,
                "best_valid_loss": 1.0,
            }
            save(f"exp/epoch-{batch // batches_per_epoch}.pt", state)
    return samples


@pytest.mark.parametrize(
    ("selection", "start", "end"),
    [
        (["exp", "--last", 3], 30, 60),
        (["exp", "--last", 2, "--until", 50], 30, 50),
        (["exp/epoch-1.pt", "exp/epoch-6.pt", "--metadata-from", "last"], 10, 60),
    ],
)
def test_interval_gives_the_true_mean_of_the_samples(selection, start, end):
    samples = write_icefall_run()
    assert codes(ckavg(*selection, "--weighting", "interval", "-o", "out.pt")) == []
    expected = torch.stack([w for batch, w in samples.items() if start < batch <= end]).mean(0)
    model = load("out.pt")["model"]
    assert_close(model["w"], expected.float(), rtol=0, atol=1e-6)
    assert model["count"] == end


def test_an_interval_needs_both_of_its_ends():
    write_icefall_run()
    Path("exp/epoch-3.pt").unlink()
    interval = ["--weighting", "interval", "-o", "x"]
    assert "3 epochs" in refused("exp", "--last", 3, *interval, kind="selection")
    make_run("run", {1: 1, 2: 2})
    assert "running mean" in refused("run", "--since", 1, *interval, kind="unsupported")
