"""Runs many draws, and keeps count of their outcomes."""

import contextlib
import os
import shutil
from collections import Counter

from draws import draw_for
from routes import Execution


class Campaign:
    def __init__(self, cache, folder):
        self._cache, self._folder = cache, folder
        self.outcomes = Counter()  # How many draws were "compared", "refused" and "wrong".
        self.failures = []  # A report for each wrong draw.

    def run(self, draw):
        """Returns the draw's outcome. The files of a wrong draw stay, for inspection."""
        if draw.get("--base"):
            draw.base = self._cache.base(draw.family, draw.variant)
        execution = Execution(draw, self._cache.runs(draw.family, draw.variant))
        folder = self._folder / f"seed-{draw.seed}"
        folder.mkdir()
        try:
            with _working_in(folder):
                outcome = execution.run()
            shutil.rmtree(folder)
        except Exception as error:  # A damaged output makes its reader raise anything.
            outcome = "wrong"
            self.failures.append(_report(draw, execution, error, folder))
        self.outcomes[outcome] += 1
        return outcome

    def run_seeds(self, seeds):
        for seed in seeds:
            self.run(draw_for(seed))


@contextlib.contextmanager
def _working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _report(draw, execution, error, folder):
    return "\n    ".join(
        [
            f"seed {draw.seed} ({draw.route}, {draw.family.name}): {type(error).__name__}: {error}",
            f"cd {folder}",
            *execution.commands,
            f"To repeat: CKAVG_SEED={draw.seed} python -m pytest tests/differential",
        ]
    )
