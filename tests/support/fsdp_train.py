"""Under torchrun: trains with FSDP2 and saves, or loads a checkpoint and writes out what it found.

save FOLDER SEED | load FOLDER
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

verb, folder, *seed = sys.argv[1:]
dist.init_process_group("gloo")
torch.manual_seed(int(seed[0]) if seed else 0)
# Seven rows cut unevenly, and one row leaves some ranks with nothing.
model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Linear(7, 1))
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
by_column = dist.get_world_size() == 3
fully_shard(
    model,
    mesh=mesh,
    shard_placement_fn=lambda p: Shard(1) if by_column and p.shape[-1] == 6 else None,
)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
model(torch.randn(4, 6)).sum().backward()
optimizer.step()

weights, moments = get_state_dict(model, optimizer)
state = {"app": {"model": weights, "optim": moments}, "seed": seed}
if verb == "save":
    dcp.save(state, checkpoint_id=folder)
else:
    dcp.load({"app": state["app"]}, checkpoint_id=folder)
whole = {
    "model": {name: tensor.full_tensor() for name, tensor in weights.items()},
    "moment": moments["state"]["0.weight"]["exp_avg"].full_tensor(),
}
if dist.get_rank() == 0:
    torch.save(whole, f"{folder}.whole.pt")
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down.
