"""Seeded damage to values and files that are nearly right, which gets further into a parser than noise does."""

import copy
import math

import pytest

ODD = (
    *(None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**400, 10**5000, 0.5, -0.0, 1e-320, 1e308, math.inf, math.nan),
    *("", " ", "a", "0", "-1", "fit", "1-", "\0", "\ud800", "<image>", "data:", "{", "²", b"", b"a"),
    *([], [[]], [None], [0], ["a"], [{}], (), {}, {"a": 1}, {0: 0}, {(0,): 0}, {None: None}, {1}),
)
ROUNDS = [1, pytest.param(50, marks=pytest.mark.long)]
"""Factors for a test's number of cases."""


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutated(value, rng, odd=ODD):
    """A copy in which one to three values are dropped, odd, or taken from elsewhere in it."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (places := list(_places(value))):
            break
        (parent, key), (other, at), luck = rng.choice(places), rng.choice(places), rng.random()
        if luck < 0.15:
            del parent[key]
        elif luck < 0.3 and isinstance(parent, dict) and isinstance(other, dict):
            parent[at] = copy.deepcopy(other[at])
        else:
            parent[key] = copy.deepcopy(other[at] if luck < 0.45 else rng.choice(odd))
    return value


def damaged(data, rng):
    """With a few bytes replaced, added or lost, or cut short. The ends, which hold the settings, get more."""
    at = rng.choice([rng.randrange(len(data)), rng.randrange(min(60, len(data))), -rng.randrange(1, 60) % len(data)])
    rest = b"" if rng.random() < 0.1 else data[at + rng.choice([0, 1, 1, 1, 4]) :]
    return data[:at] + rng.randbytes(rng.choice([0, 1, 1, 1, 4])) + rest
