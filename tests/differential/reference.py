"""A model of what ckavg writes, built from the manual in docs/ and not from ckavg's source.

`expected_output` takes the inputs of one average and gives what the output must hold, or raises
a `Refusal`. Which inputs each command averages is modelled in routes.py.
"""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Optional

import torch

from containers import FOLDERS, PYTREES, TORCH_FILES, ZERO, Checkpoint
from reference_adapters import (
    check_trained_tokens,
    exact_updates,
    is_alpha,
    is_factor,
    modules_of,
    partners_of,
)
from reference_arithmetic import Value, floating_sum, integer_sum, kept
from reference_merges import arc_weights, check_count, check_merge_options, merged_set, weights_of
from reference_names import counterparts, has_row_for_each_token, is_selected, renamed
from reference_weights import check_weighting_options, has_decimal_weights, scheme_of
from refusals import Causes, Refusal, refusal

# ckavg reports the error of averaged LoRA factors under one of two codes, by its size.
LORA_MEASURE = "lora-factors or lora-error"
TORCH_FORMATS = ("torch", "libtorch", "state-dict")
SHARDED_FAMILIES = ("dcp", "zero2", "zero3")


@dataclass
class Expected:
    donor: Checkpoint
    container: str
    is_weights_only: bool
    sets: dict = field(default_factory=dict)  # The `Value` of each name, by the state dict's key.
    updates: dict = field(default_factory=dict)  # Under --lora exact, these replace the factors.
    optimizer: Optional[torch.Tensor] = None
    warnings: set = field(default_factory=set)  # The codes that must be given. Others may be too.


@dataclass
class Source:
    """One input's state dict, paired with the donor's."""

    checkpoint: Checkpoint
    tensors: dict
    names: dict  # This input's name for each of the donor's tensors that it has.
    modules: dict  # Its LoRA modules, by its own names.


def check_options(draw):
    """Raises a `Refusal` for options that clash whatever the inputs hold."""
    causes = Causes()
    causes.attempt(check_weighting_options, draw)
    causes.attempt(check_merge_options, draw)
    if draw.get("--output") and draw.get("--format") in TORCH_FORMATS:
        causes.add("usage", "--format", draw.get("--output"))
    if draw.running and draw.get("--lora") == "exact":
        causes.add("usage", "--lora")
    if draw.running and draw.get("--min-gap"):
        causes.add("usage", "--min-gap")
    if draw.running and _dtype_option(draw) not in (None, torch.float32, torch.float64):
        causes.add("usage", "--dtype", "running average")
    causes.raise_if_any()


def _dtype_option(draw):
    return getattr(torch, draw.get("--dtype")) if draw.get("--dtype") else None


def is_weights_only(draw):
    is_gathered = (
        draw.get("--for-inference") and draw.family.name in SHARDED_FAMILIES and not draw.base
    )
    return draw.get("--format", "same") != "same" or bool(draw.get("--output") or is_gathered)


def drops_optimizer(draw):
    return any(map(draw.get, ("--drop-optimizer", "--for-inference", "--base")))


def output_container(draw, donor):
    donor = draw.base or donor
    if draw.get("--format") in TORCH_FORMATS:
        return "zip"
    if is_weights_only(draw) and donor.container == "peft" and not draw.get("--output"):
        return "peft"
    if is_weights_only(draw):
        return "hf" if donor.container in FOLDERS and not draw.get("--output") else "safetensors"
    return "peft" if draw.get("--lora") == "exact" and _is_peft(donor) else donor.container


def _is_peft(checkpoint):
    return "peft_type" in (checkpoint.config or {})


def _ties_its_head(checkpoint):
    return (checkpoint.config or {}).get("tie_word_embeddings", False)


def check_output(draw, donor):
    """Raises a `Refusal` if the options ask for what the donor or its format cannot give."""
    causes, container = Causes(), output_container(draw, donor)
    if container in ZERO and draw.get("--dtype"):
        causes.add("unsupported", "--dtype", "only the dtypes that they saved")
    if container == "zero3" and draw.get("--drop-optimizer"):
        causes.add("unsupported", "--drop-optimizer")
    if container in ZERO and draw.running:
        has_half = any(
            tensor.dtype == torch.bfloat16 and is_selected(draw, name)
            for name, tensor in donor.sets[""].items()
        )
        if has_half or draw.get("--drop-optimizer"):
            causes.add("usage unsupported", "--running")
    if draw.get("--lora") == "exact" and _is_peft(donor) and is_weights_only(draw):
        causes.add("usage unsupported", "--format", ".safetensors", "--lora")
    if scheme_of(draw) == "interval" and "model_avg" not in donor.sets:
        causes.add("unsupported", "running mean")
    if draw.parts and container not in FOLDERS:
        causes.add("usage unsupported", "--part", "one file")
    causes.raise_if_any()


def averaged_keys(draw, checkpoint):
    """The keys of the state dicts that are averaged. The weights alone omit a detected EMA."""
    detected = checkpoint.detected_keys
    return draw.get("--key", detected[:1] if is_weights_only(draw) else detected)


def expected_output(draw, inputs, weights, is_candidate=False):
    """`inputs` has the donor first. A candidate is what `search` shows to its scorer."""
    donor, causes = draw.base or inputs[0], Causes()
    if donor.container in ("hf", "peft") and (draw.base or draw.get("--for-inference")):
        donor = replace(donor, scalars={})  # trainer_state.json is left out.
    expected = Expected(donor, output_container(draw, donor), is_weights_only(draw))
    causes.attempt(check_output, draw, donor)
    causes.attempt(check_count, draw, weights)
    averaged = causes.attempt(
        _merge_sets if draw.base else _average_sets, draw, inputs, weights, expected
    )
    if averaged is None:
        causes.raise_if_any()

    is_dropped = drops_optimizer(draw) or bool(expected.updates)
    if is_candidate and not draw.get("--keep-optimizer") and expected.container not in ZERO:
        is_dropped = True
    if expected.is_weights_only:
        values = _joined(averaged)
        expected.sets = {"model" if draw.get("--format") in ("torch", "libtorch") else "": values}
    else:
        expected.sets = {key: _kept_set(tensors) for key, tensors in donor.sets.items()} | averaged
        expected.optimizer = None if is_dropped else donor.optimizer
    if expected.container == "zero2":
        _add_half_copies(expected)
    if expected.container not in TORCH_FILES:
        for values in expected.sets.values():
            values.update({name: replace(value, origin=None) for name, value in values.items()})
    causes.attempt(_check_float8, draw, expected)
    causes.raise_if_any()
    _warn_of_options(draw, inputs, expected)
    return expected


def _joined(sets):
    """One state dict. The names of several sets are told apart by their keys."""
    if len(sets) == 1:
        return next(iter(sets.values()))
    return {f"{key}.{name}": value for key in sets for name, value in sets[key].items()}


def _check_float8(draw, expected):
    """LibTorch, NumPy and torch's reader of legacy files cannot load an 8-bit float."""
    dtypes = [value.dtype for values in expected.sets.values() for value in values.values()]
    dtypes += [dtype for update in expected.updates.values() for dtype in update.dtypes.values()]
    if any("float8" in str(dtype) for dtype in dtypes):
        if draw.get("--format") == "libtorch":
            raise refusal("unsupported", "libtorch", "pickle_load")
        if expected.container == "legacy":
            raise refusal("unsupported", "legacy")
        if expected.container == "npz":
            raise refusal("unsupported", "NumPy")


def _kept_set(tensors):
    return {name: kept(tensor) for name, tensor in tensors.items()}


def _add_half_copies(expected):
    """ZeRO-2's module holds the rounded masters, which go when the optimizer does."""
    expected.sets["module"] = module = dict(expected.sets[""])
    for name, value in module.items():
        if value.dtype == torch.float32:
            module[name] = Value(value.numbers.double(), torch.bfloat16, value.error or 0.0)
    if expected.optimizer is None:
        del expected.sets[""]


def _warn_of_options(draw, inputs, expected):
    lacks_optimizer = drops_optimizer(draw) or draw.get("--format", "same") != "same"
    is_sharded_anew = expected.is_weights_only and expected.container == "hf"
    if (
        draw.overridden
        or (draw.get("--min-gap") and len(inputs) > 1)  # The window has earlier calls' checkpoints.
        or (draw.get("--max-shard-size") and not is_sharded_anew)
        or (draw.get("--keep-optimizer") and lacks_optimizer)
        or (draw.get("--metadata-from") and draw.base)
    ):
        expected.warnings.add("no-effect")
    if expected.container == "npz" and draw.get("--dtype") == "bfloat16":
        expected.warnings.add("foreign-dtype")


def _merge_sets(draw, inputs, weights, expected):
    (key,) = draw.base.sets
    return {key: merged_set(draw, inputs, weights, expected)}


def _average_sets(draw, inputs, weights, expected):
    """The values of each averaged state dict, by the donor's key for it."""
    missing = [k for each in inputs for k in averaged_keys(draw, each) if k not in each.sets]
    if missing:
        causes = Causes()
        causes.add("selection mismatch", "--key", *(f"'{key}'" for key in missing))
        has_factors = any(
            is_factor(name) for tensors in inputs[0].sets.values() for name in tensors
        )
        if draw.get("--lora") == "exact" and not has_factors:
            causes.add("unsupported", "--lora exact")
        causes.raise_if_any()
    keys, averaged, changed_names = averaged_keys(draw, inputs[0]), {}, []
    full_names = [f"{key}.{name}" for key in keys for name in inputs[0].sets[key] if keys[1:]]
    for position, key in enumerate(keys):
        sets = [each.sets[averaged_keys(draw, each)[position]] for each in inputs]
        if scheme_of(draw) == "interval" and "model_avg" in inputs[0].sets:
            sets = [each.sets["model_avg"] for each in inputs]
        is_wanted = partial(is_selected, draw, prefix=key + ".", full_names=full_names)
        average = _SetAverage(draw, inputs, sets, weights, expected, is_wanted)
        averaged[key] = average.values(inputs[0].sets[key])
        changed_names += average.averaged
    if not changed_names and not expected.updates:
        raise refusal("selection", "nothing", "--include", "--exclude")
    _warn_of_unmatched_patterns(draw, sets, expected)
    if _averages_ema(draw, inputs):
        averaged |= _average_ema(draw, inputs, weights, expected)
    return averaged


def _averages_ema(draw, inputs):
    is_chosen = draw.get("--key") or is_weights_only(draw)
    return "ema" in inputs[0].sets and len(inputs) > 1 and not is_chosen


def _average_ema(draw, inputs, weights, expected):
    """--align and --rename are for the model. A further set that does not match stays as it is."""
    options = {flag: x for flag, x in draw.options.items() if flag not in ("--align", "--rename")}
    plain, sets = replace(draw, options=options), [each.sets.get("ema", {}) for each in inputs]
    own = replace(expected, warnings=set())
    try:
        values = _SetAverage(plain, inputs, sets, weights, own, partial(is_selected, draw)).values(
            sets[0]
        )
    except Refusal:
        expected.warnings.add("weights-not-averaged")
        return {}
    expected.warnings |= own.warnings
    return {"ema": values}


def _warn_of_unmatched_patterns(draw, sets, expected):
    names = [name for tensors in sets for name in tensors]
    names += [renamed(draw, name) for name in names]
    patterns = [*draw.get("--include", []), *draw.get("--exclude", [])]
    if len(sets) > 1:
        patterns += [rule.split("=")[0] for rule in draw.get("--rename", [])]
    if any(not any(re.search(pattern, name) for name in names) for pattern in patterns):
        expected.warnings.add("unmatched-pattern")


def _among(weights, is_present):
    """The weights of the inputs that are present, scaled to sum to 1. None if they sum to 0."""
    own = [weight for weight, is_there in zip(weights, is_present) if is_there]
    return [weight / sum(own) for weight in own] if sum(own) else None


class _SetAverage:
    """Averages one state dict, and records warnings and LoRA updates in `expected`."""

    def __init__(self, draw, inputs, sets, weights, expected, is_wanted):
        self.draw, self.weights, self.expected, self.is_wanted = draw, weights, expected, is_wanted
        self.averaged = []  # The names of the tensors that are sums.
        self.masks = {}  # The `Value` of each mask that need not be the donor's.
        self.causes = Causes()
        self.is_exact = draw.get("--lora") == "exact"
        self.sources = []
        for checkpoint, tensors in zip(inputs, sets):
            names = {name: name for name in tensors}
            if self.sources:
                has_tied_head = _ties_its_head(checkpoint) or _ties_its_head(inputs[0])
                arguments = (draw, sets[0], tensors, has_tied_head, is_wanted)
                names = self.causes.attempt(counterparts, *arguments)
            modules = modules_of(tensors, checkpoint.config)
            self.sources.append(Source(checkpoint, tensors, names or {}, modules))

    def values(self, donors):
        """`donors` are the tensors that the output has wherever nothing is averaged."""
        draw, sources = self.draw, self.sources
        checkpoints = [source.checkpoint for source in sources]
        self.causes.attempt(check_trained_tokens, draw, checkpoints, donors)
        if (draw.get("--method") or draw.get("--weights-for")) and any(map(is_factor, donors)):
            # ckavg first plans the plain mean, and may find another fault there.
            self.causes.add("unsupported selection mismatch", "--base", "nothing", "lora", "tokens")
            self.causes.raise_if_any()
        joined = set()
        if self.is_exact:
            arguments = (draw, sources, self.weights, _dtype_option(draw))
            self.expected.updates = self.causes.attempt(exact_updates, *arguments) or {}
            joined = {name for each in self.expected.updates.values() for name in each.dtypes}

        values = {}
        for name in (name for name in donors if name not in joined):
            is_left_out = not self.is_wanted(name) or (self.is_exact and is_factor(name))
            value = None if is_left_out else self.causes.attempt(self._average, name, donors[name])
            values[name] = value or self.masks.get(name) or kept(donors[name])
            if is_alpha(name):
                values[name].dtype = None
            self.averaged += [name] if value else []
        self.causes.raise_if_any()
        self._warn_of_adapters()
        return values

    def _average(self, name, donor):
        """The tensor's `Value`, or None if the output keeps the donor's tensor."""
        tensors = [s.tensors[s.names[name]] for s in self.sources if name in s.names]
        if self._is_quantised(name):
            self._require_equal_codes(tensors)
            return None
        weights = weights_of(self.draw, [name], self.weights)
        if len(tensors) < len(self.sources):
            if len(tensors) > 1 and self.draw.get("--missing"):
                own = _among(weights, [name in source.names for source in self.sources])
                if donor.is_floating_point() and any(t.shape != donor.shape for t in tensors):
                    raise refusal("mismatch", name)
                if own and donor.is_floating_point():
                    return self._floating_average(donor, tensors, None, own)
            elif len(tensors) > 1:
                self.expected.warnings.add("partly-aligned")
            return None
        if donor.dtype == torch.bool and not self.weights[0]:
            # A mask is the heaviest input's. Booleans that are all alike are no mask.
            heaviest = [t for t, w in zip(tensors, self.weights) if w == max(self.weights)]
            choices = torch.stack([donor, *heaviest])
            self.masks[name] = Value(choices.all(0), torch.bool, highest=choices.any(0))
        if donor.dtype == torch.bool or is_alpha(name):
            return None
        rows = self._shared_rows(name, tensors)
        if donor.is_floating_point():
            return self._floating_average(donor, tensors, rows, weights)
        if self.draw.get("--integers", self._default_for_integers()) == "keep":
            return None
        return integer_sum(tensors, weights, has_decimal_weights(self.draw))

    def _default_for_integers(self):
        is_numpy = self.sources[0].checkpoint.container in ("npz", *PYTREES)
        keeps = is_numpy or self.draw.running or scheme_of(self.draw) == "interval"
        return "keep" if keeps else "mean"

    def _is_quantised(self, name):
        scale = name.removesuffix("_scale_inv") + "_scale_inv"
        return any(scale in source.tensors for source in self.sources)

    def _require_equal_codes(self, tensors):
        donor = tensors[0]
        are_equal = all(
            t.dtype == donor.dtype and t.double().equal(donor.double()) for t in tensors
        )
        if not are_equal:
            raise refusal("unsupported", "quantis")

    def _shared_rows(self, name, tensors):
        """How many rows each input uses, or None if all use all. Refuses shapes that do not fit."""
        if not (self.draw.get("--align") and has_row_for_each_token(name)):
            if any(tensor.shape != tensors[0].shape for tensor in tensors):
                raise refusal("mismatch", name)
            return None
        # An input with no tokenizer, such as a running average of the weights alone, uses all rows.
        tokens = [source.checkpoint.vocabulary or 0 for source in self.sources]
        counts = [n if 0 < n < max(tokens) else len(t) for n, t in zip(tokens, tensors)]
        if len(set(counts)) == 1:
            return None
        has_unused_rows = counts.count(max(counts)) > 1 and not self.draw.get("--missing")
        if counts[0] < max(counts) or has_unused_rows:
            self.expected.warnings.add("partly-aligned")
        return counts

    def _floating_average(self, donor, tensors, rows, weights):
        draw = self.draw
        dtype = _dtype_option(draw) or donor.dtype
        if draw.running and dtype.itemsize < 4:
            dtype = torch.float32
        in_float64 = bool(draw.get("--accumulate")) or scheme_of(draw) == "interval"
        parts = tensors if rows is None else [tensor[: min(rows)] for tensor in tensors]
        is_arc = draw.get("--method") == "slerp" and len(parts) == 2
        factors = arc_weights(*parts, float(weights[1])) if is_arc else weights
        value = floating_sum(parts, factors, dtype, in_float64)
        if is_arc:  # The factors are rounded to float32.
            value.error = (
                2 * floating_sum([part.float() for part in parts], factors, dtype, False).error
            )
        for row in range(min(rows), len(donor)) if rows else ():
            own = draw.get("--missing") and _among(weights, [count > row for count in rows])
            present = [tensor[row : row + 1] for tensor, count in zip(tensors, rows) if count > row]
            more = floating_sum(
                *((present, own) if own else ([donor[row : row + 1]], [1])), dtype, in_float64
            )
            value.numbers, value.error = (
                torch.cat([value.numbers, more.numbers]),
                max(value.error, more.error),
            )
        value.origin = ("sum", *map(id, tensors))

        largest = torch.finfo(dtype).max
        if value.numbers.abs().max() > 1.1 * largest:
            self.expected.warnings.add("clamped")
        value.numbers = value.numbers.clamp(-largest, largest)
        if value.numbers.isnan().any():
            self.expected.warnings.add("nan")
        is_mixed = any(tensor.dtype != tensors[0].dtype for tensor in tensors)
        # The warning is for a dtype that ckavg had to choose. An interval takes that of "model".
        is_settled = draw.get("--dtype") or draw.running or scheme_of(draw) == "interval"
        if is_mixed and not is_settled:
            self.expected.warnings.add("mixed-dtypes")
        return value

    def _warn_of_adapters(self):
        modules, averaged = self.sources[0].modules.values(), self.averaged
        is_scaled = abs(sum(self.weights) - 1) > 1e-9
        if modules and is_scaled and not all(map(is_factor, averaged)):
            self.expected.warnings.add("lora-scaling")
        for module in modules:
            if all(name in averaged for name in module.names.values()):
                scales = {each.scale for each in partners_of(module, self.sources) if each}
                if len(scales) > 1:
                    self.expected.warnings.add("lora-scaling")
                if len(self.sources) > 1 or is_scaled:
                    self.expected.warnings.add(LORA_MEASURE)
