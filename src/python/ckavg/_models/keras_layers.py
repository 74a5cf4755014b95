"""Loads an average into a Keras layer. Keras reads only files, so this writes a temporary one."""

from __future__ import annotations

from typing import Any

from ckavg._average import Result, average
from ckavg._command import CkavgError, call, option_words, path_words, scratch_folder
from ckavg._options import AverageOptions


def average_into_layer(layer: Any, inputs: list[str], options: AverageOptions) -> Result:
    with scratch_folder() as folder:
        return _average_through(folder, layer, inputs, {"no_fsync": True, **options})


def _average_through(folder: str, layer: Any, inputs: list[str], options: Any) -> Result:
    rehearsal = option_words("average", {"output": f"{folder}/average", "dry_run": True, **options})
    donor = call("average", inputs + rehearsal)["donor"]
    kind = call("inspect", path_words(donor))["format"]
    if kind in ("keras", "hdf5"):
        # Keras chooses its reader by the suffix.
        suffix = ".weights.h5" if donor.endswith(".weights.h5") else ".h5"
        result = average(
            inputs, f"{folder}/average{'.keras' if kind == 'keras' else suffix}", **options
        )
        layer.load_weights(result.output)
        return result
    if kind != "tensorflow":
        raise CkavgError("usage", f"a Keras layer cannot load the format {kind!r}")

    import tensorflow as tf

    result = average(inputs, f"{folder}/average", **options)
    root = (
        tf.train.Checkpoint(model=layer) if result.keys == ["model"] else tf.train.Checkpoint(layer)
    )
    status = root.read(tf.train.latest_checkpoint(result.output)).expect_partial()
    try:
        status.assert_nontrivial_match().assert_existing_objects_matched()
    except AssertionError as error:
        raise CkavgError("mismatch", f"the layer and the average differ. {error}") from None
    return result
