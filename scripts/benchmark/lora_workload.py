"""PEFT's adapters, as the checkpoints of one run."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

import workload

MODULES = 128
WIDTH = 4096


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is the rank."""
    rank, state = int(shape), {}
    for module in range(MODULES):
        name = f"base_model.model.layers.{module}.proj"
        state[f"{name}.lora_A.weight"] = torch.randn(rank, WIDTH)
        state[f"{name}.lora_B.weight"] = torch.randn(WIDTH, rank)
    inputs = [f"adapter-{i}" for i in range(count)]
    for name in inputs:
        (folder / name).mkdir()
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 16}
        (folder / name / "adapter_config.json").write_text(json.dumps(config))
        save_file(state, folder / name / "adapter_model.safetensors")
        state = {key: t + 0.01 * torch.randn_like(t) for key, t in state.items()}
    workload.record(folder, inputs)


if __name__ == "__main__":
    workload.main(make)
