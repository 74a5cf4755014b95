"""`ckavg search` with a Python function as the scorer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable, SupportsFloat

from ckavg._average import Result, to_result
from ckavg._command import PathLike, option_words, path_words, start


@dataclass(frozen=True)
class Trial:
    inputs: list[str]
    score: float | None
    cached: bool
    failure: str | None


@dataclass(frozen=True)
class SearchResult:
    average: Result
    score: float
    baseline: float | None
    gain: float | None
    trials: list[Trial]
    winner: int
    command: list[str]


def search(
    run: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    score: Callable[[str], SupportsFloat],
    **options: Any,
) -> SearchResult:
    """Calls `score` with each candidate's path, and publishes the best as `output`.

    Pass maximize=True or minimize=True. An exception from `score` fails that candidate alone.
    Scores are kept between calls only under a `scorer_name`, which you change when `score` does.
    """
    words = path_words(run) + option_words("search", {"output": output, "ask": True, **options})
    with start("search", words) as conversation:
        while "candidate" in (fields := conversation.read()):
            try:
                answer = repr(float(score(fields["candidate"])))
            except Exception as error:
                answer = f"the scorer raised {error!r}"[:500]
                warnings.warn(f"ckavg: {answer}", stacklevel=2)
            conversation.answer(answer)
    return SearchResult(
        average=to_result(fields),
        trials=[Trial(**trial) for trial in fields["trials"]],
        **{name: fields[name] for name in ("score", "baseline", "gain", "winner", "command")},
    )
