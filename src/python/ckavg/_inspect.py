"""The commands that only read: `ckavg inspect` and `ckavg diff`. Results mirror their JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from ckavg._average import Diagnostic
from ckavg._command import PathLike, call, option_words, path_words
from ckavg._options import Size, Texts

_T = TypeVar("_T")


@dataclass(frozen=True)
class StoredTensor:
    """`role` is "weights", "optimizer" or "other". A tensor that is no plain array has no shape."""

    name: str
    role: str
    dtype: str
    shape: list[int] | None
    bytes: int


@dataclass(frozen=True)
class StoredSet:
    key: str
    role: str
    reason: str
    tensors: int


@dataclass(frozen=True)
class CheckpointInfo:
    """`record` says what the checkpoint is the average of, if ckavg wrote it."""

    path: str
    format: str
    framework: str | None
    step: int | None
    epoch: int | None
    metrics: dict[str, float]
    keys: list[str]
    other_keys: list[str]
    record: dict[str, Any] | None
    sets: list[StoredSet]
    bytes: dict[str, int]
    ties: list[list[str]]
    tensors: list[StoredTensor]


@dataclass(frozen=True)
class RunMember:
    """A checkpoint of a run. `problem` says why it does not open, if it does not."""

    path: str
    step: int | None
    epoch: int | None
    metrics: dict[str, float]
    metric_sources: dict[str, str]
    problem: str | None


@dataclass(frozen=True)
class SavedRingAverage:
    """An average that `ring`, `watch` or a callback saved. `offset` is None at an epoch's end."""

    path: str
    epoch: int
    offset: int | None
    status: str
    score: float | None


@dataclass(frozen=True)
class RunInfo:
    path: str
    format: str
    framework: str | None
    checkpoints: list[RunMember]
    averages: list[SavedRingAverage]
    notes: list[str]
    warnings: list[str]
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class TensorDifference:
    name: str
    relative_distance: float | None
    largest_difference: float | None
    not_finite: int


@dataclass(frozen=True)
class Difference:
    """`tensors` holds only the `top` most changed of the `changed` tensors."""

    compared: int
    changed: int
    relative_distance: float | None
    largest_difference: float | None
    not_finite: int
    tensors: list[TensorDifference]
    only_in_a: list[str]
    only_in_b: list[str]
    incomparable: list[str]


def _typed(kind: type[_T], fields: dict[str, Any], **lists: type) -> _T:
    """Builds a result from its JSON. `lists` gives the item type of each list of objects."""
    own = {name: fields[name] for name in vars(kind)["__dataclass_fields__"]}
    for name, item_kind in lists.items():
        own[name] = [_typed(item_kind, item) for item in fields[name]]
    return kind(**own)


def inspect(
    path: PathLike, *, pattern: str | None = None, metrics_from: PathLike | None = None
) -> CheckpointInfo | RunInfo:
    """Describes a checkpoint's tensors, or a run's checkpoints, without reading their weights."""
    options = {"pattern": pattern, "metrics_from": metrics_from}
    fields = call("inspect", path_words(path) + option_words("inspect", options))
    if fields["format"] != "run":
        return _typed(CheckpointInfo, fields, sets=StoredSet, tensors=StoredTensor)
    return _typed(
        RunInfo, fields, checkpoints=RunMember, averages=SavedRingAverage, diagnostics=Diagnostic
    )


def diff(
    a: PathLike,
    b: PathLike,
    *,
    top: int | None = None,
    key: Texts = None,
    threads: int | None = None,
    buffer: Size = None,
    verify: bool = True,
) -> Difference:
    """Measures how far apart the weights of two checkpoints are."""
    options = {"top": top, "key": key, "threads": threads, "buffer": buffer, "verify": verify}
    fields = call("diff", path_words([a, b]) + option_words("diff", options))
    return _typed(Difference, fields, tensors=TensorDifference)
