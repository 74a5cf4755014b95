"""An output folder in a stand-in's bucket, and the commands that replace it."""

import itertools
import threading
from pathlib import Path

import torch

from command import ckavg
from formats import write_shards

INDEX = "model.safetensors.index.json"
ADDED = {"README.md": b"Notes on this model.", "logs/eval.txt": b"0.93"}


def local_files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def write_model(name, value, shards=2):
    """Gives the files of its average. The first shard is large enough to be sent as a part."""
    model = {"a": torch.full((9000,), float(value)), "b": torch.full((4,), float(value))}
    write_shards(model, name, shards)
    Path(name, "config.json").write_text('{"model_type": "toy"}')
    ckavg(name, "-o", f"{name}.out")
    return local_files(f"{name}.out")


def output_of(bucket, folder="out"):
    """The folder's files, without ckavg's hidden ones."""
    return {
        name: data for name, data in bucket.files(folder).items() if not name.startswith(".ckavg")
    }


def staged_in(bucket, folder="out"):
    """The files of each staging folder, by its key."""
    names = {
        name.split("/")[0] for name in bucket.files(folder) if name.startswith(".ckavg-staging")
    }
    return {f"{folder}/{name}": bucket.files(f"{folder}/{name}") for name in names}


def restorer(bucket):
    """Gives a function that puts the bucket back as it is now."""
    objects = dict(bucket.objects)
    return lambda: bucket.restore(objects)


def at_request(bucket, number, action, counts=lambda request: True):
    """Has `action(request, serve)` answer that request. The event says whether the request came."""
    counter, came = itertools.count(1), threading.Event()

    def intercept(request, serve):
        if not counts(request) or next(counter) != number:
            return serve(request)
        came.set()
        return action(request, serve)

    bucket.intercept = intercept
    return came
