"""The reference model's weight for each input, from "Weighing the inputs" in docs/selection.md.

Weights are fractions, so that the mean of integer tensors can be predicted exactly.
"""

import math
from fractions import Fraction

import numpy as np

from families import AVERAGE_PERIOD
from refusals import Causes, refusal


def scheme_of(draw):
    """The name of the weighting, without its parameter."""
    return draw.get("--weighting", "uniform").partition(":")[0]


def check_weighting_options(draw):
    """Raises a `Refusal` for options that clash whatever the inputs hold."""
    causes, scheme = Causes(), scheme_of(draw)
    if draw.get("--weights"):
        causes.attempt(listed_weights, draw, draw.get("--weights"))
    if draw.get("--weights") and draw.get("--weighting"):
        causes.add("usage", "--weights")
    for flag in ("--weights", "--metadata-from"):
        if draw.get(flag) and not draw.listed:
            causes.add("usage", flag)
    is_listed = draw.get("--weights") or draw.get("--weights-for")
    if draw.get("--no-normalize") and not is_listed and scheme != "posthoc":
        causes.add("usage", "--no-normalize")
    if bool(draw.get("--input-widths")) != (scheme == "posthoc"):
        causes.add("usage", "--input-widths")
    if scheme in ("posthoc", "interval") and draw.command != "average":
        causes.add("usage", scheme)
    if scheme == "interval" and draw.get("--per-run"):
        causes.add("usage", "--per-run", "interval")
    if draw.get("--weighting") and (draw.running or draw.route == "mix search"):
        causes.add("usage", "--weighting")
    if draw.get("--per-run") and draw.command in ("ring", "watch"):
        causes.add("usage", "--per-run")
    causes.raise_if_any()


def weights_for(draw, inputs):
    """One weight for each input. The inputs come in the order of the sum."""
    if draw.get("--weights"):
        return listed_weights(draw, draw.get("--weights"))
    if not draw.get("--per-run"):
        return _weights_in_run(draw, inputs)
    runs, weight_at = sorted({each.run for each in inputs}), {}
    for run in runs:
        members = [each for each in inputs if each.run == run]
        for member, weight in zip(members, _weights_in_run(draw, members)):
            weight_at[member.step] = weight / len(runs)
    return [weight_at[each.step] for each in inputs]


def has_decimal_weights(draw):
    """Whether the weights, before they are normalised, are whole numbers or short decimals."""
    return scheme_of(draw) not in ("wsm", "power", "posthoc") and not draw.get("--per-run")


def running_weights(draw, count):
    """The weights of checkpoint number `count` and of the running average before it."""
    if count == 1:
        return [Fraction(1)]
    newest = Fraction(1, count) if draw.running == "mean" else 1 - Fraction(draw.running)
    return [newest, 1 - newest]


def listed_weights(draw, text):
    weights = [Fraction(number) for number in text.split(",")]
    if not any(weights) or (sum(weights) == 0 and not draw.get("--no-normalize")):
        raise refusal("usage", "weights")
    return _normalised(draw, weights)


def _normalised(draw, weights, always=False):
    weights = [Fraction(weight) for weight in weights]
    total = 1 if draw.get("--no-normalize") and not always else sum(weights)
    return [weight / total for weight in weights]


def _weights_in_run(draw, inputs):
    scheme, _, parameter = draw.get("--weighting", "uniform").partition(":")
    steps, count = [each.step for each in inputs], len(inputs)
    if scheme in ("steps", "power", "posthoc", "interval") and None in steps:
        raise refusal("selection", "step")
    if scheme == "posthoc":
        widths = [float(text) for text in draw.get("--input-widths").split(",")]
        return _normalised(draw, _posthoc(steps, widths, float(parameter)))
    if scheme == "interval":
        return _normalised(draw, _interval(inputs))

    if draw.listed and scheme not in ("steps", "power"):
        steps = list(range(count))  # Listed inputs count as oldest first.
    oldest_first = sorted(steps)
    start = 0 if draw.listed else inputs[steps.index(min(steps))].previous_step
    spans = list(zip([start, *oldest_first], oldest_first))
    if scheme == "uniform":
        weights = [1] * count
    elif scheme == "ramp":
        weights = range(1, count + 1)
    elif scheme == "ema":
        weights = [Fraction(parameter) ** age for age in reversed(range(count))]
    elif scheme == "wsm":
        weights = [math.sqrt((j + 1) / count) - math.sqrt(j / count) for j in range(count)]
    elif scheme == "steps":
        weights = [t - s for s, t in spans]
    else:
        power = _exponent(float(parameter)) + 1
        weights = [(t / max(steps)) ** power - (s / max(steps)) ** power for s, t in spans]
    weight_at = dict(zip(oldest_first, _normalised(draw, weights, always=True)))
    return [weight_at[step] for step in steps]


def _exponent(width):
    """The exponent of EDM2's power function that has this relative standard deviation."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


def _posthoc(steps, widths, target_width):
    """Solves EDM2's least-squares problem. A single width applies to every input."""

    def inner_product(first, second):
        (early, early_exponent), (late, late_exponent) = sorted([first, second])
        scale = (early_exponent + 1) * (late_exponent + 1) / (early_exponent + late_exponent + 1)
        return scale * (early / late) ** late_exponent / late

    widths = widths * len(steps) if len(widths) == 1 else widths
    profiles = [(step, _exponent(width)) for step, width in zip(steps, widths)]
    target = (max(steps), _exponent(target_width))
    gram = [[inner_product(row, column) for column in profiles] for row in profiles]
    return np.linalg.solve(gram, [inner_product(row, target) for row in profiles]).tolist()


def _interval(inputs):
    """Each running mean times its number of samples is a sum, and the two sums are subtracted."""
    if len(inputs) != 2:
        raise refusal("usage", "interval")
    samples = [each.step // AVERAGE_PERIOD for each in inputs]
    return [count if count == max(samples) else -count for count in samples]
