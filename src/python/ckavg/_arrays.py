"""Averaged weights as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ckavg._average import to_result
from ckavg._command import CkavgError, PathLike
from ckavg._options import AverageOptions, InputOptions
from ckavg._stream import TensorInfo, WeightStream, stream_weights

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BFLOAT16S_AT_A_TIME = 1 << 17


def _check_dtypes(stream: WeightStream) -> None:
    import numpy

    for info in stream.tensors:
        if info.dtype != "bfloat16" and not hasattr(numpy, info.dtype.replace("bool", "bool_")):
            raise CkavgError("unsupported", f"NumPy has no {info.dtype}. Pass dtype='float32'")


def _read_array(stream: WeightStream, info: TensorInfo) -> Any:
    import numpy

    if info.dtype != "bfloat16":
        array = numpy.empty(info.shape, info.dtype)
        stream.read_into(array.reshape(-1).view("uint8").data)
        return array
    # A bfloat16 is the upper half of a float32. Widening a block at a time needs no second array.
    array = numpy.empty(info.shape, "float32")
    bits, block = array.reshape(-1).view("uint32"), numpy.empty(_BFLOAT16S_AT_A_TIME, "uint16")
    for begin in range(0, bits.size, block.size):
        halves = block[: bits.size - begin]
        stream.read_into(halves.view("uint8").data)
        numpy.left_shift(halves, 16, out=bits[begin : begin + halves.size], dtype="uint32")
    return array


def _ties_of(stream: WeightStream) -> dict[str, list[str]]:
    """Maps each name to the later names that are tied to it."""
    ties: dict[str, list[str]] = {info.name: [] for info in stream.tensors}
    for info in stream.tensors:
        if info.tied_to is not None:
            ties[info.tied_to].append(info.name)
    return ties


def iter_weights(
    inputs: PathLike | Iterable[PathLike], **options: Unpack[AverageOptions]
) -> Iterator[tuple[str, Any]]:
    """Yields each name with its averaged NumPy array, and holds only that array.

    Names come in the donor's order, except that tied names come together and share one array.
    Dtypes and options are as for `load`. Warnings are raised after the last array.
    """
    with stream_weights(inputs, options) as stream:
        _check_dtypes(stream)
        ties = _ties_of(stream)
        for info in stream.tensors:
            if info.tied_to is None:
                array = _read_array(stream, info)
                yield from ((name, array) for name in [info.name, *ties[info.name]])
                del array  # Or else it would live on while the next one is read.
        to_result(stream.finish())


def load(path: PathLike | Iterable[PathLike], **options: Unpack[InputOptions]) -> dict[str, Any]:
    """Returns a checkpoint's weights, or the average of several, as NumPy arrays by name.

    Nothing is unpickled or written. NumPy has no bfloat16, so that becomes float32, which holds it
    exactly. Options are the flags of `ckavg average`, such as last=5 or key="ema".
    """
    # A tied name gets an array of its own. Another thread copies it, so the stream need not wait.
    with stream_weights(path, options) as stream, ThreadPoolExecutor(1) as copier:
        _check_dtypes(stream)
        ties = _ties_of(stream)
        arrays, copies = {}, {}
        for info in stream.tensors:
            if info.tied_to is None:
                array = arrays[info.name] = _read_array(stream, info)
                copies.update({name: copier.submit(array.copy) for name in ties[info.name]})
        to_result(stream.finish())
    arrays.update({name: copy.result() for name, copy in copies.items()})
    return {info.name: arrays[info.name] for info in stream.tensors}
