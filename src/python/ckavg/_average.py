"""The commands that write one average."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckavg._command import PathLike, call, option_words, path_words, scratch_folder
from ckavg._options import AverageOptions, MergeOptions, RingOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Input:
    path: str
    step: int | None
    weight: float
    distance: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Diagnostic:
    code: str
    severity: str
    message: str


@dataclass(frozen=True)
class TensorCounts:
    averaged: int
    kept: int
    dropped: int


@dataclass(frozen=True)
class Weighting:
    rule: str
    unscaled: list[float]
    runs: list[int] | None


@dataclass(frozen=True)
class TensorSet:
    key: str
    role: str
    reason: str
    tensors: int
    averaged: int


@dataclass(frozen=True)
class InputScore:
    path: str
    metric: str
    value: float
    source: str


@dataclass(frozen=True)
class TensorMix:
    names: list[str]
    weights: list[float]
    densities: list[float]
    scale: float
    normalize: bool


@dataclass(frozen=True)
class Result:
    """The command's JSON result, field for field."""

    output: str
    inputs: list[Input]
    tensors: TensorCounts
    warnings: list[str]
    donor: str
    ranks: list[int]
    keys: list[str]
    other_keys: list[str]
    notes: list[str]
    bytes: int
    diagnostics: list[Diagnostic] = field(default_factory=list)
    framework: str | None = None
    normalized: bool = True
    weighting: Weighting | None = field(default=None, compare=False)
    sets: list[TensorSet] = field(default_factory=list, compare=False)
    scores: list[InputScore] = field(default_factory=list, compare=False)
    base: str | None = None
    method: str = "mean"
    mixes: list[TensorMix] = field(default_factory=list, compare=False)


def to_result(fields: dict[str, Any]) -> Result:
    """Converts the JSON, and raises its warnings as Python's, since few callers look for them."""
    for item in fields["diagnostics"]:
        # A search has raised its scorer's failures already, as they happened.
        if item["severity"] == "warning" and item["code"] != "command-failed":
            warnings.warn(f"ckavg: {item['message']}", stacklevel=3)
    own = {name: fields[name] for name in Result.__dataclass_fields__}
    own["inputs"] = [Input(**item) for item in fields["inputs"]]
    own["diagnostics"] = [Diagnostic(**item) for item in fields["diagnostics"]]
    own["tensors"] = TensorCounts(**fields["tensors"])
    own["weighting"] = Weighting(**fields["weighting"])
    own["sets"] = [TensorSet(**item) for item in fields["sets"]]
    own["scores"] = [InputScore(**item) for item in fields["scores"]]
    own["mixes"] = [TensorMix(**item) for item in fields["mixes"]]
    return Result(**own)


def average(
    inputs: PathLike | Iterable[PathLike], output: PathLike, **options: Unpack[AverageOptions]
) -> Result:
    """Runs `ckavg average`. Options are its flags: last=5, drop_optimizer=True, key=["a", "b"]."""
    words = path_words(inputs) + option_words("average", {"output": output, **options})
    return to_result(call("average", words))


def merge(config: PathLike, output: PathLike, **options: Unpack[MergeOptions]) -> Result:
    """Runs `ckavg merge` on a mergekit file. Options are its flags, such as dtype="bfloat16"."""
    words = path_words(config) + option_words("merge", {"output": output, **options})
    return to_result(call("merge", words))


def ring(
    checkpoints: PathLike | Iterable[PathLike],
    *,
    save_dir: PathLike,
    window: int | None = None,
    epoch: int,
    offset: int | None,
    **options: Unpack[RingOptions],
) -> Result:
    """Runs `ckavg ring`. With `window` or `running`. An `offset` of None is the epoch's end."""
    flags = {"save_dir": save_dir, "window": window, "epoch": epoch, "offset": str(offset)}
    words = path_words(checkpoints) + option_words("ring", {**flags, **options})
    return to_result(call("ring", words))


def average_checkpoints(
    inputs: Iterable[PathLike], *, weights_only: bool = False, **options: Unpack[AverageOptions]
) -> dict[str, Any]:
    """The first input's state with the averaged weights under "model", as fairseq's function gives.

    Inputs that have no "model" give the weights alone. Unlike the rest of ckavg this unpickles the
    result, which runs what the first input names unless `weights_only` is set.
    """
    import torch

    paths = path_words(inputs)
    with scratch_folder() as folder:
        output = os.path.join(folder, "average.pt")
        rehearsal = option_words("average", {"output": output, "dry_run": True, **options})
        plan = call("average", paths + rehearsal)
        # The result leaves out the signature of a URL, so that donor is taken as it was given.
        named = [item["path"] for item in plan["inputs"]]
        donor = paths[named.index(plan["donor"])] if "://signed" in plan["donor"] else plan["donor"]
        donor_format = call("inspect", path_words(donor))["format"]
        whole = "model" in plan["keys"] and donor_format.startswith("torch")
        defaults = {"format": "same" if whole else "torch", "no_fsync": True}
        # --inputs is fairseq's flag, under which an EMA stays the first input's.
        flags = option_words("average", {"output": output, **defaults, **options})
        to_result(call("average", ["--inputs", *paths, *flags]))
        state: dict[str, Any] = torch.load(output, map_location="cpu", weights_only=weights_only)
        return state
