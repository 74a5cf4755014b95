"""Distributed checkpoints as many ranks would save them, written with torch's own classes."""

from __future__ import annotations

import io
import pickle
import shutil
from pathlib import Path

import torch
from torch.distributed.checkpoint import filesystem, metadata

import workload


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is "RANKS:TENSORS:ROW_SIZE". Each rank holds one row of every tensor."""
    ranks, tensors, row = (int(size) for size in shape.split(":"))
    saved = io.BytesIO()
    torch.save(torch.rand(1, row), saved)
    chunk = saved.getvalue()
    names = [f"model.layers.{i}.weight" for i in range(tensors)]

    first = folder / "step-1"
    first.mkdir()
    places = {}
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        (first / file).write_bytes(chunk * tensors)
        for i, name in enumerate(names):
            place = filesystem._StorageInfo(file, i * len(chunk), len(chunk))
            places[metadata.MetadataIndex(name, (rank, 0), rank)] = place
    described: dict[str, metadata.STORAGE_TYPES] = {
        name: metadata.TensorStorageMetadata(
            metadata.TensorProperties(torch.float32),
            torch.Size([ranks, row]),
            [
                metadata.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, row]))
                for rank in range(ranks)
            ],
        )
        for name in names
    }
    (first / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(described, None, places)))
    for step in range(2, count + 1):
        shutil.copytree(first, folder / f"step-{step}")
    workload.record(folder, [f"step-{n + 1}" for n in range(count)])


if __name__ == "__main__":
    workload.main(make)
