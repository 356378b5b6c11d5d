"""An answer as its parsers see it. A parser is a generator that yields when it needs text that has not yet come, so
it cannot tell where the text was split."""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_NO_TAG = re.compile(r"[^<>\n]+")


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


class ReplyStream:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self.ended = False
        self.pieces: list[Piece] = []
        """What the parsers have found and the reader has not yet handed on."""

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def peek(self, count: int = 1) -> Parser[str]:
        """The next characters, which stay. There are fewer than `count` only at the end of the answer."""
        while len(self._text) - self._position < count and not self.ended:
            yield
        return self._text[self._position : self._position + count]

    def take(self, count: int = 1) -> str:
        """Takes characters that have been peeked at."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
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
        if found:
            self.take(len(marker))
        return found

    def skip_any(self, markers: Sequence[str]) -> Parser[str | None]:
        """Takes the first of the markers that comes next, and returns it."""
        for marker in markers:
            if (yield from self.skip(marker)):
                return marker
        return None

    def take_available(self, run: re.Pattern[str]) -> str:
        """Takes as much of a run of characters as has come."""
        match = run.match(self._text, self._position)
        return self.take(len(match[0])) if match else ""

    def take_run(self, run: re.Pattern[str]) -> Parser[str]:
        """Takes a run of characters, and waits for its end."""
        parts = []
        while (yield from self.peek()):
            part = self.take_available(run)
            if not part:
                break
            parts.append(part)
        return "".join(parts)

    def space(self) -> Parser[str]:
        """Takes whitespace."""
        return self.take_run(_SPACE)

    def until(self, tags: Sequence[str], give: Callable[[str], None]) -> Parser[bool]:
        """Reads up to one of the tags. False if the answer ends first."""
        while not (yield from self.skip_any(tags)):
            for tag in tags:
                if (yield from self.ends_in(tag)):
                    return False
            give(self.take_available(_NO_TAG) or self.take())
        return True

    def ends_in(self, tag: str) -> Parser[bool]:
        """Takes the rest of the answer if that is no more than a beginning of the tag."""
        for count in range(1, len(tag) + 1):
            rest = yield from self.peek(count)
            if not tag.startswith(rest):
                return False
            if len(rest) < count:
                self.take(count)
                return True
        return False

    def text_before(self, markers: Sequence[str], kind: Callable[[str], Piece], space: str = "") -> Parser[str | None]:
        """Hands on `space` and the text up to a marker, which stays. Returns the whitespace before the marker, which
        it keeps back, or None if the answer ends first."""
        # A piece runs up to the next character that could begin a marker, and does not end in whitespace.
        firsts = re.escape("".join({marker[0] for marker in markers}))
        words = re.compile(rf"[^{firsts}]*[^\s{firsts}]")
        while True:
            space += yield from self.space()
            for marker in markers:
                if (yield from self.sees(marker)):
                    return space
            if not (yield from self.peek()):
                if space:
                    self.pieces.append(kind(space))
                return None
            self.pieces.append(kind(space + (self.take_available(words) or self.take())))
            space = ""

    def rest(self, space: str = "") -> Parser[None]:
        """Hands on `space` and all that follows, as it comes."""
        while (yield from self.peek()) or space:
            self.pieces.append(Content(space + self.take(len(self._text))))
            space = ""
