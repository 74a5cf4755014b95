"""What both callbacks do with a checkpoint: pin it at once, then average and score it in a thread.

The training thread makes the pins and reports the outcomes. The worker does everything slow.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, SupportsFloat

from ckavg._average import Result, ring
from ckavg._command import CkavgError, PathLike, absolute
from ckavg._options import RingOptions
from ckavg._weights import load_output_into
from ckavg.callbacks._pins import Pin, PinFolder

Scorer = Callable[[Any], SupportsFloat]


@dataclass(frozen=True)
class SavedAverage:
    """`baseline` is the score of the checkpoint at `step`. A `gain` above 0 is for the better."""

    step: int
    result: Result
    score: float | None = None
    baseline: float | None = None
    gain: float | None = None

    def metrics(self) -> dict[str, float]:
        values = {"score": self.score, "baseline": self.baseline, "gain": self.gain}
        return {f"ckavg/{name}": value for name, value in values.items() if value is not None}


@functools.cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One thread, so that averages are saved in order. A forked process needs one of its own."""
    return ThreadPoolExecutor(max_workers=1, thread_name_prefix="ckavg")


def _will_be_overwritten(checkpoint: Path) -> bool:
    """As "last.ckpt" and "best-v1.ckpt" will, whose names are the same at each save."""
    return re.search(r"\d", re.sub(r"-v\d+", "", checkpoint.name)) is None


class Averager:
    def __init__(
        self,
        save_dir: PathLike,
        window: int | None,
        score: Scorer | None,
        model: Any,
        options: RingOptions,
    ) -> None:
        self.save_dir = absolute(save_dir)
        self.saved: list[SavedAverage] = []
        self._window = window
        self._score = score
        self._model = model
        # The direction is the score's. To the ring it would be that of a metric to choose by.
        self._options = options.copy()
        maximize = self._options.pop("maximize", None)
        minimize = self._options.pop("minimize", None)
        if score is not None and maximize == minimize:
            raise CkavgError("usage", "score= needs one of maximize=True and minimize=True")
        self._is_higher_better = bool(maximize) or minimize is False
        self._folder: PinFolder | None = None
        self._newest_step: int | None = None
        self._not_started: list[Callable[[], list[SavedAverage]]] = []
        self._started: deque[Future[list[SavedAverage]]] = deque()
        self._check_options()

    def _check_options(self) -> None:
        """A mistake should show now, and not at the first checkpoint hours from now."""
        if self._options.get("prune_inputs"):
            raise CkavgError("usage", "a callback never deletes the trainer's checkpoints")
        if self._model is not None and self._score is None:
            raise CkavgError("usage", "model= is only of use with score=")
        try:
            # The command checks its options before it looks for the checkpoint.
            self._run_ring(Pin(0, 0, Path(os.devnull, "absent")))
        except CkavgError as error:
            if error.kind == "usage":
                raise

    def begin(self, trained_model: Any, pins_parent: Path) -> None:
        """Called as training starts or resumes."""
        if self._model is not None and self._model is trained_model:
            raise CkavgError(
                "usage", "model= is overwritten for scoring, so give a copy of the one in training"
            )
        self._wait()  # An earlier training in this process may have left work.
        self._folder = PinFolder(pins_parent.absolute(), self.save_dir)
        self._newest_step = None

    def resume_from(self, checkpoint: Path | None, epoch: int, step: int) -> None:
        """Makes up for a kill, which may have come before an average, or even before its pin."""
        if any(pin.step == step for pin in self._pins()):
            self._newest_step = step
            self._not_started.append(functools.partial(self._catch_up, step))
        elif checkpoint and checkpoint.exists():
            self.add(checkpoint, epoch, step)

    def before_saving(self, checkpoint: Path, step: int) -> None:
        """A trainer may write into an existing file, which would change a pin that links to it."""
        if checkpoint.exists() and any(p.shares_files_with(checkpoint) for p in self._pins()):
            self._wait()
            for pin in self._pins():
                if pin.step < step and pin.shares_files_with(checkpoint):
                    pin.detach()

    def add(self, checkpoint: Path, epoch: int, step: int) -> None:
        """Pins a checkpoint that was just saved. Its average starts at the next `poll`."""
        assert self._folder is not None
        if step == self._newest_step:
            return  # Such as a copy called "last".
        try:
            if any(pin.step >= step for pin in self._pins()):
                self._forget_from(step)
            pin = self._folder.add(checkpoint, epoch, step)
        except OSError as error:
            self._fail(f"the checkpoint of step {step} is left out of the averages", error)
            return
        self._newest_step = step
        if _will_be_overwritten(checkpoint):
            self._not_started.append(functools.partial(self._detach, pin))
        self._not_started.append(functools.partial(self._catch_up, step))

    def start(self) -> None:
        """Hands the work that is due to the worker, which Python waits for before it exits."""
        while self._not_started:
            self._started.append(_worker(os.getpid()).submit(self._not_started.pop(0)))

    def poll(self) -> list[SavedAverage]:
        """Starts the work that is due, and gives the averages saved since the last call."""
        self.start()
        done = []
        while self._started and self._started[0].done():
            done += self._started.popleft().result()
        self.saved += done
        for item in done:
            if item.gain is not None:
                print(
                    f"ckavg: at step {item.step} the average scores {item.score:.6g} and the "
                    f"checkpoint {item.baseline:.6g}, a gain of {item.gain:+.4g}",
                    file=sys.stderr,
                    flush=True,
                )
        return done

    def finish(self) -> list[SavedAverage]:
        self._wait()
        if self._newest_step is None:
            warnings.warn("ckavg: no checkpoint was saved, so there is no average", stacklevel=2)
        return self.poll()

    def _pins(self) -> list[Pin]:
        return self._folder.pins() if self._folder else []

    def _wait(self) -> None:
        self.start()
        _worker(os.getpid()).submit(lambda: None).result()

    def _forget_from(self, step: int) -> None:
        """Training has gone back, so these pins are of a future that it has given up."""
        self._wait()
        for pin in self._pins():
            if pin.step >= step:
                pin.remove()

    def _fail(self, consequence: str, error: Exception) -> None:
        """A missing average is not worth a month of training, unless the user says that it is."""
        if self._options.get("strict"):
            raise error
        warnings.warn(f"ckavg: {consequence}: {error}", stacklevel=2)

    # The rest runs in the worker.

    def _detach(self, pin: Pin) -> list[SavedAverage]:
        try:
            pin.detach()
        except OSError as error:
            self._fail(f"the checkpoint of step {pin.step} could not be copied", error)
        return []

    def _catch_up(self, step: int) -> list[SavedAverage]:
        """Averages up to `step`. One that failed is tried again, until a later one works."""
        pins = [pin for pin in self._pins() if pin.step <= step]
        saved = []
        for index, pin in enumerate(pins):
            if not pin.is_pending():
                continue
            try:
                result = self._run_ring_patiently(pin)
            except CkavgError as error:
                self._fail(f"there is no average for step {pin.step}", error)
                continue
            for settled in pins[: index + 1]:
                settled.set_pending(False)
            saved.append(self._with_scores(SavedAverage(pin.step, result), pin))
        try:
            for pin in pins[: -(self._window or 1)]:
                pin.remove()
        except OSError as error:
            self._fail("a checkpoint that has left the window still takes up space", error)
        return saved

    def _run_ring(self, pin: Pin) -> Result:
        return ring(
            pin.path,
            save_dir=self.save_dir,
            window=self._window,
            epoch=pin.epoch,
            offset=pin.step,
            **self._options,
        )

    def _run_ring_patiently(self, pin: Pin) -> Result:
        """When the trainer deletes its name for a file that is being read, the file's status
        changes, and the command stops for fear that its bytes have. So it is run again."""
        for _ in range(3):
            try:
                return self._run_ring(pin)
            except CkavgError as error:
                if error.kind != "io" or error.cause is not None:
                    raise
        return self._run_ring(pin)

    def _with_scores(self, average: SavedAverage, pin: Pin) -> SavedAverage:
        if self._score is None:
            return average
        try:
            score = self._score_of(self._score, average.result.output, self._options)
            baseline = self._score_of(self._score, str(pin.path), {"key": self._options.get("key")})
        except Exception as error:
            self._fail(f"the average for step {pin.step} is saved, but has no score", error)
            return average
        gain = score - baseline if self._is_higher_better else baseline - score
        return replace(average, score=score, baseline=baseline, gain=gain)

    def _score_of(self, scorer: Scorer, path: str, written_with: RingOptions) -> float:
        if self._model is None:
            return float(scorer(path))
        load_output_into(self._model, path, written_with)
        return float(scorer(self._model))
