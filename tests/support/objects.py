"""Random Python objects, with sharing and cycles, built in every way that pickle knows."""

import argparse
import collections
import copyreg
import datetime
import decimal
import enum
import math
import random
import struct

import numpy


class Colour(enum.Enum):
    RED = 1


class Plain:
    class Nested:
        pass


class Slotted:
    __slots__ = ("value",)


class Listing(list):
    pass


class Mapping(dict):
    pass


class MadeWithKeywords:
    def __new__(cls, *, value):
        made = super().__new__(cls)
        made.given = value
        return made

    def __getnewargs_ex__(self):
        return (), {"value": self.given}


def restore(target, state):
    target.value = state[0]


class RestoredByFunction:
    value = None

    def __reduce__(self):
        return RestoredByFunction, (), [self.value], None, None, restore


class Registered:
    pass


copyreg.add_extension(__name__, "Registered", 240)

Pair = collections.namedtuple("Pair", "first second")
CONSTANTS = (None, True, False, ..., (), Colour.RED, Plain, Plain.Nested, len, math.nan, -0.0)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.made = []

    def atom(self):
        pick = self.random
        size = pick.choice([0, 1, 3, 255, 256, 70_000 if pick.random() < 0.05 else 9])
        return pick.choice(
            [
                lambda: pick.choice(CONSTANTS),
                lambda: (
                    pick.choice([-1, 1]) * 2 ** pick.choice([0, 8, 16, 31, 63, 64, 2100])
                    - pick.randrange(2)
                ),
                lambda: struct.unpack("d", pick.randbytes(8))[0],
                lambda: "".join(pick.choices("a\n\0é\udc80😀", k=size)),
                lambda: pick.randbytes(size),
                lambda: complex(pick.random(), 1),
                lambda: decimal.Decimal(pick.randrange(999)),
                lambda: datetime.date.fromordinal(1 + pick.randrange(9999)),
            ]
        )()

    def some(self, make):
        """Python writes items in batches of 1,000, and memo keys above 255 in a longer form."""
        if self.random.random() < 0.01:
            return [str(i) for i in range(1001)]
        return [make() for _ in range(self.random.randrange(6))]

    def value(self, depth=5):
        chance = self.random.random()
        if self.made and chance < 0.2:
            return self.random.choice(self.made)
        if depth == 0 or chance < 0.4:
            return self.atom()
        if chance < 0.6:
            self.made.append(made := self.immutable(lambda: self.value(depth - 1)))
            return made
        return self.mutable(lambda: self.value(depth - 1))

    def immutable(self, inner):
        return self.random.choice(
            [
                lambda: tuple(self.some(inner)),
                lambda: Pair(inner(), inner()),
                lambda: MadeWithKeywords(value=self.atom()),
                lambda: frozenset(self.some(lambda: self.random.randrange(99))),
                lambda: set(self.some(lambda: str(self.random.random()))),
                lambda: bytearray(self.random.randbytes(3)),
                lambda: numpy.arange(self.random.randrange(5), dtype="f4"),
            ]
        )()

    def mutable(self, inner):
        """It is known before it is filled, so that its contents can refer back to it."""
        sequences = [list, Listing, collections.deque]
        mappings = [dict, Mapping, collections.OrderedDict]
        instances = [
            Plain,
            Plain.Nested,
            Slotted,
            RestoredByFunction,
            Registered,
            argparse.Namespace,
        ]
        kind = self.random.choice(sequences + mappings + instances)
        self.made.append(made := kind())
        if kind in sequences:
            made.extend(self.some(inner))
        elif kind in mappings:
            made.update((self.atom(), item) for item in self.some(inner))
        if kind in (*instances, Listing, Mapping):
            made.value = inner()
        return made


def contents(value):
    held = []
    if isinstance(value, dict):
        held += [part for item in value.items() for part in item]
    elif isinstance(value, (list, tuple, collections.deque)):
        held += value
    return held + [getattr(value, name) for name in ("value", "given") if hasattr(value, name)]


def assert_alike(found, expected):
    """Equal types and values, with the same objects shared and the same cycles."""
    partners = {}
    matched = set()
    pending = [(found, expected)]
    while pending:
        a, b = pending.pop()
        assert type(a) is type(b)
        if isinstance(b, float):
            assert struct.pack("d", a) == struct.pack("d", b)
        elif isinstance(b, (int, str, bytes, complex, decimal.Decimal, datetime.date)):
            assert a == b
        elif id(b) in partners:
            assert partners[id(b)] is a
        else:
            assert id(a) not in matched
            partners[id(b)] = a
            matched.add(id(a))
            if any(b is constant for constant in CONSTANTS):
                assert a is b
            elif isinstance(b, (set, frozenset, bytearray)):
                assert a == b
            elif isinstance(b, numpy.ndarray):
                assert (a.dtype, a.tolist()) == (b.dtype, b.tolist())
            else:
                pending += zip(contents(a), contents(b), strict=True)
