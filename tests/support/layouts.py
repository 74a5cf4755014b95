"""Writes and reads the layouts of large and specialised trainers, with no trainer installed.

The containers are the real libraries'. What goes into them follows the trainers' source, and
tests/frameworks has the real trainers do the same.
"""

import argparse
import io
import json
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from checkpoints import load, save
from formats import FORMATS, read_distributed, read_tensorflow, write_tensorflow


def cut(flat, ranks):
    """Equal pieces, of which the last are padded."""
    size = -(-flat.numel() // ranks)
    return torch.cat([flat, flat.new_zeros(size * ranks - flat.numel())]).view(ranks, size)


def write_zero(model, path, stage, ranks=2, **client_state):
    """The float32 tensors are parameters, in bfloat16 in the module. The rest are buffers."""
    masters = {n: t for n, t in model.items() if t.dtype == torch.float32 and t.numel() > 0}
    for rank in range(ranks):
        halves = {n: (t if stage < 3 else torch.empty(0)).bfloat16() for n, t in masters.items()}
        state = {
            "module": OrderedDict({**model, **halves}),
            "buffer_names": [name for name in model if name not in masters],
            "param_shapes": [OrderedDict((name, t.shape) for name, t in masters.items())],
            "shared_params": {},
            "ds_version": "0.20.3",
            **client_state,
        }
        if stage == 3:
            save(f"{path}/zero_pp_rank_{rank}_mp_rank_00_model_states.pt", state)
            flat = torch.cat([cut(t.flatten(), ranks)[rank] for t in masters.values()])
            own = {"fp32_flat_groups": [flat], "partition_count": ranks}
        else:
            save(f"{path}/mp_rank_00_model_states.pt", state)
            flat = torch.cat([t.flatten() for t in masters.values()]).chunk(ranks)[rank].clone()
            own = {"single_partition_of_fp32_groups": [flat], "partition_count": [ranks]}
        own["base_optimizer_state"] = {"state": {0: {"exp_avg": flat[:2] * 2}}, "param_groups": []}
        file = f"{path}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        save(file, {"optimizer_state_dict": own})
    return path


def read_zero(path):
    first = load(min(Path(path).glob("*_model_states.pt")))
    # The length comes first, so that rank 10 follows rank 9.
    files = sorted(Path(path).glob("*optim_states.pt"), key=lambda file: (len(file.name), file))
    states = [load(file)["optimizer_state_dict"] for file in files]
    is_stage_3 = "fp32_flat_groups" in states[0]
    key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    flats = [state[key][0] for state in states]
    flats = flats if is_stage_3 else [torch.cat(flats)]
    model, at = dict(first["module"]), 0
    for name, shape in first["param_shapes"][0].items():
        size = -(-shape.numel() // len(flats))
        whole = torch.cat([flat[at : at + size] for flat in flats])[: shape.numel()].view(shape)
        assert is_stage_3 or torch.equal(model[name], whole.bfloat16())
        model[name], at = whole, at + size
    return model


def write_verl(model, path, mesh=(2,), axis=0):
    """The mesh's last dimension shards, and any before it replicates."""
    ranks = int(np.prod(mesh))
    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        devices, state = init_device_mesh("cpu", mesh), {}
        for name, whole in model.items():
            state[name] = whole
            if whole.is_floating_point() and whole.dim() > axis and whole.numel() > 0:
                size = -(-whole.shape[axis] // mesh[-1])
                start = min(size * (rank % mesh[-1]), whole.shape[axis])
                own = whole.narrow(axis, start, min(size, whole.shape[axis] - start)).clone()
                placements = [Replicate()] * (len(mesh) - 1) + [Shard(axis)]
                state[name] = DTensor.from_local(
                    own, devices, placements, shape=whole.shape, stride=whole.stride()
                )
        save(f"{path}/actor/model_world_size_{ranks}_rank_{rank}.pt", state)
        dist.destroy_process_group()
    return path


def read_verl(path, first=0, axis=0):
    ranks = [load(file) for file in sorted(Path(path).glob("actor/model_*.pt"))][first:]
    return {
        name: torch.cat([r[name]._local_tensor for r in ranks], axis)
        if isinstance(t, DTensor)
        else t
        for name, t in ranks[0].items()
    }


def write_safetensors_ranks(model, path, ranks=2):
    Path(path).mkdir(parents=True)
    for rank in range(ranks):
        own, offsets = {}, {}
        for name, whole in model.items():
            pieces = whole.chunk(ranks) if whole.dim() and whole.numel() else [whole]
            if rank < len(pieces):
                own[name] = pieces[rank].contiguous()
                start = [sum(len(piece) for piece in pieces[:rank])] + [0] * whole.dim()
                offsets[name] = {"saved_offsets": start[: whole.dim()]}
        notes = {"format": "pt", "DCP_SHARDING_INFO": json.dumps(offsets)}
        save_file(own, f"{path}/shard-{rank + 1:05}-model-00001-of-00001.safetensors", notes)


def read_safetensors_ranks(path):
    ranks = [load_file(file) for file in sorted(Path(path).glob("shard-*"))]
    return {
        name: torch.cat([rank[name] for rank in ranks if name in rank]) if t.dim() else t
        for name, t in ranks[0].items()
    }


def write_fsdp(model, path):
    dcp.save({"model": model}, checkpoint_id=f"{path}/pytorch_model_fsdp_0")
    dcp.save({"optimizer": {"exp_avg": torch.ones(2)}}, checkpoint_id=f"{path}/optimizer_0")
    save(f"{path}/random_states_0.pkl", {"step": 0})


def write_megatron_rank(model, path, rank="00", optimizer=None, **arguments):
    state = {"args": argparse.Namespace(**arguments), "model": model, "optimizer": optimizer}
    save(f"{path}/mp_rank_{rank}/model_optim_rng.pt", state)


def write_speechbrain(model, path, notes="unixtime: 1.5\nend-of-epoch: true\n"):
    save(f"{path}/model.ckpt", model)
    Path(path, "CKPT.yaml").write_text("# yamllint disable\n" + notes)


def write_nemo(model, path, form=tarfile.PAX_FORMAT):
    torch.save(model, weights := io.BytesIO())
    members = {
        "./model_config.yaml": b"target: Model\n",
        "./model_weights.ckpt": weights.getvalue(),
        "./" + "long" * 30 + "_tokenizer.model": b"pieces",
    }
    with tarfile.open(path, "w", format=form) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    return path


def read_nemo(path):
    with tarfile.open(path) as archive:
        assert archive.extractfile(archive.getmembers()[-1]).read() == b"pieces"
        return torch.load(archive.extractfile("./model_weights.ckpt"))


def as_array(tensor):
    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view("V2") if is_bfloat16 else tensor.numpy()


def as_tensor(array):
    array = np.array(array)
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)


def write_npz(model, path, write=np.savez):
    with open(path, "wb") as file:
        write(file, **{name: as_array(tensor) for name, tensor in model.items()})
    return path


def read_npz(path):
    return {name: as_tensor(array) for name, array in np.load(path).items()}


def write_hdf5(model, path):
    with h5py.File(path, "w") as file:
        for name, tensor in model.items():
            file[name] = as_array(tensor)
            if tensor.dtype == torch.bfloat16:
                file[name].attrs["dtype"] = "bfloat16"
    return path


def read_hdf5(path):
    found = {}

    def add(name, item):
        if isinstance(item, h5py.Dataset):
            found[name] = as_tensor(item[...])

    with h5py.File(path) as file:
        file.visititems(add)
    return found


def write_keras(model, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "3.15.1"}')
        archive.writestr("model.weights.h5", write_hdf5(model, io.BytesIO()).getvalue())


def read_keras(path):
    return read_hdf5(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5")))


def write_saved_model(model, path):
    Path(path).mkdir(parents=True)
    write_tensorflow(model, f"{path}/variables")
    for file in Path(path, "variables").iterdir():
        file.rename(file.with_name("variables" + file.suffix)) if file.suffix else file.unlink()
    Path(path, "saved_model.pb").write_bytes(b"the graph")


def read_saved_model(path):
    assert Path(path, "saved_model.pb").read_bytes() == b"the graph"
    return read_tensorflow(Path(path, "variables"))


def write_nemo_folder(model, path):
    dcp.save(model, checkpoint_id=f"{path}/weights")
    Path(path, "context").mkdir()
    Path(path, "context/model.yaml").write_text("layers: 2")


def write_in_trainers_folder(model, path):
    write_zero(model, f"{path}/global_step7", 3)
    Path(path, "latest").write_text("global_step7")


LAYOUTS = {
    "zero2": (lambda m, p: write_zero(m, p, 2), read_zero),
    "zero3": (lambda m, p: write_zero(m, p, 3, ranks=3), read_zero),
    "zero3_in_folder": (write_in_trainers_folder, lambda p: read_zero(f"{p}/global_step7")),
    "fsdp": (write_fsdp, lambda p: read_distributed(f"{p}/pytorch_model_fsdp_0")["model"]),
    "verl": (write_verl, read_verl),
    "safetensors_ranks": (write_safetensors_ranks, read_safetensors_ranks),
    "megatron_ranks": (
        write_megatron_rank,
        lambda p: load(f"{p}/mp_rank_00/model_optim_rng.pt")["model"],
    ),
    "speechbrain": (write_speechbrain, lambda p: load(f"{p}/model.ckpt")),
    "nemo_folder": (write_nemo_folder, lambda p: read_distributed(f"{p}/weights")),
    "saved_model": (write_saved_model, read_saved_model),
    "nemo": (write_nemo, read_nemo),
    "npz": (write_npz, read_npz),
    "hdf5": (write_hdf5, read_hdf5),
    "keras": (write_keras, read_keras),
}
EVERY_FORM = FORMATS | LAYOUTS
