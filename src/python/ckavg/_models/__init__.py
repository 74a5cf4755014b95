"""Loads an average into a live model."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckavg._average import Result, to_result
from ckavg._command import CkavgError, PathLike, path_words
from ckavg._options import AverageOptions, SharedOptions
from ckavg._stream import parse_safetensors, stream_weights

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class LoadResult(Result):
    """What was averaged and, under strict=False, the names that were not loaded."""

    missing_keys: list[str] = field(default_factory=list)  # Only the model has these.
    unexpected_keys: list[str] = field(default_factory=list)  # Only the average has these.
    mismatched_keys: list[str] = field(default_factory=list)  # Their shapes or types differ.


def is_torch_module(model: Any) -> bool:
    """False for a Keras layer, which is also a torch module under Keras's torch backend."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module) and not hasattr(model, "built")


def _average_into_module(
    module: Any, inputs: PathLike | Iterable[PathLike], options: AverageOptions
) -> LoadResult:
    from ckavg._models.loader import Loader, agreement_of_ranks

    with agreement_of_ranks(module) as chosen, stream_weights(inputs, options) as stream:
        loader = Loader(module, stream.tensors, is_partial=options.get("strict") is False)
        for info in stream.tensors:
            if info.tied_to is None:
                loader.receive(info, stream.read_into)
        result = to_result(stream.finish())
        loader.check_config_of(result.donor)
        chosen += [(Path(item.path).name, item.step, item.weight) for item in result.inputs]
    loader.commit()
    fit = loader.fit
    if not fit.is_exact():
        warnings.warn(f"ckavg: only some tensors were loaded. {fit.describe()}", stacklevel=3)
    return LoadResult(
        **vars(result),
        missing_keys=fit.missing,
        unexpected_keys=fit.unexpected,
        mismatched_keys=list(fit.mismatched),
    )


def average_into(
    model: Any, inputs: PathLike | Iterable[PathLike], **options: Unpack[AverageOptions]
) -> LoadResult:
    """Loads the average into a torch module, or into a Keras layer that is built.

    The module may be compiled, wrapped for data parallelism, sharded by FSDP2, a PEFT model, or a
    transformers model that renames its weights on saving. If loading fails, the module is
    unchanged. Options are the flags of `ckavg average`. With strict=False, the tensors that match
    are loaded and the result lists the others.
    """
    if is_torch_module(model):
        return _average_into_module(model, inputs, options)
    if not getattr(model, "built", False):
        raise CkavgError(
            "usage", "the model must be a torch module, or a Keras layer that is built"
        )
    from ckavg._models.keras_layers import average_into_layer

    return LoadResult(**vars(average_into_layer(model, path_words(inputs), options)))


def load_candidate_into(module: Any, safetensors: bytearray) -> None:
    """Loads the bytes that `ckavg search --send-weights` printed, or changes nothing."""
    from ckavg._models.loader import Loader

    tensors = parse_safetensors(safetensors)
    loader = Loader(module, [info for info, _ in tensors], is_partial=False)
    for info, data in tensors:
        loader.adopt(info, data)
    loader.commit()


def load_output_into(model: Any, output: str, written_with: SharedOptions) -> None:
    """Loads the output of a command that was run with the given options."""
    # An output of the weights alone has lost the keys that the weights were under.
    is_whole = written_with.get("format") in (None, "same") and not output.endswith(".safetensors")
    average_into(model, output, key=written_with.get("key") if is_whole else None)
