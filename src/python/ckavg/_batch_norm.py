"""Batch norm's statistics, measured afresh for averaged weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _call_with_batch(model: Any, batch: Any) -> None:
    device = next(itertools.chain(model.parameters(), model.buffers())).device

    def moved(value: Any) -> Any:
        return value.to(device) if hasattr(value, "to") else value

    if isinstance(batch, Mapping):
        model(**{name: moved(value) for name, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, (list, tuple)) else batch))


def recompute_batch_norm(
    model: Any,
    loader: Iterable[Any],
    *,
    batches: int | None = None,
    forward: Callable[[Any, Any], object] = _call_with_batch,
) -> None:
    """Replaces the statistics of a torch module's batch norms with those of `loader`'s batches.

    A batch may be the input, a tuple that starts with it, or a dict of keyword arguments. For any
    other kind, pass a `forward(model, batch)` that runs the model. `batches` limits their number.

    Dropout is off meanwhile, as it will be when the model is used, and a batch counts by its size.
    A layer that no batch reaches keeps its statistics. If anything fails, all of them do.
    """
    import torch

    layers = [
        module
        for module in model.modules()
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm) and module.track_running_stats
    ]
    if not layers:
        return
    elements_seen = dict.fromkeys(layers, 0)

    def weigh_batch(layer: Any, arguments: Any, keywords: Any) -> None:
        """Sets the momentum that makes the statistics a mean of all the batches so far."""
        elements = [*arguments, *keywords.values()][0].numel()
        if elements and not elements_seen[layer]:
            layer.reset_running_stats()
        elements_seen[layer] += elements
        layer.momentum = elements / max(elements_seen[layer], 1)

    modes = {module: module.training for module in model.modules()}
    momenta = {layer: layer.momentum for layer in layers}
    buffers = [getattr(layer, name) for layer in layers for name in _STATISTICS]
    earlier = [buffer.clone() for buffer in buffers]
    hooks = [layer.register_forward_pre_hook(weigh_batch, with_kwargs=True) for layer in layers]
    try:
        for module in modes:
            module.training = module in elements_seen
        with torch.no_grad():
            for batch in itertools.islice(loader, batches):
                forward(model, batch)
        if not any(elements_seen.values()):
            raise ValueError("no batch reached a batch norm. Is the loader empty, or used up?")
        if not all(buffer.isfinite().all() for buffer in buffers):
            raise ValueError("the batches gave statistics that are infinite or NaN")
    except BaseException:
        for buffer, values in zip(buffers, earlier):
            buffer.copy_(values)
        raise
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
        for layer, momentum in momenta.items():
            layer.momentum = momentum
