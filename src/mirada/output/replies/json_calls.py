"""Calls as a JSON object with a name and arguments, between two tags."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.output.replies.calls import Tool, arguments_rule, calls_among_text, literal, only_calls
from mirada.output.replies.stream import Arguments, Call, Content, Parser, ReplyStream

_IN_STRING = re.compile(r'[^"\\]+')
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]+')
_SCALAR = re.compile(r"[\w.+-]+")
_LONGEST_ESCAPE = len(r"\u0000")


@dataclass(frozen=True)
class JsonCalls:
    opening: str = "<tool_call>"
    closing: str = "</tool_call>"
    tagged = True

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening,)

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing

    def read(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        return CallReader(stream, functions, index).read(self.closing)

    def write(self, name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{self.opening}\n{call}\n{self.closing}"

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*only_calls(self.opening, parallel), *self._rules(tools)])

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*calls_among_text(self.opening, parallel), *self._rules(tools)])

    def _rules(self, tools: Sequence[Tool]) -> list[str]:
        before = literal('\n{"name": ')
        after = literal(f"}}\n{self.closing}")
        functions = " | ".join(f"function_{index}" for index in range(len(tools)))
        rules = [f"opened: {before} ({functions}) {after}"]
        for index, tool in enumerate(tools):
            head = literal(literal(tool["function"]["name"]) + ', "arguments": ')
            rules.append(f"function_{index}: {head} arguments_{index}")
            rules.append(arguments_rule(index, tool["function"]))
        return rules


class CallReader:
    """Reads a JSON object. It is a call once a known name has been read, and until then all is kept back."""

    def __init__(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> None:
        self._stream = stream
        self._functions = functions
        self._index = index
        self._taken: list[str] = []
        """All that was read, which is content if this turns out to be no call."""
        self._named = False
        self._arguments: list[str] | None = None
        """The text of arguments that came before the name. It is None until arguments have begun."""
        self._strays: list[str] = []
        """Members that a call has no place for."""

    def read(self, closing: str) -> Parser[str | None]:
        stream = self._stream
        more = yield from self._punctuation("{")
        while more:
            more = (yield from self._member()) and (yield from self._punctuation(","))
        if not self._named:
            return "".join(self._taken)
        yield from self._close()
        yield from stream.space()
        # The answer may end inside the closing tag.
        following = yield from stream.peek(len(closing))
        if closing.startswith(following):
            stream.take(len(closing))
        return None

    def read_after(self, name: str) -> Parser[None]:
        """The rest of an object whose first member, the name, has been taken."""
        self._take_name(json.dumps(name))
        while (yield from self._punctuation(",")) and (yield from self._member()):
            pass
        yield from self._close()

    def _close(self) -> Parser[None]:
        whole = yield from self._punctuation("}")
        if self._arguments is None and (whole or (yield from self._stream.peek())):
            self._add_arguments("{}")
        self._stream.pieces += map(Content, self._strays)

    def _punctuation(self, sign: str) -> Parser[bool]:
        """Takes whitespace, and then that punctuation if it comes."""
        self._taken.append((yield from self._stream.space()))
        found = yield from self._stream.skip(sign)
        if found:
            self._taken.append(sign)
        return found

    def _member(self) -> Parser[bool]:
        """Reads a key and its value. Returns False where the object cannot go on."""
        stream = self._stream
        start = len(self._taken)
        self._taken.append((yield from stream.space()))
        if (yield from stream.peek()) != '"':
            return False
        key = unquoted((yield from self._whole_value()))
        has_value = yield from self._punctuation(":")
        self._taken.append((yield from stream.space()))
        first = yield from stream.peek()
        if not first:
            return False
        if has_value and key == "name" and not self._named:
            return self._take_name((yield from self._whole_value()))
        if has_value and key in ("arguments", "parameters") and self._arguments is None:
            yield from self._read_arguments(first)
            return True
        if has_value:
            yield from self._whole_value()
        self._strays.append("".join(self._taken[start:]))
        return has_value

    def _read_arguments(self, first: str) -> Parser[None]:
        """An object streams. Some models write a string that holds the object, or null for no arguments."""
        self._arguments = []
        if first == "{":
            yield from self._value(self._add_arguments)
            return
        text = yield from self._whole_value()
        if first == '"':
            text = unquoted(text)
        self._add_arguments("{}" if text.strip() in ("", "null") else text)

    def _take_name(self, text: str) -> bool:
        """Begins the call if this JSON string names an offered function, and returns whether it does."""
        name = _decoded(text)
        if name is not None and name in self._functions:
            self._named = True
            self._stream.pieces.append(Call(self._index, name))
            if self._arguments:
                self._add_arguments("".join(self._arguments))
        return self._named

    def _add_arguments(self, text: str) -> None:
        if self._named:
            self._stream.pieces.append(Arguments(self._index, text))
        elif self._arguments is not None:
            self._arguments.append(text)

    def _whole_value(self) -> Parser[str]:
        parts: list[str] = []
        yield from self._value(parts.append)
        return "".join(parts)

    def _value(self, give: Callable[[str], None]) -> Parser[None]:
        """Finds the end of a value without judging it. A tag outside a string ends one that was left open."""
        stream = self._stream
        depth = 0
        quoted = False
        while True:
            first = yield from stream.peek()
            if not first or (first == "<" and not quoted):
                return
            if quoted and first == "\\":
                escape = yield from stream.peek(2)
                text = stream.take(len(escape))
            elif first == '"':
                text = stream.take()
                quoted = not quoted
            elif quoted:
                text = stream.take_available(_IN_STRING)
            elif first in "{[":
                text = stream.take()
                depth += 1
            elif depth and first in "]}":
                text = stream.take()
                depth -= 1
            elif depth:
                text = stream.take_available(_BETWEEN_STRINGS)
            else:
                text = yield from stream.take_run(_SCALAR)
            self._taken.append(text)
            give(text)
            if not depth and not quoted:
                return


def _decoded(text: str) -> str | None:
    """None unless it is a whole JSON string. Half of a surrogate pair stays an escape, which can be sent."""
    if not text.startswith('"'):
        return None
    try:
        value: str = json.loads(text, strict=False)
    except ValueError:
        return None
    return value.encode(errors="backslashreplace").decode()


def unquoted(text: str) -> str:
    """The value of a JSON string, even one that was cut off. One that is broken otherwise stays as it is."""
    # The cut may have fallen inside an escape.
    mended = [text[: len(text) - cut] + '"' for cut in range(_LONGEST_ESCAPE)]
    for candidate in (text, *mended):
        value = _decoded(candidate)
        if value is not None:
            return value
    return text
