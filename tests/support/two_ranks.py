"""Runs a function on two ranks of this machine, as a launcher would."""

import os

import torch.distributed as dist
import torch.multiprocessing


def _join(rank, function, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT="9", LOCAL_WORLD_SIZE="2")  # Only read: the ranks meet by a file.
    store = "file://" + os.path.abspath("ranks")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    function(rank, *arguments)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down.


def on_two_ranks(function, *arguments):
    """A failure on either rank is raised here."""
    torch.multiprocessing.start_processes(_join, (function, arguments), 2, start_method="fork")


def on_first_rank(function):
    """The other rank waits for it."""
    dist.barrier()
    if dist.get_rank() == 0:
        function()
    dist.barrier()
