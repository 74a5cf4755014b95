"""Times commands in shuffled turns, so that a noisy machine treats them alike."""

from __future__ import annotations

import json
import os
import random
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / "build" / "bin"


@dataclass(frozen=True)
class Contender:
    name: str
    command: Sequence[str | Path]
    output: Path
    flushes: bool = False
    is_limit: bool = False


@dataclass(frozen=True)
class Figure:
    name: str
    seconds: float
    fastest: float
    slowest: float
    mebibytes: float
    over_limit: float | None


def ckavg(
    name: str, inputs: Sequence[str | Path], output: Path, threads: int, flush: bool = False
) -> Contender:
    flags = ["--quiet", "--threads", str(threads), *([] if flush else ["--no-fsync"])]
    return Contender(name, [TOOLS / "ckavg", *inputs, "-o", output, *flags], output, flush)


def with_release(contenders: Sequence[Contender], release: Path | None) -> list[Contender]:
    """Follows each run of ckavg with the same run of another build, if there is one."""
    joined = []
    for each in contenders:
        joined.append(each)
        if release and TOOLS / "ckavg" in each.command:
            command = [release if word == TOOLS / "ckavg" else word for word in each.command]
            joined.append(replace(each, name=f"{each.name} (release)", command=command))
    return joined


def files_in(paths: Iterable[Path]) -> list[Path]:
    return [f for path in paths for f in (path, *sorted(path.rglob("*"))) if f.is_file()]


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def evict(paths: Iterable[Path]) -> None:
    for path in files_in(paths):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(paths: Iterable[Path]) -> None:
    """Some machines drop idle pages from the cache long before memory is short."""
    buffer = bytearray(2**20)
    for path in files_in(paths):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def touch_memory(gibibytes: int) -> None:
    """A virtual machine may hand free pages back to its host, and then stall on their first use."""
    bytearray(b"x") * (gibibytes * 2**30)


def run_once(contender: Contender) -> tuple[float, float]:
    remove(contender.output)
    if contender.is_limit:
        contender.output.mkdir()
    os.sync()
    done = subprocess.run([TOOLS / "measure", *contender.command], capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{contender.name} failed:\n{done.stderr[-3000:]}")
    seconds, kibibytes = done.stdout.split()
    return float(seconds), int(kibibytes) / 1024


def race(
    contenders: Sequence[Contender], runs: int, prepare: Callable[[], None] = lambda: None
) -> list[Figure]:
    """Medians, each over that of the limit that flushes as it does. `prepare` precedes each run."""
    samples: dict[str, list[tuple[float, float]]] = {c.name: [] for c in contenders}
    for _ in range(runs):
        # In a fixed order, each would always inherit the same neighbour's dirty pages.
        for contender in random.sample(contenders, len(contenders)):
            prepare()
            samples[contender.name].append(run_once(contender))
            remove(contender.output)

    times = {name: [seconds for seconds, _ in taken] for name, taken in samples.items()}
    limits = {c.flushes: statistics.median(times[c.name]) for c in contenders if c.is_limit}
    return [
        Figure(
            c.name,
            statistics.median(times[c.name]),
            min(times[c.name]),
            max(times[c.name]),
            statistics.median(memory for _, memory in samples[c.name]),
            statistics.median(times[c.name]) / limits[c.flushes] if c.flushes in limits else None,
        )
        for c in contenders
    ]


def over_the_first(figures: Sequence[Figure]) -> list[Figure]:
    return [replace(f, over_limit=f.seconds / figures[0].seconds) for f in figures]


def print_table(title: str, figures: Sequence[Figure], ratio_name: str = "Over the limit") -> None:
    print(f"\n| {title} | Seconds | Range | {ratio_name} | Peak MiB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for f in figures:
        ratio = "" if f.over_limit is None else f"{f.over_limit:.2f}"
        spread = f"{f.fastest:.3f} to {f.slowest:.3f}"
        print(
            f"| {f.name} | {f.seconds:.3f} | {spread} | {ratio} | {f.mebibytes:.0f} |", flush=True
        )


def write_limit_plan(runs_file: Path, output: Path) -> Path:
    """Turns a workload's runs of bytes into the plan that limit.cpp reads."""
    numbers: dict[Path, int] = {}
    ends: dict[str, int] = {}
    lines = []
    for size, name, inputs in json.loads(runs_file.read_text()):
        fields = [
            size,
            numbers.setdefault(output / name, len(numbers)),
            ends.get(name, 0),
            len(inputs),
        ]
        ends[name] = ends.get(name, 0) + size
        for path, offset, *stored in inputs:
            number = numbers.setdefault(runs_file.parent / path, len(numbers))
            fields += [number, offset, *(stored or [0])]
        lines.append(" ".join(map(str, fields)))
    plan = runs_file.with_name("limit-plan.txt")
    plan.write_text("\n".join([str(len(numbers)), *map(str, numbers), *lines]))
    return plan
