"""Reads the tensors that `ckavg average --send-weights` prints, with no file in between."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ckavg._command import CkavgError, Conversation, PathLike, option_words, path_words, start


@dataclass(frozen=True)
class TensorInfo:
    """`dtype` is torch's name for the dtype. A tensor that is tied to an earlier one has that
    tensor's name in `tied_to`, and no bytes of its own."""

    name: str
    dtype: str
    shape: list[int]
    bytes: int
    tied_to: str | None = None


class WeightStream:
    """The average's tensors, whose bytes must be read in the order of `tensors`."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._left_of_piece = 0
        first = conversation.read()
        self.tensors = [TensorInfo(**item) for item in first["weights"]]

    def read_into(self, buffer: memoryview) -> None:
        """Fills a flat buffer of bytes with the next bytes of the stream."""
        while buffer:
            self._left_of_piece = self._left_of_piece or self._conversation.read()["size"]
            count = min(self._left_of_piece, len(buffer))
            self._conversation.read_into(buffer[:count])
            self._left_of_piece -= count
            buffer = buffer[count:]

    def finish(self) -> dict[str, Any]:
        """Waits for the command's last checks, and returns the fields of its result."""
        return self._conversation.read()


@contextmanager
def stream_weights(
    inputs: PathLike | Iterable[PathLike], options: Mapping[str, Any]
) -> Iterator[WeightStream]:
    words = path_words(inputs) + option_words("average", {**options, "send_weights": True})
    with start("average", words) as conversation:
        yield WeightStream(conversation)


# safetensors' names for dtypes, with torch's.
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def parse_safetensors(content: bytearray) -> list[tuple[TensorInfo, memoryview]]:
    """Splits a candidate of `ckavg search --send-weights` into its tensors, without a copy."""
    (header_size,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + header_size])
    header.pop("__metadata__", None)
    data, tensors = memoryview(content)[8 + header_size :], []
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise CkavgError("unsupported", f"{name!r} has the dtype {fields['dtype']}")
        begin, end = fields["data_offsets"]
        info = TensorInfo(name, _DTYPES[fields["dtype"]], fields["shape"], end - begin)
        tensors.append((info, data[begin:end]))
    return tensors
