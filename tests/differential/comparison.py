"""Asserts that an output of ckavg holds what the reference model expects."""

import math
from collections import OrderedDict

import torch

from containers import read
from reference_adapters import modules_of


def compare(draw, expected, path, diagnostics=None):
    """Returns the output's contents. Warnings are checked only if `diagnostics` is given."""
    found = read(path)
    assert found.container == expected.container, f"the output's format is {found.container}"
    assert set(found.sets) == set(expected.sets), f"the output has the sets {list(found.sets)}"
    factors = {name: d for each in expected.updates.values() for name, d in each.dtypes.items()}
    for key, values in expected.sets.items():
        tensors = found.sets[key]
        unpaired = set(tensors) ^ {*values, *(factors if modules_of(tensors, found.config) else ())}
        assert not unpaired, f"only the output or only the model has {sorted(unpaired)}"
        for name, value in values.items():
            _compare_tensor(f"'{name}' under '{key}'", tensors[name], value)
        _compare_ties(tensors, values)
    _compare_adapter(expected, found)
    _compare_surroundings(draw, expected, found)
    if diagnostics is not None:
        _compare_warnings(expected, diagnostics)
    return found


def _half_ulp(numbers, dtype):
    """The most by which rounding each number to `dtype` may change that number."""
    limits = torch.finfo(dtype)
    exponents = numbers.abs().clamp(min=limits.smallest_normal).log2().floor()
    return limits.eps / 2 * exponents.exp2()


def _compare_tensor(label, tensor, value):
    assert value.dtype in (None, tensor.dtype), f"{label} is {tensor.dtype}, not {value.dtype}"
    assert tensor.shape == value.numbers.shape, f"{label} has the shape {list(tensor.shape)}"
    found, wanted = tensor, value.numbers
    if tensor.is_floating_point():
        found, wanted = found.double(), wanted.double()
    if found.equal(wanted):
        return
    is_right = (found == wanted) | (found.isnan() & wanted.isnan())
    if value.error is not None:
        allowed = value.error + _half_ulp(wanted.abs() + value.error, value.dtype)
        is_right |= (found - wanted).abs() <= allowed
    if value.highest is not None:
        is_right |= (wanted <= found) & (found <= value.highest)
    assert is_right.all(), (
        f"{label} has {found[~is_right].tolist()[:3]} in place of {wanted[~is_right].tolist()[:3]}"
    )


def _compare_ties(tensors, values):
    first_with = {}
    for name, value in values.items():
        if value.origin:
            first = first_with.setdefault(value.origin, name)
            is_tied = tensors[name].data_ptr() == tensors[first].data_ptr()
            assert is_tied, f"'{name}' is no longer tied to '{first}'"


def _compare_adapter(expected, found):
    """Each module must have the rank and the scale that make its factors mean the right update."""
    donor = expected.donor
    donors = modules_of(next(iter(donor.sets.values())), donor.config)
    if not donors or (donor.config and expected.container != "peft"):
        return  # A PEFT adapter's weights alone have no config to check.
    assert bool(found.config) == bool(donor.config), "the adapter's config is missing"
    modules = modules_of(next(iter(found.sets.values())), found.config)
    for name, module in modules.items():
        update = expected.updates.get(name)
        rank = (update or donors[name]).rank
        ranks = (module.rank, len(module.factors["down"]), module.factors["up"].shape[1])
        assert ranks == (rank,) * 3, f"the config and factors of '{name}' have the ranks {ranks}"
        if update:
            _compare_update(name, module, update)
        else:
            assert math.isclose(module.scale, donors[name].scale), f"'{name}' has another scale"


def _compare_update(name, module, update):
    dtypes = {module.names[role]: factor.dtype for role, factor in module.factors.items()}
    assert dtypes == update.dtypes, f"the factors of '{name}' are {dtypes}"
    # Any factor may have been scaled in float32 and then rounded, which bounds the product's error.
    limits = torch.finfo(module.factors["up"].dtype)
    relative = limits.eps / 2 + 4 * 2.0**-24
    smallest = limits.smallest_normal * limits.eps
    upper = module.update(lambda factor: factor.abs() * (1 + relative) + smallest)
    allowed = (upper - module.update(torch.abs)).abs()
    error = (module.update() - update.numbers).abs()
    assert (error <= allowed).all(), f"the update of '{name}' is off by {error.max():.3g}"


def _compare_surroundings(draw, expected, found):
    """Checks all that is not a weight: the optimizer, the step, the config and the shards."""
    donor = expected.donor
    if expected.optimizer is None:
        assert found.optimizer is None, "the optimizer's state was not dropped"
    else:
        assert found.optimizer is not None, "the optimizer's state was dropped"
        assert found.optimizer.equal(expected.optimizer), "the optimizer is not the donor's"

    if not expected.is_weights_only and found.container == donor.container:
        assert found.scalars == donor.scalars, f"the output records {found.scalars}"
    if expected.is_weights_only and found.container == "zip":
        wanted = dict if draw.get("--format") == "libtorch" else OrderedDict
        assert [type(tensors) for tensors in found.sets.values()] == [wanted] and not found.scalars

    if found.container in ("hf", "peft") and donor.config:
        assert found.vocabulary == donor.vocabulary, "the tokenizer is not the donor's"
        config = dict(donor.config)
        if "dtype" in config and (draw.get("--dtype") or draw.running):
            config["dtype"] = draw.get("--dtype") or found.config["dtype"]
        changed = {key for key in config if found.config.get(key) != config[key]}
        if draw.get("--lora") == "exact":
            changed -= {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
        assert not changed, f"the config differs from the donor's in {sorted(changed)}"

    if found.container == "hf" and not expected.is_weights_only:
        assert found.pieces == donor.pieces, f"the output has {found.pieces} shards"
    elif found.container == "hf":
        limit = int(draw.get("--max-shard-size", 5 * 10**9))
        assert all(sum(sizes) <= limit or len(sizes) == 1 for sizes in found.shard_sizes)
        assert found.pieces == 1 or sum(map(sum, found.shard_sizes)) > limit


def _compare_warnings(expected, diagnostics):
    given = {
        each["code"]
        for each in diagnostics
        if each["severity"] == "warning" or each["code"] == "lora-error"
    }
    missing = [codes for codes in expected.warnings if not given & set(codes.split(" or "))]
    assert not missing, f"the warnings {sorted(missing)} are missing"
