"""A run of DeepSpeed's ZeRO stage 3 on two ranks, and its conversion to one averaged model."""

from __future__ import annotations

import os
import struct
import sys
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import workload

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
RANKS = 2


def train(rank: int, folder: Path, layers: int, count: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=RANKS)
    import deepspeed

    # Its shared-memory collectives would be compiled first. gloo's do as well.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    model = torch.nn.Sequential(*(torch.nn.Linear(2047, 2047) for _ in range(layers)))
    engine = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-4),
        config={
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7},
        },
    )[0]
    for _ in range(count):
        engine.backward(engine(torch.randn(1, 2047).bfloat16()).float().square().mean())
        engine.step()
        engine.save_checkpoint(str(folder))
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down.


def find_masters(file: Path) -> tuple[int, int]:
    """The offset and the size of the flat master weights, which are the last storage."""
    with zipfile.ZipFile(file) as archive, file.open("rb") as raw:
        member = [item for item in archive.infolist() if "/data/" in item.filename][-1]
        raw.seek(member.header_offset + 26)
        return member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))), member.file_size


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is the number of layers, each of 4.2 million parameters."""
    torch.multiprocessing.spawn(train, (folder, int(shape), count), RANKS)
    tags = [f"global_step{step + 1}" for step in range(count)]
    runs: list[workload.Run] = []
    for rank in range(RANKS):
        files = [f"{tag}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for tag in tags]
        places = [find_masters(folder / file) for file in files]
        runs.append((places[0][1], "model", [(f, at) for f, (at, _) in zip(files, places)]))
    workload.record(folder, tags, runs)


def convert_and_average(output: Path, inputs: list[Path]) -> None:
    """zero_to_fp32.py's own function, with no file in between."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert

    total = convert(str(inputs[0].parent), inputs[0].name)
    for path in inputs[1:]:
        for name, tensor in convert(str(path.parent), path.name).items():
            total[name] += tensor
    output.mkdir()
    save_file(
        {name: t.div_(len(inputs)) for name, t in total.items()}, output / "model.safetensors"
    )


def compare(ours: Path, theirs: Path) -> None:
    found, expected = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    if found.keys() != expected.keys() or any(not t.equal(expected[n]) for n, t in found.items()):
        sys.exit("the outputs differ")


if __name__ == "__main__":
    workload.main(make, compare, script=convert_and_average)
