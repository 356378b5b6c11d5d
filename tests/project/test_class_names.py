"""A class's name is enough to find it."""

import re
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src" / "mirada"
STORED = {"TilePlan": 2}
"""A plan's name is part of its keys in the disk cache, so these keep theirs."""


def test_no_two_classes_have_one_name():
    text = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    counts = Counter(re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert {name: count for name, count in counts.items() if count > 1} == STORED
