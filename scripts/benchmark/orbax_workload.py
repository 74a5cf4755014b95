"""Runs that Orbax saves with Adam's state, and a script on Orbax that averages them."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", ENABLE_ORBAX_PROMETHEUS_TELEMETRY="false")

import jax
import numpy
import optax
import orbax.checkpoint as ocp
import tensorstore

import workload


def chunks_of(item: Path) -> dict[str, tuple[str, int, int]]:
    """Each large chunk's data file, offset and stored size, by its array's name."""
    base = tensorstore.KvStore.open(f"file://{item}/").result()
    root = tensorstore.ocdbt.dump(base).result()["versions"][-1]["root"]["location"]
    places = {}
    for entry in tensorstore.ocdbt.dump(base, root).result()["entries"]:
        if "indirect_value" in entry:
            _, folder, file, offset, size = entry["indirect_value"].split(":")
            name = entry["key"].decode().split("/")[0]
            places[name] = (str(item / folder / file), int(offset), int(size))
    return places


def make(folder: Path, shape: str, count: int) -> None:
    """`shape` is "ARRAYS:ROWS:COLUMNS". One device saves each array as one chunk."""
    arrays, rows, columns = (int(size) for size in shape.split(":"))
    random = numpy.random.default_rng(0)

    def draw(scale: float) -> dict[str, Any]:
        size = (rows, columns)
        return {f"w{i}": scale * random.standard_normal(size, "float32") for i in range(arrays)}

    params, change = draw(0.02), draw(0.001)
    moments = optax.ScaleByAdamState(numpy.int32(1), change, jax.tree.map(numpy.square, change))
    with ocp.CheckpointManager(folder) as manager:
        for step in range(1, count + 1):
            params = jax.tree.map(numpy.add, params, change)
            state = {"params": params, "opt_state": (moments,), "step": step}
            manager.save(step, args=ocp.args.StandardSave(state))
            manager.wait_until_finished()

    steps = [str(step) for step in range(count, 0, -1)]
    places = [chunks_of(folder / step / "default") for step in steps]
    runs: list[workload.Run] = []
    for name, (file, offset, stored) in places[0].items():
        if name.startswith("params."):
            runs.append((4 * rows * columns, "weights", [each[name] for each in places]))
        else:
            runs.append((stored, "optimizer", [(file, offset)]))
    workload.record(folder, steps, runs)


def restore_weights(step: Path) -> Any:
    item, checkpointer = step / "default", ocp.PyTreeCheckpointer()
    wanted = {"params": checkpointer.metadata(item).item_metadata.tree["params"]}
    how = jax.tree.map(lambda _: ocp.RestoreArgs(numpy.ndarray), wanted)
    arguments = ocp.args.PyTreeRestore(wanted, how, partial_restore=True)
    return checkpointer.restore(item, arguments)["params"]


def script(output: Path, inputs: list[Path]) -> None:
    """Restores only the newest optimizer, and adds in place."""
    state = ocp.PyTreeCheckpointer().restore(inputs[0] / "default")
    for step in inputs[1:]:
        for name, array in restore_weights(step).items():
            state["params"][name] += array
    for array in state["params"].values():
        array /= len(inputs)
    ocp.PyTreeCheckpointer().save(output / "default", state)


def compare(ours: Path, theirs: Path) -> None:
    if not jax.tree.all(jax.tree.map(numpy.array_equal, *map(restore_weights, (ours, theirs)))):
        sys.exit("the outputs differ")


if __name__ == "__main__":
    workload.main(make, compare, script=script)
