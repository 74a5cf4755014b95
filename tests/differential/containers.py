"""Writes a `Checkpoint` in each file format, and reads any output of ckavg back into one.

The real libraries do the encoding and decoding. The reader tells the format from the files, so
that a test can check which format ckavg chose.
"""

import json
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Optional

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pytrees import read_flax, read_orbax, write_flax, write_orbax

TORCH_FILES = ("zip", "legacy")
ZERO = ("zero2", "zero3")
PYTREES = ("orbax", "flax")
FOLDERS = ("hf", "peft", "dcp", "orbax", *ZERO)
ADAPTER_FILE = "adapter_model.safetensors"

# The keys under which a checkpoint of this test may hold a state dict.
WEIGHT_KEYS = ("model", "ema", "model_avg", "state_dict", "state_dict_ema")


@dataclass
class Checkpoint:
    """The contents of an input or an output. Tied weights are one tensor under two names."""

    container: str
    # Each state dict by its key. A format with no nesting has the one key "". ZeRO has its
    # float32 master weights under "", and at stage 2 their bfloat16 copies under "module".
    sets: dict
    optimizer: Optional[torch.Tensor] = None  # One of Adam's moments.
    scalars: dict = field(default_factory=dict)  # Entries that are not tensors, such as the step.
    config: Optional[dict] = None  # config.json or adapter_config.json.
    vocabulary: Optional[int] = None  # The number of tokens in tokenizer.json.
    pieces: int = 1  # The number of shards or ranks.
    shard_sizes: tuple = ()  # The size in bytes of each tensor of each shard, when read.

    # Only inputs have the remaining fields.
    path: Optional[Path] = None
    step: Optional[int] = None  # None if neither the name nor the content tells ckavg.
    previous_step: int = 0  # The step of the checkpoint before this one in its run.
    run: str = ""
    detected_keys: tuple = ("",)  # The sets that are averaged when --key is not given.


def write(checkpoint):
    checkpoint.path.parent.mkdir(parents=True, exist_ok=True)
    if checkpoint.container in FOLDERS:
        checkpoint.path.mkdir()
    WRITERS[checkpoint.container](checkpoint, checkpoint.path)


def _adam_state(moment):
    return {"state": {0: {"exp_avg": moment}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def _dense(tensors):
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}


def _write_torch(checkpoint, path):
    state = {key: OrderedDict(tensors) for key, tensors in checkpoint.sets.items()}
    if checkpoint.optimizer is not None:
        state["optimizer"] = _adam_state(checkpoint.optimizer)
    is_zip = checkpoint.container == "zip"
    torch.save({**state, **checkpoint.scalars}, path, _use_new_zipfile_serialization=is_zip)


def _write_safetensors(checkpoint, path):
    save_file(_dense(checkpoint.sets[""]), path, {"format": "pt"})


def _write_npz(checkpoint, path):
    np.savez(path, **{name: tensor.numpy() for name, tensor in checkpoint.sets[""].items()})


def _write_trainer_files(checkpoint, path, config_name):
    (path / config_name).write_text(json.dumps(checkpoint.config))
    (path / "trainer_state.json").write_text(json.dumps(checkpoint.scalars))
    if checkpoint.optimizer is not None:
        torch.save(_adam_state(checkpoint.optimizer), path / "optimizer.pt")
    if checkpoint.vocabulary is not None:
        tokens = {f"w{index}": index for index in range(checkpoint.vocabulary)}
        model = {"type": "WordLevel", "vocab": tokens, "unk_token": "w0"}
        tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
        (path / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_hugging_face(checkpoint, path):
    _write_trainer_files(checkpoint, path, "config.json")
    tensors, count = _dense(checkpoint.sets[""]), checkpoint.pieces
    if count == 1:
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        return
    files = {}
    for index in range(count):
        shard = dict(list(tensors.items())[index::count])
        name = f"model-{index + 1:05}-of-{count:05}.safetensors"
        save_file(shard, path / name, {"format": "pt"})
        files.update(dict.fromkeys(shard, name))
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    index = {"metadata": metadata, "weight_map": files}
    (path / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_peft(checkpoint, path):
    _write_trainer_files(checkpoint, path, "adapter_config.json")
    _write_safetensors(checkpoint, path / ADAPTER_FILE)


def _write_distributed(checkpoint, path):
    import torch.distributed.checkpoint as dcp  # Slow to import, and most draws do not need it.

    state = {key: _dense(tensors) for key, tensors in checkpoint.sets.items()}
    state["optimizer"] = {"state": {"0": {"exp_avg": checkpoint.optimizer}}}
    writer = dcp.FileSystemWriter(path, thread_count=checkpoint.pieces, sync_files=False)
    dcp.save(state, storage_writer=writer, no_dist=True)


def _share(flat, rank, ranks):
    """One of ZeRO-3's equal slices of a parameter, padded with zeros."""
    size = math.ceil(len(flat) / ranks)
    return torch.nn.functional.pad(flat, (0, size * ranks - len(flat)))[rank * size :][:size]


def _write_zero(checkpoint, path):
    """The float32 tensors are the parameters, and all others are buffers."""
    tensors, ranks = _dense(checkpoint.sets[""]), checkpoint.pieces
    masters = {name: t for name, t in tensors.items() if t.dtype == torch.float32}
    flats = [master.flatten() for master in masters.values()]
    is_stage_3 = checkpoint.container == "zero3"
    halves = {n: (torch.empty(0) if is_stage_3 else t).bfloat16() for n, t in masters.items()}
    state = {
        "module": OrderedDict({**tensors, **halves}),
        "buffer_names": [name for name in tensors if name not in masters],
        "param_shapes": [OrderedDict((name, t.shape) for name, t in masters.items())],
        "shared_params": {},
        "ds_version": "0.20.3",
        **checkpoint.scalars,
    }
    for rank in range(ranks):
        if is_stage_3:
            torch.save(state, path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
            flat = torch.cat([_share(flat, rank, ranks) for flat in flats])
            own = {"zero_stage": 3, "fp32_flat_groups": [flat], "partition_count": ranks}
        else:
            torch.save(state, path / "mp_rank_00_model_states.pt")
            groups = [torch.cat(flats).chunk(ranks)[rank].clone()]
            own = {"single_partition_of_fp32_groups": groups, "partition_count": [ranks]}
            own["zero_stage"] = 2
        own["base_optimizer_state"] = _adam_state(checkpoint.optimizer)
        file = path / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": own}, file)


def _write_pytree(checkpoint, path):
    tree = {**checkpoint.sets, "opt_state": {"mu": checkpoint.optimizer}}
    if checkpoint.container == "flax":
        write_flax({**tree, **checkpoint.scalars}, path, chunk=[None, 5, 9][checkpoint.step % 3])
    else:
        write_orbax(tree, path, cuts=checkpoint.pieces, zarr3=checkpoint.run == "b")


WRITERS = {
    "orbax": _write_pytree,
    "flax": _write_pytree,
    "zip": _write_torch,
    "legacy": _write_torch,
    "safetensors": _write_safetensors,
    "npz": _write_npz,
    "hf": _write_hugging_face,
    "peft": _write_peft,
    "dcp": _write_distributed,
    "zero2": _write_zero,
    "zero3": _write_zero,
}


def read(path):
    path = Path(path)
    if path.is_dir():
        if (path / "_CHECKPOINT_METADATA").exists():
            return _from_pytree("orbax", read_orbax(path))
        if (path / ".metadata").exists():
            return _read_distributed(path)
        if any(path.glob("*_model_states.pt")):
            return _read_zero(path)
        return _read_model_folder(path)
    start = path.read_bytes()[:9]
    if start.endswith(b"{"):
        return Checkpoint("safetensors", {"": load_file(path)})
    if start[2:].startswith(b"params"):
        return _from_pytree("flax", read_flax(path))
    if not start.startswith(b"PK"):
        return _read_torch(path, "legacy")
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None, "a checksum in the zip is wrong"
        is_numpy = any(name.endswith(".npy") for name in archive.namelist())
    return _read_npz(path) if is_numpy else _read_torch(path, "zip")


def _load(file):
    return torch.load(file, weights_only=False)


def _moment_in(adam_state):
    return adam_state["state"][0]["exp_avg"] if adam_state else None


def _json_in(file):
    return json.loads(file.read_text()) if file.exists() else None


def _read_torch(path, container):
    state = _load(path)
    if all(map(torch.is_tensor, state.values())):
        return Checkpoint(container, {"": state})
    sets = {key: state.pop(key) for key in WEIGHT_KEYS if key in state}
    return Checkpoint(container, sets, _moment_in(state.pop("optimizer", None)), state)


def _from_pytree(container, tree):
    sets = {key: tree.pop(key) for key in ("params", "ema")}
    return Checkpoint(container, sets, tree.pop("opt_state", {}).get("mu"), tree)


def _read_npz(path):
    def as_tensor(array):
        if array.dtype.kind == "V" and array.itemsize == 2:  # NumPy has no bfloat16.
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    with np.load(path) as arrays:
        tensors = {name: as_tensor(arrays[name]) for name in arrays if name != "ckavg.json"}
    return Checkpoint("npz", {"": tensors})


def _read_model_folder(path):
    shards = {file.name: load_file(file) for file in sorted(path.glob("*.safetensors"))}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    assert len(tensors) == sum(map(len, shards.values())), "two shards hold the same name"
    index = _json_in(path / "model.safetensors.index.json")
    if index or len(shards) > 1:
        assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    optimizer = path / "optimizer.pt"
    tokenizer = _json_in(path / "tokenizer.json")
    return Checkpoint(
        "peft" if ADAPTER_FILE in shards else "hf",
        {"": tensors},
        optimizer=_moment_in(_load(optimizer)) if optimizer.exists() else None,
        scalars=_json_in(path / "trainer_state.json") or {},
        config=_json_in(path / "adapter_config.json") or _json_in(path / "config.json"),
        vocabulary=len(tokenizer["model"]["vocab"]) if tokenizer else None,
        pieces=len(shards),
        shard_sizes=tuple([t.nbytes for t in shard.values()] for shard in shards.values()),
    )


def _read_distributed(path):
    """Follows the metadata by hand, because `dcp.load` takes longer than a whole draw may."""
    metadata = pickle.loads((path / ".metadata").read_bytes())
    files = {file.name: file.read_bytes() for file in path.glob("*.distcp")}
    found = Checkpoint("dcp", {})
    for index, place in metadata.storage_data.items():
        tensor = _load(BytesIO(files[place.relative_path][place.offset :][: place.length]))
        declared = metadata.state_dict_metadata[index.fqn]
        assert (tensor.dtype, tensor.shape) == (declared.properties.dtype, declared.size)
        key, name = index.fqn.split(".", 1)
        if key == "optimizer":
            found.optimizer = tensor
        else:
            found.sets.setdefault(key, {})[name] = tensor
    assert len(metadata.storage_data) == len(metadata.state_dict_metadata)
    return found


def _read_zero(path):
    first = min(path.glob("*_model_states.pt"))
    state, is_stage_3 = _load(first), first.name.startswith("zero_pp")
    found = Checkpoint("zero3" if is_stage_3 else "zero2", {})
    found.scalars = {"global_steps": state["global_steps"]}
    if not is_stage_3:
        found.sets["module"] = state["module"]
    ranks = [_load(file)["optimizer_state_dict"] for file in sorted(path.glob("*optim_states.pt"))]
    if not ranks:
        return found
    if is_stage_3:
        flats = [rank["fp32_flat_groups"][0] for rank in ranks]
    else:
        flats = [torch.cat([rank["single_partition_of_fp32_groups"][0] for rank in ranks])]
    tensors, offset = dict(state["module"]), 0
    for name, shape in state["param_shapes"][0].items():
        size = math.ceil(shape.numel() / len(flats))
        joined = torch.cat([flat[offset : offset + size] for flat in flats])
        tensors[name] = joined[: shape.numel()].view(shape)
        offset += size
    found.sets[""] = tensors
    found.optimizer = _moment_in(ranks[0]["base_optimizer_state"])
    return found
