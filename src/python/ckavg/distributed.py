"""One average on many machines: `torchrun ... -m ckavg.distributed <the arguments of average>`.

Rank 0 chooses the inputs for all, each rank writes its part, and rank 0 publishes.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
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


def _name_this_attempt(store: dist.Store, rank: int, count: int) -> str:
    """A name that is new, and the same on every rank. Agents count their restarts differently."""
    own = uuid.uuid4().hex
    if rank != 0:
        store.set(f"ckavg/asking/{rank}", own)
        name: str = store.get(f"ckavg/answer/{own}").decode()
        store.set(f"{name}/answered/{rank}", "")
        return name
    # At first a rank's question may be its dead predecessor's.
    for other in range(1, count):
        while not store.check([f"{own}/answered/{other}"]):
            store.set(f"ckavg/answer/{store.get(f'ckavg/asking/{other}').decode()}", own)
            time.sleep(0.01)
    return own


def _join_process_group() -> None:
    """torchrun keeps its store across restarts, and gloo would dial the dead workers' addresses
    in it and hang. So each attempt has keys of its own."""
    store, rank, count = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(_name_this_attempt(store, rank, count), store)
    # A rank with a small share waits for the others for as long as they take.
    dist.init_process_group(
        "gloo", store=fresh, rank=rank, world_size=count, timeout=timedelta(days=7)
    )


def _agree_on_inputs(arguments: list[str]) -> str:
    """A dry run's JSON. It outlives a restart, so that a new checkpoint undoes no part."""
    # The error file is AGENT/attempt_N/RANK/error.json, in a folder that lasts as the agent does.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    kept = Path(error_file).parents[2] / "ckavg-inputs.json" if error_file else None
    earlier = [""] * dist.get_world_size()
    dist.all_gather_object(earlier, kept.read_text() if kept and kept.exists() else "")

    shared = [next(filter(None, earlier), "")]
    if dist.get_rank() == 0 and not shared[0]:
        shared[0] = _ckavg("average", "--dry-run", "--json", "--quiet", *arguments)
    dist.broadcast_object_list(shared)
    if kept:
        unfinished = kept.with_suffix(f".{dist.get_rank()}")
        unfinished.write_text(shared[0])
        unfinished.replace(kept)
    return shared[0]


def _flags_for_commit(arguments: list[str]) -> list[str]:
    shared = ("--json", "--quiet", "-q", "--no-fsync", "--strict", "--allow")
    return [
        word
        for before, word in zip(["", *arguments], arguments)
        if word in shared or word.startswith("--allow=") or before == "--allow"
    ]


def main(arguments: list[str]) -> None:
    arguments = arguments[1:] if arguments[:1] == ["average"] else arguments
    if "RANK" not in os.environ:
        sys.exit(
            "ckavg: run this under torchrun: torchrun ... -m ckavg.distributed INPUT... -o OUT"
        )
    _join_process_group()
    rank, count = dist.get_rank(), dist.get_world_size()

    plan = _agree_on_inputs(arguments)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as selection:
        selection.write(plan)
        selection.flush()
        part = _ckavg(
            "average", f"--part={rank}/{count}", "--inputs-from", selection.name, *arguments
        )
    dist.barrier()

    if rank == 0:
        output = json.loads(plan)["output"]
        flags = _flags_for_commit(arguments)
        dry = "--dry-run" in arguments
        print(part if dry else _ckavg("commit", f"--output={output}", *flags), end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
    # gloo's threads can abort an interpreter that is shutting down, and torchrun would start over.
    os._exit(0)
