"""The checkpoints that led to the present training's weights, across any number of resumes.

Steps alone cannot tell this. Suppose that a run saves steps 1 to 4, is resumed from 2 and saves a
new step 3, and is then resumed from the old 4. The new step 3 is earlier, but is no ancestor.

The history is a JSON file beside the folder of pins, with these fields:

    version       1
    checkpoints   oldest first, each with its step, its epoch, the places where it was saved or
                  pinned (relative to this file, or URLs) and the fingerprint of each save
    folder        where the latest training saves its checkpoints
    untold        null, or the step of the earliest resume that the ring has not been told of yet,
                  with its epoch. A step of -1 stands for a training that began from nothing
"""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ckavg._command import CkavgError, is_url
from ckavg.callbacks._files import Fingerprint, are_same, files_in

_VERSION = 1
START = (-1, 0)


@dataclass
class Ancestor:
    """A checkpoint that was pinned before there were histories has no fingerprints."""

    step: int
    epoch: int
    places: list[str] = field(default_factory=list)
    fingerprints: list[Fingerprint] = field(default_factory=list)

    def matches(self, found: Fingerprint) -> bool:
        return not self.fingerprints or any(are_same(own, found) for own in self.fingerprints)


class History:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.checkpoints: list[Ancestor] = []
        self.folder: str | None = None
        self.untold: tuple[int, int] | None = None
        self._stored_at = 0
        if file.exists():
            self._load()

    def _load(self) -> None:
        try:
            stored = json.loads(self.file.read_bytes())
            if stored["version"] > _VERSION:
                raise CkavgError("unsupported", f"a newer ckavg wrote {self.file}")
            self.checkpoints = [Ancestor(**item) for item in stored["checkpoints"]]
            self.folder = self._absolute(stored["folder"])
            self.untold = stored["untold"] and tuple(stored["untold"])
        except (ValueError, KeyError, TypeError) as error:
            message = f"{self.file} is damaged: {error}. Delete it to start the window afresh"
            raise CkavgError("corrupt", message) from None
        for item in self.checkpoints:
            item.places = [self._absolute(place) for place in item.places]
        self._stored_at = self.file.stat().st_mtime_ns

    def _absolute(self, place: str) -> str:
        return place if is_url(place) else os.path.abspath(self.file.parent / place)

    def _relative(self, place: str) -> str:
        return place if is_url(place) else os.path.relpath(place, self.file.parent)

    def store(self) -> None:
        checkpoints = [
            {**asdict(item), "places": [self._relative(place) for place in item.places]}
            for item in self.checkpoints
        ]
        stored = {
            "version": _VERSION,
            "checkpoints": checkpoints,
            "folder": self._relative(self.folder or "."),
            "untold": self.untold,
        }
        self.file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.file.with_name(self.file.name + ".unfinished")
        with open(unfinished, "w") as file:
            json.dump(stored, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self.file)

    def find(self, step: int) -> Ancestor | None:
        return next((item for item in self.checkpoints if item.step == step), None)

    def is_continued_by(self, checkpoint: str, step: int) -> bool:
        """Whether the latest training saved this checkpoint, and was killed before recording it."""
        if not self.checkpoints or step <= self.checkpoints[-1].step:
            return False
        if self.folder is None:  # These are pins from before there were histories.
            return True
        if is_url(checkpoint) or not Path(checkpoint).is_relative_to(self.folder):
            return False
        return any(f.stat().st_mtime_ns > self._stored_at for f in files_in(Path(checkpoint)))

    def go_back_to(self, step: int) -> None:
        """Forgets the checkpoints after `step`, and notes that the ring must forget them too."""
        self.checkpoints = [item for item in self.checkpoints if item.step <= step]
        last = (
            (self.checkpoints[-1].step, self.checkpoints[-1].epoch) if self.checkpoints else START
        )
        self.untold = min(self.untold or last, last)
