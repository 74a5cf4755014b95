"""Weights in memory: as NumPy arrays, or in a live model."""

from __future__ import annotations

import json
import os
import struct
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ckavg._average import Result, average
from ckavg._command import CkavgError, PathLike, call, option_words, path_words, scratch_folder
from ckavg._options import AverageOptions, SharedOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

# safetensors' names for dtypes, with torch's.
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def _read(path: PathLike) -> bytearray:
    with open(path, "rb") as file:
        file.readinto(content := bytearray(os.path.getsize(path)))
    return content


def _parse_safetensors(content: bytearray) -> dict[str, tuple[str, list[int], memoryview]]:
    """Each tensor's dtype, shape and bytes."""
    (header_size,) = struct.unpack_from("<Q", content)
    header = json.loads(content[8 : 8 + header_size])
    header.pop("__metadata__", None)
    data, tensors = memoryview(content)[8 + header_size :], {}
    for name, fields in header.items():
        if fields["dtype"] not in _DTYPES:
            raise CkavgError("unsupported", f"{name!r} has the dtype {fields['dtype']}")
        start, end = fields["data_offsets"]
        tensors[name] = _DTYPES[fields["dtype"]], fields["shape"], data[start:end]
    return tensors


def load(path: PathLike, **options: Unpack[SharedOptions]) -> dict[str, Any]:
    """Any checkpoint's weights as NumPy arrays by name. Nothing is unpickled.

    NumPy has no bfloat16, so that becomes float32, which holds it exactly. Options are the flags of
    `ckavg average`, such as key="ema" or dtype="float32".
    """
    import numpy

    with scratch_folder() as folder:
        output = os.path.join(folder, "weights.safetensors")
        options.setdefault("no_fsync", True)
        average(path, output, **options)
        tensors = _parse_safetensors(_read(output))
    arrays = {}
    for name, (dtype, shape, data) in tensors.items():
        if dtype.startswith("float8"):
            raise CkavgError("unsupported", f"NumPy has no {dtype}. Pass dtype='float32'")
        if dtype == "bfloat16":
            flat = (numpy.frombuffer(data, "uint16").astype("uint32") << 16).view("float32")
        else:
            flat = numpy.frombuffer(data, dtype)
        arrays[name] = flat.reshape(shape)
    return arrays


def load_into_module(module: Any, safetensors: bytearray) -> None:
    """Loads the bytes of a safetensors file, or changes nothing. A tied name may be absent."""
    import torch

    state = {}
    for name, (dtype, shape, data) in _parse_safetensors(safetensors).items():
        kind = getattr(torch, dtype)
        flat = torch.frombuffer(data, dtype=kind) if data else torch.empty(0, dtype=kind)
        state[name] = flat.reshape(shape)

    own = {n: t for n, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    filled = {id(own[name]) for name in state.keys() & own.keys()}
    wrong = [name for name, tensor in own.items() if id(tensor) not in filled]
    wrong += [name for name in state if name not in own or own[name].shape != state[name].shape]
    if wrong:
        raise CkavgError("mismatch", f"the model and the average differ in {wrong[:5]}")
    module.load_state_dict(state, strict=False)


def _average_into_layer(layer: Any, inputs: list[str], folder: str, options: Any) -> Result:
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


def average_into(
    model: Any, inputs: PathLike | Iterable[PathLike], **options: Unpack[AverageOptions]
) -> Result:
    """Puts the average into a live torch module, or a Keras layer that is built.

    Options are the flags of `ckavg average`. The result's output is a file that no longer exists.
    """
    options.setdefault("no_fsync", True)
    is_keras = hasattr(model, "built")
    torch = sys.modules.get("torch")
    with scratch_folder() as folder:
        if not is_keras and torch is not None and isinstance(model, torch.nn.Module):
            result = average(inputs, os.path.join(folder, "average.safetensors"), **options)
            load_into_module(model, _read(result.output))
            return result
        if not is_keras or not model.built:
            raise CkavgError(
                "usage", "the model must be a torch module, or a Keras layer that is built"
            )
        return _average_into_layer(model, path_words(inputs), folder, options)


def load_output_into(model: Any, output: str, written_with: SharedOptions) -> None:
    """Loads what a command wrote under those options."""
    # An output of the weights alone has lost the keys that they were under.
    is_whole = written_with.get("format") in (None, "same") and not output.endswith(".safetensors")
    average_into(model, output, key=written_with.get("key") if is_whole else None)
