"""For each format, the real library's way to write a state dict and to read one back."""

import io
import json
import tempfile
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from bundles import read_bundle, write_bundle
from checkpoints import load
from pytrees import read_flax, read_orbax, write_flax, write_orbax


def write_shards(model, path, count=2, stem="model", suffix="safetensors", index=True):
    Path(path).mkdir(parents=True)
    weight_map = {}
    for i in range(count):
        shard = dict(list(model.items())[i::count])
        name = f"{stem}-{i + 1:05}-of-{count:05}.{suffix}"
        if suffix == "bin":
            torch.save(shard, Path(path, name))
        else:
            save_file(shard, Path(path, name), {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
    if index:
        sizes = {"total_parameters": 1, "total_size": sum(t.nbytes for t in model.values())}
        content = {"metadata": sizes, "weight_map": weight_map}
        Path(path, f"{stem}.{suffix}.index.json").write_text(json.dumps(content, indent=2))
    return path


def read_shards(path):
    shards = [
        *map(load_file, Path(path).glob("*.safetensors")),
        *map(load, Path(path).glob("*.bin")),
    ]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def write_distributed(model, path):
    dcp.save({"model": model}, storage_writer=dcp.FileSystemWriter(path, thread_count=2))


def read_distributed(path):
    with tempfile.NamedTemporaryFile() as whole:
        dcp_to_torch_save(path, whole.name)
        return load(whole.name)


def write_tensorflow(model, path):
    def as_array(tensor):
        data = bytes(tensor.flatten().view(torch.uint8).numpy())
        return str(tensor.dtype).removeprefix("torch."), [*tensor.shape], data

    write_bundle({name: as_array(tensor) for name, tensor in model.items()}, path)


def read_tensorflow(path):
    def as_tensor(dtype, shape, data):
        dtype = getattr(torch, dtype)
        flat = (
            torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
        )
        return flat.reshape(shape)

    return {name: as_tensor(*array) for name, array in read_bundle(path).items()}


def write_tree(model, path):
    Path(path, "nets").mkdir(parents=True)
    torch.save({"model": model}, Path(path, "nets/policy.pt"))
    torch.save({"state": {}, "param_groups": []}, Path(path, "optimizer.pt"))
    Path(path, "notes.txt").write_text("copied")
    return path


def write_zip_of_files(model, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo("data"), '{"num_timesteps": 5}')
        with archive.open(zipfile.ZipInfo("policy.pth"), "w") as member:
            torch.save(model, member)
    return path


def read_zip_of_files(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None and archive.namelist() == ["data", "policy.pth"]
        return torch.load(io.BytesIO(archive.read("policy.pth")))


FORMATS = {
    "tensorflow": (write_tensorflow, read_tensorflow),
    "distributed": (write_distributed, lambda p: read_distributed(p)["model"]),
    "torch": (lambda m, p: torch.save({"model": m}, p), lambda p: load(p)["model"]),
    "legacy": (lambda m, p: torch.save(m, p, _use_new_zipfile_serialization=False), load),
    "safetensors": (save_file, load_file),
    "shards": (write_shards, read_shards),
    "plain_shards": (lambda m, p: write_shards(m, p, 3, index=False), read_shards),
    "pickled_shards": (lambda m, p: write_shards(m, p, 2, "pytorch_model", "bin"), read_shards),
    "orbax": (write_orbax, read_orbax),
    "orbax_plain": (lambda m, p: write_orbax(m, p, 1, zarr3=True, ocdbt=False), read_orbax),
    "flax": (lambda m, p: write_flax(m, p, chunk=40_000), read_flax),
    "tree": (write_tree, lambda p: load(Path(p, "nets/policy.pt"))["model"]),
    "zip_of_files": (write_zip_of_files, read_zip_of_files),
}
