"""How many requests a command makes, and how many bytes it downloads."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
import safetensors.torch
import torch

from buckets import each_service
from checkpoints import assert_mean, fairseq_state, load, save
from command import CKAVG, ckavg, snapshot, wait_until


def put_folders(bucket, run, length):
    def put(step):
        weights = safetensors.torch.save({"fc.weight": torch.full((4, 4), float(step))})
        bucket.put(f"{run}/checkpoint-{step}/model.safetensors", weights)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(1, length + 1)))


@pytest.mark.heavy
def test_the_ring_makes_as_many_requests_in_a_long_run_as_in_a_short_one(bucket, proxy):
    def requests_of_a_call(length):
        put_folders(bucket, length, length)
        options = ["--window", 2, "--max-checkpoints-kept", 1, "--epoch", 0]
        for step in range(length - 2, length + 1):
            proxy.requests.clear()
            checkpoint = bucket.url(f"{length}/checkpoint-{step}")
            ckavg(
                "ring",
                checkpoint,
                "--save-dir",
                bucket.url(f"out{length}"),
                "--offset",
                step,
                *options,
            )
        # A lock is renewed by the clock.
        return sum("lock" not in path and "lease" not in path for _, path, _ in proxy.requests)

    assert requests_of_a_call(1000) == pytest.approx(requests_of_a_call(10), abs=3)


@pytest.mark.parametrize("length", [3, 30])
def test_an_idle_poll_of_watch_asks_about_no_checkpoint(bucket, proxy, length):
    put_folders(bucket, "run", length)

    def names_a_checkpoint(request):
        return "checkpoint-" in request[1]

    def has_polled_idly(times):
        recent = proxy.requests[-10 * times :]
        prefixes = [parse_qs(urlsplit(path).query).get("prefix") for _, path, _ in recent]
        return prefixes.count(["run/"]) >= times and not any(map(names_a_checkpoint, recent))

    command = [CKAVG, "watch", bucket.url("run"), "--save-dir", "out", "--window", "2", "-q"]
    with subprocess.Popen([*command, "--poll", "0.01"], stdout=subprocess.PIPE, text=True) as watch:
        try:
            for step in range(1, length + 1):
                assert watch.stdout.readline().strip().endswith(f"_{step}")
            wait_until(lambda: has_polled_idly(5))
            put_folders(bucket, "run", length + 1)
            assert watch.stdout.readline().strip().endswith(f"_{length + 1}")
        finally:
            watch.kill()


def test_small_integer_tensors_are_fetched_together(bucket, proxy):
    def requests_with(counters):
        models = [
            {"w": torch.full((4, 4), value)} | {f"n{i}": torch.arange(4) for i in range(counters)}
            for value in (1.0, 2.0)
        ]
        urls = [bucket.upload(save(f"{i}.pt", model)) for i, model in enumerate(models)]
        proxy.requests.clear()
        ckavg(*urls, "-o", "out.pt")
        assert_mean(load("out.pt"), models)
        return len(proxy.requests)

    assert requests_with(300) <= requests_with(30) + 10


WEIGHT_BYTES = 4 << 20


def write_run(count):
    """Each checkpoint has 4 MiB of weights, and twice as much of the optimizer's state."""
    start = torch.randn(1024, 1024)
    for step in range(1, count + 1):
        moments = {"exp_avg": torch.rand(1024, 1024), "exp_avg_sq": torch.rand(1024, 1024)}
        state = fairseq_state(step, step)
        state["model"] = {"w": start + 0.01 * torch.randn_like(start)}
        state["last_optimizer_state"] = {"state": {0: moments}, "param_groups": []}
        save(f"run/checkpoint{step}.pt", state)


def search(run, output, *options):
    """Each candidate scores more than the one before, so the widest window wins."""
    scorer = ["sh", "-c", 'echo >> "$0" && wc -l < "$0"', f"{output}.calls", "{}"]
    ckavg("search", run, "-o", output, "--maximize", "--drop-optimizer", *options, "--", *scorer)


@each_service
def test_a_search_downloads_each_input_once(bucket, proxy):
    write_run(4)
    search("run", "local.pt")
    url, downloaded = bucket.upload("run"), {}
    for cache in "1GB", "9MiB", "0":
        proxy.body_sizes.clear()
        search(url, f"{cache}.pt", "--cache", cache)
        downloaded[cache] = sum(proxy.body_sizes) / WEIGHT_BYTES
        assert snapshot(f"{cache}.pt") == snapshot("local.pt")
    # Before the cache is in use, the search reads each zip's directory and takes a fingerprint of
    # each file. That is about 1 MB for a file of any size.
    assert 4 <= downloaded["1GB"] <= 4 * (1 + 1.5e6 / WEIGHT_BYTES)
    assert downloaded["1GB"] + 1 < downloaded["9MiB"] < downloaded["0"] - 1


def test_a_search_needs_no_room_for_its_cache(bucket, monkeypatch):
    write_run(2)
    search("run", "local.pt")
    monkeypatch.setenv("TMPDIR", "missing")
    search(bucket.upload("run"), "out.pt", "--cache", "1GB")
    assert snapshot("out.pt") == snapshot("local.pt")


@each_service
def test_watch_downloads_each_checkpoint_once_with_room_for_one_window(bucket, proxy):
    write_run(6)
    options = ["--window", 3, "--poll", 0.01, "--idle-exit", 0]
    ckavg("watch", "run", "--save-dir", "local", *options)
    url = bucket.upload("run")
    proxy.body_sizes.clear()
    ckavg("watch", url, "--save-dir", "out", "--cache", "14MiB", *options)
    assert sum(proxy.body_sizes) <= 1.1 * 6 * 3 * WEIGHT_BYTES
    for step in range(1, 7):
        name = f"averaged_checkpoint{step}_{step}.pt"
        assert snapshot(f"out/{name}") == snapshot(f"local/{name}")


def test_a_transposed_tensor_is_downloaded_once(bucket, proxy):
    first = torch.randn(2048, 2048)
    models = [{"w": first}, {"w": (first + 0.01).t().contiguous().t()}]
    urls = [bucket.upload(save(f"{i}.pt", model)) for i, model in enumerate(models)]
    proxy.body_sizes.clear()
    ckavg(*urls, "-o", "out.pt", "--buffer", "12MiB", "--threads", 2)
    assert_mean(load("out.pt"), models)
    # Each of the eight bands needs all of the transposed tensor. Before them, planning takes three
    # samples of a row, each of which is spread over half of that tensor.
    assert sum(proxy.body_sizes) <= (2 + 3 * 0.5 + 0.1) * first.nbytes
