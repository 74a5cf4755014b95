"""`ckavg search` with a Python function as the scorer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, SupportsFloat

from ckavg._average import Result, to_result
from ckavg._command import Conversation, PathLike, option_words, path_words, start
from ckavg._models import load_candidate_into, load_output_into
from ckavg._options import SearchOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Trial:
    inputs: list[str]
    score: float | None
    cached: bool
    failure: str | None
    mix: float | None = None


@dataclass(frozen=True)
class SearchResult:
    average: Result
    score: float
    baseline: float | None
    gain: float | None
    trials: list[Trial]
    winner: int
    command: list[str]
    mix: float | None = None


def _read_with_weights(conversation: Conversation) -> tuple[dict[str, Any], bytearray]:
    """The next message, and the pieces of a safetensors file that came before it."""
    weights = bytearray()
    while "offset" in (fields := conversation.read()):
        weights = weights or bytearray(fields["total"])
        conversation.read_into(memoryview(weights)[fields["offset"] :][: fields["size"]])
    return fields, weights


def search(
    run: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    score: Callable[[Any], SupportsFloat],
    model: Any = None,
    **options: Unpack[SearchOptions],
) -> SearchResult:
    """Calls `score` with each candidate's path, and publishes the best as `output`.

    Pass maximize=True or minimize=True. An exception from `score` fails that candidate alone.
    Scores are kept between calls only under a `scorer_name`, which you change when `score` does.

    Given a torch module as `model`, each candidate is loaded into that with no file in between, and
    `score` is called with it. In the end it holds the winner.
    """
    flags = {"output": output, "ask": True, "send_weights": model is not None, **options}
    with start("search", path_words(run) + option_words("search", flags)) as conversation:
        while True:
            fields, weights = _read_with_weights(conversation)
            if "candidate" not in fields:
                break
            if model is not None:
                load_candidate_into(model, weights)
            del weights  # The scorer may need the memory.
            try:
                answer = repr(float(score(fields["candidate"] if model is None else model)))
            except Exception as error:
                answer = f"the scorer raised {error!r}"[:500]
                warnings.warn(f"ckavg: {answer}", stacklevel=2)
            conversation.answer(answer)
    if model is not None:
        load_output_into(model, fields["output"], options)
    return SearchResult(
        average=to_result(fields),
        trials=[Trial(**trial) for trial in fields["trials"]],
        **{
            name: fields[name] for name in ("score", "baseline", "gain", "winner", "command", "mix")
        },
    )
