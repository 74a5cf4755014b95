"""The callback for transformers' Trainer."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed
import transformers

from ckavg._command import PathLike, absolute
from ckavg._options import RingOptions
from ckavg.callbacks._averager import Averager, SavedAverage
from ckavg.callbacks._settings import Keep, Scorer, Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _checkpoint(args: Any, state: Any) -> str:
    return os.path.join(args.output_dir, f"checkpoint-{state.global_step}")


def _resumed_from(args: Any, state: Any) -> str:
    """Trainer tells no callback which checkpoint it has loaded, and that may be another run's. The
    path is an argument of `Trainer.train`, which is further up the stack."""
    for frame, _ in traceback.walk_stack(None):
        path = frame.f_locals.get("resume_from_checkpoint")
        if isinstance(path, (str, os.PathLike)):
            return str(os.fspath(path))
    return _checkpoint(args, state)


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Saves the average of the last `window` checkpoints into `save_dir`, each time Trainer saves.

    Options are those of `ckavg.ring`. With `score`, and maximize=True or minimize=True, the
    callback also scores the average and the newest checkpoint, in another thread. `score` is given
    each one's path or, if there is a spare `model`, that model with the weights loaded. The scores
    go into the trainer's `log_history`, or else to `log`, which may be `trainer.log`.

    With keep="best", `max_checkpoints_kept` keeps the averages with the best scores. With
    `load_best_at_end`, the trained model is given the best average when training ends.
    """

    def __init__(
        self,
        save_dir: PathLike,
        window: int | None = None,
        *,
        score: Scorer | None = None,
        model: Any = None,
        log: Callable[[dict[str, float]], object] | None = None,
        keep: Keep = "newest",
        load_best_at_end: bool = False,
        **options: Unpack[RingOptions],
    ) -> None:
        self._averager = Averager(
            Settings(absolute(save_dir), window, score, model, keep, load_best_at_end, options)
        )
        self._log = log

    @property
    def averages(self) -> list[SavedAverage]:
        """The averages that this callback has saved, oldest first. Only the first rank has any."""
        return self._averager.saved

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self._averager.check_model(more.get("model"))
        if state.is_world_process_zero:
            resumed_from = _resumed_from(args, state) if state.global_step > 0 else None
            self._averager.begin(
                Path(args.output_dir),
                os.fspath(args.output_dir),
                resumed_from,
                int(state.epoch or 0),
                state.global_step,
            )

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        # Each rank writes files of its own into the checkpoint, and Trainer does not wait for them.
        if _is_distributed():
            torch.distributed.barrier()
        if state.is_world_process_zero:
            self._averager.add(_checkpoint(args, state), int(state.epoch or 0), state.global_step)
            self._report(state, self._averager.poll())

    def on_step_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.is_world_process_zero:
            self._report(state, self._averager.poll())

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if state.is_world_process_zero:
            self._report(state, self._averager.finish())
        if self._averager.settings.load_best_at_end:
            best = [self._averager.best() if state.is_world_process_zero else None]
            if _is_distributed():
                torch.distributed.broadcast_object_list(best, src=0)
            self._averager.load(more["model"], best[0])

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
