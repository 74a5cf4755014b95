"""The reference model's merges, from docs/merging.md."""

import math
import re
import zlib
from fractions import Fraction

import torch

from reference_adapters import is_factor, modules_of
from reference_arithmetic import Value, integer_sum, kept
from reference_names import is_selected, renamed
from reference_weights import has_decimal_weights, listed_weights, scheme_of
from refusals import Causes, refusal

EPSILON = 2.0**-23
WORD, LONG = 2**32, 2**64


def check_merge_options(draw):
    """Raises a `Refusal` for options that clash whatever the inputs hold."""
    causes, method, has_base = Causes(), draw.get("--method"), draw.get("--base")
    subtracts = scheme_of(draw) in ("posthoc", "interval")
    is_exact = draw.get("--lora") == "exact"
    is_dare = method in ("dare-linear", "dare-ties")
    is_weighed = any(map(draw.get, ("--weights", "--weights-for", "--weighting")))
    clashes = {
        "--base": has_base and (subtracts or is_exact or draw.running or draw.get("--accumulate")),
        "--method slerp": method == "slerp"
        and (
            subtracts
            or is_exact
            or draw.running
            or draw.get("--accumulate")
            or draw.get("--no-normalize")
        ),
        "--method model-stock": method == "model-stock"
        and (is_weighed or draw.route == "mix search"),
        "--method": method not in (None, "slerp") and not has_base,
        "--density": draw.get("--density") and not (is_dare or method == "ties"),
        "--seed": draw.get("--seed") and not is_dare,
        "--scale": draw.get("--scale") and not has_base,
        "--weights-for": draw.get("--weights-for") and (subtracts or is_exact or not draw.listed),
        "--missing": draw.get("--missing")
        and (
            subtracts or has_base or method or draw.get("--weights-for") or not draw.get("--align")
        ),
    }
    for flag in filter(clashes.get, clashes):
        causes.add("usage", flag)
    for rule in draw.get("--weights-for", []):
        causes.attempt(listed_weights, draw, rule.split("=")[1])
    causes.raise_if_any()


def check_count(draw, weights):
    method, count = draw.get("--method"), len(weights)
    is_lone = count == 1 and draw.command != "average"
    if not is_lone and (
        (method == "slerp" and count != 2) or (method == "model-stock" and count < 2)
    ):
        raise refusal("usage", "--method")
    if method == "model-stock" and len(set(weights)) > 1:
        raise refusal("usage", "equal weight")


def weights_of(draw, names, usual):
    """The weights of a tensor that has these names, in the order of `usual`."""
    for rule in draw.get("--weights-for", []):
        pattern, text = rule.split("=")
        if any(re.search(pattern, name) for name in names):
            weights = listed_weights(draw, text)
            is_reordered = draw.get("--metadata-from") == "last" and not draw.get("--base")
            return [weights[-1], *weights[:-1]] if is_reordered else weights
    return usual


def arc_weights(first, second, share):
    """SLERP's two factors. `share` is the second tensor's."""
    x, y = first.float().double().flatten(), second.float().double().flatten()
    cosine = (x @ y / (x.norm() * y.norm())).item() if x.any() and y.any() else 0
    if not abs(cosine) <= 0.9995:
        return [1 - share, share]
    angle = math.acos(cosine)
    return [math.sin(part * angle) / math.sin(angle) for part in (1 - share, share)]


def _stirred(key):
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % LONG
    key = (key ^ key >> 27) * 0x94D049BB133111EB % LONG
    return key ^ key >> 31


def _scrambled(word):
    word = (word ^ word >> 16) * 0x85EBCA6B % WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 % WORD
    return word ^ word >> 16


def dare_mask(seed, name, position, count, density):
    key = _stirred((seed * 0x9E3779B97F4A7C15 + zlib.crc32(name.encode())) % LONG)
    high, low = divmod(_stirred((key + position) % LONG), WORD)
    rolls = _scrambled(
        (_scrambled(torch.arange(count).numpy().astype("uint64") ^ low) + high) % WORD
    )
    return torch.from_numpy(rolls >> 8 < round(density * 2**24))


def _thinned(draw, name, position, change):
    density = float(draw.get("--density", 1))
    if draw.get("--method") == "ties":
        count = max(1, int(density * len(change))) if density else 0
        is_kept = torch.zeros(len(change), dtype=torch.bool)
        is_kept[change.abs().argsort(descending=True, stable=True)[:count]] = True
        return change.where(is_kept, 0)
    thinned = change.where(
        dare_mask(int(draw.get("--seed", 0)), name, position, len(change), density), 0
    )
    whole, rest = change.abs().sum(), thinned.abs().sum()
    return (
        thinned
        if density == 0 or whole < 1e-7 or rest < 1e-7
        else (whole / rest * thinned).where(thinned != 0, 0)
    )


def _stock_share(changes):
    pairs = [(a, b) for i, a in enumerate(changes) for b in changes[:i]]
    cosine = sum((a @ b / (a.norm() * b.norm()).clamp(min=1e-6)).item() for a, b in pairs) / len(
        pairs
    )
    divisor = 1 + (len(changes) - 1) * cosine
    if math.isnan(cosine):
        return 1, 1
    return (
        (0, 1) if abs(divisor) < 1e-6 else (len(changes) * cosine / divisor, 1 / min(1, divisor**2))
    )


def _merged_change(draw, name, base, tensors, weights, is_normalised):
    """The merged change of a flat tensor, and by how much the method magnifies rounding errors."""
    method, weights = draw.get("--method", "mean"), [float(weight) for weight in weights]
    if method == "slerp" and len(tensors) == 2:
        factors = arc_weights(*tensors, weights[1])
        arc = sum(factor * tensor.double() for factor, tensor in zip(factors, tensors) if factor)
        return arc - base.double(), 1 + sum(map(abs, factors))
    changes = [(tensor.float() - base.float()).double() for tensor in tensors]
    if method in ("ties", "dare-linear", "dare-ties"):
        changes = [_thinned(draw, name, i, change) for i, change in enumerate(changes)]
    votes = torch.stack(
        [weight * c if weight else torch.zeros_like(c) for weight, c in zip(weights, changes)]
    )
    total, gain = votes.sum(0), len(base) * (1 + sum(map(abs, weights)))
    if method == "model-stock" and len(tensors) > 1:
        share, more = _stock_share(changes)
        return share * total, gain * more
    if method not in ("ties", "dare-ties"):
        return total, gain
    agrees = torch.where(total >= 0, votes > 0, votes < 0)
    divisor = (agrees * torch.tensor(weights)[:, None]).sum(0)
    if not is_normalised:
        divisor = torch.ones_like(divisor)
    # Where a total is nearly 0, rounding decides its sign. So it does where a divisor is.
    is_close = (total.abs() < 1e-5 * votes.abs().sum(0)) | (agrees.any(0) & (divisor.abs() < 1e-5))
    divisor = divisor.where(divisor != 0, 1)
    return (votes.where(agrees, 0).sum(0) + 0 * total) / divisor, gain / divisor.abs().clamp(
        max=1
    ) ** 2 + 1e30 * is_close


def _adapted(base, adapter):
    """The model that an adapter stands for."""
    tensors = {name.removeprefix("base_model.model."): t for name, t in adapter.sets[""].items()}
    model = dict(base)
    for name, tensor in tensors.items():
        if "trainable_tokens" in name:
            table = name.split(".token_adapter")[0] + ".weight"
            model[table] = (
                base[table]
                .double()
                .index_put(
                    (torch.tensor(adapter.config["trainable_token_indices"]),), tensor.double()
                )
            )
        elif not is_factor(name):
            model[name] = tensor
    for path, module in modules_of(tensors, adapter.config).items():
        update = module.update().T if "embed" in path else module.update()
        model[path + ".weight"] = model[path + ".weight"].double() + update
    return model


def _fine_tuned(draw, base, tensors):
    """The model that a fine-tune stands for."""
    own = {renamed(draw, name): tensor for name, tensor in tensors.items()}
    unpaired = [name for name in set(own) ^ set(base) if is_selected(draw, name)]
    placed = [name for name in own if name in base and is_selected(draw, name)]
    strays = [name for name in unpaired if name in own]
    if unpaired and (not draw.get("--align") or len(placed) < len(strays)):
        raise refusal("mismatch", *unpaired)
    # A name that is left out goes with one that the base ties it to.
    twins = {name: own[twin] for twin in placed for name in base if base[name] is base[twin]}
    return {**base, **twins, **{name: own[name] for name in placed}}


def merged_set(draw, inputs, weights, expected):
    """The `Value` of each of the base's tensors. `inputs` are in the order of the sum."""
    (base,) = draw.base.sets.values()
    models, causes = [], Causes()
    for each in inputs:
        (key,) = draw.get("--key", each.detected_keys)
        if key not in each.sets:
            causes.add("selection", "--key", f"'{key}'")
        elif each.config and "peft_type" in each.config:
            models.append(_adapted(base, each))
        else:
            models.append(causes.attempt(_fine_tuned, draw, base, each.sets[key]))
    causes.raise_if_any()

    def origin_of(name):
        return (id(base[name]), *(id(model[name]) for model in models))

    values, is_any_merged = {}, False
    for name, own in base.items():
        names = [other for other in base if origin_of(other) == origin_of(name)]
        tensors = [model[name] for model in models]
        is_excluded = any(re.search(p, other) for p in draw.get("--exclude", []) for other in names)
        is_wanted = not is_excluded and any(is_selected(draw, other) for other in names)
        if not is_wanted or all(tensor is own for tensor in tensors):
            tensors = []
        is_any_merged |= bool(tensors)
        own_weights = weights_of(draw, names, weights)
        is_listed = draw.get("--weights") or own_weights is not weights
        is_normalised = not (draw.get("--no-normalize") and is_listed)
        if own.is_floating_point():
            values[name] = _floating(draw, names[0], own, tensors, own_weights, is_normalised)
            expected.warnings.update(["nan"] if values[name].numbers.isnan().any() else [])
        else:
            values[name] = _integers(draw, own, tensors, own_weights)
    if not is_any_merged:
        raise refusal("selection", "nothing")
    return values


def _integers(draw, base, tensors, weights):
    if tensors and all(tensor.equal(tensors[0]) for tensor in tensors):
        return kept(tensors[0])
    if not tensors or base.dtype == torch.bool or draw.get("--integers") != "mean":
        return kept(base)
    return integer_sum(tensors, [Fraction(weight) for weight in weights], has_decimal_weights(draw))


def _floating(draw, name, base, tensors, weights, is_normalised):
    dtype = getattr(torch, draw.get("--dtype")) if draw.get("--dtype") else base.dtype
    numbers, error = base.double().flatten(), 0.0
    if tensors:
        flat, scale = [tensor.flatten() for tensor in tensors], float(draw.get("--scale", 1))
        change, gain = _merged_change(draw, name, base.flatten(), flat, weights, is_normalised)
        size = max(tensor.double().nan_to_num().abs().max().item() for tensor in (base, *tensors))
        numbers, error = numbers + scale * change, 4 * EPSILON * size * gain * max(1, abs(scale))
    largest = torch.finfo(dtype).max
    error = torch.zeros_like(numbers).add(error).nan_to_num().view(base.shape)
    return Value(numbers.clamp(-largest, largest).view(base.shape), dtype, error)
