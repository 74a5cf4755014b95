"""The callback for transformers' Trainer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed
import transformers

from ckavg._command import PathLike
from ckavg._options import RingOptions
from ckavg.callbacks._averager import Averager, SavedAverage, Scorer

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _checkpoint(args: Any, state: Any) -> tuple[Path, int, int]:
    """The path, the epoch and the step."""
    step = state.global_step
    return Path(args.output_dir, f"checkpoint-{step}"), int(state.epoch or 0), step


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Saves the average of the last `window` checkpoints into `save_dir`, each time Trainer saves.

    Options are those of `ckavg.ring`. With `score`, and maximize=True or minimize=True, it also
    scores the average and the newest checkpoint, in another thread. `score` is given each one's
    path or, if there is a spare `model`, that model with the weights loaded. The scores go into
    the trainer's `log_history`, or else to `log`, which may be `trainer.log`.
    """

    def __init__(
        self,
        save_dir: PathLike,
        window: int | None = None,
        *,
        score: Scorer | None = None,
        model: Any = None,
        log: Callable[[dict[str, float]], object] | None = None,
        **options: Unpack[RingOptions],
    ) -> None:
        self._averager = Averager(save_dir, window, score, model, options)
        self._log = log

    @property
    def averages(self) -> list[SavedAverage]:
        """Those that this callback has saved, oldest first. Only the first rank has any."""
        return self._averager.saved

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if not state.is_world_process_zero:
            return
        self._averager.begin(more.get("model"), Path(args.output_dir))
        if state.global_step > 0:
            self._averager.resume_from(*_checkpoint(args, state))

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        # Each rank writes files of its own into the checkpoint, and Trainer does not wait for them.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.barrier()
        if state.is_world_process_zero:
            self._averager.add(*_checkpoint(args, state))
            self._report(state, self._averager.poll())

    def on_step_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.is_world_process_zero:
            self._report(state, self._averager.poll())

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.is_world_process_zero:
            self._report(state, self._averager.finish())

    def _report(self, state: Any, averages: list[SavedAverage]) -> None:
        for average in averages:
            if not average.metrics():
                continue
            # Training has gone on meanwhile, so the entry says which step it is about.
            entry = {**average.metrics(), "ckavg/step": average.step}
            if self._log:
                self._log(entry)
            else:
                state.log_history.append({**entry, "step": state.global_step})
