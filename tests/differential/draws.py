"""Turns a seed into a draw: a route through ckavg, inputs, and a combination of options."""

import itertools
import random
from dataclasses import dataclass, field
from typing import Optional

from containers import Checkpoint
from families import FAMILIES, RUN_LENGTHS, Family
from options import ALWAYS_REFUSED, BY_FLAG, NEED_BASE, OPTIONS

# Each route's command, and how often the route is drawn. `average` has the most options and
# costs the least.
ROUTES = {
    "average": ("average", 9),
    "parts": ("average", 2),
    "ring": ("ring", 1),
    "running ring": ("ring", 0.7),
    "watch": ("watch", 0.7),
    "running watch": ("watch", 0.7),
    "window search": ("search", 0.8),
    "greedy search": ("search", 0.7),
    "mix search": ("search", 0.7),
}

# The share of draws that keep a combination which is sure to be refused.
SHARE_OF_CLASHES = 0.08

# Arguments that have code paths of their own, each with the option that takes it.
SPECIAL_ARGUMENTS = {
    "--lora exact": ("--lora", lambda argument: argument == "exact"),
    "a zero weight": ("--weights", lambda argument: "0" in argument.split(",")),
    "a negative weight": ("--weights", lambda argument: "-" in argument),
}


@dataclass
class Draw:
    seed: int
    route: str
    family: Family
    variant: int
    options: dict = field(default_factory=dict)  # Each option's argument, by its flag.
    # Arguments that come earlier on the command line, and that `options` overrides.
    overridden: dict = field(default_factory=dict)
    listed: tuple = ()  # The run and the index of each listed input. Empty for a selection.
    last: int = 0  # The argument of --last or --window.
    running: str = ""  # The argument of --running.
    parts: int = 0
    lists_adapter_files: bool = False  # Names the file in a PEFT folder rather than the folder.
    has_obstacle: bool = False  # Something that ckavg did not write has the output's name.
    base: Optional[Checkpoint] = None  # What --base names, once the inputs are written.

    @property
    def command(self):
        return ROUTES[self.route][0]

    def get(self, flag, default=None):
        return self.options.get(flag, default)

    def arguments(self):
        """The options as words. The routes add --output and --inputs-from where those belong."""
        words = []
        for flag, argument in [*self.overridden.items(), *self.options.items()]:
            if argument is True:
                words.append(flag)
            elif flag == "--base":
                words.append(f"--base={self.base.path}")
            elif flag not in ("--output", "--inputs-from"):
                repeats = argument if isinstance(argument, list) else [argument]
                words += [f"{flag}={each}" for each in repeats]
        return words

    def features(self):
        """What the draw exercises: its route, its options and its special arguments."""
        special = [
            name
            for name, (flag, applies) in SPECIAL_ARGUMENTS.items()
            if flag in self.options and applies(self.options[flag])
        ]
        return [self.route, *self.options, *special]

    def pairs(self):
        return {frozenset(pair) for pair in itertools.combinations(self.features(), 2)}


def all_pairs():
    """Every pair of features that one command line can have."""
    pairs = set()
    for route, (command, _) in ROUTES.items():
        flags = [option.flag for option in OPTIONS if command in option.commands]
        special = [name for name, (flag, _) in SPECIAL_ARGUMENTS.items() if flag in flags]
        pairs.update(map(frozenset, itertools.combinations([route, *flags, *special], 2)))
    return pairs


def draw_for(seed):
    rng = random.Random(seed)
    (route,) = rng.choices(list(ROUTES), [frequency for _, frequency in ROUTES.values()])
    may_clash = rng.random() < SHARE_OF_CLASHES
    families = [f for f in FAMILIES if f.is_folder or route != "parts" or may_clash]
    (family,) = rng.choices(families, [family.frequency for family in families])
    # Writing inputs costs as much as a draw, so a short test reuses a few variants.
    variant = rng.randrange(round(family.frequency * (3 + seed / 400)))

    draw = Draw(seed, route, family, variant)
    flags = _choose_flags(rng, draw)
    if not may_clash:
        _remove_clashes(rng, draw, flags)
    draw.options = dict.fromkeys(flags)
    _choose_inputs(rng, draw, may_clash)
    for flag in flags:
        draw.options[flag] = BY_FLAG[flag].argument(rng, draw)
    if draw.get("--base") and draw.get("--key"):
        del draw.options["--key"][1:]  # The base has one set of weights.
    if not may_clash:
        _suit_arguments(rng, draw)
    if rng.random() < 0.05:
        _override_one_option(rng, draw)
    draw.has_obstacle = rng.random() < (0.8 if "--overwrite" in flags else 0.03)
    return draw


def _choose_flags(rng, draw):
    flags = [
        option.flag
        for option in OPTIONS
        if draw.command in option.commands
        and (draw.family.base or option.flag not in NEED_BASE)
        and rng.random() < (0.75 if option.flag in draw.family.favours else option.chance)
    ]
    rng.shuffle(flags)
    return flags


def _remove_clashes(rng, draw, flags):
    """Keeps most draws clear of refusals, which say nothing about the other options."""
    if "--key" in flags and not draw.family.is_nested:
        flags.remove("--key")
    kept = [draw.route]
    for flag in flags:
        if not any(frozenset((flag, other)) in ALWAYS_REFUSED for other in kept):
            kept.append(flag)
    flags[:] = kept[1:]
    if "--input-widths" in flags and "--weighting" not in flags:
        flags.append("--weighting")
    if "--no-normalize" in flags and not {"--weights", "--weights-for", "--input-widths"} & set(
        flags
    ):
        flags.remove("--no-normalize")
    for needing, needed in (
        ({"--density", "--seed"}, "--method"),
        (NEED_BASE, "--base"),
        ({"--missing"}, "--align"),
    ):
        if set(needing) & set(flags) and needed not in flags:
            flags.append(needed)


def _choose_inputs(rng, draw, may_clash):
    is_per_run = "--per-run" in draw.options
    draw.last = rng.randint(2, 3) if draw.command != "average" else rng.randint(1, 4 - is_per_run)
    if draw.route == "mix search":
        draw.last = 1 if is_per_run else 2
    if draw.route.startswith("running"):
        draw.running = rng.choice(["mean", "0.9", "0.25"])
    if draw.route == "parts":
        draw.parts = rng.randint(1, 3)

    needs_list = {"--weights", "--weights-for", "--metadata-from"} & set(
        draw.options
    ) and not may_clash
    may_list = draw.route in ("average", "parts", "mix search") and not is_per_run
    if may_list and (needs_list or rng.random() < 0.5):
        runs = rng.choice(["a", "ab", "ab"])
        places = [(run, index) for run in runs for index in range(RUN_LENGTHS[run])]
        count = 2 if draw.route == "mix search" else rng.choice([1, 2, 2, 2, 3, 3, 4])
        draw.listed = tuple(rng.sample(places, count))
        draw.lists_adapter_files = rng.random() < 0.2


def _suit_arguments(rng, draw):
    """Redraws arguments that the route or the inputs are sure to refuse."""
    is_merge = {"--base", "--method", "--weights-for"} & set(draw.options)
    if draw.get("--method") == "slerp" and rng.random() < 0.9:
        draw.last, draw.listed = (1 if draw.get("--per-run") else 2), draw.listed[:2]
        for flag in {"--weights", "--weights-for"} & set(draw.options):
            draw.options[flag] = BY_FLAG[flag].argument(random.Random(draw.seed), draw)
    if (draw.running or is_merge) and draw.get("--lora"):
        draw.options["--lora"] = "factors"
    if draw.get("--weighting") == "interval" and draw.listed and not is_merge:
        draw.listed = tuple(("a", index) for index in rng.sample(range(RUN_LENGTHS["a"]), 2))
    needs_same = draw.get("--lora") == "exact" and draw.family.is_folder
    if draw.get("--format") and (needs_same or draw.get("--output") or draw.route == "parts"):
        draw.options["--format"] = "same" if needs_same else rng.choice(["same", "safetensors"])


def _override_one_option(rng, draw):
    """Gives an option twice, as a wrapper script does that appends its own arguments."""
    for flag, argument in draw.options.items():
        if flag in ("--weights", "--dtype", "--format", "--integers", "--max-shard-size"):
            earlier = BY_FLAG[flag].argument(rng, draw)
            if earlier != argument:
                draw.overridden[flag] = earlier
                return
