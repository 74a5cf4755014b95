"""Random histories of two writers of one folder, with stalls, lost answers, lapsed locks and kills.

The writers are real processes. The stand-in decides what befalls each of their requests, and checks
the bucket after each one. CKAVG_HISTORIES sets how many histories are played.
"""

import os
import random
import subprocess
import threading
from collections import Counter

import pytest

from buckets import each_stand_in
from command import CKAVG, ckavg, wait_until
from replacing import ADDED, output_of, staged_in, write_model

LOCK = "out/.ckavg-publishing"
MODELS = {"one": (1, 1), "two": (2, 2), "three": (3, 2)}  # The value and the number of shards.
SHARES = 2  # For each stand-in, so that several workers can play.
HISTORIES = int(os.environ.get("CKAVG_HISTORIES", 500)) // (2 * SHARES)


class Writer:
    def __init__(self, name, model):
        self.name, self.model = name, model
        self.process, self.requests = None, 0
        self.is_stalled = self.holds_back_all = self.was_stalled = False

    def has_ended(self):
        return self.process is not None and self.process.poll() is not None


class History:
    def __init__(self, bucket, outputs, seed):
        self.bucket, self.outputs, self.chance = bucket, outputs, random.Random(seed)
        self.changed, self.log, self.faults = threading.Condition(), [f"seed {seed}"], []
        # A writer may write the very bytes of the old output, or of the other writer.
        models = list(outputs)
        self.old = self.chance.choice([None, *models])
        self.writers = {name: Writer(name, self.chance.choice(models)) for name in ("a", "b")}
        self.second_starts_at = self.chance.choice([1, self.chance.randint(1, 60)])
        self.rate = self.chance.choice([0.03, 0.06, 0.12])
        self.last_holder, self.events = None, Counter()
        self.acceptable = {self.old, *(writer.model for writer in self.writers.values())}

    def start(self, writer):
        if writer.process is None:
            writer.process = subprocess.Popen(
                [CKAVG, writer.model, "-q", "-o", self.bucket.url("out")],
                env={**os.environ, **self.bucket.settings_of(writer.name)},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )

    def other(self, writer):
        return self.writers["b" if writer.name == "a" else "a"]

    def wait_for(self, condition):
        while not condition():
            self.changed.wait(0.01)  # Nothing notifies of a process's end.

    def stall(self, writer):
        """Lasts until the other writer has got somewhere. The stalled writer's lock lapses."""
        other = self.other(writer)
        self.start(other)
        until = other.requests + self.chance.choice([self.chance.randint(1, 50), 1000])
        writer.is_stalled = writer.was_stalled = writer.holds_back_all = True
        self.bucket.clock_ahead += 100
        self.wait_for(lambda: other.has_ended() or other.is_stalled or other.requests >= until)
        writer.is_stalled = writer.holds_back_all = False
        self.changed.notify_all()

    def may_be_killed(self, writer):
        """The manual has one exception: a killed writer's late file, of a name all its own."""
        names = [set(self.outputs[each.model]) for each in (writer, self.other(writer))]
        return not writer.was_stalled or names[0] == names[1]

    def draw_event(self, writer, request):
        if self.chance.random() >= self.rate * (1 if request.is_write else 0.3):
            return None
        events = ["lost answer", "refusal", "503", "late request", "late request", "late answer"]
        if self.may_be_killed(writer):
            events += ["kill before", "kill after"]
        return self.chance.choice(events)

    def intercept(self, request, serve):
        writer = self.writers[request.caller]
        with self.changed:
            self.wait_for(lambda: not writer.holds_back_all)
            writer.requests += 1
            if writer.requests >= self.second_starts_at:
                self.start(self.other(writer))
            event = None if writer.has_ended() else self.draw_event(writer, request)
            self.events[event] += 1
            if event in ("kill before", "kill after"):
                writer.process.kill()
            if event == "late request":
                self.stall(writer)
            if event in ("kill before", "refusal", "503"):
                self.log.append(f"{writer.name}: {request}: {event}")
                return (400 if event == "refusal" else 503), {}, b""
            answer = serve(request)
            self.log.append(f"{writer.name}: {request}: {answer[0]} {event or ''}")
            if request.is_write and answer[0] < 300:
                if request.key == LOCK and request.method != "DELETE":
                    self.last_holder = writer
                self.check_nothing_is_lost()
            if event == "late answer":
                self.stall(writer)
            return None if event == "lost answer" else answer

    def whole_outputs(self):
        folders = [output_of(self.bucket), *staged_in(self.bucket).values()]
        return {
            model
            for model, files in self.outputs.items()
            if any(files.items() <= folder.items() for folder in folders)
        }

    def check_nothing_is_lost(self):
        has_succeeded = any(w.process and w.process.poll() == 0 for w in self.writers.values())
        if (self.old or has_succeeded) and not self.whole_outputs() & self.acceptable:
            self.faults.append(f"no output is whole after request {len(self.log) - 1}")

    def play(self, starts):
        self.bucket.restore(starts[self.old])
        added = ADDED if self.old else {}
        self.bucket.intercept = self.intercept
        with self.changed:
            self.start(self.writers["a"])
        for writer in self.writers.values():
            with self.changed:
                self.start(writer)
            said = writer.process.communicate(timeout=120)[1]
            self.log.append(f"{writer.name} ends with {writer.process.returncode}: {said}")
        wait_until(lambda: not self.bucket.server.connected)
        self.bucket.intercept = None
        story = "\n".join(self.log)
        assert not self.faults, story

        found = output_of(self.bucket)
        assert {name: found.pop(name, None) for name in added} == added, story
        assert any(found.items() <= files.items() for files in self.outputs.values()), story
        winners = [w for w in self.writers.values() if w.process.returncode == 0]
        if winners:
            # Only the other writer may have replaced a reported success, or begun to.
            assert self.whole_outputs() & {w.model for w in self.writers.values()}, story
        if self.last_holder in winners:
            assert found == self.outputs[self.last_holder.model], story
        self.events["takeover"] += "taken over" in story
        self.events["success"] += bool(winners)

        again = self.writers["a"].model
        done = subprocess.run(
            [CKAVG, again, "-q", "-o", self.bucket.url("out")], capture_output=True
        )
        assert done.returncode == 0, f"{story}\n{done.stderr}"
        assert self.bucket.files("out") == {**self.outputs[again], **added}, story


@pytest.mark.heavy
@each_stand_in
@pytest.mark.parametrize("share", range(SHARES))
def test_no_success_is_damaged_and_no_history_loses_both_outputs(bucket, share):
    outputs = {name: write_model(name, *how) for name, how in MODELS.items()}
    starts = {None: {}}
    for name in outputs:
        bucket.restore({})
        ckavg(name, "-o", bucket.url("out"))
        for added, data in ADDED.items():
            bucket.put(f"out/{added}", data)
        starts[name] = dict(bucket.objects)
    events = Counter()
    for number in range(HISTORIES):
        history = History(bucket, outputs, f"{bucket.scheme}-{share}-{number}")
        history.play(starts)
        bucket.requests.clear()
        events += history.events
    print(dict(events))
    assert len(events) == 10 or HISTORIES < 50, events
