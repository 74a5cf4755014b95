"""The real TensorFlow writes the inputs and restores the outputs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from bundles import read_bundle
from command import (
    BUILD,
    READS,
    ROOT,
    WRITES,
    chosen,
    ckavg,
    codes,
    refused,
    snapshot,
    with_each_fault,
)
from manual import follow

v1 = tf.compat.v1


def save_v1(step, values, folder="run", **saver):
    with tf.Graph().as_default(), v1.Session() as session:
        for name, value in {**values, "global_step": np.int64(step)}.items():
            tf.Variable(value, name=name)
        session.run(v1.global_variables_initializer())
        known = tf.train.get_checkpoint_state(folder)
        writer = v1.train.Saver(max_to_keep=None, **saver)
        writer.recover_last_checkpoints(known.all_model_checkpoint_paths if known else [])
        return writer.save(session, os.path.abspath(f"{folder}/model.ckpt"), global_step=step)


def simple_run(*steps):
    return [save_v1(step, {"x": np.full(3, step, np.float32)}) for step in steps]


def variables(path):
    reader = tf.train.load_checkpoint(path)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def test_the_reader_of_the_default_suite_agrees_with_tensorflow():
    fixtures = list((ROOT / "tests/fixtures/bundles").iterdir())
    ckavg(fixtures[0], "-o", "out")
    for folder in [*fixtures, Path("out")]:
        real = variables(str(folder / "model.ckpt"))
        arrays = {name: np.asarray(value) for name, value in real.items()}
        assert read_bundle(folder) == {
            name: (array.dtype.name, [*array.shape], array.tobytes())
            for name, array in arrays.items()
        }


def test_opennmts_name_based_case():
    for step, x, words in [(10, 0, 42), (20, 1, 89)]:
        save_v1(
            step,
            {"x": np.full((2, 3), x, np.float32), "words_per_sec/features_init": np.int64(words)},
        )
    Path("run/model_description.py").write_text("model = 1")
    before = snapshot("run")
    result = ckavg("--model_dir", "run", "--output_dir", "run/avg")
    assert (result["framework"], result["warnings"]) == ("tensorflow", [])

    assert tf.train.latest_checkpoint("run/avg") == "run/avg/model.ckpt-20"
    found = variables("run/avg")
    assert found["x"].tolist() == [[0.5] * 3] * 2
    assert (found["global_step"], found["global_step"].dtype) == (20, np.int64)
    assert found["words_per_sec/features_init"] == 89
    assert snapshot("run/avg/model_description.py") == b"model = 1"
    assert snapshot("run/avg/model.ckpt-20.meta") == before["model.ckpt-20.meta"]
    assert {**snapshot("run"), "avg": None} == {**before, "avg": None}


def version_1_transformer():
    """The shapes, by name, of a Transformer of OpenNMT-tf 1 with 4 units and 5 words."""
    shapes = {"decoder/dense/kernel": (4, 5), "decoder/dense/bias": (5,)}
    attention, feed_forward = [(4, 12), (4, 4)], [(4, 6), (6, 4)]
    blocks = {
        "encoder/layer_0/multi_head": attention,
        "encoder/layer_0/ffn": feed_forward,
        "decoder/layer_0/masked_multi_head": attention,
        "decoder/layer_0/multi_head": [(4, 4), (4, 8), (4, 4)],
        "decoder/layer_0/ffn": feed_forward,
    }
    for block, layers in {**blocks, "encoder": [], "decoder": []}.items():
        shapes[f"{block}/LayerNorm/beta"] = shapes[f"{block}/LayerNorm/gamma"] = (4,)
        for suffix, shape in zip(("", "_1", "_2"), layers):
            shapes[f"{block}/conv1d{suffix}/kernel"] = (1, *shape)
            shapes[f"{block}/conv1d{suffix}/bias"] = shape[1:]
    shapes["encoder/w_embs"] = shapes["decoder/w_embs"] = (5, 4)
    return {f"transformer/{name}": shape for name, shape in shapes.items()}


def test_opennmt_2_restores_and_upgrades_an_average_with_version_1s_names():
    shapes = version_1_transformer()
    for step in (10, 20, 60):
        save_v1(step, {name: np.full(shape, step, np.float32) for name, shape in shapes.items()})
    ckavg("--model_dir", "run", "--output_dir", "run/avg", "--max_count", 3)
    script = ROOT / "tests/support/opennmt_upgrade.py"
    printed = subprocess.check_output([sys.executable, script, "run/avg"])
    found = json.loads(printed.splitlines()[-1])
    assert (found["upgraded"], found["values"]) == ("run/avg/ckpt-60", [30])
    assert found["count"] > len(shapes)  # It splits the fused projections.


def test_the_recipe():
    simple_run(*range(1, 11))
    path = follow("docs/frameworks.md", "TensorFlow", tf=tf)["path"]
    assert [variables(place)["x"][0] for place in (path, "run/avg", "thumt")] == [8, 6.5, 8]


def test_opennmts_flags():
    simple_run(*range(1, 11))
    assert len(ckavg("--model_dir", "run", "--output_dir", "out")["inputs"]) == 8
    ckavg("--model_dir", "run", "--output_dir", "out", "--max_count", 2)
    assert variables("out")["x"][0] == 9.5
    os.symlink("run", "link")
    for spelling in ("run", "run/", "./link", os.path.abspath("run"), "out/../run"):
        refused("--model_dir", "run", "--output_dir", spelling, "--overwrite", kind="usage")
    os.mkdir("empty")
    refused("--model_dir", "empty", "--output_dir", "out", kind="selection")


def test_thumts_flags():
    values = [2.0**24, 1, 1, 2]
    for step, value in enumerate([99, *reversed(values), 77], 1):
        save_v1(step, {"x": np.float32(value)})
    for path in Path("run").glob("model.ckpt-6.*"):
        path.unlink()
    Path("run/params.json").write_text("{}")
    ckavg("--path", "run", "--checkpoints", 4, "--output", "out", "--gpu", 0)
    assert tf.train.latest_checkpoint("out") == "out/average-0"
    assert variables("out") == {"x": sum(values) / 4, "global_step": 0}
    assert snapshot("out/params.json") == b"{}"


def keras_model(flavour):
    library = keras if flavour == "keras3" else tf_keras
    model = library.Sequential([library.Input((3,)), library.layers.Dense(2)])
    optimizer = (
        keras.optimizers.Adam() if flavour == "keras3" else tf_keras.optimizers.legacy.Adam()
    )
    model.compile(optimizer, "mse")
    model.train_on_batch(np.ones((1, 3)), np.ones((1, 2)))
    return model, optimizer


@pytest.mark.parametrize("roots", [("model", "optimizer"), ("net", "adam")])
@pytest.mark.parametrize("flavour", ["keras3", "slots"])
def test_a_keras_model_with_adam(flavour, roots):
    def checkpoint_of(objects):
        return tf.train.Checkpoint(**dict(zip(roots, objects)))

    model, optimizer = keras_model(flavour)
    manager = tf.train.CheckpointManager(checkpoint_of((model, optimizer)), "run", None)
    for step in (10, 20, 30, 40):
        model.train_on_batch(np.ones((1, 3)), np.ones((1, 2)))
        model.set_weights([np.full_like(weight, step) for weight in model.get_weights()])
        manager.save(step)
    assert ckavg("--model_dir", "run", "--output_dir", "out")["tensors"]["averaged"] == 2

    latest = tf.train.latest_checkpoint("out")
    assert latest == "out/ckpt-40"
    assert tf.train.list_variables(latest) == tf.train.list_variables("run/ckpt-40")
    fresh, fresh_optimizer = keras_model(flavour)
    checkpoint_of((fresh, fresh_optimizer)).restore(latest).assert_consumed()
    assert all((weight == 25).all() for weight in fresh.get_weights())
    state = [
        o.variables if flavour == "keras3" else o.variables() for o in (fresh_optimizer, optimizer)
    ]
    assert len(state[0]) >= 5 and all(np.array_equal(a, b) for a, b in zip(*state))


def test_keras_3_weights_match_with_and_without_the_optimizer():
    trained, optimizer = keras_model("keras3")
    plain = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    a = tf.train.Checkpoint(model=plain).write("a-2")
    b = tf.train.Checkpoint(model=trained, optimizer=optimizer).write("b-1")
    expected = (plain.get_weights()[0] + trained.get_weights()[0]) / 2
    ckavg(a, b + ".index", "-o", "out")
    tf.train.Checkpoint(model=plain).read("out/a-2").assert_consumed()
    assert np.array_equal(plain.get_weights()[0], expected)


def test_key_names_another_root():
    for n in (1.0, 3.0):
        roots = {name: tf.train.Checkpoint(w=tf.Variable([n, n])) for name in ("model", "ema")}
        tf.train.Checkpoint(**roots).write(f"run/ckpt-{n:.0f}")
    assert ckavg("run", "--last", 2, "-o", "out", "--strict")["keys"] == ["model", "ema"]
    assert ckavg("run", "--last", 2, "-o", "out", "--key", "ema")["other_keys"] == ["model"]
    found = {name.split("/")[0]: value for name, value in variables("out").items()}
    assert (found["model"][0], found["ema"][0]) == (3, 2)


def partitioned_graph(pieces, axis=0):
    with tf.device("/cpu:0"):
        partitioner = v1.fixed_size_partitioner(pieces, axis)
        table = v1.get_variable("table", (9000, 70), partitioner=partitioner)
    with tf.device("/cpu:1"):
        v1.get_variable("bias", (3,))
    return table, v1.train.get_or_create_global_step()


def test_a_sharded_partitioned_run():
    os.mkdir("run")
    config = v1.ConfigProto(device_count={"CPU": 2})
    for step, pieces, axis in [(1, 1, 0), (2, 4, 1), (3, 13, 0)]:
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            _, global_step = partitioned_graph(pieces, axis)
            session.run(v1.global_variables_initializer())
            session.run(global_step.assign(step))
            v1.train.Saver(sharded=True).save(session, "run/model.ckpt", step)
    assert len(list(Path("run").glob("model.ckpt-3.data-*"))) == 3
    newest, middle, oldest = (variables(f"run/model.ckpt-{step}")["table"] for step in (3, 2, 1))
    expected = (newest + middle + oldest) / np.float32(3)
    # Each step is initialised afresh, so that a misplaced slice cannot go unseen.
    assert codes(ckavg("run", "--last", 3, "-o", "out")) == ["unrelated"]

    with tf.Graph().as_default():
        table, global_step = partitioned_graph(13)
        whole, advance = tf.convert_to_tensor(table), global_step.assign_add(1)
        with v1.train.MonitoredTrainingSession(checkpoint_dir="out", config=config) as session:
            assert np.array_equal(session.run(whole), expected)
            assert session.run(advance) == 4
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        table, _ = partitioned_graph(2)
        v1.train.warm_start("out/model.ckpt-3")
        session.run(v1.global_variables_initializer())
        assert np.array_equal(session.run(tf.convert_to_tensor(table)), expected)


def test_variables_cut_by_a_shard_size():
    values = [np.random.rand(100, 7).astype(np.float32) for _ in range(2)]
    for i, value in enumerate(values):
        policy = tf.train.experimental.MaxShardSizePolicy(500 + 300 * i)
        options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
        tf.train.Checkpoint(w=tf.Variable(value)).write(f"ckpt-{i}", options)
    ckavg("ckpt-0", "ckpt-1", "-o", "out")
    restored = tf.train.Checkpoint(w=tf.Variable(values[0]))
    restored.read("out/ckpt-1")
    assert np.array_equal(restored.w, (values[0] + values[1]) / 2)


def test_dtypes_strings_and_an_index_of_several_blocks():
    def save(prefix, n):
        tensors = {f"{i:04}" + "x" * 200: np.float32(n) for i in range(3000)}
        for dtype in (tf.half, tf.bfloat16, tf.double, tf.complex64, tf.int32, tf.uint8):
            tensors[dtype.name] = tf.cast([n], dtype)
        tensors["words"] = [f"v{n}", "é" * 200]
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=[*tensors],
            shape_and_slices=[""] * len(tensors),
            tensors=[*tensors.values()],
        )
        return prefix

    paths = [save("a-1", 1), save("a-2", 3)]
    ckavg(*paths, "-o", "out")
    found = variables("out")
    assert found.pop("words").tolist() == [b"v3", "é".encode() * 200]
    assert (found.pop("int32"), found.pop("uint8")) == (3, 3)
    assert len(found) == 3004 and all(value == 2 for value in found.values())
    ckavg(*paths, "-o", "out", "--integers", "mean", "--weights", "3,1")
    assert (variables("out")["int32"], variables("out")["float64"]) == (1, 1.5)


def test_lookup_tables_are_the_newests():
    for step in (1, 2):
        with tf.Graph().as_default(), v1.Session() as session:
            table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0, name="t")
            tf.Variable(float(step), name="x")
            session.run(
                [
                    v1.global_variables_initializer(),
                    table.insert(np.arange(step), np.full(step, step, np.float32)),
                ]
            )
            v1.train.Saver().save(session, "run/model.ckpt", step)
    assert "lookup tables" in ckavg("run", "--last", 2, "-o", "out")["warnings"][0]
    found = variables("out")
    assert (found["x"], found["t-values"].tolist()) == (1.5, [2, 2])


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(os.path.abspath("run") + "/", "C:\\\\runs\\\\\\303\\251\\\\"),
        lambda text: text.replace(os.path.abspath("run") + "/", ""),
        None,
    ],
    ids=["absolute", "crlf", "cr", "windows", "relative", "missing"],
)
def test_a_copied_run_uses_its_own_files(change):
    simple_run(2, 4, 10)
    shutil.copytree("run", "copy")
    save_v1(10, {"x": np.full(3, 999, np.float32)})
    state = Path("copy/checkpoint")
    if change:
        state.write_bytes(change(state.read_text()).encode())
    else:
        state.unlink()
    ckavg("--model_dir", "copy", "--output_dir", "out", "--max_count", 2)
    assert variables("out")["x"][0] == 7


def test_checkpoints_from_before_a_restart_are_passed_over():
    simple_run(10, 30, 20)
    assert chosen("run", "--last", 2) == ["model.ckpt-20", "model.ckpt-10"]


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_damage_is_found(suffix):
    simple_run(1, 2)
    path = Path(f"run/model.ckpt-1.{suffix}")
    data = bytearray(path.read_bytes())
    data[10] ^= 1
    path.write_bytes(data)
    assert path.name in refused("run", "--last", 2, "-o", "out", kind="corrupt")


def test_what_a_bundle_cannot_do_is_refused_by_name():
    paths = simple_run(1)
    for flags in (["--dtype", "half"], ["--drop-optimizer"], ["--part", "0/2"]):
        assert flags[0] in refused(*paths, "-o", "out", *flags, kind="unsupported")


def test_the_other_commands():
    paths = simple_run(2, 4, 8)
    described = ckavg("inspect", paths[0])
    assert (described["format"], described["step"]) == ("tensorflow", 2)
    assert [item["step"] for item in ckavg("inspect", "run")["checkpoints"]] == [2, 4, 8]
    assert ckavg("diff", *paths[:2])["relative_distance"] == 1
    printed = subprocess.check_output([BUILD / "bin" / "print_state_dict", paths[1]], text=True)
    assert printed.split() == ["global_step", "4", "x", "12"]

    ckavg("watch", "run", "--save-dir", "watched", "--window", 2, "--poll", 0, "--idle-exit", 0)
    assert variables("watched/averaged_checkpoint0_8")["x"][0] == 6

    for step, path in enumerate(paths):
        flags = ["--window", 2, "--epoch", 0, "--offset", step, "--max-checkpoints-kept", 1]
        ckavg("ring", path, "--save-dir", "ring", *flags, "--prune-inputs")
    assert variables("ring/averaged_checkpoint0_2")["x"][0] == 6
    assert (
        not list(Path("run").glob("model.ckpt-2*"))
        and len(list(Path("ring").glob("averaged*"))) == 1
    )


@pytest.mark.parametrize(
    ("fault", "calls"), [("signal:9", WRITES), ("errno:5", f"{READS},{WRITES},close")]
)
def test_any_fault_leaves_the_old_bundle_or_the_new(fault, calls):
    paths = simple_run(1, 2)
    ckavg(paths[0], "-o", "old")
    ckavg(*paths, "-o", "new")
    for done in with_each_fault(
        [*paths, "-o", "out"], fault, calls, lambda: ckavg(paths[0], "-o", "out")
    ):
        assert snapshot("out") == snapshot("new") or (
            done.returncode and snapshot("out") == snapshot("old")
        )


@pytest.mark.parametrize(
    "meddle",
    ["rm -r run", "rm -r run && cp -r other run", "truncate -s 9 run/model.ckpt-1.data*"],
    ids=["deleted", "replaced", "truncated"],
)
def test_a_bundle_that_changes_at_any_step_gives_a_whole_average_or_none(meddle):
    """With no checksums verified, which would otherwise tell one save's data from another's."""
    (path,) = simple_run(1)
    os.rename("run", "original")
    save_v1(1, {"a": np.ones(9, np.float32), "x": np.zeros(3, np.float32)}, "other")
    command = [path, "-o", "out", "--threads", 1, "--no-verify"]

    def restore(source="original"):
        subprocess.run(f"rm -rf run out && cp -r {source} run", shell=True, check=True)

    whole = []
    for source in ("original", "other"):
        restore(source)
        ckavg(*command)
        whole.append(snapshot("out"))
    assert whole[0] != whole[1]
    for done in with_each_fault(command, f"shell:{meddle}", "open,pread,pwrite", restore):
        assert snapshot("out") in ([None] if done.returncode else whole), done.stderr


def test_a_killed_ring_finishes_deleting_a_bundle():
    paths = simple_run(1, 2, 3)

    def step(number):
        flags = ["--window", 1, "--max-checkpoints-kept", 1, "--prune-inputs", "--epoch", 0]
        return ["ring", paths[number], "--save-dir", "run/ring", "--offset", number, *flags]

    ckavg(*step(0))
    shutil.copytree("run", "start")

    def restore():
        shutil.rmtree("run")
        shutil.copytree("start", "run")

    for _ in with_each_fault(step(1), "signal:9", "remove", restore):
        ckavg(*step(2))
        assert not list(Path("run").glob("model.ckpt-1*"))
