"""Plays random histories of saves, kills, resumes and restarts through the callbacks' shared class.

Checkpoint number n differs from a common base only in element n, so an average shows its inputs.
The model below is written from docs/callbacks.md.
"""

import itertools
import os
import random
import shutil
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
from safetensors.numpy import load_file, save_file

import ckavg
from ckavg.callbacks._averager import Averager
from ckavg.callbacks._settings import Settings
from command import refused, run

HISTORIES = 300
EVENTS = 12
BASE = numpy.full(64, 8, "float32")


@dataclass(frozen=True)
class Save:
    number: int
    step: int
    parent: "Save | None"

    def ancestry(self):
        return [*(self.parent.ancestry() if self.parent else []), self]


def write(path, number, is_folder=False):
    """Writes in place, as a trainer may, and so through any hard link."""
    if is_folder:
        path.mkdir(exist_ok=True)
        path /= "model.safetensors"
    save_file({"w": BASE + (numpy.arange(64) == number).astype("float32")}, "written")
    path.write_bytes(Path("written").read_bytes())


def inputs_of(average):
    path = Path(average)
    shares = load_file(path / "model.safetensors" if path.is_dir() else path)["w"] - BASE
    numbers = numpy.flatnonzero(shares > 1e-3)
    assert shares[numbers] == pytest.approx(1 / len(numbers), abs=1e-4)
    return numbers.tolist()


def averager(window=None, score=None, keep="newest", load_best_at_end=False, **options):
    options = {"fsync": False, **options}
    folder = os.path.abspath("averages")
    return Averager(Settings(folder, window, score, None, keep, load_best_at_end, options))


class Training:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.window = rng.choice([1, 2, 3, 3, 4, None])
        self.are_folders = rng.random() < 0.3
        self.has_one_name = not self.are_folders and rng.random() < 0.15
        self.saves_last = not self.are_folders and rng.random() < 0.3
        self.is_async = rng.random() < 0.3
        self.rotation = rng.choice([1, 2, None, None])
        self.numbers = itertools.count()
        self.on_disk = {}  # Each checkpoint's path, oldest first, with the Save that it holds.
        self.known = []  # The ancestors of the weights that the callback can know of.
        self.pinned = []
        self.expected = {}  # The inputs of each average that is due, by its step.
        self.compared = 0
        Path("run").mkdir()
        self.start(None)

    def start(self, path):
        self.head = head = self.on_disk.get(path)
        is_continuation = (
            head and self.known and head.parent == self.known[-1] and head is self.unrecorded
        )
        if head in self.known:
            self.known = self.known[: self.known.index(head) + 1]
        elif not is_continuation:
            self.known = []
        size = self.window or 1
        kept = {*self.pinned, *self.on_disk.values()}
        self.pinned = [save for save in self.known[-size:] if save in kept]
        self.expected = {
            s.step: self.expected[s.step] for s in self.known if s.step in self.expected
        }
        self.unrecorded = None
        if head and head not in self.known:
            self.expect(head)
        time.sleep(0.01)  # File times are only as fine as the kernel's tick.
        self.averager = averager(self.window, running=None if self.window else "mean")
        step = head.step if head else 0
        self.averager.begin(Path("run"), "run", path and str(path), step // 4, step)

    def expect(self, save):
        self.known.append(save)
        self.pinned = [*self.pinned, save][-(self.window or 1) :]
        self.expected[save.step] = list(self.pinned if self.window else self.known)

    def save(self, is_killed=False):
        step = (self.head.step if self.head else 0) + self.rng.randint(1, 3)
        self.head = save = Save(next(self.numbers), step, self.head)
        suffix = "" if self.are_folders else ".safetensors"
        own = Path("run", ("model" if self.has_one_name else f"step-{step}") + suffix)
        for path in [own, *([Path("run/last.safetensors")] if self.saves_last else [])]:
            self.averager.before_saving(str(path), step)
            self.on_disk.pop(path, None)
            self.on_disk[path] = save
            if is_killed:
                self.check()
                time.sleep(0.01)
                write(path, save.number, self.are_folders)
                self.unrecorded = save
                return
            with ThreadPoolExecutor(1) as saver:
                written = saver.submit(write, path, save.number, self.are_folders)
                if not self.is_async:
                    written = written.result()
                self.averager.add(str(path), step // 4, step, written)
        self.expect(save)
        numbered = [path for path in self.on_disk if "step" in path.name]
        for path in numbered[: -self.rotation] if self.rotation else []:
            self.averager.before_changing(str(path))
            shutil.rmtree(path) if self.are_folders else path.unlink()
            del self.on_disk[path]

    def check(self):
        for average in self.averager.finish():
            expected = self.expected.pop(average.step)
            assert set(expected) <= set(expected[-1].ancestry())
            assert inputs_of(average.result.output) == [save.number for save in expected]
            self.compared += 1
        assert self.expected == {}

    def play(self):
        for _ in range(EVENTS):
            event = self.rng.choices(["save", "stop", "kill", "kill early"], [12, 3, 1, 1])[0]
            if event == "save":
                self.save()
                continue
            if event == "kill":  # The checkpoint is pinned, and its average is not yet started.
                self.check()
                self.save()
                for path in self.on_disk:
                    self.averager.before_changing(str(path))
                self.averager._not_started.clear()
            elif event == "kill early":
                self.save(is_killed=True)
            else:
                self.check()
            paths = list(self.on_disk)
            self.start(self.rng.choice([None, *paths, *paths[-1:] * 2]))
        self.check()


@pytest.mark.heavy
@pytest.mark.parametrize("first", range(0, HISTORIES, 50))
def test_every_average_has_the_right_inputs(first, tmp_path, monkeypatch):
    compared = 0
    for seed in range(first, first + 50):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        print("seed", seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training = Training(seed)
            training.play()
        assert not [w for w in caught if "there is no average for" in str(w.message)], seed
        compared += training.compared
    assert compared > 50 * EVENTS / 2


def train(callback, steps, resume=0):
    Path("run").mkdir(exist_ok=True)
    resumed_from = f"run/step-{resume}.safetensors" if resume else None
    callback.begin(Path("run"), "run", resumed_from, 0, resume)
    for step in steps:
        write(Path(f"run/step-{step}.safetensors"), step)
        callback.add(f"run/step-{step}.safetensors", 0, step)
    callback.finish()
    return callback


def kept():
    return {item.offset: item.score for item in ckavg.inspect("averages").averages}


SCORES = {1: 5.0, 2: 1.0, 3: 4.0, 4: float("nan"), 5: 2.0, 6: 9.0, 7: 3.0}


def score(path):
    return SCORES[inputs_of(path)[-1]]


def test_the_best_averages_are_kept_through_a_resume():
    options = {"score": score, "minimize": True, "keep": "best", "max_checkpoints_kept": 2}
    assert train(averager(2, **options), [1, 2, 3, 4]).best().endswith("0_2.safetensors")
    assert kept() == {2: 1, 3: 4}
    train(averager(2, **options), [5, 6], resume=4)
    assert kept() == {2: 1, 5: 2} and len(list(Path("averages").glob("averaged*"))) == 2
    assert (
        "averaged_checkpoint0_5.safetensors  0      5       2" in run("inspect", "averages").stdout
    )

    # The best of a training that was given up is not the best of this one.
    with pytest.warns(UserWarning, match="resumed"):
        resumed = train(averager(2, **options), [7], resume=1)
    assert resumed.best().endswith("0_7.safetensors") and kept() == {7: 3}


def test_the_best_stays_beside_the_newest_if_it_is_to_be_loaded():
    options = {"score": score, "maximize": True, "max_checkpoints_kept": 2}
    train(averager(1, load_best_at_end=True, **options), [1, 2, 3, 5])
    assert kept() == {1: 5, 3: 4, 5: 2}


def test_an_average_that_was_changed_is_not_deleted_for_its_score():
    options = {"score": score, "minimize": True, "keep": "best", "max_checkpoints_kept": 1}
    train(averager(1, **options), [1])
    write(Path("averages/averaged_checkpoint0_1.safetensors"), 9)
    with pytest.warns(UserWarning, match="has changed since"):
        train(averager(1, **options), [2], resume=1)
    assert list(kept()) == [1, 2]


def test_pins_that_have_no_history_carry_on():
    """Release 4b19b05 stored the pins alone."""
    train(averager(3), [1, 2, 3])
    next(Path("run/_ckavg").glob(".history-*")).unlink()
    assert inputs_of(train(averager(3), [4], resume=3).saved[-1].result.output) == [2, 3, 4]


def test_the_rings_own_options_are_checked():
    train(averager(1), [1])
    place = ["ring", "--save-dir", "averages", "--epoch", 0, "--offset"]
    assert "no average" in refused(*place, 2, "--score", 1, kind="usage")
    assert "finite" in refused(*place, 1, "--score", "inf", kind="usage")
    assert "--minimize" in refused(*place, 1, "--score", 1, "--keep-best", 1, kind="usage")
    averaging = [*place, 1, "run/step-1.safetensors", "--window", 1]
    assert "--score" in refused(*averaging, "--keep-best", 1, kind="usage")
    assert "3,500" in refused(*averaging, "--resumed-from", 7, kind="usage")
    assert ".ckpt" in refused(*averaging, "--suffix", "/../x", kind="usage")
