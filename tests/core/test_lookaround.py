"""Patterns without their look-around, against Python's re."""

import itertools
import random
import re

import pytest

from mirada.core.schema.automaton import WorkLimit
from mirada.core.schema.lookaround import looks_around, plain_patterns

TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product("ab.1é", repeat=size)]


def random_pattern(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", ".", r"\.", "[^a]", r"\d", r"[\Wa]", "^", "$", r"\b", "(?<!a)", "(?<=[b.])"])
    form = rng.choice(["%s%s", "%s%s", "(?:%s|%s)", "(?=%s)%s", "(?!%s)%s", "(%s)*%s", "%s(?:%s){1,2}?", "(%s)?%s"])
    return form % (random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth)))


def test_the_same_strings_match():
    rng = random.Random(0)
    for _ in range(300):
        pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$", "|b$"])
        expected = list(filter(re.compile(pattern, re.ASCII).search, TEXTS))
        try:
            parts = plain_patterns(pattern, WorkLimit())
        except ValueError as error:
            assert (str(error), expected) == ("no string matches it", []), pattern
            continue
        assert not any(map(looks_around, parts))
        matching = TEXTS
        for part in parts:
            matching = list(filter(re.compile(part, re.ASCII).search, matching))
        assert matching == expected, pattern


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(?=a)(a)\1", "back-references"),
        ("a(?<!ba)", "one character"),
        ("(?i)(?!a).", "flags"),
        ("(?!a", "missing"),
        ("(?!a)(){4000000000}", "too complex"),
    ],
)
def test_what_cannot_be_restated_is_named(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        plain_patterns(pattern, WorkLimit())
