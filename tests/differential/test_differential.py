"""Compares ckavg with a model written from the manual, on random inputs and options.

    python -m pytest tests/differential                            # the quick share
    CKAVG_DRAWS=20000 python -m pytest tests/differential -n auto  # the seeds 0 to 19,999
    CKAVG_SEED=1234 python -m pytest tests/differential            # one draw

A seed determines a draw (draws.py): inputs (families.py), options (options.py), and a route
through ckavg's commands (routes.py). The model (reference*.py) predicts either a refusal and its
cause, or every tensor of the output, and comparison.py checks the output against that.
"""

import os
import re
from collections import Counter

import pytest

from campaign import Campaign
from command import run
from draws import all_pairs, draw_for
from families import RunCache
from options import ALWAYS_REFUSED, COMMANDS, OPTIONS, OTHER_SECTIONS

# The quick share is the first seeds, and then only those that cover something new.
FIRST_SEEDS = 300
LAST_SEED = 200_000
# After this many draws that were all refused or wrong, the quick share gives up on a pair.
ATTEMPTS_FOR_A_PAIR = 25
SEEDS_IN_A_BATCH = 250

# Faults that need particular inputs, or three features at once, can slip between the pairs. So the
# quick share also runs a few draws that have the family and all the features of each of these.
CORNERS = [
    ("peft", "--lora exact", "a zero weight"),
    ("peft", "--lora exact", "--exclude"),
    ("peft", "--weights", "--no-normalize"),
    ("integer peft", "--lora exact"),
    ("respelt peft", "--lora exact", "--rename"),
    ("kohya", "--lora exact", "a negative weight"),
    ("quantised base", "--align", "--weights"),
    ("llama", "--align", "--weights"),
    ("zero2", "running ring", "--drop-optimizer"),
    ("torch", "ring", "--weighting"),
    ("peft", "--base", "--density"),
    ("peft", "--base", "--weights"),
    ("llama", "--missing"),
    ("torch", "--per-run", "--input-widths", "--no-normalize"),
]
DRAWS_FOR_A_CORNER = 4


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return RunCache(tmp_path_factory.mktemp("inputs"))


def run_quick_share(campaign):
    """Returns the pairs and the corners that the draws did not cover."""
    open_pairs, attempts = all_pairs(), Counter()
    open_corners = Counter({frozenset(corner): DRAWS_FOR_A_CORNER for corner in CORNERS})
    for seed in range(LAST_SEED):
        draw = draw_for(seed)
        features = {draw.family.name, *draw.features()}
        corners = [corner for corner in open_corners if corner <= features]
        pairs = [p for p in open_pairs if p <= features and attempts[p] < ATTEMPTS_FOR_A_PAIR]
        if seed < FIRST_SEEDS or pairs or corners:
            outcome = campaign.run(draw)
            attempts.update(pairs)
            open_corners -= Counter(corners)
            if outcome == "compared":
                open_pairs -= draw.pairs()
            elif outcome == "refused":
                open_pairs -= draw.pairs() & ALWAYS_REFUSED
        if seed >= FIRST_SEEDS and not open_pairs and not open_corners:
            break
    return [*open_pairs, *open_corners]


def shares():
    """The seeds of each test, where None stands for the quick share."""
    if "CKAVG_SEED" in os.environ:
        return {os.environ["CKAVG_SEED"]: [int(os.environ["CKAVG_SEED"])]}
    seeds = range(int(os.environ.get("CKAVG_DRAWS", 0)))
    batches = [seeds[start:][:SEEDS_IN_A_BATCH] for start in seeds[::SEEDS_IN_A_BATCH]]
    return {f"{batch[0]}-{batch[-1]}": batch for batch in batches} or {"every-pair": None}


@pytest.mark.parametrize("seeds", shares().values(), ids=list(shares()))
def test_outputs_and_refusals_match_the_model(seeds, cache, tmp_path, record_property):
    campaign, uncovered = Campaign(cache, tmp_path), []
    if seeds is None:
        uncovered = run_quick_share(campaign)
    else:
        campaign.run_seeds(seeds)
    record_property("draws", dict(campaign.outcomes))
    if campaign.failures:
        pytest.fail("\n".join(campaign.failures), pytrace=False)
    assert sorted(map(sorted, uncovered)) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_in_the_help_is_drawn(command):
    sections = re.findall(r"^ (\S+).* options:\n((?:  .*\n)+)", run(command, "--help").stdout, re.M)
    flags = {
        title: re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", text, re.M) for title, text in sections
    }
    shown = {flag for section in flags.values() for flag in section}
    required = {flag for title in flags.keys() - OTHER_SECTIONS for flag in flags[title]}
    drawn = {option.flag for option in OPTIONS if command in option.commands}
    assert required - drawn == set(), "add these to OPTIONS in options.py, and to the model"
    assert drawn - shown == set()
