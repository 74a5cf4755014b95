"""transformers saves many models under their published names, and converts them on loading.

Version 5 renames tensors and fuses some, such as a layer's experts. Version 4 only renames. The
rules are transformers' own, and this file only applies them outside `from_pretrained`.
"""

from __future__ import annotations

import copy
import functools
import re
from collections import defaultdict
from typing import Any

import transformers

from ckavg._models.translations import Step, Tensors, Translation, by_plain_name


def _fuse(
    model: Any,
    converter: Any,
    target: str,
    sources: list[tuple[str, str]],
    own: dict[str, str],
    tensors: Tensors,
) -> Tensors:
    """Runs one of transformers' converters. Each source comes with the pattern that it matched."""
    converter = copy.deepcopy(converter)  # A converter collects its inputs in itself.
    for source, pattern in sources:
        converter.add_tensor(target, source, pattern, tensors.pop(source))
    made = converter.convert(target, model=model, config=model.config)
    return {own.get(name, name): t[0] if isinstance(t, list) else t for name, t in made.items()}


def _steps_of_version_5(model: Any, saved: dict[str, str], own: dict[str, str]) -> list[Step]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    steps, fused = [], defaultdict(list)
    # The order is that of the experts' numbers, in which a converter stacks its inputs.
    for name in sorted(saved, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, own
        )
        if target not in own and name in own:
            steps.append(Step.renaming(saved[name], own[name]))
        elif target in own and pattern is None:
            steps.append(Step.renaming(saved[name], own[target]))
        elif target in own:
            fused[target].append((saved[name], pattern))
    for target, sources in fused.items():
        fuse = functools.partial(_fuse, model, converter_of[sources[0][1]], target, sources, own)
        steps.append(Step([source for source, _ in sources], fuse))
    return steps


def _steps_of_version_4(model: Any, saved: dict[str, str], own: dict[str, str]) -> list[Step]:
    rules, steps = getattr(model, "_checkpoint_conversion_mapping", {}), []
    for name, source in saved.items():
        rule = next((pattern for pattern in rules if re.search(pattern, name)), None)
        target = name if rule is None or name in own else re.sub(rule, rules[rule], name)
        if target in own:
            steps.append(Step.renaming(source, own[target]))
    return steps


def of_pretrained(model: Any, saved: list[str], own: Tensors) -> Translation:
    is_version_4 = transformers.__version__.startswith("4.")
    find_steps = _steps_of_version_4 if is_version_4 else _steps_of_version_5
    own_names = by_plain_name(own)
    # Some models do not save tensors that they can compute, such as sinusoidal positions.
    unsaved = model._keys_to_ignore_on_save or []
    outdated = model._keys_to_ignore_on_load_unexpected or []
    return Translation(
        find_steps(model, by_plain_name(saved), own_names),
        required=[name for plain, name in own_names.items() if plain not in unsaved],
        ignored=[name for name in saved if any(re.search(rule, name) for rule in outdated)],
    )
