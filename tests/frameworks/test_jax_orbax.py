"""Runs that the real Orbax saves, and averages that it restores."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import load_file

import ckavg as package
from command import ROOT, chosen, ckavg, codes, refused

# This module sets up the devices, so it must come before JAX.
from jax_runs import (
    OPTIMIZER,
    NnxNetwork,
    assert_average,
    manager,
    mean_of,
    nnx_step,
    on_mesh,
    train_step,
    training,
)  # isort: skip
from manual import follow

MESHES = [(4, 1), (2, 2), (1, 4)]


def save_run(trees, handler=None, metrics=(), **options):
    with manager("run", handler, **options) as saver:
        for step, tree in enumerate(trees, 1):
            args = ocp.args.PyTreeSave(tree) if handler else ocp.args.StandardSave(tree)
            saver.save(10 * step, args=args, metrics=metrics[step - 1] if metrics else None)
    return trees


def average(*options, count=3):
    """An ordinary run needs no flag, and gives no warning."""
    ckavg("run", "--last", count, "-o", f"out/{10 * count}", "--strict", *options)


def restore(like):
    with manager("out") as loader:
        return loader.restore(loader.latest_step(), args=ocp.args.StandardRestore(like))


def restore_as_numpy(item):
    checkpointer, path = ocp.PyTreeCheckpointer(), os.path.abspath(item)
    described = checkpointer.metadata(path).item_metadata.tree
    how = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), described)
    return checkpointer.restore(path, restore_args=how)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("ocdbt", [True, False])
def test_linen_on_a_mesh_that_changes_and_a_resume_on_any_mesh(dtype, zarr3, ocdbt):
    states = training(dtype=dtype)
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=zarr3, use_ocdbt=ocdbt)
    save_run([on_mesh(state, mesh) for state, mesh in zip(states, MESHES)], handler)
    average()
    for mesh in (1, 1), *MESHES:
        restored = restore(on_mesh(states[0], mesh))
        assert_average(restored, states)
    resumed = train_step(restored)
    assert resumed.step == 4 and resumed.opt_state[0].count == 4
    assert jax.random.key_impl(resumed.key) == jax.random.key_impl(states[0].key)


def test_the_manuals_recipe_and_a_restore_with_no_arguments():
    states = save_run([on_mesh(state, (2, 2)) for state in training(5)])
    restored = follow("docs/jax.md", "Orbax", state=states[0])["state"]
    assert_average(restored, states[2:])
    with manager("averaged") as loader:
        assert_average(loader.restore(50)["params"], [state.params for state in states[2:]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["model alone", "pure dict", "with optimizer"])
def test_nnx(dtype, layout):
    model = NnxNetwork(dtype)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    states = []
    for _ in range(3):
        nnx_step(model, optimizer)
        state = nnx.to_pure_dict(nnx.state(model)) if layout == "pure dict" else nnx.state(model)
        if layout == "with optimizer":
            state = {"model": state, "optimizer": nnx.state(optimizer)}
        states.append(jax.tree.map(lambda array: array, state))
    save_run(states)
    average("--integers", "mean")  # Not even this averages the random keys.
    restored = restore(states[0])
    assert_average(restored, states)
    assert {"layers.11.kernel", "norm.var"} <= {
        n.removesuffix(".value") for n in package.load("out/30")
    }
    if layout == "with optimizer":
        nnx.update(model, restored["model"])
        nnx.update(optimizer, restored["optimizer"])
        nnx_step(model, optimizer)
        assert optimizer.step[...] == 4


def test_maxtexts_layout():
    def items(state):
        aux = {"batch_stats": state.batch_stats, "rngs": {"key": jax.random.key_data(state.key)}}
        variables = {"params": state.params}
        return {
            "params": variables,
            "opt_state": state.opt_state,
            "step": state.step,
            "nnx_aux": aux,
        }

    trees = [on_mesh(items(state), (2, 2)) for state in training()]
    handlers = {
        "items": ocp.PyTreeCheckpointHandler(use_zarr3=True),
        "iter": ocp.JsonCheckpointHandler(),
    }
    with manager("run/checkpoints", handlers) as saver:
        for step, tree in enumerate(trees):
            # The smaller chunks also split the arrays that are replicated.
            how = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=128), tree)
            parts = {
                "items": ocp.args.PyTreeSave(tree, how),
                "iter": ocp.args.JsonSave({"at": step}),
            }
            saver.save(step, args=ocp.args.Composite(**parts))
    average()
    with manager("out") as loader:
        parts = {"items": ocp.args.StandardRestore(trees[0]), "iter": ocp.args.JsonRestore()}
        restored = loader.restore(30, args=ocp.args.Composite(**parts))
    assert_average(restored["items"], trees)
    assert restored["iter"] == {"at": 2}

    # MaxText's load_parameters_path names the item itself.
    ckavg(*(f"run/checkpoints/{step}/items" for step in (2, 1, 0)), "-o", "item", "--strict")
    assert_average(restore_as_numpy("item")["params"], [tree["params"] for tree in trees])
    assert "Dense_0.kernel" in package.load("item")


@pytest.mark.parametrize("has_ema", [True, False])
def test_openpis_layout(has_ema):
    def wrapped(params):
        frozen = {"frozen": {"value": jax.numpy.linspace(0, 1, 64, dtype="bfloat16")}}
        return {**jax.tree.map(lambda array: {"value": array}, params), **frozen}

    def items(state):
        served, raw = (state.ema_params, wrapped(state.params)) if has_ema else (state.params, {})
        rest = {"step": state.step, "opt_state": state.opt_state, "params": raw, "ema_params": None}
        return {"params": {"params": wrapped(served)}, "train_state": rest}

    trees = [items(state) for state in training()]
    with manager("run") as saver:
        for step, tree in enumerate(trees):
            saver.save(
                step, args=ocp.args.Composite(**{n: ocp.args.PyTreeSave(tree[n]) for n in tree})
            )
            Path(f"run/{step}/assets/robot").mkdir(parents=True)
            Path(f"run/{step}/assets/robot/norm_stats.json").write_text("{}")
    average()
    with manager("out") as loader:
        parts = {name: ocp.args.PyTreeRestore(tree) for name, tree in trees[0].items()}
        assert_average(dict(loader.restore(30, args=ocp.args.Composite(**parts))), trees)
    assert Path("out/30/assets/robot/norm_stats.json").exists()
    served = [tree["params"]["params"]["Dense_1"]["kernel"]["value"] for tree in reversed(trees)]
    assert np.array_equal(package.load("run", last=3)["Dense_1.kernel.value"], mean_of(served))


def in_another_process(program, *arguments, overlay=None):
    folders = [*([Path(sys.prefix).parent / overlay] if overlay else []), ROOT / "tests/support"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), "XLA_FLAGS": ""}
    return subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], env=env)


SAVE_AS_ONE_OF_TWO = """
import os, sys, jax, numpy, orbax.checkpoint as ocp
address = "127.0.0.1:" + sys.argv[2]
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 2, int(sys.argv[1]), **options)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
with ocp.CheckpointManager(os.path.abspath("run")) as saver:
    for step in 1, 2, 3:
        whole = numpy.sin(numpy.arange(4096, dtype="float32")).reshape(64, 64) + step / 64
        tree = {"params": {"w": jax.make_array_from_callback(whole.shape, rows, whole.__getitem__)}}
        saver.save(step, args=ocp.args.StandardSave(tree))
"""


def test_a_save_by_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [in_another_process(SAVE_AS_ONE_OF_TWO, rank, port) for rank in (0, 1)]
    assert [process.wait() for process in processes] == [0, 0]
    assert Path("run/3/default/ocdbt.process_1").exists()
    average()
    start = np.sin(np.arange(4096, dtype="float32")).reshape(64, 64)
    trees = [{"params": {"w": start + step / 64}} for step in (1, 2, 3)]
    assert_average(restore(on_mesh(trees[0], (1, 4))), trees)


ON_THE_OLD_RELEASE = """
import os, sys, jax, numpy, orbax.checkpoint as ocp
assert ocp.__version__ == "0.11.13"
like = {"params": {"w": jax.numpy.zeros((64, 64), "bfloat16")}, "opt_state": [jax.numpy.zeros(3)]}
for folder in "from-new-2", "from-new-3":
    manager = ocp.CheckpointManager(os.path.abspath(folder))
    found = manager.restore(30, args=ocp.args.StandardRestore(like))
    assert (found["params"]["w"] == 2).all() and (found["opt_state"][0] == 3).all()
with ocp.CheckpointManager(os.path.abspath("run")) as saver:
    for step in 1, 2, 3:
        saver.save(step, args=ocp.args.StandardSave(jax.tree.map(lambda x: x + step, like)))
import command
command.ckavg("run", "--last", 3, "-o", "out/3", "--strict")
manager = ocp.CheckpointManager(os.path.abspath("out"))
found = manager.restore(3, args=ocp.args.StandardRestore(like))
assert (found["params"]["w"] == 2).all() and (found["opt_state"][0] == 3).all()
"""


def test_orbax_0_11_restores_the_output_and_its_runs_are_read():
    def tree(value):
        weights = jax.numpy.full((64, 64), value, "bfloat16")
        return {"params": {"w": weights}, "opt_state": [jax.numpy.full(3, value)]}

    for version in 2, 3:
        trees = [on_mesh(tree(value), mesh) for value, mesh in zip((1.0, 2.0, 3.0), MESHES)]
        save_run(trees, ocp.PyTreeCheckpointHandler(use_zarr3=version == 3))
        ckavg("run", "--last", 3, "-o", f"from-new-{version}/30", "--strict")
        shutil.rmtree("run")
    assert in_another_process(ON_THE_OLD_RELEASE, overlay="orbax11").wait() == 0


def test_the_best_steps_by_the_stored_metrics():
    losses = [0.3, float("nan"), 0.1, 0.9, 0.2]
    metrics = [{"eval": {"loss": loss}, "lr": 0.1} for loss in losses]
    options = {"step_prefix": "my_model", "step_format_fixed_length": 6}
    save_run(training(5), metrics=metrics, best_fn=lambda scores: scores["lr"], **options)
    assert "NaN" in Path("run/my_model_000020/metrics/metrics").read_text()
    assert chosen("run", "--best", 2) == ["my_model_000030", "my_model_000050"]
    assert chosen("run", "--best", 1, "--metric", "eval/loss", "--maximize") == ["my_model_000040"]
    result = ckavg("run", "--last", 2, "--until", 40, "-o", "out", "--strict")
    assert [item["step"] for item in result["inputs"]] == [40, 30]
    assert (result["framework"], package.inspect("out").step) == ("orbax", 4)


def test_unfinished_saves_are_passed_over():
    save_run(training(5))
    os.rename("run/50", "run/50.orbax-checkpoint-tmp")
    shutil.copytree("run/40", "run/45.orbax-checkpoint-tmp-7")
    Path("run/40/commit_success.txt").unlink()
    Path("run/40/default/manifest.ocdbt").unlink()
    result = ckavg("run", "--last", 2, "-o", "out", "--strict")
    assert [item["step"] for item in result["inputs"]] == [30, 20]
    assert any("not finished" in note and "40" in note for note in result["notes"])

    Path("run/30/commit_success.txt").unlink()
    assert codes(ckavg("run/30", "run/20", "-o", "out")) == ["unfinished-save"]


def test_the_weights_alone_and_other_dtypes():
    states = save_run([on_mesh(state, (2, 2)) for state in training()])
    kernel = mean_of([state.params["Dense_0"]["kernel"] for state in reversed(states)])
    average("--drop-optimizer", "--dtype", "bfloat16")
    found = restore_as_numpy("out/30/default")
    assert sorted(found) == ["batch_stats", "ema_params", "key", "params", "step"]
    assert np.array_equal(found["params"]["Dense_0"]["kernel"], kernel.astype("bfloat16"))

    ckavg("run", "--last", 3, "-o", "out.safetensors")
    flat = load_file("out.safetensors")
    assert np.array_equal(flat["params.Dense_0.kernel"], kernel)
    assert {name.split(".")[0] for name in flat} == {"params", "batch_stats"}
    assert "Dense_0.kernel" in package.load("run", last=3, key="ema_params")
    assert package.diff("run/10", "run/10").changed == 0 < package.diff("run/10", "run/20").changed


def test_an_item_that_is_the_optimizer_goes_with_it():
    states = training()
    with manager("run") as saver:
        for step, state in enumerate(states):
            layers = {"layers": [state.params["Dense_0"]["bias"] + n for n in range(12)]}
            parts = {"params": layers, "opt_state": state.opt_state}
            saver.save(
                step, args=ocp.args.Composite(**{n: ocp.args.StandardSave(parts[n]) for n in parts})
            )
    average("--drop-optimizer")
    with manager("out") as loader:
        restored = loader.restore(30)
    assert list(restored.keys()) == ["params"]
    assert [round(float(bias.mean())) for bias in restored["params"]["layers"]] == list(range(12))


def test_copies_of_the_weights_within_the_optimizer():
    """A schedule-free optimizer's z is mixed into the model, and an EMA of updates is no model."""
    optimizer = optax.contrib.schedule_free(optax.chain(optax.ema(0.1), optax.sgd(0.01)), 0.01)
    params = {"w": jax.random.normal(jax.random.key(0), (32, 32))}
    state, trees = optimizer.init(params), []
    for step in range(3):
        gradients = {"w": jax.random.normal(jax.random.key(step + 1), (32, 32))}
        updates, state = optimizer.update(gradients, state, params)
        trees.append(
            {"params": (params := optax.apply_updates(params, updates)), "opt_state": state}
        )
    save_run(trees)
    average()
    found = restore(trees[0])["opt_state"]
    assert np.array_equal(found.z["w"], mean_of([tree["opt_state"].z["w"] for tree in trees[::-1]]))
    assert np.array_equal(
        found.base_optimizer_state[0].ema["w"], state.base_optimizer_state[0].ema["w"]
    )


def test_arrays_that_cannot_be_averaged_and_names_that_hold_dots_and_slashes():
    def tree(step, codes):
        weights = {"a.b/c": np.full(4, step, "float32"), "codes": jax.numpy.full(4, codes, "int4")}
        return {"params": weights, "note": f"step {step}"}

    trees = save_run([tree(1.0, 5), tree(3.0, 5), tree(5.0, 6)], ocp.PyTreeCheckpointHandler())
    average("--until", 20, count=2)
    found = ocp.PyTreeCheckpointer().restore(os.path.abspath("out/20/default"), trees[0])
    assert found["params"]["a.b/c"].tolist() == [2] * 4 and found["note"] == "step 3.0"
    assert found["params"]["codes"].tolist() == [5] * 4
    assert "int4" in refused("run", "--last", 2, "-o", "more", kind="unsupported")


def test_an_array_of_several_blocks_from_grids_that_differ():
    weights = np.random.default_rng(0).standard_normal((4 * 1031, 2048), "float32")
    trees = [{"params": {"w": weights + step / 64}} for step in range(3)]
    save_run([on_mesh(tree, mesh) for tree, mesh in zip(trees, MESHES)])
    ckavg("run", "--last", 3, "-o", "out/30", "--strict", env={"TMPDIR": "/nonexistent"})
    assert_average(restore(on_mesh(trees[0], (2, 2))), trees)
