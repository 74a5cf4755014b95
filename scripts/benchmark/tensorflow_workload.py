"""TensorFlow bundles of 63 M parameters with two slots each, and a TensorFlow script for them."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import workload

BLOCK = (512, 2048)


def make(folder: Path, shape: str, count: int) -> None:
    blocks = int(shape)

    def variables() -> list[tf.Variable]:
        return [tf.Variable(tf.random.uniform(BLOCK)) for _ in range(blocks)]

    weights = variables()
    checkpoint = tf.train.Checkpoint(
        model=tf.train.Checkpoint(layers=weights),
        optimizer=tf.train.Checkpoint(m=variables(), v=variables()),
    )
    names = [f"ckpt-{step}" for step in range(count, 0, -1)]
    for name in names:
        for weight in weights:
            weight.assign(tf.random.uniform(BLOCK))
        checkpoint.write(str(folder / name))

    # Variables are stored in the order of the graph, so the model's come first.
    size = blocks * BLOCK[0] * BLOCK[1] * 4
    data = [f"{name}.data-00000-of-00001" for name in names]
    first = tf.train.load_variable(
        str(folder / names[0]), "model/layers/0/.ATTRIBUTES/VARIABLE_VALUE"
    )
    with (folder / data[0]).open("rb") as file:
        assert file.read(64) == first.tobytes()[:64]
    runs = [(size, "out", [(file, 0) for file in data]), (2 * size, "out", [(data[0], size)])]
    workload.record(folder, [f"{name}.index" for name in names], runs)


def script(output: Path, inputs: list[Path]) -> None:
    first, *others = (tf.train.load_checkpoint(str(path.with_suffix(""))) for path in inputs)
    values = {name: first.get_tensor(name) for name in first.get_variable_to_shape_map()}
    for name in [name for name in values if name.startswith("model/")]:
        for other in others:
            values[name] += other.get_tensor(name)
        values[name] /= len(inputs)
    tf.raw_ops.SaveV2(
        prefix=str(output / "ckpt"),
        tensor_names=[*values],
        shape_and_slices=[""] * len(values),
        tensors=[*values.values()],
    )


def compare(ours: Path, theirs: Path) -> None:
    a, b = (
        tf.train.load_checkpoint(str(next(o.glob("*.index")).with_suffix("")))
        for o in (ours, theirs)
    )
    for name in b.get_variable_to_shape_map():
        if not np.array_equal(a.get_tensor(name), b.get_tensor(name)):
            sys.exit(f"{ours} and {theirs} differ in {name}")


if __name__ == "__main__":
    workload.main(make, compare, script=script)
