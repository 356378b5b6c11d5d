"""Restates a schema's pattern without look-around, which llguidance lacks. The same strings match."""

import re

from mirada.core.schema.automaton import WorkLimit, plain_pattern

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKING_AHEAD = ("(?=", "(?!")
_LOOKING = {*_LOOKING_AHEAD, "(?<=", "(?<!", r"\b", r"\B"}


def looks_around(pattern: str) -> bool:
    return not _LOOKING.isdisjoint(_TOKEN.findall(pattern))


def plain_patterns(pattern: str, work: WorkLimit) -> list[str]:
    """Patterns that must all match. Raises a ValueError for one that cannot be restated."""
    return [plain_pattern(part, work) if looks_around(part) else part for part in _conditions(pattern)]


def _conditions(pattern: str) -> list[str]:
    """Each look-ahead at the start is a pattern of its own. Apart, they are far smaller than together."""
    pieces = _outer_pieces(pattern)
    count = 0
    while count < len(pieces) and pieces[count].startswith(("^", *_LOOKING_AHEAD)):
        count += 1
    leading = pieces[:count]
    rest = "".join(pieces[count:])
    if "^" not in leading or "|" in pieces or rest.startswith(("*", "+", "?", "{")):
        return [pattern]
    aheads = [re.sub(r"^\(\?=", "(?:", piece) for piece in leading if piece != "^"]
    return [f"^{part}" for part in (*aheads, rest) if part]


def _outer_pieces(pattern: str) -> list[str]:
    """The pattern's tokens, with each group as one."""
    pieces: list[list[str]] = []
    depth = 0
    for token in _TOKEN.findall(pattern):
        if depth == 0:
            pieces.append([])
        pieces[-1].append(token)
        if token.startswith("("):
            depth += 1
        elif token == ")":
            depth -= 1
    return ["".join(piece) for piece in pieces]
