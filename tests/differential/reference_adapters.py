"""The reference model's LoRA adapters, from "LoRA" in docs/methods.md.

An adapter is judged by the update that each module makes to its base: the product of the
factors, times the scale that PEFT or kohya's scripts would apply.
"""

import math
import re
from dataclasses import dataclass

import torch

from reference_names import is_selected
from refusals import Causes

ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_down.weight": "down",
    "lora_mid.weight": "mid",
    "lora_up.weight": "up",
}
FACTOR = re.compile(rf"(.*)\.({'|'.join(ROLES)})")


@dataclass
class Module:
    names: dict  # The name of each factor, by its role.
    factors: dict  # Each factor, by its role.
    rank: int  # According to the config, or for kohya's files to the factors.
    scale: float

    def update(self, transform=lambda factor: factor):
        """The scaled product of the factors. `transform` is first applied to each of them."""
        factors = {role: transform(factor.double()) for role, factor in self.factors.items()}
        down, up = factors["down"].flatten(1), factors["up"].flatten(1)
        if "mid" in factors:
            return self.scale * torch.einsum("or,rshw,si->oihw", up, factors["mid"], down)
        return self.scale * up @ down


@dataclass
class Update:
    """What one module of the output must do under --lora exact."""

    numbers: torch.Tensor
    rank: int
    dtypes: dict  # The dtype of each factor, by its name.


def is_factor(name):
    return FACTOR.fullmatch(name) is not None


def is_alpha(name):
    return name.startswith("lora_unet") and name.endswith(".alpha")


def modules_of(tensors, config):
    """The modules of a state dict by name. PEFT's factors need the adapter's config."""
    names = {}
    for match in filter(None, map(FACTOR.fullmatch, tensors)):
        names.setdefault(match[1], {})[ROLES[match[2]]] = match[0]
    modules = {}
    for module, roles in names.items():
        factors = {role: tensors[name] for role, name in roles.items()}
        if module + ".alpha" in tensors:
            rank = len(factors["down"])
            modules[module] = Module(roles, factors, rank, tensors[module + ".alpha"].item() / rank)
        elif config:
            rank = _setting(config, "rank_pattern", "r", module)
            alpha = _setting(config, "alpha_pattern", "lora_alpha", module)
            divisor = math.sqrt(rank) if config.get("use_rslora") else rank
            modules[module] = Module(roles, factors, rank, alpha / divisor)
    return modules


def _setting(config, patterns, default, module):
    """Looks a module up as PEFT does: the first key that matches the end of its name counts."""
    name = module.removeprefix("base_model.model.")
    for key, value in (config.get(patterns) or {}).items():
        if re.match(rf"(.*\.)?({key})$", name):
            return value
    return config[default]


def partners_of(module, sources):
    """The module of each input that is paired with the donor's, or None where there is none."""
    names = [source.names.get(module.names["down"]) for source in sources]
    return [
        name and source.modules.get(FACTOR.fullmatch(name)[1])
        for name, source in zip(names, sources)
    ]


def exact_updates(draw, sources, weights, dtype):
    """The weighted sum of the updates, for each of the donor's modules that is not left out."""
    causes, updates = Causes(), {}
    if not sources[0].modules:
        causes.add("unsupported", "--lora")
    for name, module in sources[0].modules.items():
        selected = [is_selected(draw, factor) for factor in module.names.values()]
        partners = partners_of(module, sources)
        if not any(selected):
            continue
        if not all(selected):
            causes.add("usage", "--include", "--exclude")
        if None in partners:
            causes.add("mismatch", "--lora", name)
        elif not all(f.is_floating_point() for each in partners for f in each.factors.values()):
            causes.add("unsupported", "--lora", "int8")
        else:
            updates[name] = Update(
                sum(float(weight) * each.update() for weight, each in zip(weights, partners)),
                sum(each.rank for each in partners),
                {module.names[role]: dtype or f.dtype for role, f in module.factors.items()},
            )
    causes.raise_if_any()
    return updates


def check_trained_tokens(draw, checkpoints, names):
    """Rows that belong to different tokens have no mean."""
    indices = [(each.config or {}).get("trainable_token_indices") for each in checkpoints]
    is_averaged = any("trainable_tokens" in name and is_selected(draw, name) for name in names)
    causes = Causes()
    if is_averaged and len({tuple(each) for each in indices if each}) > 1:
        causes.add("mismatch", "trainable_token")
    causes.raise_if_any()
