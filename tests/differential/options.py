"""The options that the differential test draws, and the arguments that it gives them.

To add an option, add a row to `OPTIONS` and teach the reference model (`reference*.py`) what the
option means. The test then requires a draw of the new option with each of the others.
"""

from dataclasses import dataclass
from typing import Callable

from families import RESPELLING

COMMANDS = ("average", "ring", "watch", "search")
WIDTHS = ("0.05", "0.1", "0.2", "0.28")


def _present(rng, draw):
    return True


def _one_of(*arguments):
    return lambda rng, draw: rng.choice(arguments)


@dataclass(frozen=True)
class Option:
    flag: str
    # Takes a random generator and the draw so far. Returns the argument as a string, a list of
    # strings for a repeatable option, or True for an option that takes none.
    argument: Callable = _present
    chance: float = 0.2
    commands: tuple = COMMANDS


def _weighting(rng, draw):
    if "--input-widths" in draw.options and rng.random() < 0.9:
        return "posthoc:0.15"
    if "interval" in draw.family.favours and draw.command == "average" and rng.random() < 0.7:
        return "interval"
    if rng.random() < 0.04:
        return rng.choice(["interval", "posthoc:0.15"])
    return rng.choice(["uniform", "ramp", "ema:0.5", "ema:1", "wsm", "steps", "steps", "power:0.2"])


def _input_widths(rng, draw):
    return ",".join(rng.choice(WIDTHS) for _ in draw.listed or [None])


def _weights(rng, draw):
    numbers = ["0", "0", "1", "2", "3", "0.1", "0.25", "0.7", "-0.3", "-1"]
    return ",".join(rng.choice(numbers) for _ in range(len(draw.listed) or draw.last))


def _keys(rng, draw):
    return rng.sample(draw.family.keys, rng.randint(1, len(draw.family.keys)))


def _patterns(rng, draw):
    return rng.sample(draw.family.patterns, rng.choice([1, 1, 2]))


def _lora(rng, draw):
    share_of_exact = 0.8 if "--lora" in draw.family.favours else 0.2
    return "exact" if rng.random() < share_of_exact else "factors"


def _dtype(rng, draw):
    if draw.running and rng.random() < 0.85:
        return rng.choice(["float32", "float64"])
    return rng.choice(["float32", "float64", "float16", "bfloat16", "bfloat16", "float8_e4m3fn"])


def _format(rng, draw):
    return rng.choice(["same", "torch", "libtorch", "state-dict", "safetensors", "safetensors"])


def _method(rng, draw):
    if "--seed" in draw.options:
        return rng.choice(["dare-linear", "dare-ties"])
    sparse = ["ties", "ties", "dare-linear", "dare-ties"]
    if "--density" in draw.options or "--no-normalize" in draw.options:
        return rng.choice(sparse)
    if "--base" not in draw.options:
        return "slerp"
    is_weighed = {"--weights", "--weights-for", "--weighting"} & set(draw.options)
    is_weighed = (
        is_weighed
        or draw.route == "mix search"
        or (draw.command == "search" and "--per-run" in draw.options)
    )
    return rng.choice(["slerp", *sparse, *["model-stock"] * (0 if is_weighed else 6)])


def _weights_for(rng, draw):
    patterns = rng.sample(
        ["q_proj", "_proj", "embed|lm_head", "norm", "counts", "typo"], rng.choice([1, 2])
    )
    return [f"{pattern}={_weights(rng, draw)}" for pattern in patterns]


OPTIONS = [
    # Weighting.
    Option("--weighting", _weighting, 0.4),
    Option("--input-widths", _input_widths, 0.1),
    Option("--weights", _weights, 0.5, ("average",)),
    Option("--no-normalize", chance=0.3, commands=("average",)),
    Option("--per-run"),
    # Content.
    Option("--key", _keys),
    Option("--include", _patterns, 0.15),
    Option("--exclude", _patterns),
    Option("--align", chance=0.15),
    Option("--rename", _one_of([RESPELLING], [RESPELLING, "typo=other"]), 0.1),
    Option("--lora", _lora, 0.1),
    Option("--missing", _one_of("mean"), 0.05),
    Option("--integers", _one_of("mean", "keep")),
    Option("--accumulate", _one_of("float64")),
    Option("--metadata-from", _one_of("first", "last", "last"), 0.3, ("average",)),
    # Merging. The routes put the path of the family's base in place of "base".
    Option("--base", _one_of("base"), 0.2),
    Option("--method", _method, 0.12),
    Option("--density", _one_of("0", "0.3", "0.5", "0.8", "1"), 0.1),
    Option("--scale", _one_of("-1", "0.5", "2"), 0.08),
    Option("--seed", _one_of("1", "-7"), 0.05),
    Option("--weights-for", _weights_for, 0.12, ("average",)),
    # Output. Without --output in the draw, the output is named "out".
    Option("--output", _one_of("out.safetensors"), 0.15, ("average", "search")),
    Option("--dtype", _dtype, 0.3),
    Option("--drop-optimizer"),
    Option("--for-inference", chance=0.12),
    Option("--format", _format, 0.3),
    Option("--max-shard-size", _one_of("100", "300", "100000")),
    Option("--overwrite"),
    # Options of one command that bear on what the output holds.
    Option("--inputs-from", _one_of("plan.json"), commands=("average",)),
    Option("--keep-optimizer", chance=0.3, commands=("search",)),
    Option("--prune-inputs", chance=0.3, commands=("ring",)),
    Option("--min-gap", _one_of("1000"), 0.15, ("ring",)),
]
BY_FLAG = {option.flag: option for option in OPTIONS}

# The sections of --help whose options the test need not know. An option in any other section,
# including a section that is added later, must be in `OPTIONS`.
OTHER_SECTIONS = {"Selection", "Run", "Ring", "Search", "fairseq's", "OpenNMT-tf's", "THUMT's"}

# The pairs of features (see `Draw.features`) that ckavg always refuses. They are drawn seldom.
# Every other pair must occur in a draw whose output was compared with the reference model.
_RINGS = ("ring", "running ring", "watch", "running watch")
_SEARCHES = ("window search", "greedy search", "mix search")
_GIVEN_WEIGHTS = ("--weights", "a zero weight", "a negative weight")
NEED_BASE = ("--base", "--density", "--scale", "--seed")
ALWAYS_REFUSED = {
    frozenset((first, second))
    for firsts, seconds in [
        (_GIVEN_WEIGHTS, ("--weighting", "--input-widths", "--per-run")),
        (("--per-run",), ("--metadata-from", "--prune-inputs", "--min-gap", *_RINGS)),
        (
            ("--input-widths",),
            ("--keep-optimizer", "--prune-inputs", "--min-gap", *_RINGS, *_SEARCHES),
        ),
        (("running ring", "running watch"), ("--weighting", "--lora exact")),
        (("running ring",), ("--min-gap",)),
        (("mix search",), ("--weighting",)),
        (("parts",), ("--output",)),
        (
            (*NEED_BASE, "--method"),
            (
                "--accumulate",
                "--input-widths",
                "--lora exact",
                "--missing",
                "running ring",
                "running watch",
            ),
        ),
        (("--weights-for",), ("--per-run", "--input-widths", "--lora exact", "--missing")),
        (("--missing",), ("--input-widths",)),
    ]
    for first in firsts
    for second in seconds
}
