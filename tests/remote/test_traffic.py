"""How many requests a command makes, and how many bytes it downloads."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
import safetensors.torch
import torch

from checkpoints import assert_mean, load, save
from command import CKAVG, ckavg, wait_until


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
