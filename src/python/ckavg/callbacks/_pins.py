"""Keeps the window's checkpoints safe from a trainer that deletes or overwrites its own.

A pin is a second name for a checkpoint, made of hard links. A pin costs no time, and no space until
the trainer deletes its own name. The pins of one callback lie in one folder:

    _ckavg/.window-v1-DIGEST/
        epoch2-step400.ckpt           a file or a folder, as the trainer saved it
        epoch3-step600.ckpt
        epoch3-step600.ckpt.pending   an empty file, until the pin's average is saved
    _ckavg/.history-DIGEST.json       see _history.py

Trainer does not upload a name that starts with "_", and ckavg does not take a hidden folder for a
part of the run. The digest is of the save folder, so that two callbacks can share a run.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ckavg._command import is_url
from ckavg.callbacks._files import files_in, link_or_copy


def _identities(path: Path) -> set[tuple[int, int]]:
    return {(status.st_dev, status.st_ino) for status in map(os.stat, files_in(path))}


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@dataclass(frozen=True, order=True)
class Pin:
    step: int
    epoch: int
    path: Path

    @property
    def _marker(self) -> Path:
        return self.path.with_name(self.path.name + ".pending")

    def is_pending(self) -> bool:
        return self._marker.exists()

    def set_pending(self, pending: bool) -> None:
        if pending:
            self._marker.touch()
        else:
            _remove(self._marker)

    def shares_files_with(self, checkpoint: Path) -> bool:
        try:
            return bool(_identities(self.path) & _identities(checkpoint))
        except FileNotFoundError:  # The pin has just left the window.
            return False

    def detach(self) -> None:
        """Turns the links into copies, which writing over the checkpoint cannot change."""
        for file in files_in(self.path):
            copy = self.path.with_name("unfinished-copy")
            shutil.copy2(file, copy)
            copy.replace(file)

    def remove(self) -> None:
        # Renamed first, so that a kill cannot leave half a folder under a pin's name.
        doomed = self.path.with_name("unfinished-removal")
        _remove(doomed)
        self.path.rename(doomed)
        _remove(doomed)
        self.set_pending(False)


class PinFolder:
    def __init__(self, parent: Path, save_dir: str) -> None:
        # Relative, so that it stays the same when both are moved together.
        owner = save_dir if is_url(save_dir) else os.path.relpath(save_dir, parent)
        digest = hashlib.sha256(os.fsencode(owner)).hexdigest()[:8]
        self.path = parent / "_ckavg" / f".window-v1-{digest}"
        self.history_file = parent / "_ckavg" / f".history-{digest}.json"

    def pins(self) -> list[Pin]:
        """Oldest first."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        found = [re.fullmatch(r"epoch(\d+)-step(\d+)(?!\.pending)(\.\w+)?", name) for name in names]
        return sorted(Pin(int(m[2]), int(m[1]), self.path / m[0]) for m in found if m)

    def stage(self, checkpoint: str, step: int) -> Path:
        """Links or copies a checkpoint under a name that no pin has. Any thread may call this."""
        suffix = Path(checkpoint).suffix
        staged = self.path / f"unfinished-pin-{step}{suffix if suffix[1:].isalpha() else ''}"
        self.path.mkdir(parents=True, exist_ok=True)
        _remove(staged)
        link_or_copy(checkpoint, staged)
        return staged

    def add(self, staged: Path, epoch: int, step: int, is_pending: bool) -> Pin:
        pin = Pin(step, epoch, self.path / f"epoch{epoch}-step{step}{staged.suffix}")
        pin.set_pending(is_pending)
        staged.rename(pin.path)
        return pin

    def remove_unfinished(self) -> None:
        """Deletes what a killed training left half done."""
        for path in self.path.glob("unfinished-*"):
            _remove(path)
