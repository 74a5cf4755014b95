import copy
import math

import pytest
import torch
from torch import nn

import ckavg
import command
from checkpoints import assert_same, save_all, training_state


def network():
    torch.manual_seed(0)
    layers = [
        nn.Linear(3, 4),
        nn.BatchNorm1d(4),
        nn.Dropout(0.5),
        nn.Linear(4, 2),
        nn.BatchNorm1d(2),
    ]
    model = nn.Sequential(*layers)
    model(torch.randn(8, 3) + 100)
    return model


BATCHES = list(torch.arange(90.0).sin().view(5, 6, 3))


def test_the_command_points_to_the_helper():
    paths = save_all([training_state(1), training_state(2)])
    result = command.ckavg(*paths, "-o", "out.pt", "--strict")
    assert [item["code"] for item in result["diagnostics"]] == ["batch-norm"]
    assert "ckavg.recompute_batch_norm(model, loader)" in result["notes"][0]
    assert command.ckavg(*paths, "-o", "out.pt", "--exclude", "running_")["notes"] == []
    assert command.ckavg(paths[0], "-o", "out.pt")["notes"] == []


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda x: x, {}),
        (lambda x: [x, "label"], {}),
        (lambda x: {"input": x}, {}),
        (lambda x: ("id", x), {"forward": lambda model, batch: model(batch[1])}),
    ],
)
def test_it_gives_torchs_statistics_without_dropout(wrap, options):
    model, expected = network(), network()
    expected[2] = nn.Identity()
    torch.optim.swa_utils.update_bn(BATCHES[:4], expected)
    model[4].eval()
    ckavg.recompute_batch_norm(model, map(wrap, BATCHES), batches=4, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert [layer.training for layer in model] == [True] * 4 + [False]
    assert model[1].momentum == 0.1 and not model[1]._forward_pre_hooks


def test_a_small_batch_counts_for_less():
    model, data = nn.BatchNorm1d(3), torch.cat(BATCHES)
    ckavg.recompute_batch_norm(model, data.split(28))
    torch.testing.assert_close(model.running_mean, data.mean(0))


def test_a_layer_that_is_not_reached_keeps_its_statistics():
    model, before = network(), network()
    ckavg.recompute_batch_norm(model, BATCHES, forward=lambda model, x: model[:2](x))
    assert_same(model[4].state_dict(), before[4].state_dict())
    assert not torch.equal(model[1].running_mean, before[1].running_mean)


@pytest.mark.parametrize(
    ("loader", "message"),
    [([], "empty"), ([BATCHES[0], torch.ones(6, 7)], "shapes"), ([BATCHES[0] * math.nan], "NaN")],
)
def test_a_failure_changes_nothing(loader, message):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, RuntimeError), match=message):
        ckavg.recompute_batch_norm(model, loader)
    assert_same(model.state_dict(), before)
    assert model[2].training
