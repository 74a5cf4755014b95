"""Replacing an output on a stand-in, with a kill or a fault at each request in turn."""

import itertools
import queue
import subprocess
from dataclasses import replace

import pytest
import torch

from buckets import each_stand_in
from checkpoints import fairseq_state, save
from command import CKAVG, ckavg, codes, refused, run, wait_until
from formats import write_shards
from replacing import (
    ADDED,
    INDEX,
    at_request,
    output_of,
    restorer,
    staged_in,
    write_model,
)
from s3_stand_in import AWS, Refusal


def command_for(bucket):
    return ["new", "-q", "-o", bucket.url("out")]


class Replacement:
    """The bucket holds an average of one shard and the user's files. The new one has two shards."""

    def __init__(self, bucket):
        self.bucket, self.old, self.new = bucket, write_model("old", 1, 1), write_model("new", 2)
        ckavg("old", "-o", bucket.url("out"))
        for name, data in ADDED.items():
            bucket.put(f"out/{name}", data)
        self.restore = restorer(bucket)
        self.repeated_from = set()

    def check_is_done(self):
        assert self.bucket.files("out") == {**self.new, **ADDED}
        assert not self.bucket.keys(".ckavg-pieces")

    def check_guarantee(self):
        """Gives where the whole average is."""
        found, staged = output_of(self.bucket), staged_in(self.bucket).values()
        assert {name: found.pop(name, None) for name in ADDED} == ADDED
        assert found.items() <= self.old.items() or found.items() <= self.new.items()
        assert all(INDEX not in files or files == self.new for files in staged)
        where = "old" if found == self.old else "new" if found == self.new else "staged"
        assert where != "staged" or (self.new in staged and INDEX not in found)

        # Many requests change nothing, and one repetition from each state is enough.
        is_locked = "out/.ckavg-publishing" in self.bucket.objects
        state = (frozenset(found.items()), *map(frozenset, staged), is_locked)
        if state not in self.repeated_from:
            self.repeated_from.add(state)
            self.bucket.intercept = None
            ckavg(*command_for(self.bucket))
            self.check_is_done()
        return where


@pytest.fixture
def replacement(bucket):
    return Replacement(bucket)


def run_and_kill(bucket, number, counts=lambda request: True, options=()):
    """The request that it is killed at still takes effect. False if that request never came."""
    processes = queue.Queue()

    def kill(request, serve):
        processes.get().kill()
        return serve(request)

    came = at_request(bucket, number, kill, counts)
    with subprocess.Popen([CKAVG, *command_for(bucket), *options]) as process:
        processes.put(process)
    wait_until(lambda: not bucket.server.connected)
    assert came.is_set() or process.returncode == 0
    return came.is_set()


@pytest.mark.heavy
@each_stand_in
def test_after_a_kill_at_any_request_an_average_is_whole(bucket, replacement):
    outcomes = set()
    for number in itertools.count(1):
        replacement.restore()
        if not run_and_kill(bucket, number):
            break
        outcomes.add(replacement.check_guarantee())
    replacement.check_is_done()
    assert outcomes == {"old", "staged", "new"}


@pytest.mark.heavy
@each_stand_in
def test_after_a_refusal_of_any_request_an_average_is_whole(bucket, replacement):
    def refuse(request, serve):
        nonlocal was_deleting
        was_deleting = request.key.endswith(".ckavg-piece") and request.method == "DELETE"
        raise Refusal(400, "InvalidArgument")

    outcomes, was_deleting = set(), False
    for number in itertools.count(1):
        replacement.restore()
        came = at_request(bucket, number, refuse)
        done = run(*command_for(bucket))
        if not came.is_set():
            break
        staging, uploads = staged_in(bucket), bucket.unfinished_uploads()
        where = replacement.check_guarantee()
        outcomes.add(where)
        assert done.returncode != 0 or where == "new"
        assert where != "staged" or f"is whole in {bucket.url(*staging)}" in done.stderr
        assert not uploads or was_deleting
    assert outcomes == {"old", "staged", "new"}


@pytest.mark.heavy
@each_stand_in
def test_a_lost_answer_to_any_write_is_overcome(bucket, replacement):
    def lose_answer(request, serve):
        serve(request)

    for number in itertools.count(1):
        replacement.restore()
        came = at_request(bucket, number, lose_answer, lambda request: request.is_write)
        ckavg(*command_for(bucket))
        replacement.check_is_done()
        if not came.is_set():
            break
    assert number > 20


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def test_what_is_staged_stays_until_another_average_is_whole(s3):
    replacement = Replacement(s3)
    assert run_and_kill(s3, 1, is_copy)
    (first,) = staged_in(s3)
    ckavg(s3.url(first), "-o", "rescued")
    assert ckavg("diff", "rescued", "new.out")["changed"] == 0

    assert run_and_kill(
        s3,
        1,
        lambda request: request.method == "PUT" and "staging" in request.key and not request.query,
    )
    assert staged_in(s3)[first] == replacement.new
    assert run_and_kill(s3, 1, is_copy)
    assert first not in staged_in(s3) and replacement.check_guarantee() == "staged"


def test_a_first_output_is_not_copied_and_a_kill_leaves_it_replaceable(s3):
    new = write_model("new", 2)
    for number in itertools.count(1):
        s3.objects.clear()
        s3.requests.clear()
        if not run_and_kill(s3, number, lambda request: request.is_write):
            break
        assert INDEX not in output_of(s3) or output_of(s3) == new
        ckavg(*command_for(s3))
        assert s3.files("out") == new
    assert number > 5 and s3.files("out") == new and not any(map(is_copy, s3.requests))


@pytest.mark.parametrize("copies_objects", [True, False])
def test_a_server_that_cannot_copy_parts(s3, copies_objects):
    replacement = Replacement(s3)
    s3.habits = replace(AWS, copies_parts=False, copies_objects=copies_objects)
    ckavg(*command_for(s3))
    replacement.check_is_done()
    was_fetched = any(each.method == "GET" and "staging" in each.key for each in s3.requests)
    assert was_fetched != copies_objects and not s3.uploads


@pytest.mark.parametrize("copies_parts", [True, False])
@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "InvalidArgument")])
def test_a_server_that_refuses_every_copy(s3, copies_parts, status, code):
    """Without a way round, each repeat of the command would fail with the old files deleted."""
    replacement = Replacement(s3)
    s3.habits = replace(AWS, copies_parts=copies_parts)

    def refuse_copies(request, serve):
        is_part = "partNumber" in request.query
        if "x-amz-copy-source" in request.headers and is_part == copies_parts:
            raise Refusal(status, code)
        return serve(request)

    s3.intercept = refuse_copies
    ckavg(*command_for(s3))
    replacement.check_is_done()
    assert not s3.uploads


def test_a_folder_takes_the_place_of_a_file(s3):
    new = write_model("new", 2)
    s3.put("out", b"a file")
    assert run_and_kill(s3, 1, lambda request: request.method == "DELETE", ["--overwrite"])
    assert list(staged_in(s3).values()) == [new]
    ckavg(*command_for(s3))
    assert s3.files("out") == new and "out" not in s3.objects


def test_a_folder_that_is_filled_during_a_first_upload_is_left(s3):
    old, _ = write_model("old", 1), write_model("new", 2)

    def publish_another(request, serve):
        answer = serve(request)
        s3.upload("old.out", "out")
        return answer

    at_request(s3, 1, publish_another, lambda request: "partNumber" in request.query)
    assert "run the command again" in refused(*command_for(s3), kind="io")
    assert s3.files("out") == old and not s3.uploads


def test_a_completion_that_can_never_succeed_is_not_repeated(s3):
    save("in.pt", {"w": torch.ones(2_200_000)})

    def delete_key(request, serve):
        s3.delete("out.pt")
        return serve(request)

    at_request(s3, 1, delete_key, lambda request: "partNumber" in request.query)
    assert "wrote or deleted" in refused("in.pt", "-o", s3.url("out.pt"), kind="io")
    completions = [each for each in s3.requests if each.method == "POST" and each.body]
    assert len(completions) == 1 and not s3.uploads


def ring(s3, path, step, *options):
    where = ["--save-dir", s3.url("ring"), "--window", 1, "--epoch", 1, "--offset", step]
    return ["ring", path, *map(str, where), *options]


def test_the_ring_sets_a_file_aside_before_it_uploads_to_that_key(s3):
    state = fairseq_state(1, 1)
    state["model"]["w"] = torch.ones(2_200_000)
    s3.put("ring/averaged_checkpoint1_1.pt", b"theirs")
    assert "set-aside" in codes(ckavg(*ring(s3, save("1.pt", state), 1)))
    found = s3.files("ring")
    assert found["averaged_checkpoint1_1.kept-1.pt"] == b"theirs"
    assert len(found["averaged_checkpoint1_1.pt"]) > 8_800_000


def test_the_ring_deletes_what_was_left_staged_with_the_average(s3):
    for step in (1, 2):
        write_shards({"w": torch.ones(4)}, f"step{step}", 1)
    ckavg(*ring(s3, "step1", 1))
    s3.put("ring/averaged_checkpoint1_1/.ckavg-staging-v1-00/config.json", b"{}")
    assert codes(ckavg(*ring(s3, "step2", 2, "--max-checkpoints-kept", "1"))) == []
    assert s3.files("ring/averaged_checkpoint1_1") == {}


@pytest.mark.parametrize("only_of_parts", [True, False])
def test_a_server_that_takes_a_copy_for_an_empty_upload(s3, only_of_parts):
    replacement = Replacement(s3)

    def misread(request, serve):
        if not is_copy(request) or (only_of_parts and not request.query):
            return serve(request)
        if not request.query:
            mark = {name: text for name, text in request.headers.items() if "-meta-" in name}
            s3.put(request.key, b"", mark)
        return 200, {"ETag": '"empty"'}, b""

    s3.intercept = misread
    if only_of_parts:
        ckavg(*command_for(s3))
        replacement.check_is_done()
    else:
        assert "has not stored all" in refused(*command_for(s3), kind="io")
        assert replacement.new in staged_in(s3).values() and INDEX not in output_of(s3)
