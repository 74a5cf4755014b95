"""Writes inputs with torch, and checks outputs against it."""

import zipfile
from collections import OrderedDict
from pathlib import Path

import torch

from command import ckavg


def save(path, state, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path, **options)
    return path


def save_all(states, **options):
    return [save(f"{i}.pt", state, **options) for i, state in enumerate(states)]


def save_models(*models, **options):
    return save_all([{"model": OrderedDict(model)} for model in models], **options)


def load(path):
    if zipfile.is_zipfile(path):
        # torch.load checks no checksums.
        assert zipfile.ZipFile(path).testzip() is None
    return torch.load(path, weights_only=False, map_location="cpu")


def average(paths, *options):
    ckavg(*paths, "-o", "out.pt", "--no-fsync", *options)
    return load("out.pt")


def mean_of(tensors, *options):
    """What ckavg makes of one tensor from each checkpoint."""
    return average(save_models(*({"w": t, "other": torch.ones(1)} for t in tensors)), *options)[
        "model"
    ]["w"]


def sequential_mean(tensors):
    """The arithmetic that ckavg promises for floating tensors, done by torch."""
    dtype = tensors[0].dtype
    wide = dtype if dtype in (torch.float64, torch.float32) else torch.float32
    total = tensors[0].detach().to(wide, copy=True)
    for tensor in tensors[1:]:
        total += tensor.detach().to(wide)
    return total.div_(len(tensors)).to(dtype)


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg().flatten()
    return plain.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(found, expected):
    """The same types, order and bits, through any nesting."""
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(found), bits(expected)), (found, expected)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_same(*pair)
    else:
        assert found == expected


def assert_mean(found, models):
    """`found` holds the mean of the models' floating tensors."""
    assert set(found) == set(models[0])
    for name, tensor in found.items():
        if tensor.is_floating_point():
            assert_same(tensor, sequential_mean([model[name] for model in models]))


def shares_storage(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def training_state(seed):
    """A small model with batch norm and a tie, and an optimizer that has taken a step."""
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": seed}


def fairseq_state(value, updates, **extra_state):
    return {
        "model": OrderedDict(w=torch.full((2,), float(value))),
        "optimizer_history": [{"num_updates": updates}],
        "extra_state": extra_state,
    }
