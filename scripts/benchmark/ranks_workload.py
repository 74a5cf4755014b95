"""ZeRO-3 checkpoints of a large cluster, in DeepSpeed's layout but with very small tensors."""

from __future__ import annotations

import os
from pathlib import Path

import torch

import workload


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is "RANKS:TENSORS". Each rank holds two rows of every tensor."""
    ranks, tensors = (int(size) for size in shape.split(":"))
    shapes = {f"model.layers.{i}.weight": torch.Size([ranks * 2, 5]) for i in range(tensors)}
    module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
    start = torch.randn(tensors * 10)
    for step in range(1, count + 1):
        tag = folder / f"global_step{step}"
        tag.mkdir()
        model = {"module": module, "param_shapes": [shapes], "shared_params": {}}
        masters = [start + 0.01 * torch.randn_like(start)]
        optimizer = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": masters}
        for kind, state in ("model", model), ("optim", {"optimizer_state_dict": optimizer}):
            names = [
                tag / f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in range(ranks)
            ]
            torch.save(state, names[0])
            for name in names[1:]:
                os.link(names[0], name)
    workload.record(folder, [f"global_step{n + 1}" for n in range(count)])


if __name__ == "__main__":
    workload.main(make)
