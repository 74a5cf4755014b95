"""Keeps the pins and the history in step, so that the pins are always the newest few ancestors."""

from __future__ import annotations

import threading
from pathlib import Path

from ckavg.callbacks._files import Fingerprint, exists, fingerprint
from ckavg.callbacks._history import START, Ancestor, History
from ckavg.callbacks._pins import Pin, PinFolder


class Window:
    """The training thread changes the window. The worker only calls `untold` and `mark_told`."""

    def __init__(self, parent: Path, save_dir: str, size: int) -> None:
        self.folder = PinFolder(parent, save_dir)
        self._save_dir = save_dir
        self._size = size
        self._lock = threading.Lock()
        self._history = History(self.folder.history_file)
        if not self._history.checkpoints and self._history.folder is None:
            pins = self.folder.pins()
            self._history.checkpoints = [Ancestor(p.step, p.epoch, [str(p.path)]) for p in pins]

    def begin(self, run: str, resumed_from: str | None, step: int) -> bool:
        """Goes back to the checkpoint that training starts from, or to nothing at step 0.

        Returns whether the history has that checkpoint. If not, the caller is to add it.
        """
        self.folder.remove_unfinished()
        last_step = self._last_ancestor(resumed_from, step) if step > 0 else START[0]
        self.go_back_to(last_step, run)
        for ancestor in self._history.checkpoints[-self._size :]:
            self._pin_again(ancestor)
        return self._history.find(step) is not None

    def _last_ancestor(self, checkpoint: str | None, step: int) -> int:
        """The newest step in the history that is known to have led to `checkpoint`."""
        if checkpoint is None or not exists(checkpoint):
            return START[0]
        found = fingerprint(checkpoint)
        if not self._history.checkpoints:
            # A resumed training may have a new folder, and the history is then in the old one.
            beside = PinFolder(Path(checkpoint).parent, self._save_dir).history_file
            self._history = History(beside)
            self._history.file = self.folder.history_file
        own = self._history.find(step)
        is_ancestor = own.matches(found) if own else self._history.is_continued_by(checkpoint, step)
        return step if is_ancestor else START[0]

    def go_back_to(self, step: int, run: str | None = None) -> None:
        # The pins go first. If they outlived a kill that the history did not, they would be taken
        # for ancestors.
        kept = {item.step for item in self._history.checkpoints if item.step <= step}
        for pin in self.folder.pins():
            if pin.step not in kept:
                pin.remove()
        with self._lock:
            self._history.go_back_to(step)
            self._history.folder = run or self._history.folder
            self._history.store()

    def _pin_again(self, ancestor: Ancestor) -> None:
        """Brings back into the window a checkpoint that had left it, if a copy still exists."""
        if any(pin.step == ancestor.step for pin in self.folder.pins()):
            return
        for place in filter(exists, ancestor.places):
            if ancestor.fingerprints and ancestor.matches(fingerprint(place)):
                staged = self.folder.stage(place, ancestor.step)
                self.folder.add(staged, ancestor.epoch, ancestor.step, is_pending=False)
                return

    def newest_step(self) -> int | None:
        return self._history.checkpoints[-1].step if self._history.checkpoints else None

    def add(self, staged: Path, saved_at: str, epoch: int, step: int, found: Fingerprint) -> Pin:
        pin = self.folder.add(staged, epoch, step, is_pending=True)
        with self._lock:
            self._history.checkpoints.append(
                Ancestor(step, epoch, [saved_at, str(pin.path)], [found])
            )
            self._history.store()
        return pin

    def add_copy(self, saved_at: str, step: int, found: Fingerprint) -> None:
        """Records a second save of one step, such as "last.ckpt", as a place to resume from."""
        if (ancestor := self._history.find(step)) and ancestor.fingerprints:
            with self._lock:
                ancestor.places.append(saved_at)
                ancestor.fingerprints.append(found)
                self._history.store()

    def untold(self) -> str | None:
        """The value for the ring's `resumed_from`, until `mark_told` is called."""
        with self._lock:
            point = self._history.untold
        return point and ("start" if point == START else f"{point[1]},{point[0]}")

    def mark_told(self) -> None:
        with self._lock:
            self._history.untold = None
            self._history.store()
