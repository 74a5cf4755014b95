"""PyTorch checkpoints with Adam's state, and the Python that averages them."""

from __future__ import annotations

import argparse
import sys
from collections import OrderedDict
from pathlib import Path

import torch

import workload


def transformer(width: int, layers: int, vocabulary: int) -> OrderedDict[str, torch.Tensor]:
    model = torch.nn.Transformer(width, 8, layers, layers, 4 * width, batch_first=True)
    embedding = torch.empty(vocabulary, width)
    ties = ("encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection")
    return OrderedDict(**{f"{name}.weight": embedding for name in ties}, **model.state_dict())


def blocks(count: int, size: int) -> OrderedDict[str, torch.Tensor]:
    return OrderedDict((f"layers.{i}.weight", torch.empty(size)) for i in range(count))


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is "transformer:WIDTH:LAYERS:VOCABULARY" or "blocks:COUNT:SIZE"."""
    kind, *sizes = shape.split(":")
    numbers = [int(size) for size in sizes]
    model = transformer(*numbers) if kind == "transformer" else blocks(*numbers)
    weights = list({id(weight): weight for weight in model.values()}.values())
    torch.manual_seed(0)
    adam = {
        i: {"step": 1, "exp_avg": torch.rand_like(w), "exp_avg_sq": torch.rand_like(w)}
        for i, w in enumerate(weights)
    }
    names = [f"checkpoint{epoch}.pt" for epoch in range(1, count + 1)]
    for epoch, name in enumerate(names, 1):
        for weight in weights:
            weight.uniform_(-0.1, 0.1)
        state = {
            "args": argparse.Namespace(arch=kind),
            "model": model,
            "optimizer_history": [{"num_updates": 1000 * epoch}],
            "last_optimizer_state": {"state": adam, "param_groups": []},
        }
        torch.save(state, folder / name)

    # Storages are numbered as they are first mentioned, so the weights come first.
    readers = [torch._C.PyTorchFileReader(str(folder / name)) for name in names]
    runs = []
    for key, tensor in enumerate(weights + [w for w in weights for _ in range(2)]):
        sources = zip(names if key < len(weights) else names[:1], readers)
        places = [(name, reader.get_record_offset(f"data/{key}")) for name, reader in sources]
        runs.append((tensor.nbytes, "out", places))
    workload.record(folder, names, runs)


def usual(output: Path, inputs: list[Path]) -> None:
    state = torch.load(inputs[0], weights_only=False)
    total = OrderedDict((name, weight.clone()) for name, weight in state["model"].items())
    for path in inputs[1:]:
        for name, weight in torch.load(path, weights_only=False)["model"].items():
            total[name] += weight
    for weight in total.values():
        weight /= len(inputs)
    torch.save({**state, "model": total}, output)


def mapped(output: Path, inputs: list[Path]) -> None:
    """Reads no other optimizer's state, and sums each tied weight once."""
    states = [torch.load(path, weights_only=False, mmap=True) for path in inputs]
    model = states[0]["model"]
    for name in {weight.data_ptr(): name for name, weight in model.items()}.values():
        for other in states[1:]:
            model[name] += other["model"][name]
        model[name] /= len(inputs)
    torch.save(states[0], output)


def compare(ours: Path, theirs: Path) -> None:
    a, b = (torch.load(path, weights_only=False, mmap=True)["model"] for path in (ours, theirs))
    if list(a) != list(b) or not all(torch.equal(a[name], b[name]) for name in a):
        sys.exit(f"{ours} and {theirs} differ")


if __name__ == "__main__":
    workload.main(make, compare, usual=usual, mmap=mapped)
