"""Files that the real Flax saves and loads."""

import os
from pathlib import Path

import numpy as np
import pytest

from jax_runs import assert_average, train_step, training  # isort: skip

import flax
from flax import serialization
from flax.training import checkpoints

from command import chosen, ckavg, refused
from manual import follow


def save_run(states, with_orbax=False):
    flax.config.update("flax_use_orbax_checkpointing", with_orbax)
    for step, state in enumerate(states, 1):
        checkpoints.save_checkpoint(os.path.abspath("run"), state, 100 * step, keep=9)
    return states


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("with_orbax", [False, True])
def test_the_manuals_recipe_and_a_resume(dtype, with_orbax):
    states = save_run(training(4, dtype=dtype, typed_key=False), with_orbax)
    Path("run/checkpoint_tmp").write_bytes(serialization.to_bytes(states[0])[:999])
    restored = follow("docs/jax.md", "Flax", state=states[0])["state"]
    assert_average(restored, states[1:])
    assert train_step(restored).step == 5


def test_arrays_in_chunks_of_different_sizes(monkeypatch):
    states = training(typed_key=False)
    for number, (state, size) in enumerate(zip(states, (404, 2**30, 100))):
        monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", size)
        Path(f"{number}.msgpack").write_bytes(serialization.to_bytes(state))
    assert b"__msgpack_chunked_array__" in Path("2.msgpack").read_bytes()
    ckavg("2.msgpack", "1.msgpack", "0.msgpack", "-o", "out.msgpack", "--strict")
    assert_average(serialization.from_bytes(states[0], Path("out.msgpack").read_bytes()), states)


def test_all_that_is_no_array_comes_back_as_it_was():
    def tree(step):
        others = [None, True, -7, 2**63, 1.0, "text", b"bytes", 1j, np.float32(step), {}]
        weights = {"w": np.full((2, 3), step, "float32")}
        return {
            "params": weights,
            "opt_state": {"0": weights},
            "step": step,
            "loss": 1 / step,
            "others": others,
        }

    Path("run").mkdir()
    for name, step in ("a", 3), ("b", 1):
        Path("run", name).write_bytes(serialization.msgpack_serialize(tree(step)))
    ckavg("run/a", "-o", "copy")
    assert Path("copy").read_bytes() == Path("run/a").read_bytes()
    assert chosen("run/b", "run/a", "--best", 1) == chosen("run/b", "run/a", "--last", 1) == ["a"]

    ckavg("run/a", "run/b", "-o", "out", "--drop-optimizer", "--dtype", "float16", "--strict")
    found = serialization.msgpack_restore(Path("out").read_bytes())
    assert sorted(found) == ["loss", "others", "params", "step"]
    assert repr(found["others"]) == repr(tree(3)["others"])
    assert found["params"]["w"].dtype == "float16" and (found["params"]["w"] == 2).all()


def test_a_file_whose_arrays_are_elsewhere_is_refused():
    tree = {"params": {"small": np.ones(2), "large": "//GDAPlaceholder:params/large"}}
    Path("checkpoint_1").write_bytes(serialization.msgpack_serialize(tree))
    assert "'params.large'" in refused("checkpoint_1", "-o", "out", kind="unsupported")
