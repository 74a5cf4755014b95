"""Sharded bfloat16 folders in the shape of a Llama of 1.1 B parameters, and a script for them."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import workload

INDEX = "model.safetensors.index.json"
WIDTH, INNER, KEYS, VOCABULARY = 2048, 5632, 256, 32000
SHARD_BYTES = 500_000_000


def llama_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"},
        **{f"self_attn.{name}_proj": (KEYS, WIDTH) for name in "kv"},
        **{f"mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")},
        "mlp.down_proj": (WIDTH, INNER),
    }
    return {
        "model.embed_tokens.weight": (VOCABULARY, WIDTH),
        **{f"model.layers.{i}.{n}.weight": s for i in range(layers) for n, s in layer.items()},
        "model.norm.weight": (WIDTH,),
        "lm_head.weight": (VOCABULARY, WIDTH),
    }


def make(folder: Path, layers: str, count: int) -> None:
    shards: list[dict[str, torch.Size]] = [{}]
    for name, shape in llama_shapes(int(layers)).items():
        if 2 * sum(size.numel() for size in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = torch.Size(shape)
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    weight_map = {name: file for file, shard in zip(files, shards) for name in shard}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": int(layers),
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "vocab_size": VOCABULARY,
        "torch_dtype": "bfloat16",
    }
    # Each tensor is a window on one pool, since drawing 5 G random numbers would take minutes.
    torch.manual_seed(0)
    pool = (torch.randn(VOCABULARY * WIDTH + 2**20) * 0.02).bfloat16()
    names = [f"checkpoint-{500 * (i + 1)}" for i in range(count)]
    for name in names:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        (folder / name / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        for file, shard in zip(files, shards):
            tensors = {
                key: pool[int(torch.randint(2**20, ())) :][: size.numel()].view(size).clone()
                for key, size in shard.items()
            }
            save_file(tensors, folder / name / file, {"format": "pt"})
    runs = [
        ((folder / names[0] / file).stat().st_size, file, [(f"{name}/{file}", 0) for name in names])
        for file in files
    ]
    workload.record(folder, names, runs)


def script(output: Path, inputs: list[Path]) -> None:
    shutil.copytree(inputs[0], output, ignore=shutil.ignore_patterns("*.safetensors"))
    for shard in sorted(inputs[0].glob("*.safetensors")):
        first, *others = (safe_open(folder / shard.name, "pt") for folder in inputs)
        means = {}
        for name in first.offset_keys():
            total = first.get_tensor(name).float()
            for other in others:
                total += other.get_tensor(name)
            means[name] = total.div_(len(inputs)).bfloat16()
        save_file(means, output / shard.name, {"format": "pt"})


def compare(ours: Path, theirs: Path) -> None:
    """Allows a last place of the inputs' size, since a peer may round after each addition."""
    a, b = (
        {
            name: f
            for p in o.glob("*.safetensors")
            if (f := safe_open(p, "pt"))
            for name in f.offset_keys()
        }
        for o in (ours, theirs)
    )
    if set(a) != set(b):
        sys.exit(f"{ours} and {theirs} hold other tensors")
    worst = max(float((a[n].get_tensor(n) - b[n].get_tensor(n)).abs().max()) for n in a)
    if worst > 2**-10:
        sys.exit(f"{ours} and {theirs} differ by {worst}")
    print(f"The largest difference from {theirs.name} is {worst:.2g}.")


if __name__ == "__main__":
    workload.main(make, compare, script=script)
