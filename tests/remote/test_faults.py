"""A proxy breaks things. The result is the right average or a clear error, and nothing else."""

import itertools
import json
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from buckets import each_service, in_services
from checkpoints import save_models
from command import CKAVG, ckavg, codes, refused, run, snapshot, wait_until
from conformance import MODELS, write
from formats import FORMATS

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setenv("CKAVG_TIMEOUT", "2")


def error_body(code):
    return f"<?xml version='1.0'?><Error><Code>{code}</Code></Error>".encode()


def disturb(fault, exchange, endpoint):
    if fault == "reset":
        exchange.reset()
    elif fault == "503":
        exchange.reply(503, {}, error_body("SlowDown"))
    elif fault == "stall":
        time.sleep(5)
        exchange.reset()
    elif fault == "lost answer":
        exchange.forward(endpoint)
        exchange.reset()
    else:
        status, headers, body = exchange.forward(endpoint)
        exchange.reply(status, headers, body, cut_at=len(body) // 2 if fault == "short" else None)


def at_request(number, proxy, bucket, action):
    """Calls `action` in place of forwarding that request. The event says whether it came."""
    counter, happened = itertools.count(1), threading.Event()

    def answer(exchange):
        if next(counter) != number:
            return disturb(None, exchange, bucket.endpoint)
        happened.set()
        return action(exchange)

    proxy.answer = answer
    return happened


def prepare(bucket, form, models=MODELS[:2]):
    """Gives the command, and the bytes of its output and of an earlier one."""
    paths = write(form, models)
    ckavg(*paths, "-o", "new")
    ckavg(paths[0], "-o", "old")
    return [*map(bucket.upload, paths), "-o", bucket.url("out")], snapshot("new"), snapshot("old")


def restore_old(bucket):
    for key in bucket.keys("out"):
        bucket.delete(key)
    bucket.upload("old", "out")


def check_nothing_is_left(bucket, proxy):
    """In Google's store, a piece that was on its way can land after the others were deleted."""
    wait_until(lambda: not proxy.connected)
    if bucket.scheme == "gs" and bucket.unfinished_uploads():
        ckavg("in0", "-o", bucket.url("beside"), env=bucket.settings())
    assert bucket.unfinished_uploads() == []


def output(bucket):
    return snapshot(bucket.download("out"))


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["torch", "shards"])
@pytest.mark.parametrize("fault", ["reset", "503", "short", "lost answer"])
@each_service
def test_a_fault_at_any_request_is_overcome(bucket, proxy, form, fault):
    command, new, _ = prepare(bucket, form)
    for number in itertools.count(1):
        restore_old(bucket)
        came = at_request(number, proxy, bucket, lambda e: disturb(fault, e, bucket.endpoint))
        ckavg(*command)
        assert output(bucket) == new, proxy.requests[-9:]
        if not came.is_set():
            break
    assert number > 10
    # Nobody can know of an upload whose very start went unanswered. It holds no bytes.
    assert fault in ("lost answer", "short") or bucket.unfinished_uploads() == []


@pytest.mark.parametrize("form", ["torch", "distributed", "shards"])
@each_service
def test_a_storm_of_faults(bucket, proxy, form):
    models = [{f"w{i}": torch.randn(1_300_000) for i in range(4)} for _ in range(2)]
    command, new, _ = prepare(bucket, form, models)
    chance, faults = random.Random(form), []
    hits = Counter()

    def answer(exchange):
        fault = chance.choice(["reset", "503", "short", "lost answer", *[None] * 8])
        faults.append("stall" if len(faults) == 12 else fault)
        # Or else bad luck could use up a request's attempts.
        request = (exchange.command, exchange.path, exchange.headers["Range"])
        hits[request] += faults[-1] is not None
        disturb(faults[-1] if hits[request] <= 3 else None, exchange, bucket.endpoint)

    proxy.answer = answer
    ckavg(*command, "--buffer", "20MB")
    assert output(bucket) == new and len(set(faults)) >= 5


@pytest.mark.parametrize("form", ["torch", "shards"])
@pytest.mark.parametrize("fault", ["reset", "503", "stall"])
@pytest.mark.parametrize("when", ["reading", "uploading"])
@in_services("minio", "gcs")
def test_a_lasting_fault_is_a_clear_error_and_aborts_the_uploads(bucket, proxy, form, fault, when):
    models = [{"a": torch.randn(2_500_000), "b": torch.randn(2_500_000)} for _ in range(2)]
    command, _, old = prepare(bucket, form, models)
    restore_old(bucket)

    def answer(exchange):
        is_late_read = "/in1" in exchange.path and len(exchange.headers.get("Range", "")) > 18
        is_last_part = 10**6 < len(exchange.body) < 8 << 20
        is_hit = is_late_read if when == "reading" else is_last_part
        disturb(fault if is_hit else None, exchange, bucket.endpoint)

    proxy.answer = answer
    done = run(*command, "--json", env={"CKAVG_ATTEMPTS": "2"})
    error = json.loads(done.stdout)["error"]
    assert (error["kind"], error["cause"]) == ("io", "transient") and "://" in error["message"]
    assert output(bucket) == old
    check_nothing_is_left(bucket, proxy)


@pytest.mark.parametrize("heeds_conditions", [True, False])
@pytest.mark.parametrize("form", ["safetensors", "shards"])
def test_an_input_that_is_replaced_midway_is_never_mixed(bucket, proxy, form, heeds_conditions):
    """This format has no checksums, so only the versions can tell."""
    models = [{name: torch.randn(300, 300) for name in "ab"} for _ in range(3)]
    command, first, _ = prepare(bucket, form, models[:2])
    Path("other").mkdir()
    FORMATS[form][0](models[2], "other/in0")
    ckavg("other/in0", "in1", "-o", "second")
    usual, outcomes = bucket.endpoint, set()

    def forward(exchange):
        if heeds_conditions or "If-Match" not in exchange.headers:
            return exchange.reply(*exchange.forward(usual))
        key = exchange.path.split("/", 2)[2]
        found = bucket.client.get_object(
            Bucket=bucket.name, Key=key, Range=exchange.headers["Range"]
        )
        headers = {"ETag": found["ETag"], "Content-Range": found["ContentRange"]}
        return exchange.reply(206, headers, found["Body"].read())

    for number in itertools.count(1):
        bucket.upload("in0")
        counter, replacing = itertools.count(1), threading.Lock()

        def answer(exchange, number=number, counter=counter, replacing=replacing):
            with replacing:
                if next(counter) == number:
                    bucket.upload("other/in0", "in0")
            forward(exchange)

        proxy.answer = answer
        done = run(*command[:-1], f"out{number}")
        if done.returncode == 0:
            assert snapshot(f"out{number}") in (first, snapshot("second"))
        else:
            assert "changed while" in done.stderr and not Path(f"out{number}").exists()
        outcomes.add(done.returncode)
        if next(counter) <= number:
            break
    assert outcomes == {0, 1}


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["torch", "shards"])
@pytest.mark.parametrize("number_of_signal", [signal.SIGKILL, signal.SIGTERM])
@each_service
def test_a_kill_at_any_request(bucket, proxy, form, number_of_signal):
    models = [{"a": torch.randn(2_200_000), "b": torch.randn(10_000)} for _ in range(2)]
    _, new, old = prepare(bucket, form, models)
    command = ["in0", "in1", "-q", "-o", bucket.url("out")]
    for number in itertools.count(1):
        restore_old(bucket)
        started, process = threading.Event(), []

        def kill(exchange, started=started, process=process):
            started.wait()
            process[0].send_signal(number_of_signal)
            disturb(None, exchange, bucket.endpoint)

        came = at_request(number, proxy, bucket, kill)
        process.append(subprocess.Popen([CKAVG, *command]))
        started.set()
        status = process[0].wait()
        time.sleep(0.1)
        wait_until(lambda: not proxy.connected)  # The requests that were under way have landed.
        found = output(bucket) or {}
        if not came.is_set():
            assert status == 0 and found == new and number > 5
            return
        if number_of_signal == signal.SIGTERM:
            assert found == (new if status == 0 else old) or found == new
            check_nothing_is_left(bucket, proxy)
        elif form == "torch":
            assert found in (old, new)
        else:
            found.pop(".ckavg-publishing", None)
            staged = [found.pop(name) for name in list(found) if name.startswith(".ckavg-staging")]
            assert found in (old, new) or new in staged
            assert found.items() <= old.items() or found.items() <= new.items()
            assert INDEX not in found or found in (old, new)
            ckavg(*command)
            assert output(bucket) == new


@pytest.mark.parametrize(
    ("form", "last"),
    [("shards", INDEX), ("distributed", ".metadata"), ("tensorflow", "checkpoint")],
)
def test_the_entry_file_goes_last_and_only_over_nothing(bucket, proxy, form, last):
    command, _, _ = prepare(bucket, form)
    ckavg(*command)
    appearances = [
        (path.split("?")[0].split("/out/")[1], headers.get("If-None-Match"))
        for method, path, headers in proxy.requests
        if (method, "uploadId" in path) in [("PUT", False), ("POST", True)]
    ]
    names = [name for name, _ in appearances if name != ".ckavg-publishing"]
    assert [names[0], names[-1]] == ["ckavg.json", last]
    assert {condition for _, condition in appearances} == {"*"}


@pytest.mark.parametrize(("form", "key"), [("torch", "out"), ("shards", f"out/{INDEX}")])
def test_what_arrives_at_the_last_moment_is_kept(bucket, proxy, form, key):
    command, _, _ = prepare(bucket, form)

    def answer(exchange):
        if exchange.command == "PUT" and exchange.path.endswith(key):
            bucket.put(key, b"theirs")
        disturb(None, exchange, bucket.endpoint)

    proxy.answer = answer
    assert "another program" in refused(*command, kind="io")
    assert bucket.keys("out") == [key] and snapshot(bucket.download(key)) == b"theirs"


def test_a_write_within_the_same_second_is_noticed(bucket, proxy):
    command, _, _ = prepare(bucket, "torch")
    bucket.put("out", b"before")

    def answer(exchange):
        status, headers, body = exchange.forward(bucket.endpoint)
        if exchange.command == "HEAD":
            bucket.put("out", b"theirs")
        exchange.reply(status, {**headers, "Last-Modified": "Sun, 09 Sep 2001 01:46:40 GMT"}, body)

    proxy.answer = answer
    assert "another program" in refused(*command, kind="io")
    assert output(bucket) == b"theirs"


def test_a_completion_that_says_200_and_fails_is_tried_again(bucket, proxy):
    command, new, _ = prepare(bucket, "shards")
    failures = iter([True, True])

    def answer(exchange):
        if exchange.command == "POST" and "uploadId" in exchange.path and next(failures, False):
            return exchange.reply(200, {}, b"\n " + error_body("InternalError"))
        return disturb(None, exchange, bucket.endpoint)

    proxy.answer = answer
    ckavg(*command)
    assert output(bucket) == new


@pytest.mark.parametrize("size", [1000, 2_200_000])
def test_bytes_that_are_damaged_on_the_way_up_are_sent_again(bucket, proxy, size):
    command, new, _ = prepare(bucket, "safetensors", [{"w": torch.randn(size)} for _ in "ab"])
    failures = iter([True])

    def answer(exchange):
        if exchange.command == "PUT" and next(failures, False):
            exchange.body = exchange.body[:-1] + bytes([exchange.body[-1] ^ 1])
        disturb(None, exchange, bucket.endpoint)

    proxy.answer = answer
    ckavg(*command)
    assert output(bucket) == new


@pytest.mark.parametrize("form", ["torch", "shards"])
def test_a_server_with_no_conditional_writes_and_no_checksums(bucket, proxy, form):
    command, new, _ = prepare(bucket, form)
    restore_old(bucket)

    def answer(exchange):
        names = " ".join(exchange.headers).lower()
        if "checksum" in names or (exchange.command != "GET" and "-match" in names):
            return exchange.reply(501, {}, error_body("NotImplemented"))
        return disturb(None, exchange, bucket.endpoint)

    proxy.answer = answer
    assert "unguarded" in codes(ckavg(*command)) and output(bucket) == new
    proxy.requests.clear()
    ckavg(*command, env={"AWS_REQUEST_CHECKSUM_CALCULATION": "WHEN_REQUIRED"})
    assert output(bucket) == new and "checksum" not in str(proxy.requests)


@pytest.mark.parametrize("lie", ["whole", "shifted"])
def test_other_bytes_than_were_asked_for_are_refused(bucket, proxy, lie):
    command, _, _ = prepare(bucket, "safetensors")

    def answer(exchange):
        status, headers, body = exchange.forward(bucket.endpoint)
        if status == 206 and "If-Match" in exchange.headers and lie == "whole":
            status, headers = 200, {"ETag": headers["ETag"]}
        elif status == 206 and "If-Match" in exchange.headers:
            headers["Content-Range"] = (
                f"bytes 1-{len(body)}/" + headers["Content-Range"].split("/")[1]
            )
        exchange.reply(status, headers, body)

    proxy.answer = answer
    assert "other bytes" in refused(*command, kind="io")


def test_the_region_is_learned_and_no_redirection_is_followed(bucket, proxy):
    url = bucket.upload(save_models(MODELS[0])[0])

    def answer(exchange):
        if "/eu-north-1/" not in exchange.headers["Authorization"]:
            return exchange.reply(301, {"x-amz-bucket-region": "eu-north-1"})
        return disturb(None, exchange, bucket.endpoint)

    proxy.answer = answer
    ckavg(url, "-o", "out.pt")
    proxy.answer = lambda exchange: exchange.reply(307, {"Location": f"{proxy.url}/elsewhere"})
    assert "redirects" in refused(url, "-o", "out.pt", kind="io")
    assert not any("elsewhere" in path for _, path, _ in proxy.requests)


def test_a_stalled_server_does_not_hold_up_an_interrupt(bucket, proxy):
    url = bucket.upload(save_models(MODELS[0])[0])
    release = threading.Event()
    for number in (1, 2, 3, 4):
        came = at_request(number, proxy, bucket, lambda exchange: release.wait())
        env = {**os.environ, "CKAVG_TIMEOUT": "1000"}
        with subprocess.Popen([CKAVG, url, "-o", "out.pt"], env=env) as process:
            assert came.wait(60)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        assert not Path("out.pt").exists()
    release.set()


def test_a_listing_that_never_ends_is_refused(bucket, proxy, monkeypatch):
    monkeypatch.setenv("CKAVG_TIMEOUT", "30")  # The proxy takes seconds to make such a page.
    counter = itertools.count()

    def page(names, token):
        items = "".join(
            f"<CommonPrefixes><Prefix>run/{n}/</Prefix></CommonPrefixes>" for n in names
        )
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
        )
        return f"<ListBucketResult>{more}{items}</ListBucketResult>".encode()

    def serve(body):
        proxy.answer = lambda e: e.reply(404) if e.command == "HEAD" else e.reply(200, {}, body())

    serve(lambda: page([], "again"))
    assert "not S3's listing" in refused(bucket.url("run"), "--last", 2, "-o", "out", kind="io")
    serve(lambda: page(range(700_000), next(counter)))
    message = refused(bucket.url("run"), "--last", 2, "-o", "out", kind="unsupported")
    assert "2 million names in a remote listing" in message
