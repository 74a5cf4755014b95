"""A callback's options. A mistake in them must show now, not at a checkpoint hours from now."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from ckavg._average import ring
from ckavg._command import CkavgError, is_url
from ckavg._inspect import inspect
from ckavg._options import RingOptions

Scorer = Callable[[Any], SupportsFloat]
Keep = Literal["newest", "best"]

# The ring's options that choose among the checkpoints of a run. A callback names each checkpoint.
_SELECTING = [
    "last",
    "best",
    "metric",
    "metrics_from",
    "since",
    "until",
    "min_gap",
    "pattern",
    "per_run",
]


def _refuse_if(is_so: object, message: str) -> None:
    if is_so:
        raise CkavgError("usage", message)


@dataclass
class Settings:
    save_dir: str
    window: int | None
    score: Scorer | None
    spare_model: Any
    keep: Keep
    load_best_at_end: bool
    options: RingOptions  # What is passed on to the ring, once __post_init__ has taken its own.

    def __post_init__(self) -> None:
        self.options = self.options.copy()
        # The direction is the score's. The ring would take it for that of a metric to choose by.
        maximize = self.options.pop("maximize", None)
        minimize = self.options.pop("minimize", None)
        _refuse_if(
            self.score is not None and maximize == minimize,
            "score= needs one of maximize=True and minimize=True",
        )
        self.is_higher_better = bool(maximize) or minimize is False
        self._check_scoring()
        self._check_ring_options()
        # When scores decide what is kept, an average is deleted only after it has been scored.
        kept = self.options.get("max_checkpoints_kept") or -1
        self.retention: dict[str, int] = {}
        if kept > 0 and (self.keep == "best" or self.load_best_at_end):
            del self.options["max_checkpoints_kept"]
            newest_and_best = {"max_checkpoints_kept": kept, "keep_best": 1}
            self.retention = {"keep_best": kept} if self.keep == "best" else newest_and_best

    def _check_scoring(self) -> None:
        goes_by_score = self.keep == "best" or self.load_best_at_end
        _refuse_if(
            self.keep not in ("newest", "best"), f"keep= is 'newest' or 'best', not {self.keep!r}"
        )
        _refuse_if(self.score is not None and not callable(self.score), "score= is no function")
        _refuse_if(
            self.spare_model is not None and self.score is None, "model= is only of use with score="
        )
        _refuse_if(
            goes_by_score and self.score is None, "keep='best' and load_best_at_end= need score="
        )
        _refuse_if(
            goes_by_score
            and self.options.get("running")
            and (self.options.get("max_checkpoints_kept") or -1) > 0,
            "with running=, keep='best' and load_best_at_end= must keep every average, since a "
            "resumed training goes on from the one at its step. Leave out max_checkpoints_kept=",
        )
        _refuse_if(
            self.options.get("lora") == "exact"
            and (self.spare_model is not None or self.load_best_at_end),
            "lora='exact' raises the adapter's rank, so no live model can load the average. Leave "
            "out model= and load_best_at_end=, and have score= load the path that it is given",
        )
        _refuse_if(
            self.options.get("base") and self.load_best_at_end,
            "load_best_at_end= cannot load a merge into base= into the model that is trained",
        )

    def _check_ring_options(self) -> None:
        given: dict[str, Any] = dict(self.options)
        _refuse_if(given.get("prune_inputs"), "a callback never deletes the trainer's checkpoints")
        _refuse_if(given.get("resumed_from"), "a callback sets resumed_from= by itself")
        for name in _SELECTING:
            _refuse_if(
                given.get(name) is not None and given[name] is not False and given[name] != 0,
                f"a callback averages the last `window` checkpoints, so it takes no {name}=. To "
                "keep the best averages, pass score= and keep='best'. To choose the checkpoints, "
                "run ckavg watch beside the trainer",
            )
        _refuse_if(
            is_url(self.save_dir) and not re.match(r"(s3[an]?|gc?s|file):/", self.save_dir, re.I),
            "save_dir must be a folder, or an s3:// or gs:// URL",
        )
        try:
            # The command checks its options before it looks for the checkpoint.
            absent = Path(os.devnull, "absent")
            ring(
                absent,
                save_dir=self.save_dir,
                window=self.window,
                epoch=0,
                offset=0,
                **self.options,
            )
        except CkavgError as error:
            if error.kind == "usage":
                raise
        if base := self.options.get("base"):
            inspect(base)
