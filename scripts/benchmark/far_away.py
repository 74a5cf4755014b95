"""Inputs that take a while to answer: a filesystem whose reads wait, and buckets."""

from __future__ import annotations

import filecmp
import json
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import loopback
from harness import (
    TOOLS,
    Contender,
    ckavg,
    over_the_first,
    print_table,
    race,
    remove,
    run_once,
    warm,
    with_release,
)


def with_settings(contender: Contender, settings: dict[str, str]) -> Contender:
    words = [f"{name}={value}" for name, value in settings.items()]
    return replace(contender, command=["env", *words, *contender.command])


def check_same_bytes(local: Contender, other: Contender) -> None:
    expected = local.output.with_name("out-expected")
    run_once(local)
    local.output.replace(expected)
    run_once(other)
    if not filecmp.cmp(expected, other.output, shallow=False):
        sys.exit(f"{other.name} gives other bytes than {local.name}")
    remove(expected)
    remove(other.output)


@contextmanager
def bucket_with(inputs: Sequence[Path]) -> Iterator[tuple[str, list[str]]]:
    """Gives the endpoint, and the inputs' URLs."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory(dir=inputs[0].parents[1]) as data,
        loopback.minio(Path(data)) as endpoint,
    ):
        os.environ.update(loopback.environment(endpoint))
        client = loopback.client(endpoint)
        client.create_bucket(Bucket="bench")
        for path in inputs:
            client.upload_file(str(path), "bench", path.name)
        yield endpoint, [f"s3://bench/{path.name}" for path in inputs]


def print_traffic(contender: Contender, endpoint: str, needed: int) -> list[int]:
    """Returns the size of each request's body."""
    with loopback.proxy(endpoint) as counter:
        run_once(with_settings(contender, {"AWS_ENDPOINT_URL": counter.url}))
    remove(contender.output)
    print_bytes_fetched(contender.name, counter.body_sizes, needed)
    return [int(headers.get("Content-Length", 0)) for _, _, headers in counter.requests]


def print_bytes_fetched(name: str, sizes: Sequence[int], needed: int) -> None:
    print(
        f"\n{name}: {len(sizes):,} requests download {sum(sizes) / 1e6:,.1f} MB, which is "
        f"{sum(sizes) / needed:.3f} times the inputs' weights."
    )


def bytes_of_weights(inputs: Sequence[Path]) -> int:
    runs = json.loads((inputs[0].parent / "runs.json").read_text())
    return len(inputs) * sum(int(size) for size, _, places in runs if len(places) > 1)


def run_waiting(inputs: list[Path], options: Namespace) -> None:
    folder = inputs[0].parent
    local = ckavg("from the page cache", inputs, folder / "out-ckavg", options.threads)
    settings = {"LD_PRELOAD": str(TOOLS.parent / "tests/libfaults.so"), "FAULT_WAIT": "1000"}
    waiting = with_settings(replace(local, name="each read waits 1 ms"), settings)
    check_same_bytes(local, waiting)
    figures = race([local, waiting], options.runs, lambda: warm([folder]))
    print_table("Reads that wait", over_the_first(figures), "Over the first")


def run_minio(inputs: list[Path], options: Namespace) -> None:
    folder = inputs[0].parent
    output, copies = folder / "out-ckavg", folder.parent / "downloaded"

    def average(name: str, paths: Sequence[str | Path]) -> Contender:
        return ckavg(name, [*paths, "--drop-optimizer"], output, options.threads)

    with bucket_with(inputs) as (endpoint, urls):
        direct = average("ckavg", urls)
        check_same_bytes(average("a local run", inputs), direct)
        after = average("s5cmd, then ckavg", [copies / path.name for path in inputs])
        script = (
            's5cmd --log error --endpoint-url "$AWS_ENDPOINT_URL" cp "s3://bench/*" "$0/" && "$@"'
        )
        after = replace(after, command=["sh", "-c", script, copies, *after.command])
        contenders = [*with_release([direct], options.release), after]
        figures = race(contenders, options.runs, lambda: remove(copies))
        remove(copies)
        print_table("From MinIO", over_the_first(figures), "Over the first")
        print_traffic(direct, endpoint, bytes_of_weights(inputs))


def run_within_minio(inputs: list[Path], options: Namespace) -> None:
    """Five checkpoints, and an output in the same bucket that keeps the donor's optimizer."""
    inputs = inputs[-5:]
    local = ckavg("a local run", inputs, inputs[0].parent / "out-ckavg", options.threads)
    with bucket_with(inputs) as (endpoint, urls):
        client = loopback.client(endpoint)
        ours = ckavg("ckavg", urls, local.output, options.threads)
        command = ["s3://bench/out.pt" if word == ours.output else word for word in ours.command]
        contenders = with_release([replace(ours, command=command)], options.release)

        def remove_output() -> None:
            client.delete_object(Bucket="bench", Key="out.pt")

        run_once(contenders[0])
        run_once(local)
        if (
            client.get_object(Bucket="bench", Key="out.pt")["Body"].read()
            != local.output.read_bytes()
        ):
            sys.exit("the output in the bucket differs from that of a local run")
        figures = race(contenders, options.runs, remove_output)
        print_table("From MinIO to MinIO", over_the_first(figures), "Over the first")
        for contender in contenders:
            remove_output()
            sent = sum(print_traffic(contender, endpoint, bytes_of_weights(inputs)))
            share = sent / bytes_of_weights(inputs[:1])
            print(f"They upload {sent / 1e6:,.1f} MB, {share:.3f} times the output's weights.")


def run_search(inputs: list[Path], options: Namespace) -> None:
    """Ten windows, with a scorer that takes no time."""
    folder = inputs[0].parent / "out-search"
    with bucket_with(inputs) as (endpoint, _):
        flags = (
            f"--maximize --drop-optimizer --no-fsync --quiet --threads {options.threads}".split()
        )
        command: list[str | Path] = [TOOLS / "ckavg", "search", "s3://bench", "-o", folder / "a.pt"]
        scorer = ["--", "sh", "-c", "date +%N", "{}"]
        cached = Contender("ckavg search", [*command, *flags, *scorer], folder)
        uncached = Contender("with --cache 0", [*command, *flags, "--cache=0", *scorer], folder)
        contenders = with_release([cached], options.release)
        figures = race([*contenders, uncached], options.runs)
        print_table("A search in MinIO", over_the_first(figures), "Over the first")
        for contender in contenders:
            print_traffic(contender, endpoint, bytes_of_weights(inputs))


def run_gcs(inputs: list[Path], options: Namespace) -> None:
    """The tests' stand-in is slow, so this shows the bytes and the memory, and not the speed."""
    from gcs_stand_in import GcsStandIn

    output = inputs[0].parent / "out-ckavg"
    with GcsStandIn() as bucket:
        for name in [name for name in os.environ if name.startswith(("GOOGLE_", "STORAGE_EMU"))]:
            del os.environ[name]
        os.environ.update(bucket.settings(), CLOUDSDK_CONFIG=os.devnull)
        urls = [bucket.upload(path, path.name) for path in inputs]
        to_disk = ckavg("to the disk", [*urls, "--drop-optimizer"], output, options.threads)
        local = ckavg("a local run", [*inputs, "--drop-optimizer"], output, options.threads)
        bucket.server.body_sizes.clear()
        check_same_bytes(local, to_disk)
        sizes = list(bucket.server.body_sizes)
        command = [bucket.url("out.pt") if word == output else word for word in to_disk.command]
        to_bucket = replace(to_disk, name="to the bucket", command=command)
        figures = race([to_disk, to_bucket], options.runs, bucket.requests.clear)
        print_table("From gs://", over_the_first(figures), "Over the first")
        print_bytes_fetched("ckavg", sizes, bytes_of_weights(inputs))


def run_distant(inputs: list[Path], options: Namespace) -> None:
    output = inputs[0].parent / "out-ckavg"
    with bucket_with(inputs) as (endpoint, urls):
        near = ckavg("MinIO", urls, output, options.threads)
        check_same_bytes(ckavg("a local run", inputs, output, options.threads), near)
        with loopback.proxy(endpoint, 0.03) as delay:
            far = with_settings(
                replace(near, name="MinIO, 30 ms away"), {"AWS_ENDPOINT_URL": delay.url}
            )
            print_table(
                "Small tensors", over_the_first(race([near, far], options.runs)), "Over the first"
            )
        print_traffic(near, endpoint, bytes_of_weights(inputs))
