"""Times ckavg beside the limit and its peers, and checks that their outputs agree."""

from __future__ import annotations

import argparse
import filecmp
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import far_away
import in_memory
import merges
from harness import (
    TOOLS,
    Contender,
    ckavg,
    evict,
    files_in,
    print_table,
    race,
    remove,
    run_once,
    touch_memory,
    warm,
    with_release,
    write_limit_plan,
)

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Workload:
    script: str
    shape: str
    count: int
    peers: tuple[tuple[str, str], ...] = ()  # Each one's name, and its verb in the script.
    environment: str = ""  # Empty for the one that runs this.
    flags: tuple[str, ...] = ()  # For ckavg.

    def command(self, *words: str | Path) -> list[str | Path]:
        deps = Path(sys.prefix).parent
        python = deps / self.environment / "bin/python" if self.environment else sys.executable
        return [python, HERE / self.script, *words]

    def make(self, folder: Path) -> list[Path]:
        if not (folder / "made").exists():
            print(f"Writing the inputs to {folder}", file=sys.stderr)
            remove(folder)
            folder.mkdir(parents=True)
            subprocess.run(self.command("make", folder, self.shape, str(self.count)), check=True)
            (folder / "made").touch()
        return [folder / name for name in json.loads((folder / "inputs.json").read_text())]


TORCH_PEERS = (("torch.load", "usual"), ("torch.load, mmap", "mmap"))
WORKLOADS = {
    "fairseq": Workload("torch_workload.py", "transformer:512:6:37000", 10, TORCH_PEERS),
    "sharded": Workload("sharded_workload.py", "22", 5, (("safetensors script", "script"),)),
    "tensorflow": Workload(
        "tensorflow_workload.py", "60", 10, (("TensorFlow script", "script"),), "tensorflow"
    ),
    "zero": Workload(
        "zero_workload.py",
        "50",
        5,
        (("zero_to_fp32.py and a script", "script"),),
        "trainers",
        ("--format", "safetensors"),
    ),
    "orbax": Workload("orbax_workload.py", "48:2048:2048", 5, (("Orbax script", "script"),), "jax"),
    "orbax-chunk": Workload("orbax_workload.py", "1:16384:16384", 2, environment="jax"),
    "small": Workload("torch_workload.py", "transformer:128:2:1000", 5, TORCH_PEERS),
}


# Each of these is timed alone, to show how time and memory grow from row to row.
SERIES = {
    "scaling": {
        "100 tensors of 100 kB, 4 inputs": Workload("torch_workload.py", "blocks:100:25000", 4),
        "ten times the size": Workload("torch_workload.py", "blocks:100:250000", 4),
        "ten times the inputs": Workload("torch_workload.py", "blocks:100:25000", 40),
        "ten times the tensors": Workload("torch_workload.py", "blocks:1000:25000", 4),
    },
    "lora": {
        f"rank {rank}, --lora {mode}": Workload(
            "lora_workload.py", str(rank), 4, flags=("--lora", mode)
        )
        for rank in (8, 64)
        for mode in ("factors", "exact")
    },
    "planning": {
        f"2 inputs of {ranks * 400:,} chunks": Workload(
            "distributed_workload.py", f"{ranks}:400:4", 2, flags=("--dry-run",)
        )
        for ranks in (25, 250)
    },
    "planning-large": {
        f"2 inputs of {ranks * 400:,} chunks": Workload(
            "distributed_workload.py", f"{ranks}:400:4", 2, flags=("--dry-run",)
        )
        for ranks in (250, 2500)
    },
    "ranks": {
        f"{ranks:,} ranks, to {target}": Workload(
            "ranks_workload.py", f"{ranks}:700", 5, flags=("--dry-run", "--format", form)
        )
        for ranks in (128, 1024)
        for form, target in (("safetensors", "safetensors"), ("same", "ZeRO's files"))
    },
}
FAR_AWAY = {
    "waiting": (far_away.run_waiting, WORKLOADS["fairseq"], "fairseq"),
    "minio": (far_away.run_minio, WORKLOADS["fairseq"], "fairseq"),
    "minio-to-minio": (far_away.run_within_minio, WORKLOADS["fairseq"], "fairseq"),
    "search": (far_away.run_search, WORKLOADS["fairseq"], "fairseq"),
    "gcs": (far_away.run_gcs, WORKLOADS["fairseq"], "fairseq"),
    "distant": (
        far_away.run_distant,
        Workload("torch_workload.py", "blocks:300:2500", 10),
        "distant",
    ),
}
MERGING = Workload("merge_workload.py", "22", 3, environment="trainers")
BALANCE = Workload("distributed_workload.py", "30:20:65536", 10)


def limit(name: str, folder: Path, threads: int, flush: bool) -> Contender:
    output = folder / "out-limit"
    plan = write_limit_plan(folder / "runs.json", output)
    command: list[str | Path] = [TOOLS / "limit", plan, str(threads), *(["fsync"] if flush else [])]
    return Contender(name, command, output, flush, is_limit=True)


def named_peer(name: str, template: str, inputs: list[Path], output: Path) -> Contender:
    command: list[str | Path] = []
    for word in shlex.split(template):
        command += inputs if word == "{inputs}" else [word.replace("{output}", str(output))]
    return Contender(name, command, output)


def check_agreement(
    workload: Workload, inputs: list[Path], ours: Contender, peers: list[Contender]
) -> None:
    run_once(ours)
    for threads in (1, 5):
        other = ckavg(
            "ckavg",
            [*inputs, *workload.flags],
            ours.output.with_name("out-threads"),
            threads,
            flush=False,
        )
        run_once(other)
        for a, b in zip(files_in([ours.output]), files_in([other.output])):
            if not filecmp.cmp(a, b, shallow=False):
                sys.exit(f"{a} differs on {threads} threads")
        remove(other.output)
    for peer in peers:
        run_once(peer)
        subprocess.run(workload.command("compare", ours.output, peer.output), check=True)
        remove(peer.output)
    remove(ours.output)
    print("The outputs agree, and ckavg's bytes are the same on 1 and on 5 threads.")


def run_workload(name: str, options: argparse.Namespace) -> None:
    workload, folder, threads = WORKLOADS[name], options.folder / name, options.threads
    inputs = workload.make(folder)
    words: list[str | Path] = [*inputs, *workload.flags]
    ours = ckavg("ckavg --no-fsync", words, folder / "out-ckavg", threads, flush=False)
    peers = [
        Contender(
            peer, workload.command(verb, folder / f"out-{verb}", *inputs), folder / f"out-{verb}"
        )
        for peer, verb in ([] if options.no_peers else workload.peers)
    ] + [named_peer(peer, command, inputs, folder / "out-peer") for peer, command in options.peer]

    print(f"\n### {name}\n")
    check_agreement(workload, inputs, ours, peers)
    contenders = [
        limit("limit", folder, threads, flush=False),
        *with_release([ours], options.release),
        limit("limit, flushed", folder, threads, flush=True),
        ckavg("ckavg, flushed", words, ours.output, threads, flush=True),
        *peers,
    ]

    def prepare() -> None:
        warm([folder])
        touch_memory(options.touch)

    print_table("From the page cache", race(contenders, options.runs, prepare))
    if options.cold_runs:
        print_table("Cold", race(contenders, options.cold_runs, lambda: evict([folder])))


def run_series(name: str, options: argparse.Namespace) -> None:
    contenders, folders = [], []
    for label, workload in SERIES[name].items():
        folder = options.folder / f"{workload.shape}x{workload.count}".replace(":", "-")
        folders.append(folder)
        timed = ckavg(label, workload.make(folder), folder / "out", options.threads, flush=False)
        contenders.append(replace(timed, command=[*timed.command, *workload.flags]))
    contenders = with_release(contenders, options.release)
    print_table(name.capitalize(), race(contenders, options.runs, lambda: warm(folders)))


def run_balance(options: argparse.Namespace) -> None:
    """The parts run one after another, as if each had this machine to itself."""
    folder = options.folder / "balance"
    whole = ckavg("one process", BALANCE.make(folder), folder / "out", options.threads, flush=False)
    contenders = [whole]
    for part in (f"--part={index}/4" for index in range(4)):
        command = [*whole.command, part]
        plan = json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))
        name = f"{part}, {plan['bytes'] / 1e6:.1f} MB"
        contenders.append(Contender(name, command, folder / ".out.ckavg-parts"))
    print_table("Balance", race(contenders, options.runs, lambda: warm([folder])))


def run_watch(options: argparse.Namespace) -> None:
    """How long `watch` takes to catch up with a run of tiny checkpoints, as the run grows."""
    contenders = []
    for count in (100, 1000, 4000):
        run = options.folder / f"watch-{count}"
        Workload("torch_workload.py", "blocks:1:4", count).make(run)
        averages = options.folder / "watch-averages"
        flags = "--window 5 --max-checkpoints-kept 2 --poll 0.01 --idle-exit 0 --no-fsync --quiet"
        command: list[str | Path] = [TOOLS / "ckavg", "watch", run, "--save-dir", averages]
        contenders.append(Contender(f"{count:,} checkpoints", [*command, *flags.split()], averages))
    print_table("Catching up", race(contenders, options.runs))


def run_python(options: argparse.Namespace) -> None:
    inputs = WORKLOADS["fairseq"].make(options.folder / "fairseq")
    in_memory.run(
        "The mean of ten", ["ckavg.load", "torch.load, mmap"], inputs, options.runs, options.touch
    )
    inputs = Workload("torch_workload.py", "blocks:10:25000000", 2).make(
        options.folder / "gigabyte"
    )
    in_memory.run(
        "A model of 954 MiB",
        ["ckavg.average_into", "ckavg.iter_weights"],
        inputs,
        options.runs,
        options.touch,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        choices=[
            *WORKLOADS,
            *SERIES,
            *FAR_AWAY,
            *(f"merge-{name}" for name in merges.MERGES),
            "balance",
            "watch",
            "python",
        ],
        help="default: fairseq",
    )
    parser.add_argument("--runs", type=int, default=5, help="from the page cache (default: 5)")
    parser.add_argument("--cold-runs", type=int, default=3, help="from the disk (default: 3)")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--folder", type=Path, default=TOOLS.parent / "bench", help="for the data")
    parser.add_argument("--no-peers", action="store_true", help="leave out the built-in peers")
    parser.add_argument(
        "--touch",
        type=int,
        default=0,
        metavar="GIB",
        help="use and free this much memory before each cached run that has a limit (default: 0)",
    )
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="time this too. {inputs} and {output} stand for the paths",
    )
    parser.add_argument(
        "--release",
        type=Path,
        metavar="PROGRAM",
        help="time this other build of ckavg too, in the workloads that have a target against it",
    )
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    for name in options.workloads or ["fairseq"]:
        if name in WORKLOADS:
            run_workload(name, options)
        elif name in SERIES:
            run_series(name, options)
        elif name in FAR_AWAY:
            run, workload, folder = FAR_AWAY[name]
            run(workload.make(options.folder / folder), options)
        elif name.startswith("merge-"):
            data = MERGING.make(options.folder / "merges")[0].parent
            merges.run_merge(
                name.removeprefix("merge-"),
                data,
                MERGING.command,
                options.runs,
                options.threads,
                not options.no_peers,
                options.touch,
            )
        elif name == "python":
            run_python(options)
        elif name == "watch":
            run_watch(options)
        else:
            run_balance(options)


if __name__ == "__main__":
    main()
