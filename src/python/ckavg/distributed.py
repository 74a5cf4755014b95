"""One average on many machines: `torchrun ... -m ckavg.distributed <the arguments of average>`.

Rank 0 chooses the inputs for all, each rank writes its part, and rank 0 publishes.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ckavg._command import executable


def _ckavg(*words: str) -> str:
    done = subprocess.run([executable(), *words], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        print(done.stdout, end="", flush=True)
        sys.exit(abs(done.returncode))
    return done.stdout


def _selection_file(arguments: list[str]) -> Path:
    """Where the choice outlives a restart of the workers, though not their agent."""
    agent = os.getppid()
    started = Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2].split()[19]
    job = json.dumps([agent, started, os.getcwd(), arguments]).encode()
    return Path(tempfile.gettempdir(), f"ckavg-{hashlib.sha256(job).hexdigest()[:24]}.json")


def _select(arguments: list[str]) -> str:
    """The same after a restart, so that a new checkpoint does not undo the finished parts."""
    kept = _selection_file(arguments)
    if not kept.exists():
        unfinished = kept.with_suffix(".new")
        unfinished.write_text(_ckavg("average", "--dry-run", "--json", "--quiet", *arguments))
        unfinished.replace(kept)
    return kept.read_text()


def _join() -> None:
    # A rank with a small share waits for the others for as long as they take.
    dist.init_process_group("gloo", timeout=timedelta(days=7))


def main(arguments: list[str]) -> None:
    arguments = arguments[1:] if arguments[:1] == ["average"] else arguments
    if "RANK" not in os.environ:
        sys.exit(
            "ckavg: run this under torchrun: torchrun ... -m ckavg.distributed INPUT... -o OUT"
        )
    _join()
    rank, count = dist.get_rank(), dist.get_world_size()

    shared = [_select(arguments) if rank == 0 else ""]
    dist.broadcast_object_list(shared)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as selection:
        selection.write(shared[0])
        selection.flush()
        part = _ckavg(
            "average", f"--part={rank}/{count}", "--inputs-from", selection.name, *arguments
        )
    dist.barrier()

    if rank == 0:
        output = json.loads(shared[0])["output"]
        flags = [flag for flag in ("--json", "--quiet", "-q", "--no-fsync") if flag in arguments]
        dry = "--dry-run" in arguments
        print(part if dry else _ckavg("commit", f"--output={output}", *flags), end="", flush=True)
        _selection_file(arguments).unlink()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
