"""The Python functions that write no file. Each measurement is a process of its own.

As a script: in_memory.py NAME INPUT..., which prints the seconds and the MiB that the call adds.
"""

from __future__ import annotations

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import TOOLS, touch_memory, warm


def _mapped_mean(inputs: list[str]) -> Any:
    """Reads no optimizer's state, sums each tied weight once, and does so in place."""
    import torch

    models = [torch.load(path, weights_only=False, mmap=True)["model"] for path in inputs]
    for name in {weight.data_ptr(): name for name, weight in models[0].items()}.values():
        for other in models[1:]:
            models[0][name] += other[name]
        models[0][name] /= len(inputs)
    return models[0]


def _prepare(name: str, inputs: list[str]) -> Callable[[], Any]:
    """Does the imports and builds the model, neither of which is part of the call."""
    import numpy  # noqa: F401

    import ckavg

    # The inputs are random, and a warning would be the only thing written to the disk.
    quietly: dict[str, Any] = {"allow": "unrelated", "quiet": True}
    if name == "ckavg.load":
        return lambda: ckavg.load(inputs, **quietly)
    if name == "ckavg.iter_weights":
        return lambda: deque(ckavg.iter_weights(inputs, **quietly), maxlen=0)

    import torch

    if name == "torch.load, mmap":
        return lambda: _mapped_mean(inputs)
    first = ckavg.inspect(inputs[0])
    assert isinstance(first, ckavg.CheckpointInfo)
    shapes = [tensor.shape for tensor in first.tensors if tensor.role == "weights"]
    model = torch.nn.Module()
    model.layers = torch.nn.ModuleList(torch.nn.Module() for _ in shapes)
    for layer, shape in zip(model.layers, shapes):
        layer.weight = torch.nn.Parameter(torch.ones(shape))
    return lambda: ckavg.average_into(model, inputs, **quietly)


def _mebibytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) / 1024


def _measure(name: str, inputs: list[str]) -> None:
    call = _prepare(name, inputs)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = _mebibytes("VmRSS"), time.monotonic()
    call()
    seconds = time.monotonic() - start
    written = resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512
    print(json.dumps([seconds, _mebibytes("VmHWM") - before, written]))


def run(title: str, names: list[str], inputs: list[Path], runs: int, touch: int) -> None:
    env = {**os.environ, "CKAVG_EXECUTABLE": str(TOOLS / "ckavg")}
    env["PYTHONPATH"] = str(TOOLS.parents[1] / "src/python")
    samples: dict[str, list[list[float]]] = {name: [] for name in names}
    for _ in range(runs):
        for name in random.sample(names, len(names)):
            warm(inputs)
            touch_memory(touch)
            start = time.monotonic()
            printed = subprocess.check_output([sys.executable, __file__, name, *inputs], env=env)
            samples[name].append([time.monotonic() - start, *json.loads(printed)])
    print(
        f"\n| {title} | Seconds, with imports | Seconds of the call | Added MiB | Bytes written |"
    )
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, taken in samples.items():
        whole, call, memory, written = map(statistics.median, zip(*taken))
        print(f"| {name} | {whole:.3f} | {call:.3f} | {memory:.0f} | {written:.0f} |", flush=True)


if __name__ == "__main__":
    _measure(sys.argv[1], sys.argv[2:])
