"""Turns a regex that looks around into a finite automaton, and that into a plain regex.

The automaton reads a string from its end. Wherever it stands, it has therefore seen all that a look-ahead asks about,
and the character that it reads next is the one that a look-behind asks about.
"""

import importlib
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

MOST_STEPS = 1_000_000  # This is for all the patterns of a schema, and takes about a second.

Ranges = list[range]
"""A set of characters, by their code points."""
Guard = Callable[[set["_Node"], int | None], bool]
"""Is given the nodes that hold at a place, and the character before that place, if there is one."""

_PARSER = importlib.import_module("re._parser")  # Python's own, for which there are no type stubs
_SURROGATES = range(0xD800, 0xE000)
_ANY = [range(sys.maxunicode + 1)]
_BOUNDARIES = {
    "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
}
_CATEGORIES = {  # These are as in JavaScript, whose regexes JSON Schema has.
    "DIGIT": "[0-9]",
    "WORD": "[0-9A-Za-z_]",
    "SPACE": r"[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]",
}
_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")


class WorkLimit:
    """A short regex can have a huge automaton, so the steps are counted."""

    def __init__(self) -> None:
        self._steps = 0

    def add(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise ValueError("its look-around is too complex")


def plain_pattern(pattern: str, work: WorkLimit) -> str:
    """Raises a ValueError that says why there is none."""
    try:
        graph = _Graph(pattern, work)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None
    letters = _alphabet(graph.sets, work)
    moves, accepting = _minimised(*_states(graph, letters), work)
    return f"^{_spelled(moves, accepting, letters, work)}$"


@dataclass(eq=False)
class _Node:
    """A place in the regex. It holds at a place in the string if the rest of the regex matches from there."""

    level: int
    """How many look-aheads it is inside."""
    read_from: list[tuple["_Node", Ranges]] = field(default_factory=list)
    skipped_from: list[tuple["_Node", Guard | None]] = field(default_factory=list)


class _Graph:
    def __init__(self, pattern: str, work: WorkLimit) -> None:
        self._work = work
        self._finals: list[_Node] = []
        self.sets: list[Ranges] = []
        self.at_end = _Node(sys.maxsize)
        """Holds only at the end of the string."""
        parsed = _PARSER.parse(pattern)
        if parsed.state.flags != re.UNICODE:
            raise ValueError("flags cannot go with look-around")
        self.start = self._branch([*_PARSER.parse(r"[\s\S]*"), *parsed], 0)  # A match may begin anywhere.

    def holding(self, known: frozenset[_Node], before: int | None) -> set[_Node]:
        """All the nodes that hold at a place, from those that read the character after it."""
        found = {*known, *self._finals}
        waiting = sorted(found, key=lambda node: node.level)  # A look-ahead is settled before the node that asks.
        while waiting:
            for node, guard in waiting.pop().skipped_from:
                if node not in found and (guard is None or guard(found, before)):
                    found.add(node)
                    waiting.append(node)
        self._work.add(len(found))
        return found

    def _branch(self, items: Iterable[Any], level: int) -> _Node:
        """The first node of the whole regex, or of a look-ahead. Anything may follow what it matches."""
        final = _Node(level)
        self._finals.append(final)
        return self._sequence(items, final)

    def _sequence(self, items: Iterable[Any], then: _Node) -> _Node:
        self._work.add(1)
        for kind, value in reversed(list(items)):
            self._work.add(10)
            then = self._item(kind.name, value, then)
        return then

    def _item(self, kind: str, value: Any, then: _Node) -> _Node:
        if kind in _ONE_CHARACTER:
            node = _Node(then.level)
            then.read_from.append((node, self._set(kind, value)))
            return node
        match kind, value:
            case "SUBPATTERN", (_, 0, 0, items):
                return self._sequence(items, then)
            case "BRANCH", (_, choices):
                return _before([self._sequence(items, then) for items in choices])
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, items):
                return self._repeated(items, least, most, then)
            case "AT", place if place.name in _BOUNDARIES:
                return self._sequence(_PARSER.parse(_BOUNDARIES[place.name]), then)
        return _before([then], self._guard(kind, value, then.level))

    def _repeated(self, items: Any, least: int, most: int, then: _Node) -> _Node:
        node = _before([then])
        if most == _PARSER.MAXREPEAT:
            self._sequence(items, node).skipped_from.append((node, None))
        else:
            for _ in range(most - least):
                node = _before([self._sequence(items, node), then])
        for _ in range(least):
            node = self._sequence(items, node)
        return node

    def _guard(self, kind: str, value: Any, level: int) -> Guard:
        wanted = kind == "ASSERT"
        match kind, value:
            case "AT", place if place.name.startswith("AT_BEGINNING"):
                return lambda found, before: before is None
            case "AT", _:
                return lambda found, before: self.at_end in found
            case "ASSERT" | "ASSERT_NOT", (1, items):
                ahead = self._branch(items, level + 1)
                return lambda found, before: (ahead in found) == wanted
            case "ASSERT" | "ASSERT_NOT", (_, items):
                if len(items) != 1 or items[0][0].name not in _ONE_CHARACTER:
                    raise ValueError("a look-behind may ask about one character only")
                behind = self._set(items[0][0].name, items[0][1])
                return lambda found, before: (before is not None and _has(behind, before)) == wanted
        raise ValueError("back-references, flags and atomic groups cannot go with look-around")

    def _set(self, kind: str, value: Any) -> Ranges:
        characters = _characters(kind, value)
        self._work.add(len(characters))
        self.sets.append(characters)
        return characters


def _before(choices: Sequence[_Node], guard: Guard | None = None) -> _Node:
    """A node that holds where one of these does."""
    node = _Node(choices[0].level)
    for choice in choices:
        choice.skipped_from.append((node, guard))
    return node


def _characters(kind: str, value: Any) -> Ranges:
    match kind:
        case "LITERAL":
            return [range(value, value + 1)]
        case "RANGE":
            return [range(value[0], value[1] + 1)]
        case "NOT_LITERAL":
            return _all_but(_characters("LITERAL", value))
        case "ANY":
            return _characters("NOT_LITERAL", ord("\n"))
        case "CATEGORY":
            [(_, members)] = _PARSER.parse(_CATEGORIES[value.name.rpartition("_")[2]])
            own = _characters("IN", members)
            return _all_but(own) if "_NOT_" in value.name else own
    own = [span for part, member in value if part.name != "NEGATE" for span in _characters(part.name, member)]
    return _all_but(own) if value[0][0].name == "NEGATE" else own


def _all_but(characters: Ranges) -> Ranges:
    gaps = []
    start = 0
    for span in sorted(characters, key=lambda span: span.start):
        gaps.append(range(start, span.start))
        start = max(start, span.stop)
    gaps.append(range(start, sys.maxunicode + 1))
    return [gap for gap in gaps if gap]


def _has(characters: Ranges, character: int) -> bool:
    return any(character in span for span in characters)


def _alphabet(sets: Sequence[Ranges], work: WorkLimit) -> list[Ranges]:
    """The groups of characters that the regex does not tell apart. A surrogate is no character."""
    distinct = [list(spans) for spans in {tuple(spans) for spans in sets}]
    spans = [*_ANY, _SURROGATES, *itertools.chain.from_iterable(distinct)]
    edges = sorted({edge for span in spans for edge in (span.start, span.stop)})
    work.add(len(edges) * len(spans))
    groups: defaultdict[tuple[bool, ...], Ranges] = defaultdict(list)
    for start, stop in itertools.pairwise(edges):
        if start not in _SURROGATES:
            groups[tuple(_has(own, start) for own in distinct)].append(range(start, stop))
    return list(groups.values())


def _states(graph: _Graph, letters: Sequence[Ranges]) -> tuple[list[list[int]], list[bool]]:
    """For each state, where each letter leads and whether the string may begin there. State 0 is the string's end."""
    states = [frozenset([graph.at_end])]
    numbers = {states[0]: 0}
    moves = []
    for state in states:  # The list grows meanwhile.
        row = []
        for letter in letters:
            character = letter[0].start
            reads = (read for node in graph.holding(state, character) for read in node.read_from)
            target = frozenset(node for node, characters in reads if _has(characters, character))
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append(numbers[target])
        moves.append(row)
    return moves, [graph.start in graph.holding(state, None) for state in states]


def _minimised(moves: list[list[int]], accepting: list[bool], work: WorkLimit) -> tuple[list[list[int]], list[bool]]:
    """Merges the states that no string tells apart, by Moore's method."""
    groups = [0] * len(moves)
    while True:
        work.add(len(moves))
        kinds: dict[tuple[bool, tuple[int, ...]], int] = {}
        keys = ((accepts, tuple(groups[state] for state in row)) for accepts, row in zip(accepting, moves, strict=True))
        refined = [kinds.setdefault(key, len(kinds)) for key in keys]
        if refined == groups:
            return [list(row) for _, row in kinds], [accepts for accepts, _ in kinds]
        groups = refined


def _spelled(moves: list[list[int]], accepting: list[bool], letters: Sequence[Ranges], work: WorkLimit) -> str:
    """Takes out one state after another, and labels the paths that went through it with regexes."""
    first = -1
    last = -2
    paths = {(first, state): "" for state, accepts in enumerate(accepting) if accepts}
    paths[0, last] = ""
    for state, row in enumerate(moves):  # The paths run against the moves, in the order of the text.
        for target in set(row):
            own = (letter for letter, other in zip(letters, row, strict=True) if other == target)
            paths[target, state] = _as_class(itertools.chain.from_iterable(own))
    left = list(range(len(moves)))
    while left:
        work.add(len(paths))
        state = _cheapest(left, paths)
        left.remove(state)
        loop = f"(?:{paths.pop((state, state))})*" if (state, state) in paths else ""
        into = {source: paths.pop((source, state)) for source, target in list(paths) if target == state}
        out_of = {target: paths.pop((state, target)) for source, target in list(paths) if source == state}
        for source, target in itertools.product(into, out_of):
            through = into[source] + loop + out_of[target]
            other = paths.get((source, target))
            paths[source, target] = through if other is None else f"(?:{other}|{through})"
            work.add(len(paths[source, target]) // 10)
    if not paths:
        raise ValueError("no string matches it")
    return paths[first, last]


def _cheapest(states: Sequence[int], paths: dict[tuple[int, int], str]) -> int:
    """The state whose removal writes the least text."""
    into: defaultdict[int, list[int]] = defaultdict(list)
    out_of: defaultdict[int, list[int]] = defaultdict(list)
    for (source, target), text in paths.items():
        if source != target:
            out_of[source].append(len(text))
            into[target].append(len(text))
    return min(states, key=lambda one: sum(into[one]) * len(out_of[one]) + sum(out_of[one]) * len(into[one]))


def _as_class(spans: Iterable[range]) -> str:
    own = _all_but(_all_but(list(spans)))  # Taking the complement twice joins the spans that touch.
    others = _all_but([*own, _SURROGATES])
    if others and len(others) < len(own):
        return f"[^{''.join(map(_as_range, others))}]"
    return f"[{''.join(map(_as_range, own))}]"


def _as_range(span: range) -> str:
    ends = dict.fromkeys((span[0], span[-1]))
    return "-".join(chr(end) if chr(end).isascii() and chr(end).isalnum() else rf"\U{end:08x}" for end in ends)
