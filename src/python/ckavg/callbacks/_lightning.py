"""The callback for Lightning."""

from __future__ import annotations

import importlib
import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckavg._command import CkavgError, PathLike, is_url
from ckavg._options import RingOptions
from ckavg.callbacks._averager import Averager, SavedAverage, Scorer

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Lightning comes as two packages, and the Trainer of each takes only its own kind of callback.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.split(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError("LightningCallback needs the package lightning", name="lightning")
_BASES: list[Any] = [package.Callback for package in _PACKAGES]


class _AnnouncedSave:
    """Stands in for `trainer.save_checkpoint`, and tells the callbacks of each save.

    No hook would do. ModelCheckpoint runs after every other callback, so they would see a
    checkpoint only an epoch later, and none of them is told its path.
    """

    def __init__(self, trainer: Any) -> None:
        self.callbacks: set[LightningCallback] = set()
        self._trainer = trainer
        self._save = trainer.save_checkpoint

    def __call__(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        for callback in self.callbacks:
            callback._before_saving(self._trainer, filepath)
        if self.callbacks:
            self._trainer.strategy.barrier()  # No rank may write before the first has made way.
        self._save(filepath, *args, **kwargs)
        for callback in self.callbacks:
            callback._after_saving(self._trainer, filepath)


def _device_of(path: Path) -> int:
    return next(place for place in (path, *path.parents) if place.exists()).stat().st_dev


def _check_supported(trainer: Any, run: str) -> None:
    asynchronous = tuple(package.plugins.AsyncCheckpointIO for package in _PACKAGES)
    if isinstance(trainer.strategy.checkpoint_io, asynchronous):
        raise CkavgError(
            "unsupported",
            "AsyncCheckpointIO does not tell when a checkpoint is complete. Use ckavg watch",
        )
    if "://" in run:
        raise CkavgError(
            "unsupported",
            "a callback needs checkpoints on a filesystem. For a run in a bucket, use ckavg watch",
        )


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Saves the average of the last `window` checkpoints into `save_dir`, each time one is saved.

    Options are those of `ckavg.ring`. With `score`, and maximize=True or minimize=True, it also
    scores the average and the newest checkpoint, in another thread. `score` is given each one's
    path or, if there is a spare `model`, that model with the weights loaded. The scores go to the
    trainer's loggers.
    """

    def __init__(
        self,
        save_dir: PathLike,
        window: int | None = None,
        *,
        score: Scorer | None = None,
        model: Any = None,
        **options: Unpack[RingOptions],
    ) -> None:
        self._averager = Averager(save_dir, window, score, model, options)

    @property
    def averages(self) -> list[SavedAverage]:
        """Those that this callback has saved, oldest first. Only the first rank has any."""
        return self._averager.saved

    @property
    def state_key(self) -> str:
        """Lightning refuses two callbacks that have the same."""
        return f"ckavg:{self._averager.save_dir}"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        run = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        _check_supported(trainer, os.fspath(run))
        if not isinstance(trainer.save_checkpoint, _AnnouncedSave):
            trainer.save_checkpoint = _AnnouncedSave(trainer)
        trainer.save_checkpoint.callbacks.add(self)
        if not trainer.is_global_zero:
            return
        self._averager.begin(pl_module, self._place_for_pins(Path(run).absolute()))
        if trainer.global_step > 0:
            resumed_from = Path(trainer.ckpt_path) if trainer.ckpt_path else None
            self._averager.resume_from(resumed_from, trainer.current_epoch, trainer.global_step)

    # Averaging starts here and not right after the save, when ModelCheckpoint has yet to rotate.
    def on_train_batch_start(self, trainer: Any, *more: Any) -> None:
        if trainer.is_global_zero:
            self._report(trainer, self._averager.poll())

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_batch_start(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stop_listening(trainer) and trainer.is_global_zero:
            self._report(trainer, self._averager.finish())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._stop_listening(trainer) and trainer.is_global_zero:
            self._averager.start()

    def _stop_listening(self, trainer: Any) -> bool:
        """False if training never started."""
        listeners: set[LightningCallback] = getattr(trainer.save_checkpoint, "callbacks", set())
        was_listening = self in listeners
        listeners.discard(self)
        return was_listening

    def _place_for_pins(self, run: Path) -> Path:
        """The save folder if links can reach it, since a resumed run often gets a new folder."""
        save_dir = self._averager.save_dir
        is_reachable = not is_url(save_dir) and _device_of(Path(save_dir)) == _device_of(run)
        return Path(save_dir) if is_reachable else run

    def _before_saving(self, trainer: Any, path: PathLike) -> None:
        if trainer.is_global_zero:
            self._averager.before_saving(Path(path), trainer.global_step)

    def _after_saving(self, trainer: Any, path: PathLike) -> None:
        if trainer.is_global_zero:
            self._averager.add(Path(path), trainer.current_epoch, trainer.global_step)

    def _report(self, trainer: Any, averages: list[SavedAverage]) -> None:
        for average in averages:
            for logger in trainer.loggers if average.metrics() else []:
                logger.log_metrics(average.metrics(), step=average.step)
