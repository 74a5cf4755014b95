"""Makes sure that calling the spare model computes with the spare's own weights.

`copy.deepcopy` does not copy functions. So after `model.forward = wrap(model.forward)`, a copy's
`forward` still calls the original, and every score would be that of the model in training.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckavg._command import CkavgError

_DEEPEST_WRAPPING = 8


def _held_by(function: Any, depth: int = 0) -> Iterator[Any]:
    """The objects that a callable is bound to, closes over or wraps, at any depth."""
    held = []
    if inspect.ismethod(function):
        held = [function.__self__, function.__func__]
    elif isinstance(function, functools.partial):
        held = [function.func, *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        held = [*(function.__defaults__ or ()), vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                held.append(cell.cell_contents)
        held += [
            function.__globals__.get(name) for name in function.__code__.co_names if depth == 0
        ]
    for item in held if depth < _DEEPEST_WRAPPING else []:
        yield item
        yield from _held_by(item, depth + 1)


def _only_compiles_own_method(wrapper: Any, module: Any, name: str) -> bool:
    """Whether `wrapper` is torch.compile, or the like, around the class's own method."""
    inner = getattr(wrapper, "_torchdynamo_orig_callable", None)
    return inspect.ismethod(inner) and inner.__func__ is getattr(type(module), name, None)


def separate(spare: Any, trained: Any) -> None:
    """Cuts the spare's ties to the model in training where that changes no result, or raises."""
    live = {id(module) for module in trained.modules()}
    storages = {p.data_ptr() for p in trained.parameters() if p.requires_grad} - {0}
    if id(spare) in live or any(p.data_ptr() in storages for p in spare.parameters()):
        raise CkavgError(
            "usage", "model= is overwritten for scoring, so give a copy of the one in training"
        )
    # The spare may share frozen modules, such as an adapter's base, with the model in training.
    for path, module in spare.named_modules():
        for name, value in [] if id(module) in live else list(vars(module).items()):
            if not any(id(item) in live for item in _held_by(value)):
                continue
            if not _only_compiles_own_method(value, module, name):
                raise CkavgError(
                    "usage",
                    f"`{'.'.join(filter(None, [path, name]))}` of model= still calls the model in "
                    "training, since deepcopy does not copy functions. Make the copy before "
                    "replacing that function",
                )
            delattr(module, name)
