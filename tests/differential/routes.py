"""Runs one draw through its ckavg commands, in the current folder, and checks every output.

This file holds the part of the reference model that says which checkpoints each command
averages, and which of them is the donor.
"""

import contextlib
import itertools
import json
import random
import shlex
import shutil
import subprocess
import threading
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from ckavg._command import start
from ckavg._stream import WeightStream, parse_safetensors
from command import CKAVG, snapshot
from comparison import compare
from containers import ADAPTER_FILE, FOLDERS
from reference import (
    averaged_keys,
    check_options,
    check_output,
    expected_output,
    is_weights_only,
    output_container,
)
from reference_weights import running_weights, scheme_of, weights_for
from refusals import Causes, Refusal

COMMON_OPTIONS = ["--json", "--quiet", "--no-fsync"]
SECONDS_FOR_A_COMMAND = 300
OBSTACLE = b"Notes that ckavg did not write."


class RefusedAsPredicted(Exception):
    """Ends a draw whose command was refused for a cause that the reference model gave."""


class Execution:
    """One draw at work. A wrong result raises an AssertionError."""

    def __init__(self, draw, runs):
        self.draw, self.runs = draw, runs
        self.output = draw.get("--output", "out")
        self.commands = []  # Those run so far, for the report of a failure.
        self.expected = None  # What the last output that was compared had to hold.

    def run(self):
        """Returns "compared" or "refused"."""
        routes = {
            "average": self._average,
            "ring": self._ring,
            "watch": self._watch,
            "search": self._search,
        }
        try:
            routes[self.draw.command]()
        except RefusedAsPredicted:
            return "refused"
        return "compared"

    def _ckavg(self, command, *words, score=None):
        """Returns the JSON result or error. `score` answers the questions of `search --ask`."""
        words = [CKAVG, command, *map(str, words), *COMMON_OPTIONS]
        self.commands.append(shlex.join(words))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(words, text=True, **pipes) as process, _deadline(process):
            printed = ""
            for line in process.stdout:
                if score and line.startswith('{"candidate"'):
                    print(score(json.loads(line)["candidate"]), file=process.stdin, flush=True)
                else:
                    printed += line
            status = process.wait()
        assert status >= 0, f"ckavg died of signal {-status}"
        result = json.loads(printed)
        kind = result.get("error", {}).get("kind")
        assert status == {None: 0, "usage": 2}.get(kind, 1), f"the exit status is {status}"
        return result

    def _settle(self, result, causes=()):
        """Returns if the command rightly succeeded, and ends the draw if it was rightly refused."""
        error = result.get("error")
        if not causes:
            assert not error, f"unpredicted refusal: {error}"
            return
        assert error, f"ckavg did not refuse. The model expects {causes[0]}"
        assert any(c.explains(error) for c in causes), f"{error} has none of the causes {causes}"
        raise RefusedAsPredicted

    def _predict(self, causes, inputs, donor=0, weights=None, is_candidate=False):
        """The expected output, or None after adding to `causes`. `donor` indexes `inputs`."""
        try:
            check_options(self.draw)
        except Refusal as refused:
            causes.extend(refused.causes)
            if any("usage" in cause.kinds for cause in refused.causes):
                # ckavg may find a clash only after it has found a fault in the inputs.
                weights = [Fraction(1, len(inputs))] * len(inputs)
        weights = weights or causes.attempt(weights_for, self.draw, inputs)
        donor = 0 if self.draw.base else donor
        order = [donor, *(index for index in range(len(inputs)) if index != donor)]
        inputs = [inputs[index] for index in order]
        if weights is None:
            causes.attempt(check_output, self.draw, inputs[0])
            return None
        weights = [weights[index] for index in order]
        return causes.attempt(expected_output, self.draw, inputs, weights, is_candidate)

    def _compare(self, expected, path, *results):
        self.expected = expected
        diagnostics = [each for result in results for each in result["diagnostics"]]
        return compare(self.draw, expected, path, diagnostics)

    def _chosen_inputs(self):
        """The words that name the inputs, and the checkpoints that those words choose."""
        draw = self.draw
        if draw.listed:
            inputs = [self.runs[run][index] for run, index in draw.listed]
            if draw.lists_adapter_files:
                inputs = [_adapter_file(each) for each in inputs]
            return [each.path for each in inputs], inputs
        runs = list(self.runs.values()) if draw.get("--per-run") else [self.runs["a"]]
        words = [*(run[0].path.parent for run in runs), f"--last={draw.last}"]
        if scheme_of(draw) == "interval" and draw.command == "average":
            # The interval starts at the checkpoint K before the newest, which must exist.
            back = min(draw.last, len(runs[0]) - 1)
            return [*words[:-1], f"--last={back}"], [runs[0][-1], runs[0][-1 - back]]
        newest = [run[::-1][: draw.last] for run in runs]
        # In an average the runs take turns, which DARE's choices depend on.
        groups = zip(*newest) if draw.command == "average" and draw.get("--method") else newest
        return words, [each for group in groups for each in group]

    def _place_obstacle(self, causes, donor):
        """Puts a stranger's file or folder at the output. Only a folder needs --overwrite."""
        if not self.draw.has_obstacle:
            return
        container = output_container(self.draw, donor)
        _write_obstacle(Path(self.output), container)
        if container in FOLDERS and not self.draw.get("--overwrite"):
            causes.add("usage io", "--overwrite")

    def _settle_untouched(self, result, causes, before):
        if "error" in result:
            assert snapshot(self.output) == before, "a refused command changed the output"
        self._settle(result, causes)

    def _average(self):
        draw, causes = self.draw, Causes()
        chosen, inputs = self._chosen_inputs()
        donor = len(inputs) - 1 if draw.get("--metadata-from") == "last" else 0
        expected = self._predict(causes, inputs, donor)
        self._place_obstacle(causes, inputs[donor])
        before = snapshot(self.output)

        source, options = chosen, [*draw.arguments(), "-o", self.output]
        if draw.get("--inputs-from"):
            plan = self._ckavg("average", *chosen, *options, "--dry-run")
            # Only the parts can know that the output cannot be divided.
            if "error" in plan or not draw.parts:
                self._settle_untouched(plan, causes, before)
            Path(draw.get("--inputs-from")).write_text(json.dumps(plan))
            source = ["--inputs-from", draw.get("--inputs-from")]

        results = []
        shares = [[f"--part={index}/{draw.parts}"] for index in reversed(range(draw.parts))]
        for share in shares or [[]]:
            results.append(self._ckavg("average", *source, *options, *share))
            self._settle_untouched(results[-1], causes, before)
        if draw.parts:
            results.append(self._ckavg("commit", "-o", self.output))
            self._settle(results[-1])
        self._compare(expected, self.output, *results)
        assert not _holds_obstacle(self.output), "--overwrite left a file behind"
        if draw.parts or draw.get("--inputs-from"):
            again = Path("again", self.output)
            self._settle(self._ckavg("average", *chosen, *draw.arguments(), "-o", again))
            assert snapshot(again) == snapshot(self.output), "one plain command gives other bytes"
        elif self.output.endswith(".safetensors"):
            self._compare_sent_weights([*chosen, *draw.arguments()])

    def _compare_sent_weights(self, words):
        """--send-weights must print the very tensors that the file has."""
        with start("average", [*map(str, words), "--send-weights"]) as conversation:
            stream, sent = WeightStream(conversation), {}
            for info in stream.tensors:
                sent[info.name] = sent.get(info.tied_to) or bytearray(info.bytes)
                stream.read_into(memoryview(b"" if info.tied_to else sent[info.name]))
            stream.finish()
        written = parse_safetensors(bytearray(Path(self.output).read_bytes()))
        assert sent == {info.name: data for info, data in written}, "--send-weights differs"

    def _ring_options(self):
        draw = self.draw
        size = f"--running={draw.running}" if draw.running else f"--window={draw.last}"
        return ["--save-dir=averages", size, *draw.arguments()]

    def _predict_ring(self, causes, seen, previous):
        """`seen` are the checkpoints so far, and `previous` is the last average."""
        if not self.draw.running:
            return self._predict(causes, seen[::-1][: self.draw.last])
        weights = running_weights(self.draw, len(seen))
        return self._predict(causes, [seen[-1], previous][: len(weights)], weights=weights)

    def _as_input(self, found, donor):
        """A running average that has been checked, as the input of the next one."""
        sets = found.sets
        if is_weights_only(self.draw):
            (tensors,) = sets.values()
            keys = averaged_keys(self.draw, donor)
            sets = {key: _under(key, tensors) if len(keys) > 1 else tensors for key in keys}
        return replace(found, sets=sets, detected_keys=donor.detected_keys)

    def _ring(self):
        checkpoints, options, previous = self.runs["a"], self._ring_options(), None
        if self.draw.get("--prune-inputs"):
            shutil.copytree(checkpoints[0].path.parent, "run")
            checkpoints = [replace(each, path=Path("run", each.path.name)) for each in checkpoints]
            options.append("--max-checkpoints-kept=1")
        for count, newest in enumerate(checkpoints, 1):
            causes = Causes()
            expected = self._predict_ring(causes, checkpoints[:count], previous)
            position = ["--epoch=1", f"--offset={newest.step}"]
            result = self._ckavg("ring", newest.path, *position, *options)
            self._settle(result, causes)
            previous = self._as_input(self._compare(expected, result["output"], result), newest)
            if self.draw.has_obstacle and count == len(checkpoints) - 1:
                steps = f"_{newest.step}", f"_{checkpoints[-1].step}"
                _write_obstacle(Path(result["output"].replace(*steps)), expected.container)
        # The ring sets aside what is in an average's way, unless --overwrite lets it go.
        is_set_aside = self.draw.has_obstacle and not self.draw.get("--overwrite")
        assert _holds_obstacle("averages") == is_set_aside, "the ring mishandled a stranger's file"

    def _watch(self):
        """One `watch` catches up with the whole run, and must make each average that it can."""
        checkpoints, previous = self.runs["a"], None
        timing = ["--idle-exit=0", "--poll=0.001"]
        result = self._ckavg("watch", checkpoints[0].path.parent, *timing, *self._ring_options())
        sets = [tensors for each in checkpoints for tensors in each.sets.values()]
        if not any(each.is_floating_point() for tensors in sets for each in tensors.values()):
            causes = Causes()
            causes.attempt(check_options, self.draw)
            self._settle(result, causes)
            assert result["averages"] == [], "watch averaged what it should take for data"
            assert "no-average" in {each["code"] for each in result["diagnostics"]}
            return
        # After a failure the result names no averages, so they are found by their steps.
        written = {
            int(path.name.split(".")[0].rsplit("_", 1)[1]): path
            for path in Path("averages").glob("averaged_checkpoint*")
        }
        for count, newest in enumerate(checkpoints, 1):
            causes = Causes()
            expected = self._predict_ring(causes, checkpoints[:count], previous)
            if causes or newest.step not in written:
                self._settle(result, causes)
            assert newest.step in written, f"there is no average for step {newest.step}"
            if "error" in result:
                found = compare(self.draw, expected, written[newest.step])
            else:
                found = self._compare(expected, written[newest.step], result, *result["averages"])
            previous = self._as_input(found, newest)
        self._settle(result)

    def _search(self):
        """Answers each candidate with a random score, then checks the candidates and the winner."""
        draw, causes = self.draw, Causes()
        strategy = draw.route.split()[0]
        chosen, inputs = self._chosen_inputs()
        if strategy == "mix":  # B is the donor. Of a selection from one run, B is the newer.
            inputs = inputs[::-1] if draw.listed or draw.get("--per-run") else inputs
        self._place_obstacle(causes, inputs[0])
        before = snapshot(self.output)
        rng, scores = random.Random(draw.seed), []

        def score(candidate):
            copy = shutil.copytree if Path(candidate).is_dir() else shutil.copyfile
            copy(candidate, f"candidate-{len(scores)}")
            scores.append(rng.random() + 0.2 * len(scores))  # Later candidates have more inputs.
            return scores[-1]

        words = [*chosen, *draw.arguments(), "-o", self.output, f"--strategy={strategy}"]
        words += ["--maximize", "--ask", "--scores="]
        if strategy == "mix":
            words += ["--max-evals=6", f"--range={rng.choice(['0,1', '0,1', '-0.5,1.5'])}"]
        result = self._ckavg("search", *words, score=score)
        if "error" in result:
            for members in [inputs, *_possible_candidates(strategy, inputs)]:
                self._predict(causes, members)
            self._settle_untouched(result, causes, before)

        trials = result["trials"]
        assert [trial["score"] for trial in trials] == scores
        by_path = {str(each.path): each for each in inputs}
        candidates = [[by_path[path] for path in trial["inputs"]] for trial in trials]
        _check_candidates(draw, strategy, inputs, candidates, scores)

        def predict(index, is_candidate):
            share = Fraction(str(trials[index].get("mix") or 0))
            weights = [share, 1 - share] if strategy == "mix" else None
            expected = self._predict(causes, candidates[index], 0, weights, is_candidate)
            self._settle(result, causes)
            return expected

        sampled = rng.randrange(len(trials))
        compare(draw, predict(sampled, True), f"candidate-{sampled}")
        winner = predict(scores.index(max(scores)), False)
        self._compare(winner, self.output, result)
        remake = [word for word in result["command"][2:] if not word.startswith("--output=")]
        self._settle(self._ckavg("average", *remake, "-o", Path("again", self.output)))
        compare(draw, winner, Path("again", self.output))


@contextlib.contextmanager
def _deadline(process):
    """Kills a command that hangs, and one that is still waiting when its draw fails."""
    timer = threading.Timer(SECONDS_FOR_A_COMMAND, process.kill)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        process.kill()


def _write_obstacle(path, container):
    if container in FOLDERS:
        path.mkdir()
        path /= "notes.txt"
    path.write_bytes(OBSTACLE)


def _holds_obstacle(folder):
    return any(path.is_file() and path.read_bytes() == OBSTACLE for path in Path(folder).rglob("*"))


def _under(key, tensors):
    prefix = key + "."
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}


def _adapter_file(checkpoint):
    if checkpoint.container != "peft":
        return checkpoint
    file = {"path": checkpoint.path / ADAPTER_FILE, "container": "safetensors"}
    return replace(checkpoint, **file, optimizer=None, scalars={}, step=None)


def _possible_candidates(strategy, inputs):
    """Enough of the candidates, each with its donor first, to meet every cause of refusal."""
    if strategy == "mix":
        return [inputs]
    if strategy == "window":
        # Several runs take turns: the newest of each, then the second newest of each.
        runs = [list(run) for _, run in itertools.groupby(inputs, lambda each: each.run)]
        newest_first = [each for turn in zip(*runs) for each in turn]
        return [newest_first[:count] for count in range(1, len(inputs) + 1)]
    return [[each] for each in inputs] + [list(p) for p in itertools.permutations(inputs, 2)]


def _check_candidates(draw, strategy, inputs, candidates, scores):
    """Checks that the search tried the candidates that docs/search.md gives for its strategy."""

    def names(members):
        return [str(each.path) for each in members]

    tried = [names(members) for members in candidates]
    if strategy == "mix":
        wanted = [names(inputs)] * len(tried)
    elif strategy == "window":
        wanted = [names(members) for members in _possible_candidates(strategy, inputs)]
    else:
        wanted = tried[: len(inputs)]
        assert sorted(wanted) == sorted([name] for name in names(inputs))
        ranked = sorted(zip(scores, wanted), reverse=True)
        best, soup = ranked[0]
        for (_, addition), score in zip(ranked[1:], scores[len(inputs) :]):
            wanted.append(soup + addition)
            if score >= best:
                best, soup = score, soup + addition
        assert len(wanted) == 2 * len(inputs) - 1
    assert tried == wanted, f"the search tried {tried}, not {wanted}"
