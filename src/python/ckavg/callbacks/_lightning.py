"""The callback for Lightning."""

from __future__ import annotations

import importlib
import importlib.util
import os
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckavg._command import PathLike, absolute, is_url
from ckavg._options import RingOptions
from ckavg.callbacks._averager import Averager, SavedAverage
from ckavg.callbacks._settings import Keep, Scorer, Settings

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
    """Replaces `trainer.save_checkpoint`, and tells the callbacks of each save and each deletion.

    No hook would do. ModelCheckpoint runs after every other callback, so a callback would see a
    checkpoint only an epoch later, and no callback is told the checkpoint's path.
    """

    def __init__(self, trainer: Any) -> None:
        self.callbacks: set[LightningCallback] = set()
        self._trainer = trainer
        self._save = trainer.save_checkpoint
        self._remove = trainer.strategy.remove_checkpoint
        trainer.strategy.remove_checkpoint = self.remove

    def __call__(self, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        trainer, path = self._trainer, os.fspath(filepath)
        for averager in self._averagers():
            averager.before_saving(path, trainer.global_step)
        if self.callbacks:
            trainer.strategy.barrier()  # No rank may write before the first has made way.
        self._save(filepath, *args, **kwargs)
        for averager in self._averagers():
            averager.add(path, trainer.current_epoch, trainer.global_step, self._written())

    def remove(self, filepath: PathLike) -> None:
        for averager in self._averagers():
            averager.before_changing(os.fspath(filepath))
        self._remove(filepath)

    def _averagers(self) -> list[Averager]:
        return [item._averager for item in self.callbacks] if self._trainer.is_global_zero else []

    def _written(self) -> Future[None] | None:
        """AsyncCheckpointIO saves on one thread, so a task that follows the save marks its end."""
        io = self._trainer.strategy.checkpoint_io
        if not any(isinstance(io, package.plugins.AsyncCheckpointIO) for package in _PACKAGES):
            return None
        written: Future[None] = io._executor.submit(lambda: None)
        return written


def _device_of(path: Path) -> int:
    return next(place for place in (path, *path.parents) if place.exists()).stat().st_dev


class LightningCallback(*_BASES):  # type: ignore[misc]
    """Saves the average of the last `window` checkpoints into `save_dir`, each time one is saved.

    Options are those of `ckavg.ring`, such as suffix=".ckpt". With `score`, and maximize=True or
    minimize=True, the callback also scores the average and the newest checkpoint, in another
    thread. `score` is given each one's path or, if there is a spare `model`, that model with the
    weights loaded. The scores go to the trainer's loggers.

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
        keep: Keep = "newest",
        load_best_at_end: bool = False,
        **options: Unpack[RingOptions],
    ) -> None:
        self._averager = Averager(
            Settings(absolute(save_dir), window, score, model, keep, load_best_at_end, options)
        )

    @property
    def averages(self) -> list[SavedAverage]:
        """The averages that this callback has saved, oldest first. Only the first rank has any."""
        return self._averager.saved

    @property
    def state_key(self) -> str:
        """Lightning refuses two callbacks that have the same key."""
        return f"ckavg:{self._averager.settings.save_dir}"

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._averager.check_model(pl_module)
        if not isinstance(trainer.save_checkpoint, _AnnouncedSave):
            trainer.save_checkpoint = _AnnouncedSave(trainer)
        trainer.save_checkpoint.callbacks.add(self)
        if not trainer.is_global_zero:
            return
        run = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        self._averager.begin(
            self._place_for_pins(os.fspath(run), os.fspath(trainer.default_root_dir)),
            os.fspath(run),
            os.fspath(trainer.ckpt_path) if trainer.ckpt_path else None,
            trainer.current_epoch,
            trainer.global_step,
        )

    # Averaging starts here and not right after the save, when ModelCheckpoint has yet to rotate.
    def on_train_batch_start(self, trainer: Any, *more: Any) -> None:
        if trainer.is_global_zero:
            self._report(trainer, self._averager.poll())

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_batch_start(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._stop_listening(trainer):
            return
        if trainer.is_global_zero:
            self._report(trainer, self._averager.finish())
        if self._averager.settings.load_best_at_end:
            best = self._averager.best() if trainer.is_global_zero else None
            self._averager.load(pl_module, trainer.strategy.broadcast(best))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._stop_listening(trainer) and trainer.is_global_zero:
            self._averager.start()

    def _stop_listening(self, trainer: Any) -> bool:
        """False if training never started."""
        listeners: set[LightningCallback] = getattr(trainer.save_checkpoint, "callbacks", set())
        was_listening = self in listeners
        listeners.discard(self)
        return was_listening

    def _place_for_pins(self, run: str, root_dir: str) -> Path:
        """Prefers the save folder, since a resumed run often gets a new folder of checkpoints.

        Hard links need the checkpoints' filesystem. Copies of a run in a bucket can be anywhere.
        """
        save_dir = self._averager.settings.save_dir
        if is_url(run):
            return Path(next(place for place in (save_dir, root_dir, ".") if not is_url(place)))
        folder = Path(run).absolute()
        is_reachable = not is_url(save_dir) and _device_of(Path(save_dir)) == _device_of(folder)
        return Path(save_dir) if is_reachable else folder

    def _report(self, trainer: Any, averages: list[SavedAverage]) -> None:
        for average in averages:
            for logger in trainer.loggers if average.metrics() else []:
                logger.log_metrics(average.metrics(), step=average.step)
