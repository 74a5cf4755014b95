"""A PEFT model saves only its adapter, and leaves the adapter's name out of the tensors' names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch

from ckavg._command import CkavgError
from ckavg._models.translations import Tensors, Translation, by_plain_name, plain_name, renamings

# A PeftModel's names start with this, and those of a model that has had `add_adapter` do not.
_PREFIX = "base_model.model."

# The settings that change what LoRA's factors compute without changing their shapes.
_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")


def _saved_names(model: Any, adapter: str, with_embeddings: bool) -> dict[str, str]:
    """Maps each name that PEFT saves to the model's own name for that tensor.

    PEFT has no function for this. So PEFT is given a placeholder for each tensor, and returns the
    placeholders under their saved names.
    """
    state = model.state_dict()
    placeholders = {name: torch.empty(t.shape, device="meta") for name, t in state.items()}
    names = {id(tensor): name for name, tensor in placeholders.items()}
    saved = peft.get_peft_model_state_dict(
        model, placeholders, adapter, save_embedding_layers=with_embeddings
    )
    found = {name: names[id(tensor)] for name, tensor in saved.items() if id(tensor) in names}
    if "prompt_embeddings" in saved:
        # PEFT saves the encoder's output, which can be loaded only if the encoder is a plain table.
        encoder = [name for name in state if name.startswith(f"prompt_encoder.{adapter}.")]
        found.update({"prompt_embeddings": encoder[0]} if len(encoder) == 1 else {})
    return found


def of_adapter(model: Any, saved: list[str], own: Tensors) -> Iterator[Translation]:
    """Translates into the active adapter, with and without the embeddings that PEFT may add."""
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise CkavgError("usage", f"the adapters {active} are active. Choose one with set_adapter")
    if any(getattr(module, "merged", False) is True for module in model.modules()):
        raise CkavgError(
            "usage", "the model's adapter is merged into its base. Call unmerge_adapter() first"
        )
    own_names = by_plain_name(own)
    for with_embeddings in (False, True) if hasattr(model, "get_input_embeddings") else (False,):
        inner = _saved_names(model, active[0], with_embeddings)
        targets = {
            key: own_names[plain_name(inner[name])]
            for key, name in by_plain_name(inner, _PREFIX).items()
        }
        yield Translation(
            renamings(by_plain_name(saved, _PREFIX), targets),
            required=list(targets.values()),
            adapter_config=model.peft_config[active[0]],
        )


def check_scale(config: Any, donor: str) -> None:
    """Refuses factors that were saved for another scale than the model's adapter has."""
    file = Path(donor, "adapter_config.json")
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    for name in _SCALE_SETTINGS:
        if name in saved and (saved[name] or None) != (getattr(config, name, None) or None):
            raise CkavgError(
                "mismatch",
                f"the checkpoints have {name}={saved[name]!r} and the model has "
                f"{getattr(config, name, None)!r}, so the model would scale the factors wrongly",
            )
