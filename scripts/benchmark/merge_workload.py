"""A bfloat16 Llama with three fine-tunes and five adapters, and the merges of PEFT and mergekit."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import sharded_workload
import workload

RANK = 16


def write_adapter(folder: Path, adapters: list[dict[str, torch.Tensor]]) -> None:
    """Several adapters are set side by side, as one that has the mean of their updates."""
    tensors = {
        name: torch.cat([adapter[name] for adapter in adapters], 0 if "lora_A" in name else 1)
        for name in adapters[0]
    }
    modules = sorted({name.split(".")[-3] for name in tensors})
    config = {
        "peft_type": "LORA",
        "r": RANK * len(adapters),
        "lora_alpha": 32,
        "target_modules": modules,
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


def make(folder: Path, layers: str, count: int) -> None:
    sharded_workload.make(folder, layers, 1)
    base = (folder / "checkpoint-500").rename(folder / "base")
    # Each change is a part that all share plus a part of its own, as windows on one pool.
    pool = torch.randn(sharded_workload.VOCABULARY * sharded_workload.WIDTH + 2**20) * 0.001
    for number in range(1, count + 1):
        tuned = folder / f"tuned-{number}"
        shutil.copytree(base, tuned, ignore=shutil.ignore_patterns("*.safetensors"))
        for shard in base.glob("*.safetensors"):
            tensors = {
                name: (pool[: t.numel()] + pool[1000 * number :][: t.numel()])
                .view(t.shape)
                .add_(t)
                .bfloat16()
                for name, t in load_file(shard).items()
            }
            save_file(tensors, tuned / shard.name, {"format": "pt"})

    shapes = sharded_workload.llama_shapes(int(layers))
    adapters = []
    for number in range(1, 6):
        adapter = {}
        for name, shape in shapes.items():
            if name.endswith("_proj.weight"):
                module = "base_model.model." + name.removesuffix(".weight")
                adapter[f"{module}.lora_A.weight"] = 0.02 * torch.randn(RANK, shape[1])
                adapter[f"{module}.lora_B.weight"] = 0.02 * torch.randn(shape[0], RANK)
        adapters.append(adapter)
        write_adapter(folder / f"adapter-{number}", [adapter])
    write_adapter(folder / "adapters-joined", adapters)
    workload.record(folder, ["base"])


def merge_with_peft(output: Path, inputs: list[Path]) -> None:
    import peft
    import transformers

    base, adapter = inputs
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)


def compare(ours: Path, theirs: Path) -> None:
    """mergekit computes in bfloat16, and draws other masks for DARE. So the two changes from the
    base need only be alike in size and in direction."""
    name = "model.layers.3.mlp.up_proj.weight"
    base, first, second = (
        next(t[name] for t in map(load_file, folder.glob("*.safetensors")) if name in t)
        .double()
        .flatten()
        for folder in (ours.with_name("base"), ours, theirs)
    )
    first, second = first - base, second - base
    ratio, cosine = (
        float(first.norm() / second.norm()),
        float(torch.cosine_similarity(first, second, 0)),
    )
    print(
        f"Beside the peer's change, ckavg's has a size of {ratio:.4f} and a cosine of {cosine:.4f}."
    )
    if abs(ratio - 1) > 0.03 or cosine < (0.5 if "dare" in theirs.name else 0.97):
        sys.exit(f"{ours} and {theirs} differ")


if __name__ == "__main__":
    workload.main(make, compare, peft=merge_with_peft)
