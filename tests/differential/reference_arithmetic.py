"""The reference model's weighted sums, from "Arithmetic" in docs/guarantees.md."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Optional

import torch


@dataclass
class Value:
    """What one tensor of the output must hold."""

    numbers: torch.Tensor  # For a floating sum, in float64 and not yet rounded to `dtype`.
    dtype: Optional[torch.dtype]  # None if any dtype will do that holds the numbers exactly.
    # A bound on the rounding error before the final cast. None means that the bits must be equal.
    error: Optional[float] = None
    # For integers with inexact weights: the highest right value, `numbers` being the lowest.
    highest: Optional[torch.Tensor] = None
    # Tensors with equal origins must share their storage in a PyTorch file.
    origin: Optional[tuple] = None


def kept(tensor):
    return Value(tensor, tensor.dtype, origin=("kept", id(tensor)))


def floating_sum(tensors, weights, dtype, in_float64):
    """Sums in float64, and bounds the error of summing in the precision that the manual states."""
    total, magnitude = 0, 0.0
    for tensor, weight in zip(tensors, weights):
        if weight:  # An input of weight 0 is not summed, so its NaN does no harm.
            term = float(weight) * tensor.double()
            total = total + term
            magnitude += term.nan_to_num().abs().max().item()
    is_wide = in_float64 or all(tensor.dtype == torch.float64 for tensor in tensors)
    # The bound for float64 leaves room for weights that come from solving an equation.
    precision = 1e-12 if is_wide else (len(tensors) + 1) * 2.0**-24
    return Value(total, dtype, precision * magnitude)


def integer_sum(tensors, weights, are_decimals):
    """The exact sum, truncated toward zero and clamped to the donor's dtype.

    ckavg takes weights as decimals of 15 digits. Unless the weights are in the ratio of such
    decimals, a sum that is very near a whole number may therefore fall on either side of it.
    """
    donor, limits = tensors[0], torch.iinfo(tensors[0].dtype)
    columns = list(zip(*(tensor.flatten().tolist() for tensor in tensors)))
    doubt = 0 if are_decimals else Fraction(1, 10**12)

    def bound(sign):
        terms = [[w * x for w, x in zip(weights, column)] for column in columns]
        sums = [math.trunc(sum(each) + sign * doubt * sum(map(abs, each))) for each in terms]
        sums = [min(max(total, limits.min), limits.max) for total in sums]
        return torch.tensor(sums, dtype=donor.dtype).reshape(donor.shape)

    return Value(bound(-1), donor.dtype, highest=None if are_decimals else bound(1))
