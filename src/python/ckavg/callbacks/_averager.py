"""What both callbacks do with a checkpoint: pin it at once, then average and score it in a thread.

The training thread makes the pins and reports the outcomes. The worker thread runs the command. A
third thread stages the checkpoints that are at a URL or are still being written.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckavg._average import Result, ring
from ckavg._command import CkavgError, absolute, background, call, is_url, option_words
from ckavg._inspect import RunInfo, inspect
from ckavg._models import average_into, is_torch_module, load_output_into
from ckavg.callbacks._files import Fingerprint, exists, fingerprint
from ckavg.callbacks._pins import Pin
from ckavg.callbacks._settings import Settings
from ckavg.callbacks._spare import separate
from ckavg.callbacks._window import Window


@dataclass(frozen=True)
class SavedAverage:
    """`baseline` is the checkpoint's score. `gain` is above 0 if the average is better."""

    step: int
    result: Result
    score: float | None = None
    baseline: float | None = None
    gain: float | None = None

    def metrics(self) -> dict[str, float]:
        values = {"score": self.score, "baseline": self.baseline, "gain": self.gain}
        return {f"ckavg/{name}": value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class _Arrival:
    """A checkpoint on its way to becoming a pin. A second save of one step is not staged."""

    checkpoint: str
    epoch: int
    step: int
    staging: Future[tuple[Path | None, Fingerprint]]


def _will_be_overwritten(checkpoint: str) -> bool:
    """True for names such as "last.ckpt" and "best-v1.ckpt", which are the same at each save."""
    return re.search(r"\d", re.sub(r"-v\d+", "", Path(checkpoint).name)) is None


class Averager:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.saved: list[SavedAverage] = []
        self._window_or_none: Window | None = None
        self._newest_step: int | None = None
        self._arriving: deque[_Arrival] = deque()
        self._not_started: list[Callable[[], list[SavedAverage]]] = []
        self._started: deque[Future[list[SavedAverage]]] = deque()

    def __getstate__(self) -> dict[str, Any]:
        """Lightning pickles its callbacks to start other processes, which begin for themselves."""
        return vars(Averager(self.settings)) | {"saved": self.saved}

    @property
    def _window(self) -> Window:
        assert self._window_or_none is not None, "training has not begun"
        return self._window_or_none

    def check_model(self, trained: Any) -> None:
        """Called on every rank as training starts."""
        if is_torch_module(self.settings.spare_model) and is_torch_module(trained):
            separate(self.settings.spare_model, trained)
        if self.settings.load_best_at_end and any(
            hasattr(parameter, "ds_id")
            or getattr(parameter, "_fsdp_flattened", False)
            or type(parameter).__name__ == "FlatParameter"
            for parameter in trained.parameters()
        ):
            raise CkavgError(
                "unsupported", "load_best_at_end= cannot load into ZeRO-3's or FSDP1's shards"
            )

    def begin(
        self, pins_parent: Path, run: str, resumed_from: str | None, epoch: int, step: int
    ) -> None:
        """Called as training starts or resumes. The trainer saves to `run`."""
        self._wait()  # An earlier training in this process may have left work.
        size = self.settings.window or 1
        self._window_or_none = Window(pins_parent.absolute(), self.settings.save_dir, size)
        resumed_from = resumed_from and absolute(resumed_from)
        self._newest_step = None
        if self._window.begin(absolute(run), resumed_from, step):
            # A kill may have come before some of the averages.
            self._newest_step = step
            self._not_started.append(functools.partial(self._catch_up, step))
        elif step > 0 and resumed_from and exists(resumed_from):
            self.add(resumed_from, epoch, step)

    def before_changing(self, checkpoint: str) -> None:
        """Waits until the trainer may delete or overwrite a checkpoint that is not yet pinned."""
        place = absolute(checkpoint)
        wait([item.staging for item in self._arriving if item.checkpoint == place])
        self._pin_arrivals()

    def before_saving(self, checkpoint: str, step: int) -> None:
        """A trainer may write into an existing file, which would change a pin that links to it."""
        self.before_changing(checkpoint)
        path = Path(checkpoint)
        if path.exists() and any(pin.shares_files_with(path) for pin in self._pins()):
            self._wait()
            for pin in self._pins():
                if pin.step < step and pin.shares_files_with(path):
                    pin.detach()

    def add(
        self, checkpoint: str, epoch: int, step: int, written: Future[Any] | None = None
    ) -> None:
        """Pins a checkpoint that is saved, or will be once `written` is done.

        The checkpoint's average starts at the next `poll`.
        """
        checkpoint = absolute(checkpoint)
        if self._newest_step is not None and step < self._newest_step:
            # Training has gone back without starting again, as a tuner of learning rates does.
            self._wait()
            self._window.go_back_to(step - 1)
        folder, is_copy = self._window.folder, step == self._newest_step
        self._newest_step = step

        def stage() -> tuple[Path | None, Fingerprint]:
            if written is not None:
                written.result()
            staged = None if is_copy else folder.stage(checkpoint, step)
            return staged, fingerprint(str(staged or checkpoint))

        staging = background("staging").submit(stage)
        self._arriving.append(_Arrival(checkpoint, epoch, step, staging))
        if written is None and not is_url(checkpoint):
            wait([staging])
        self._pin_arrivals()

    def _pin_arrivals(self) -> None:
        while self._arriving and self._arriving[0].staging.done():
            item = self._arriving.popleft()
            try:
                staged, found = item.staging.result()
                if staged is None:
                    self._window.add_copy(item.checkpoint, item.step, found)
                    continue
                pin = self._window.add(staged, item.checkpoint, item.epoch, item.step, found)
            except OSError as error:
                self._fail(f"the checkpoint of step {item.step} is left out of the averages", error)
                continue
            if _will_be_overwritten(item.checkpoint) and not is_url(item.checkpoint):
                self._not_started.append(functools.partial(self._detach, pin))
            self._not_started.append(functools.partial(self._catch_up, item.step))

    def start(self) -> None:
        """Hands the work that is due to the worker, which Python waits for before it exits."""
        self._pin_arrivals()
        while self._not_started:
            self._started.append(background("averaging").submit(self._not_started.pop(0)))

    def poll(self) -> list[SavedAverage]:
        """Starts the work that is due, and returns the averages saved since the last call."""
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

    def best(self) -> str | None:
        """The path of the best average of this training, the steps before any resume included."""
        if self._window.untold() or not (self.settings.score and self._newest_step):
            return None  # The ring may still hold the averages of another training.
        folder = inspect(self.settings.save_dir)
        averages = folder.averages if isinstance(folder, RunInfo) else []
        sign = 1 if self.settings.is_higher_better else -1
        scores = {
            item.path: sign * item.score
            for item in reversed(averages)
            if item.status == "current" and item.score is not None
        }
        return max(scores, key=scores.__getitem__, default=None)

    def load(self, model: Any, average: str | None) -> None:
        """Loads what `best` returned into the trained model. Called on every rank."""
        if average is None:
            warnings.warn("ckavg: no average has a score, so none is loaded", stacklevel=2)
        else:
            load_output_into(model, average, self.settings.options)

    def _pins(self) -> list[Pin]:
        return self._window.folder.pins()

    def _wait(self) -> None:
        wait([item.staging for item in self._arriving])
        self.start()
        wait(self._started)

    def _fail(self, consequence: str, error: Exception) -> None:
        """Warns, since a missing average is not worth a month of training. Raises under strict."""
        if self.settings.options.get("strict"):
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
        """Saves the averages up to `step`. A failed one is tried again, until a later one works."""
        pins = [pin for pin in self._pins() if pin.step <= step]
        size, saved = self.settings.window or 1, []
        for index, pin in enumerate(pins):
            if not pin.is_pending():
                continue
            try:
                result = self._average(pins[: index + 1][-size:])
            except CkavgError as error:
                self._fail(f"there is no average for step {pin.step}", error)
                continue
            saved.append(self._with_scores(SavedAverage(pin.step, result), pin))
            for settled in pins[: index + 1]:
                settled.set_pending(False)
        try:
            for pin in pins[:-size]:
                pin.remove()
        except OSError as error:
            self._fail("a checkpoint that has left the window still takes up space", error)
        return saved

    def _average(self, window: list[Pin]) -> Result:
        """The ring remembers the window, and needs all of it named only when training has begun."""
        resumed_from = self._window.untold()
        options = self.settings.options.copy()
        options["resumed_from"] = resumed_from
        run_ring = functools.partial(
            ring,
            [pin.path for pin in (window if resumed_from else window[-1:])],
            save_dir=self.settings.save_dir,
            window=self.settings.window,
            epoch=window[-1].epoch,
            offset=window[-1].step,
            **options,
        )
        result = _patiently(run_ring)
        if resumed_from:
            self._window.mark_told()
        return result

    def _with_scores(self, average: SavedAverage, pin: Pin) -> SavedAverage:
        if self.settings.score is None:
            return average
        try:
            score = self._score_of(average.result.output, is_average=True)
            baseline = self._score_of(str(pin.path), is_average=False)
            gain = score - baseline if self.settings.is_higher_better else baseline - score
            average = replace(average, score=score, baseline=baseline, gain=gain)
        except Exception as error:
            self._fail(f"the average for step {pin.step} is saved, but has no score", error)
        try:
            self._record_score(pin, average.score)
        except CkavgError as error:
            self._fail(f"the score of the average for step {pin.step} is not recorded", error)
        return average

    def _score_of(self, path: str, is_average: bool) -> float:
        scorer, model, options = (
            self.settings.score,
            self.settings.spare_model,
            self.settings.options,
        )
        assert scorer is not None
        if model is None:
            return float(scorer(path))
        if is_average:
            load_output_into(model, path, options)
        else:
            average_into(model, path, key=options.get("key"), base=options.get("base"))
        return float(scorer(model))

    def _record_score(self, pin: Pin, score: float | None) -> None:
        flags = {
            "save_dir": self.settings.save_dir,
            "epoch": pin.epoch,
            "offset": pin.step,
            "score": repr(score if score is not None and math.isfinite(score) else None),
            "maximize" if self.settings.is_higher_better else "minimize": True,
            "allow": self.settings.options.get("allow") or None,
            **self.settings.retention,
        }
        for item in call("ring", option_words("ring", flags))["diagnostics"]:
            if item["severity"] == "warning":
                warnings.warn(f"ckavg: {item['message']}", stacklevel=2)


def _patiently(run_ring: Callable[[], Result]) -> Result:
    """When the trainer deletes its name for a file that is being read, the file's status changes,
    and the command stops in case the bytes have changed too. So the command is run again."""
    for _ in range(3):
        try:
            return run_ring()
        except CkavgError as error:
            if error.kind != "io" or error.cause is not None:
                raise
    return run_ring()
