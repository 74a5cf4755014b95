"""The reference model's pairing of tensors between inputs.

It follows "Where the weights are" in docs/selection.md and the table for --align in
docs/methods.md.
"""

import re

from families import EMBEDDING, HEAD
from refusals import refusal


def is_selected(draw, name, prefix="", full_names=()):
    """Whether --include and --exclude let the tensor be averaged.

    Where several state dicts are averaged, `prefix` is the key of the tensor's own and a dot, and
    `full_names` has every tensor's name with such a prefix. A pattern that matches none of those
    is tried without the prefix.
    """

    def matches(pattern):
        uses_keys = any(re.search(pattern, full_name) for full_name in full_names)
        return re.search(pattern, prefix + name if uses_keys else name)

    is_included = any(map(matches, draw.get("--include", [""])))
    return is_included and not any(map(matches, draw.get("--exclude", [])))


def has_row_for_each_token(name):
    return name.endswith(("embed_tokens.weight", HEAD))


def renamed(draw, name):
    for rule in draw.get("--rename", []):
        pattern, text = rule.split("=")
        name = re.sub(pattern, re.sub(r"\$(\d)", r"\\g<\1>", text), name)
    return name


def counterparts(draw, ours, theirs, has_tied_head, is_wanted):
    """Maps the names of the donor's state dict `ours` to those of another input's, `theirs`.

    A name that the other input lacks is absent from the result. Without --align that is an error
    for any name that `is_wanted` accepts, as is a name that only the other input has.
    """
    spelt = {renamed(draw, name): name for name in theirs}
    if draw.get("--align"):
        if any(name.endswith("_scale_inv") and is_wanted(name) for name in set(ours) ^ set(spelt)):
            raise refusal("unsupported", "quantis")
        found = {name: spelt[other] for name, other in _aligned(ours, spelt).items()}
        if HEAD in ours and HEAD not in found and has_tied_head and is_wanted(EMBEDDING):
            found[HEAD] = EMBEDDING
        return found
    # A wrapper's prefix needs no --align, if it is the only difference in the names.
    bare = {name.removeprefix("module."): name for name in ours}
    others = {name.removeprefix("module."): own for name, own in spelt.items()}
    if set(bare) == set(others):
        return {bare[name]: others[name] for name in bare}
    unpaired = [name for name in set(ours) ^ set(spelt) if is_wanted(name)]
    if unpaired:
        raise refusal("mismatch", *unpaired, *(spelt.get(name, name) for name in unpaired))
    return {name: spelt[name] for name in ours if name in spelt}


def _aligned(ours, theirs):
    """Tries each first component of either side's names as a prefix, and keeps the best fit."""

    def stems(names):
        plain = {
            re.sub(r"(?<=Norm\.)gamma$", "weight", n.removeprefix("module.")): n for n in names
        }
        for prefix in ["", *sorted({name.split(".")[0] + "." for name in plain})]:
            yield {name[len(prefix) :]: plain[name] for name in plain if name.startswith(prefix)}

    fits = [
        {our[stem]: their[stem] for stem in our if stem in their}
        for our in stems(ours)
        for their in stems(theirs)
    ]
    best = max(fits, key=len)
    if 2 * len(best) < min(len(ours), len(theirs)):
        raise refusal("mismatch", "--align", "--rename")
    return best
