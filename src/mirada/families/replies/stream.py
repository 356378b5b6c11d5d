"""An answer as its parsers see it. A parser is a generator that yields when it needs text that has not yet come, so
it cannot tell where the text was split."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Call:
    """A call begins. Calls are counted from 0."""

    index: int
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of the JSON text of a call's arguments."""

    index: int
    text: str


Piece: TypeAlias = Reasoning | Content | Call | Arguments


class Stream:
    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        self.pieces: list[Piece] = []
        """What the parsers have found and the reader has not yet handed on."""

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self, count: int = 1) -> Parser[str]:
        """Fewer characters only at the end of the answer."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def take(self, count: int = 1) -> str:
        """Of what has been peeked at."""
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def sees(self, marker: str) -> Parser[bool]:
        """Whether the marker comes next. Waits only while it still may."""
        for count in range(1, len(marker) + 1):
            if (yield from self.peek(count)) != marker[:count]:
                return False
        return True

    def skip(self, marker: str) -> Parser[bool]:
        """Takes the marker if it comes next."""
        found = yield from self.sees(marker)
        self.take(len(marker) * found)
        return found

    def skip_any(self, markers: Sequence[str]) -> Parser[str | None]:
        """Takes the first of the markers that comes next, and returns it."""
        for marker in markers:
            if (yield from self.skip(marker)):
                return marker
        return None

    def some(self, run: re.Pattern[str]) -> str:
        """Takes as much of a run of characters as has come."""
        match = run.match(self._text, self._at)
        return self.take(len(match[0])) if match else ""

    def all(self, run: re.Pattern[str]) -> Parser[str]:
        parts = []
        while (yield from self.peek()) and (part := self.some(run)):
            parts.append(part)
        return "".join(parts)

    def space(self) -> Parser[str]:
        return self.all(_SPACE)

    def text_before(self, markers: Sequence[str], kind: Callable[[str], Piece], space: str = "") -> Parser[str | None]:
        """Hands on `space` and the text up to a marker, which stays. Returns the whitespace before the marker, which
        it keeps back, or None if the answer ends first."""
        firsts = re.escape("".join({marker[0] for marker in markers}))
        words = re.compile(rf"[^{firsts}]*[^\s{firsts}]")
        while True:
            space += yield from self.space()
            for marker in markers:
                if (yield from self.sees(marker)):
                    return space
            if not (yield from self.peek()):
                self.pieces += [kind(space)] if space else []
                return None
            self.pieces.append(kind(space + (self.some(words) or self.take())))
            space = ""

    def rest(self, space: str = "") -> Parser[None]:
        """Hands on `space` and all that follows, as it comes."""
        while (yield from self.peek()) or space:
            self.pieces.append(Content(space + self.take(len(self._text))))
            space = ""
