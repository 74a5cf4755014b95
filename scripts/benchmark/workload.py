"""What the workloads' scripts share. Each runs in its framework's environment, and takes one of:

make FOLDER SHAPE COUNT     write the inputs
compare OURS THEIRS         fail unless two outputs agree
PEER OUTPUT INPUT...        average in Python, as people do
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Union

# Bytes that an average must move: their size, the output file, and each input file and offset.
# An input that is compressed with zstd has its stored size as a third field.
Run = tuple[int, str, Sequence[Union[tuple[str, int], tuple[str, int, int]]]]


def record(folder: Path, inputs: Sequence[str], runs: Sequence[Run] = ()) -> None:
    (folder / "inputs.json").write_text(json.dumps(inputs))
    (folder / "runs.json").write_text(json.dumps(runs))


def main(
    make: Callable[[Path, str, int], None],
    compare: Callable[[Path, Path], None] | None = None,
    **peers: Callable[[Path, list[Path]], None],
) -> None:
    verb, first, *rest = sys.argv[1:]
    if verb == "make":
        make(Path(first), rest[0], int(rest[1]))
    elif verb == "compare" and compare:
        compare(Path(first), Path(rest[0]))
    else:
        peers[verb](Path(first), [Path(path) for path in rest])
