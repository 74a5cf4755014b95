"""Times ckavg beside the limit and its peers, and checks that their outputs agree."""

from __future__ import annotations

import argparse
import filecmp
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import (
    TOOLS,
    Contender,
    files_in,
    print_table,
    race,
    remove,
    run_once,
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

    def command(self, *words: str | Path) -> list[str | Path]:
        deps = Path(sys.prefix).parent
        python = deps / self.environment / "bin/python" if self.environment else sys.executable
        return [python, HERE / self.script, *words]

    def make(self, folder: Path) -> list[Path]:
        if not (folder / "runs.json").exists():
            print(f"Writing the inputs to {folder}", file=sys.stderr)
            remove(folder)
            folder.mkdir(parents=True)
            subprocess.run(self.command("make", folder, self.shape, str(self.count)), check=True)
        return [folder / name for name in json.loads((folder / "inputs.json").read_text())]


TORCH_PEERS = (("torch.load", "usual"), ("torch.load, mmap", "mmap"))
WORKLOADS = {
    "fairseq": Workload("torch_workload.py", "transformer:512:6:37000", 10, TORCH_PEERS),
    "sharded": Workload("sharded_workload.py", "22", 5, (("safetensors script", "script"),)),
    "small": Workload("torch_workload.py", "transformer:128:2:1000", 5, TORCH_PEERS),
}


def ckavg(name: str, inputs: list[Path], output: Path, threads: int, flush: bool) -> Contender:
    flags = ["--quiet", "--threads", str(threads), *([] if flush else ["--no-fsync"])]
    return Contender(name, [TOOLS / "ckavg", *inputs, "-o", output, *flags], output, flush)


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
        other = ckavg("ckavg", inputs, ours.output.with_name("out-threads"), threads, flush=False)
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
    ours = ckavg("ckavg --no-fsync", inputs, folder / "out-ckavg", threads, flush=False)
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
        ours,
        limit("limit, flushed", folder, threads, flush=True),
        ckavg("ckavg, flushed", inputs, ours.output, threads, flush=True),
        *peers,
    ]
    print_table("From the page cache", race(contenders, options.runs))
    if options.cold_runs:
        print_table("Cold", race(contenders, options.cold_runs, cold=inputs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=[*WORKLOADS], help="default: fairseq")
    parser.add_argument("--runs", type=int, default=5, help="from the page cache (default: 5)")
    parser.add_argument("--cold-runs", type=int, default=3, help="from the disk (default: 3)")
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--folder", type=Path, default=TOOLS.parent / "bench", help="for the data")
    parser.add_argument("--no-peers", action="store_true", help="leave out the built-in peers")
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="time this too. {inputs} and {output} stand for the paths",
    )
    options = parser.parse_args()
    options.folder = options.folder.resolve()
    for name in options.workloads or ["fairseq"]:
        run_workload(name, options)


if __name__ == "__main__":
    main()
