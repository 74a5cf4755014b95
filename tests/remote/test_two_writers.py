"""A writer stalls for so long that another takes its lock over, and then it goes on."""

import itertools
import subprocess
import threading
from pathlib import Path

import pytest

from buckets import each_stand_in
from checkpoints import fairseq_state, save
from command import CKAVG, ckavg, refused, run, wait_until
from contract import write_folder
from replacing import ADDED, at_request, output_of, restorer, write_model
from s3_stand_in import Habits, Refusal

LOCK = "out/.ckavg-publishing"


def average(name, scheme="s3"):
    return [name, "-q", "-o", f"{scheme}://bucket/out"]


@pytest.mark.heavy
@each_stand_in
@pytest.mark.parametrize("has_old_output", [True, False])
def test_a_writer_that_stalls_at_any_request_harms_nothing_of_its_successor(bucket, has_old_output):
    """The successor writes the old output's very bytes, and has no use for the other's shards."""
    outputs = {"old": write_model("old", 1, 1), "new": write_model("new", 2)}
    if has_old_output:
        ckavg(*average("old", bucket.scheme))
    added = ADDED if has_old_output else {}
    for name, data in added.items():
        bucket.put(f"out/{name}", data)
    restore, messages, stalled = restorer(bucket), set(), threading.Lock()

    def is_open_to_harm(request):
        if request.caller != "first":
            return False
        with stalled:  # All of the writer's threads stall, or one of them would renew the lock.
            pass
        # Between these a writer only reads, or writes keys of its own.
        is_own = ".ckavg-staging" in request.key or ".ckavg-pieces" in request.key
        return LOCK in bucket.objects and request.is_write and not is_own

    for number in itertools.count(1):
        restore()
        successors = []

        def stall(request, serve, successors=successors):
            with stalled:
                bucket.clock_ahead += 3600
                successors.append(run(*average("old", bucket.scheme)))
            return serve(request)

        came = at_request(bucket, number, stall, is_open_to_harm)
        first = run(*average("new", bucket.scheme), env=bucket.settings_of("first"))
        if not came.is_set():
            break
        assert successors[0].returncode == 0, (number, successors[0].stderr)
        # The first writer prevails only if it had not yet looked at the folder.
        winners = ["old", "new"] if first.returncode == 0 else ["old"]
        assert bucket.files("out") in [{**outputs[name], **added} for name in winners], number
        messages.add("taken over" in first.stderr)
    assert number > 5 and True in messages


@pytest.mark.parametrize(
    ("late", "lands_before"),
    [("model-00002-of-00002.safetensors", "ckavg.json"), ("config.json", "config.json")],
)
def test_the_successor_deals_with_the_late_file_of_a_killed_writer(s3, late, lands_before):
    old, _ = write_model("old", 1, 1), write_model("new", 2)
    held, is_killed = [], threading.Event()

    def writes(name):
        return lambda request: request.is_write and request.key == f"out/{name}"

    def hold(request, serve):
        held.append(request)
        is_killed.wait()

    def land(request, serve):
        held.append(serve(held[0])[0])
        return serve(request)

    at_request(s3, 1, hold, writes(late))
    with subprocess.Popen([CKAVG, *average("new")]) as first:
        wait_until(lambda: held)
        first.kill()
    is_killed.set()
    wait_until(lambda: not s3.server.connected)
    at_request(s3, 1, land, writes(lands_before))
    ckavg(*average("old"))
    assert held[1] == 200 and s3.files("out") == old


def test_a_lock_that_is_lost_during_a_read_stops_the_next_deletion(s3):
    """The server ignores the deletion's condition, so only the look at the lock protects."""
    s3.habits = Habits(conditional=("put", "complete"))
    old, _ = write_model("old", 1, 1), write_model("new", 2)
    ckavg(*average("old"))

    def stall(request, serve):
        answer = serve(request)
        s3.clock_ahead += 3600
        ckavg(*average("old"))
        return answer

    at_request(s3, 1, stall, lambda each: each.method == "HEAD" and each.key == "out/config.json")
    assert "taken over" in refused(*average("new"), kind="io")
    assert s3.files("out") == old


def test_a_lock_that_has_nearly_lapsed_is_renewed_with_another_etag(s3):
    new, etags, once = write_model("new", 2), set(), threading.Lock()

    def age(request, serve):
        if request.key == "out/ckavg.json" and once.acquire(blocking=False):
            s3.clock_ahead += 45
        answer = serve(request)
        if request.key == LOCK and request.method == "PUT" and answer[0] == 200:
            etags.add(answer[1]["ETag"])
            return answer if len(etags) != 2 else None  # The answer to the renewal is lost.
        return answer

    s3.intercept = age
    ckavg(*average("new"))
    assert s3.files("out") == new and len(etags) > 1


def test_a_lock_of_version_1_is_respected_until_it_lapses(s3):
    new = write_model("new", 2)
    s3.put(LOCK, b"0badf00d-1-2-3 0123456789abcdef0123456789abcdef")
    with subprocess.Popen([CKAVG, *average("new")]) as writer:
        wait_until(lambda: sum(request.key == LOCK for request in s3.requests) > 2)
        before = output_of(s3)
        s3.clock_ahead += 62
    assert before == {} and writer.returncode == 0 and s3.files("out") == new


def test_a_lock_that_can_never_be_written_is_an_error(s3):
    write_model("new", 2)

    def reject(request, serve):
        if request.key == LOCK and request.method == "PUT":
            raise Refusal(412, "PreconditionFailed")
        return serve(request)

    s3.intercept = reject
    assert "rejects every conditional write" in refused(*average("new"), kind="io")
    assert len(s3.requests) < 50 and not s3.uploads


@pytest.mark.heavy
def test_a_watch_that_has_lost_its_lock_writes_no_more(s3):
    lock = "out/.ckavg-ring.lock"
    save("run/checkpoint_1_10.pt", fairseq_state(10, 10))
    command = [CKAVG, "watch", "run", "--save-dir", s3.url("out"), "--window", "2", "--poll", "0.2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            wait_until(lambda: "out/averaged_checkpoint1_10.pt" in s3.objects)
            s3.put(lock, b"0badf00d-1-2-3 successor v2 0")
            s3.requests.clear()
            wait_until(lambda: any(request.key == lock for request in s3.requests))
            before = s3.files("out")
            Path(save("next.pt", fairseq_state(20, 20))).rename("run/checkpoint_1_20.pt")
            assert "taken over" in watcher.communicate(timeout=60)[1]
        finally:
            watcher.kill()
    assert s3.files("out") == before


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("size", [9000, 1_500_000, 2_200_000])
def test_a_successor_gives_equal_bytes_another_etag(s3, copies, size):
    """A late deletion by the writer before is conditional on the old ETag."""
    s3.habits = Habits(copies_parts=copies, copies_objects=copies)
    write_folder("in", size, 1)
    ckavg(*average("in"))
    for _ in range(3):
        before = s3.objects["out/model.safetensors"]
        s3.put(LOCK, b"another-machine 0 v2 0")
        s3.clock_ahead += 3600
        ckavg(*average("in"))
        after = s3.objects["out/model.safetensors"]
        assert after.data == before.data and after.etag != before.etag
