"""Invents what a trainer saves: sets of tensors under meaningless keys, each with a known fate."""

import string
from dataclasses import dataclass

import torch

# What must become of a tensor.
# A single number is the donor's, or gets its mean if it lies among weights. Either is right.
MEAN, DONOR, OPTIMIZER, COUNTER = "mean", "donor", "optimizer", "counter"


@dataclass
class Leaf:
    """A tensor as a function of the number of the save."""

    fate: str
    at: object


def word(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 9)))


def noise(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def drifting(rng, shape, scale):
    start, direction = noise(rng.getrandbits(30), shape), noise(rng.getrandbits(30), shape)
    return Leaf(MEAN, lambda save: scale * (start + 0.02 * save * direction))


def fresh(rng, shape, fate, shaped=lambda tensor: tensor):
    seed = rng.getrandbits(30)
    return Leaf(fate, lambda save: shaped(noise(seed + int(save), shape)))


def network(rng):
    """Returns a state dict and the names of its parameters."""
    scale = rng.choice([0.02, 0.3, 1.0])
    sizes = [rng.choice([12, 16, 20]) for _ in range(rng.randint(3, 5))]
    weight, bias = rng.choice([("weight", "bias"), (word(rng), word(rng))])
    state, parameters = {}, []
    for size_in, size_out in zip(sizes, sizes[1:]):
        layer = word(rng) + "."
        state[layer + weight] = drifting(rng, (size_out, size_in), scale)
        state[layer + bias] = drifting(rng, (size_out,), scale)
        parameters += [layer + weight, layer + bias]
        extra = rng.choice([None, None, None, "mask", "spectral", "norm"])
        if extra == "mask":
            state[layer + word(rng)] = fresh(
                rng, (size_out, size_in), DONOR, lambda t: (t > 0).float()
            )
        for size in (size_out, size_in) if extra == "spectral" else ():
            state[layer + word(rng)] = fresh(rng, (size,), DONOR, lambda t: t / t.norm())
        if extra == "norm":
            spread = drifting(rng, (size_out,), 1)
            state[layer + word(rng)] = Leaf(MEAN, lambda save, spread=spread: spread.at(save).abs())
            state[layer + word(rng)] = Leaf(MEAN, lambda save: torch.tensor(60 * int(save)))
    return state, parameters


def lagging(leaf):
    return Leaf(leaf.fate, lambda save: leaf.at(save / 2 if leaf.fate == MEAN else save))


def moving_average(rng, state, parameters):
    lagged = {name: lagging(leaf) for name, leaf in state.items()}
    counter = Leaf(COUNTER, lambda save: torch.tensor(100 * save))
    prefix = word(rng) + "."
    return rng.choice(
        [
            lagged,
            {word(rng): counter, **{prefix + name: leaf for name, leaf in lagged.items()}},
            {word(rng): 0.999, word(rng): [lagged[name] for name in parameters]},
            {word(rng): lagged, word(rng): {name: lagging(leaf) for name, leaf in lagged.items()}},
            {name.replace(".", ""): lagged[name] for name in parameters},
            [lagged[name] for name in parameters],
        ]
    )


def optimizer(rng, state, parameters):
    size = state[parameters[0]].at(0).std()
    shapes = {name: state[name].at(0).shape for name in parameters}
    first = {n: fresh(rng, shapes[n], OPTIMIZER, lambda t: 0.01 * size * t) for n in parameters}
    second = {
        n: fresh(rng, shapes[n], OPTIMIZER, lambda t: (0.01 * size * t) ** 2) for n in parameters
    }
    m, v, inner, settings = (word(rng) for _ in range(4))
    records = {name: {m: first[name], v: second[name], word(rng): 7} for name in parameters}
    return rng.choice(
        [
            {"state": dict(enumerate(records.values())), "param_groups": [{"lr": 0.1}]},
            {inner: list(records.values()), settings: [{"lr": 0.1}]},
            records,
            [(first[name], second[name]) for name in parameters],
            {m: first, v: second, settings: 0.9},
            {m: list(first.values()), v: list(second.values())},
            {inner: [{m: first[name]} for name in parameters]},
        ]
    )


def invent_sets(rng):
    """Returns the weights, with the model first, and then the sets that hold no weights."""
    state, parameters = network(rng)
    weights, others = [state], []
    if rng.random() < 0.5:
        weights.append(moving_average(rng, state, parameters))
    if rng.random() < 0.7:
        others.append(optimizer(rng, state, parameters))
    if rng.random() < 0.3:  # A critic or a discriminator.
        second, its_parameters = network(rng)
        weights.append(second)
        if rng.random() < 0.5:
            others.append(optimizer(rng, second, its_parameters))
    if rng.random() < 0.15:  # A frozen teacher.
        weights.append(
            {name: Leaf(DONOR, lambda _, leaf=leaf: leaf.at(0)) for name, leaf in state.items()}
        )
    if rng.random() < 0.15:  # A normaliser.
        weights.append({word(rng): drifting(rng, (7,), 1), word(rng): drifting(rng, (7,), 1)})
    if rng.random() < 0.15:
        shapes = [state[name].at(0).shape for name in parameters[::2]]
        others.append({word(rng): fresh(rng, s, DONOR, lambda t: (t > 0).float()) for s in shapes})
    return weights, others


def invent_odds_and_ends(rng):
    """Tensors that a trainer keeps beside its sets."""
    choices = [
        Leaf(DONOR, lambda save: torch.linspace(2, 1, 3 + save)),  # The losses so far.
        Leaf(DONOR, lambda save: torch.full((5056,), save, dtype=torch.uint8)),
        Leaf(COUNTER, lambda save: torch.tensor(1 / (1 + save))),
        Leaf(DONOR, lambda _: noise(0, (9, 30))),  # Noise to draw samples from.
    ]
    return {word(rng): leaf for leaf in choices if rng.random() < 0.25}


def realise(tree, save):
    if isinstance(tree, Leaf):
        return tree.at(save)
    if isinstance(tree, dict):
        return {key: realise(value, save) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)(realise(value, save) for value in tree)
    return tree(save) if callable(tree) else tree


def leaves(tree, path=()):
    if isinstance(tree, Leaf):
        yield path, tree
    elif isinstance(tree, (dict, list, tuple)):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
