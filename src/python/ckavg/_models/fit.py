"""Judges whether an average fits a live model, from names, shapes and dtypes alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ckavg._models.translations import Step, Tensors, Translation, plain_name, translations


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


@dataclass(frozen=True)
class Fit:
    """What a translation would do to the model."""

    translation: Translation
    steps: list[Step]  # The translation's steps that make at least one tensor that fits.
    filled: list[str]  # The model's names that those steps fill.
    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]  # The model's names, each with how the two sides differ.

    def is_exact(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    def describe(self) -> str:
        parts = []
        if self.missing:
            parts.append(f"Only the model has {_some(self.missing)}")
        if self.unexpected:
            parts.append(f"Only the average has {_some(self.unexpected)}")
        parts += [f"{name!r} is {how}" for name, how in list(self.mismatched.items())[:3]]
        return ". ".join([*parts, self._likely_cause()])

    def _likely_cause(self) -> str:
        def has_factors(names: list[str]) -> bool:
            return any("lora_" in name for name in names)

        if has_factors(self.unexpected) and not has_factors(self.missing + self.filled):
            return (
                "The checkpoints are adapters, and the model has none. Wrap the model with PEFT, "
                "or pass base= to merge them"
            )
        if has_factors(self.missing) and not has_factors(self.unexpected + self.filled):
            return "The model has an adapter, and the checkpoints are whole models"
        for saved in self.unexpected[:20]:
            for own in self.missing:
                if plain_name(saved).endswith("." + plain_name(own)):
                    return (
                        f"The checkpoints seem to hold the model under "
                        f"{saved.removesuffix('.' + plain_name(own))!r}, beside other weights. "
                        "Choose it with key=, or pass the module that was saved"
                    )
                if plain_name(own).endswith("." + plain_name(saved)):
                    return (
                        f"The checkpoints seem to be of the model's part "
                        f"{own.removesuffix('.' + plain_name(saved))!r}. Pass that submodule"
                    )
        if self.mismatched:
            return "The model may have been built with other sizes, or be quantised or sharded"
        if self.filled:
            return "The model may have another head or other layers than the one that was saved"
        return "The checkpoints may be of another model, or key= may choose the wrong weights"


def _difference(saved: torch.Tensor, own: torch.Tensor) -> str | None:
    if saved.shape != own.shape:
        return f"{list(own.shape)} in the model and {list(saved.shape)} in the average"
    # Copying would truncate real weights into a quantised model's integer codes.
    if not torch.can_cast(saved.dtype, own.dtype) and own.ndim > 0:
        return f"{own.dtype} in the model and {saved.dtype} in the average"
    return None


def _try(translation: Translation, saved: Tensors, own: Tensors) -> Fit:
    steps, filled, mismatched, used = [], [], {}, set(translation.ignored)
    for step in translation.steps:
        try:
            made = step.convert({name: saved[name] for name in step.sources})
        except (RuntimeError, ValueError, KeyError):  # Such as experts of unequal shapes.
            continue
        used.update(step.sources)
        differences = {name: _difference(made[name], own[name]) for name in made if name in own}
        mismatched.update({name: how for name, how in differences.items() if how})
        if fitting := [name for name, how in differences.items() if not how]:
            steps.append(step)
            filled += fitting
    # Tied names share a tensor, which one of the names is enough to fill.
    accounted = {id(own[name]) for name in (*filled, *mismatched)}
    missing = [name for name in translation.required if id(own[name]) not in accounted]
    unexpected = [name for name in saved if name not in used]
    return Fit(translation, steps, filled, missing, unexpected, mismatched)


def best_fit(model: torch.nn.Module, saved: Tensors, own: Tensors) -> Fit:
    """The first translation that fits exactly, or else the one that matches the most names."""
    fits = []
    for translation in translations(model, list(saved), own):
        fits.append(_try(translation, saved, own))
        if fits[-1].is_exact():
            return fits[-1]
    return min(fits, key=lambda fit: (len(fit.unexpected), len(fit.missing)))
