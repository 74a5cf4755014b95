"""The ways in which a checkpoint's names can differ from those of the live model that saved it.

Each function here proposes a Translation from the names alone. The loader tries the proposals in
turn on tensors that have no data, and takes the first that fits the model.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]

# The names under which DataParallel and DDP, torch.compile, FSDP and activation checkpointing hold
# the module that they wrap.
_WRAPPER_NAMES = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


@dataclass(frozen=True)
class Step:
    """Makes some of the model's tensors, keyed by the model's names, from the `sources`."""

    sources: list[str]
    convert: Callable[[Tensors], Tensors]

    @classmethod
    def renaming(cls, source: str, target: str) -> Step:
        return cls([source], lambda tensors: {target: tensors[source]})


@dataclass(frozen=True)
class Translation:
    steps: list[Step]

    # The model's tensors that the average must fill. An adapter leaves its base as it is.
    required: list[str]

    # The average's tensors that the model's own library passes over on loading.
    ignored: list[str] = field(default_factory=list)

    # The PEFT config of the adapter that is filled, if the average is an adapter.
    adapter_config: Any = None


def plain_name(name: str) -> str:
    """The name without its wrappers: "module._orig_mod.fc.bias" gives "fc.bias"."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPER_NAMES), last])


def by_plain_name(names: Iterable[str], prefix: str = "") -> dict[str, str]:
    """Maps the plain names, without `prefix`, to the names as they are."""
    return {plain_name(name).removeprefix(prefix): name for name in names}


def renamings(saved: Mapping[str, str], own: Mapping[str, str]) -> list[Step]:
    """Pairs the names that have the same key in the two maps."""
    return [Step.renaming(source, own[key]) for key, source in saved.items() if key in own]


def _shared_prefixes(names: Iterable[str]) -> list[str]:
    """["a.", "a.b."] for names that all start with "a.b."."""
    parts = os.path.commonprefix([plain_name(name).split(".")[:-1] for name in names])
    return [".".join(parts[: count + 1]) + "." for count in range(len(parts))]


def _of_libraries(model: torch.nn.Module, saved: list[str], own: Tensors) -> Iterator[Translation]:
    while isinstance(wrapped := _wrapped_by(model), torch.nn.Module):
        model = wrapped
    if "peft" in sys.modules and getattr(model, "peft_config", None):
        from ckavg._models.peft_names import of_adapter

        yield from of_adapter(model, saved, own)
    transformers = sys.modules.get("transformers")
    if transformers is not None and isinstance(model, transformers.PreTrainedModel):
        from ckavg._models.transformers_names import of_pretrained

        yield of_pretrained(model, saved, own)


def _wrapped_by(model: torch.nn.Module) -> torch.nn.Module | None:
    children = dict(model.named_children())
    return next(iter(children.values())) if children.keys() <= _WRAPPER_NAMES and children else None


def translations(model: torch.nn.Module, saved: list[str], own: Tensors) -> Iterator[Translation]:
    """Proposes translations of the `saved` names into the model's `own`, the plainest first."""
    every = list(own)
    yield Translation([Step.renaming(name, name) for name in saved if name in own], every)
    yield Translation(renamings(by_plain_name(saved), by_plain_name(own)), every)
    yield from _of_libraries(model, saved, own)
    # One side may be a container around the other, as a LightningModule is around its `model`.
    for prefix in _shared_prefixes(saved):
        yield Translation(renamings(by_plain_name(saved, prefix), by_plain_name(own)), every)
    for prefix in _shared_prefixes(own):
        yield Translation(renamings(by_plain_name(saved), by_plain_name(own, prefix)), every)
