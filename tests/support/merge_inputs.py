"""Tiny bases, fine-tunes and adapters for the tests of merging."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from command import ckavg, codes

PREFIX = "base_model.model."


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write_model(folder, tensors, shards=1, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for i in range(shards):
        name = f"model-{i + 1:05}-of-{shards:05}" if shards > 1 else "model"
        save_file(dict(list(tensors.items())[i::shards]), f"{folder}/{name}.safetensors")
    Path(folder, "config.json").write_text(json.dumps({"model_type": "toy", **config}))
    return folder


def write_adapter(folder, tensors, file="adapter_model.safetensors", **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file({PREFIX + name: t for name, t in tensors.items()}, f"{folder}/{file}")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, **config}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
    return folder


def factors(seed, module="layers.0.q_proj", rows=6, columns=5, rank=2):
    return {
        f"{module}.lora_A.weight": normal(seed, rank, columns),
        f"{module}.lora_B.weight": normal(seed + 99, rows, rank),
    }


def update_of(pair, scale=2):
    a, b = pair.values()
    return scale * b @ a


def tensors_in(folder):
    return {
        name: t
        for file in sorted(Path(folder).glob("*.safetensors"))
        for name, t in load_file(file).items()
    }


WEIGHT = "layers.0.q_proj.weight"
PAIR = factors(1)
SMALL = {WEIGHT: normal(0, 6, 5), "norm.weight": normal(1, 5)}


def merged(*words, warnings=()):
    result = ckavg(*words, "--base", "base", "-o", "out", "--no-fsync")
    assert codes(result) == list(warnings), result["warnings"]
    return tensors_in("out")
