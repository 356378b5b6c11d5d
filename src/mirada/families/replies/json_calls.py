"""Calls as a JSON object with a name and arguments, between two tags."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.families.replies.calls import ONE_LINE, Tool, arguments_schema, calls_among_text, literal, only_calls
from mirada.families.replies.stream import Arguments, Call, Content, Parser, Stream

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

    def read(self, stream: Stream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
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
        rules = [f"opened: {before} ({' | '.join(f'function_{index}' for index in range(len(tools)))}) {after}"]
        for index, tool in enumerate(tools):
            head = literal(literal(tool["function"]["name"]) + ', "arguments": ')
            schema = arguments_schema(tool["function"]) | {"x-guidance": ONE_LINE}
            rules += [f"function_{index}: {head} arguments_{index}", f"arguments_{index}: %json {json.dumps(schema)}"]
        return rules


class CallReader:
    """It is a call from the moment that a known name has been read. Until then, all is kept back."""

    def __init__(self, stream: Stream, functions: Mapping[str, Any], index: int) -> None:
        self._stream, self._functions, self._index = stream, functions, index
        self._taken: list[str] = []
        self._named = False
        self._arguments: list[str] | None = None
        """Those that wait for the name."""
        self._strays: list[str] = []
        """Members that a call has no place for."""

    def read(self, closing: str) -> Parser[str | None]:
        stream = self._stream
        more = yield from self._sign("{")
        while more:
            more = (yield from self._member()) and (yield from self._sign(","))
        if not self._named:
            return "".join(self._taken)
        yield from self._close()
        yield from stream.space()
        if closing.startswith((yield from stream.peek(len(closing)))):  # the answer may end inside it
            stream.take(len(closing))
        return None

    def read_after(self, name: str) -> Parser[None]:
        """The rest of an object whose first member, the name, has been taken."""
        self._name(json.dumps(name))
        while (yield from self._sign(",")) and (yield from self._member()):
            pass
        yield from self._close()

    def _close(self) -> Parser[None]:
        whole = yield from self._sign("}")
        if self._arguments is None and (whole or (yield from self._stream.peek())):
            self._add_arguments("{}")
        self._stream.pieces += map(Content, self._strays)

    def _sign(self, sign: str) -> Parser[bool]:
        self._taken.append((yield from self._stream.space()))
        found = yield from self._stream.skip(sign)
        self._taken.append(sign * found)
        return found

    def _member(self) -> Parser[bool]:
        """False where the object cannot go on."""
        stream, start = self._stream, len(self._taken)
        self._taken.append((yield from stream.space()))
        if (yield from stream.peek()) != '"':
            return False
        key = _unquoted((yield from self._whole_value()))
        has_value = yield from self._sign(":")
        self._taken.append((yield from stream.space()))
        if not (first := (yield from stream.peek())):
            return False
        if has_value and key == "name" and not self._named:
            return self._name((yield from self._whole_value()))
        if has_value and key in ("arguments", "parameters") and self._arguments is None:
            self._arguments = []
            if first == "{":
                yield from self._value(self._add_arguments)
            else:
                text = yield from self._whole_value()
                text = _unquoted(text) if first == '"' else text
                self._add_arguments("{}" if text.strip() in ("", "null") else text)
            return True
        if has_value:
            yield from self._whole_value()
        self._strays.append("".join(self._taken[start:]))
        return has_value

    def _name(self, text: str) -> bool:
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
        stream, depth, quoted = self._stream, 0, False
        while (first := (yield from stream.peek())) and (quoted or first != "<"):
            if quoted and first == "\\":
                text = stream.take(len((yield from stream.peek(2))))
            elif first == '"':
                text, quoted = stream.take(), not quoted
            elif quoted:
                text = stream.some(_IN_STRING)
            elif first in "{[" or (depth and first in "]}"):
                text, depth = stream.take(), depth + (1 if first in "{[" else -1)
            else:
                text = stream.some(_BETWEEN_STRINGS) if depth else (yield from stream.all(_SCALAR))
            self._taken.append(text)
            give(text)
            if not depth and not quoted:
                return


def _decoded(text: str) -> str | None:
    """None unless it is a whole JSON string. Half of a surrogate pair stays an escape, which can be sent."""
    try:
        value: str | None = json.loads(text, strict=False) if text.startswith('"') else None
    except ValueError:
        return None
    return value and value.encode(errors="backslashreplace").decode()


def _unquoted(text: str) -> str:
    """Also of a string that was cut off. One that is broken otherwise stays as it is."""
    mended = (text[: len(text) - cut] + '"' for cut in range(_LONGEST_ESCAPE))
    return next((value for value in map(_decoded, (text, *mended)) if value is not None), text)
