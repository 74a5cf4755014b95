"""The real Keras 3 and TensorFlow write the inputs and load the outputs."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import ckavg as package
from bundles import with_snappy
from command import chosen, ckavg, refused
from manual import follow


def built(last_dtype="bfloat16"):
    layers = keras.layers
    stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((8,)), *stack, layers.Dense(1, dtype=last_dtype)])
    model.compile("adam", "mse", run_eagerly=True)
    return model


def assert_holds_mean(model, histories):
    for found, *inputs in zip(model.get_weights(), *histories, strict=True):
        mean = sum(array.astype("float32") for array in inputs) / np.float32(len(inputs))
        assert found.tobytes() == mean.astype(found.dtype).tobytes()


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5"])
def test_a_run_of_model_checkpoint(suffix):
    last_dtype = "float16" if suffix == ".h5" else "bfloat16"  # Keras 2's format has no bfloat16.
    model, newest_first = built(last_dtype), []
    template = "run/epoch={epoch:02d}-loss={loss:.4f}" + suffix
    callbacks = [
        keras.callbacks.ModelCheckpoint(template, save_weights_only=suffix == ".weights.h5"),
        keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: newest_first.insert(0, model.get_weights())
        ),
    ]
    data = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
    losses = model.fit(data, data.sum(1), epochs=4, verbose=0, callbacks=callbacks).history["loss"]

    if suffix == ".keras":
        loaded = follow("docs/frameworks.md", "Keras", keras=keras)["model"]
    else:
        assert ckavg("run", "--last", 3, "-o", "average" + suffix)["warnings"] == []
        loaded = built(last_dtype)
        loaded.load_weights("average" + suffix)
    assert_holds_mean(loaded, newest_first[:3])
    assert suffix != ".keras" or loaded.optimizer.iterations == 4
    assert f"loss={min(losses):.4f}" in chosen("run", "--best", 1)[0]

    package.average_into(model, "run", last=2)
    assert_holds_mean(model, newest_first[:2])


def test_the_template_in_kerass_manual():
    model = built()
    Path("run").mkdir()
    for name in ("09-0.52", "10-0.61", "11-0.47"):
        model.layers[0].bias.assign_add(np.ones(4))
        model.save(f"run/{name}.keras")
    result = ckavg("run", "--last", 2, "-o", "average.keras")
    assert [item["path"] for item in result["inputs"]] == ["run/11-0.47.keras", "run/10-0.61.keras"]
    assert (result["framework"], result["warnings"]) == ("keras", [])


def test_sharded_weights_are_refused_by_name():
    built().save_weights("model.weights.json", max_shard_size=2e-7)
    assert "sharded Keras" in refused("model.weights.json", "-o", "out", kind="unsupported")


def test_saved_models():
    module = tf.Module()
    module.model, module.shift = tf.Module(), tf.Variable([0.0])
    module.model.scale = tf.Variable([0.0, 0.0])
    module.apply = tf.function(lambda: module.model.scale + module.shift, input_signature=[])
    for step in (1, 2, 6):
        module.model.scale.assign([step, -step])
        module.shift.assign([step * 10])
        tf.saved_model.save(module, f"export/{step}")
    assert ckavg("export", "--last", 3, "-o", "average")["warnings"] == []
    assert tf.saved_model.load("average").apply().numpy().tolist() == [33, 27]


def test_load_and_average_into_a_layer_from_object_based_checkpoints():
    layer = tf_keras.layers.Dense(2)
    with pytest.raises(package.CkavgError, match="built"):
        package.average_into(layer, "run", last=2)
    layer.build((None, 3))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=layer), "run", 5)
    for step in (1, 2, 4):
        layer.bias.assign([step, step])
        manager.save(step)
    assert package.load(manager.checkpoints[1])["bias"].tolist() == [2, 2]
    package.average_into(layer, "run", last=2)
    assert layer.bias.numpy().tolist() == [3, 3]


def test_an_index_that_is_compressed_with_snappy():
    for step in (1, 3):
        variables = {f"layer_{i}": tf.Variable([float(step + i)]) for i in range(50)}
        index = Path(tf.train.Checkpoint(**variables).write(f"run/ckpt-{step}") + ".index")
        size = index.stat().st_size
        assert index.write_bytes(with_snappy(index.read_bytes())) < size
    name = "layer_7/.ATTRIBUTES/VARIABLE_VALUE"
    assert tf.train.load_variable("run/ckpt-3", name) == 10
    ckavg("run", "--last", 2, "-o", "out")
    assert tf.train.load_variable("out", name) == 9


@pytest.mark.parametrize("log", ["csv", "events"])
def test_a_resumed_run_is_ranked_from_its_own_log(log):
    data = np.random.default_rng(0).normal(size=(4, 8)).astype("float32")
    losses = {}

    def fit(first, last, values):
        def score(epoch, logs):
            logs["val_loss"] = losses[epoch + 1] = values[epoch - first]

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=score),
            keras.callbacks.ModelCheckpoint(
                "run/saved/{epoch:02d}.weights.h5", save_weights_only=True
            ),
            keras.callbacks.CSVLogger("run/history.csv", append=True)
            if log == "csv"
            else keras.callbacks.TensorBoard("run/logs", write_graph=False),
        ]
        model.fit(
            data, data.sum(1), initial_epoch=first, epochs=last, verbose=0, callbacks=callbacks
        )

    Path("run").mkdir()
    model = built("float32")
    fit(0, 4, [0.9, 0.25, 0.125, 0.1])
    fit(2, 5, [0.75, 0.5, 0.625])
    Path("run/saved/01.weights.h5").unlink()
    result = ckavg("run", "--best", 4, "--metric", "val_loss", "-o", "out.weights.h5", "--strict")
    ranked = [
        (item["step"], score["value"]) for item, score in zip(result["inputs"], result["scores"])
    ]
    assert ranked == [(epoch, losses[epoch]) for epoch in (2, 4, 5, 3)]


def test_layers_that_a_second_build_numbers_anew():
    weights = []
    for name in ("a.h5", "b.h5"):
        model = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4) for _ in range(11))])
        model.save(name)
        weights.append(model.get_weights())
    ckavg("a.h5", "b.h5", "-o", "average.h5")
    assert_holds_mean(keras.saving.load_model("average.h5"), weights)
