"""Calls as Gemma 4 writes them: `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:1}<tool_call|>`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.schema.restate import Schema
from mirada.output.replies.argument_types import ArgumentTypes, as_json, typed
from mirada.output.replies.calls import NAME, Tool, calls_among_text, only_calls
from mirada.output.replies.gemma_grammar import CALL, CALL_END, PREFIX, QUOTE, GemmaRules, spelled_key
from mirada.output.replies.json_calls import unquoted
from mirada.output.replies.stream import Arguments, Call, Content, Parser, ReplyStream

_BETWEEN_MEMBERS = re.compile(r"[\s,]+")
_BARE_KEY = re.compile(r"[^:,{}\[\]<]+")
_BARE_VALUE = re.compile(r"[^,}\]<]+")
_IN_JSON_STRING = re.compile(r'[^"\\]+')


class GemmaCalls:
    openings = (CALL,)
    markers = (CALL, CALL_END, QUOTE)
    tagged = True

    def read(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        taken = yield from stream.space()
        if not (yield from stream.skip(PREFIX)):
            return taken
        name = yield from stream.take_run(NAME)
        gap = yield from stream.space()
        if name not in functions or not ((yield from stream.skip("{")) or (yield from stream.sees(CALL_END))):
            return taken + PREFIX + name + gap
        stream.pieces.append(Call(index, name))
        yield from _Transcriber(stream, ArgumentTypes(functions[name]), index).read()
        return None

    def write(self, name: str, arguments: Any) -> str:
        spelled = _spelled(arguments) if isinstance(arguments, Mapping) else f"{{{arguments}}}"
        return f"{CALL}{PREFIX}{name}{spelled}{CALL_END}"

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*only_calls(CALL, parallel, between=""), *GemmaRules().for_tools(tools)])

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*calls_among_text(CALL, parallel), *GemmaRules().for_tools(tools)])


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: str(key).lower())
        return "{" + ",".join(spelled_key(str(key)) + _spelled(value[key]) for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    return as_json(value)


@dataclass
class _OpenBracket:
    closing: str
    shapes: list[Schema]
    """Those of an object itself, or of an array's items."""
    is_empty: bool = True


class _Transcriber:
    """Rewrites a call's arguments as JSON while they come. Where the answer ends inside them, the JSON stays open.

    JSON's own strings are read too, since the model sometimes writes them and a grammar may ask for them.
    """

    def __init__(self, stream: ReplyStream, types: ArgumentTypes, index: int) -> None:
        self._stream = stream
        self._types = types
        self._index = index
        self._open = [_OpenBracket("}", types.whole)]
        self._strays: list[Content] = []
        """A key without a value is no argument, so it follows the call as content."""

    def read(self) -> Parser[None]:
        """Reads what follows the first brace."""
        stream = self._stream
        self._add("{")
        while self._open:
            yield from stream.take_run(_BETWEEN_MEMBERS)
            if (yield from stream.ends_in(CALL_END)):
                break
            # The call's end closes every bracket that the model left open.
            if (yield from stream.skip_any("}]")) or (yield from stream.sees(CALL_END)):
                self._add(self._open.pop().closing)
            elif self._open[-1].closing == "]":
                self._begin_member("")
                yield from self._value(self._open[-1].shapes)
            else:
                yield from self._property(self._open[-1].shapes)
        yield from stream.space()
        if not (yield from stream.skip(CALL_END)):
            yield from stream.ends_in(CALL_END)
        stream.pieces += self._strays

    def _property(self, objects: list[Schema]) -> Parser[None]:
        stream = self._stream
        key = yield from self._key(objects)
        yield from stream.space()
        if (yield from stream.skip(":")):
            self._begin_member(f"{as_json(key)}: ")
            yield from stream.space()
            yield from self._value(self._types.of_property(objects, key))
        elif key and (yield from stream.peek()):
            self._strays.append(Content(key))

    def _key(self, objects: list[Schema]) -> Parser[str]:
        stream = self._stream
        if (yield from stream.skip(QUOTE)):
            parts: list[str] = []
            yield from stream.until([QUOTE], parts.append)
            return "".join(parts)
        if (yield from stream.sees('"')):
            return unquoted((yield from self._json_string()))
        # Only the schema tells a colon inside a key from the one after it.
        with_colons = [key for shape in objects for key in shape.get("properties", ()) if ":" in key]
        for key in sorted(with_colons, key=len, reverse=True):
            if (yield from stream.sees(f"{key}:")):
                return stream.take(len(key))
        key = yield from stream.take_run(_BARE_KEY)
        if key or (yield from stream.sees(":")) or (yield from stream.ends_in(QUOTE)):
            return key.rstrip()
        return stream.take()

    def _value(self, allowed: list[Schema]) -> Parser[None]:
        """Of an object or an array, it reads only the bracket."""
        stream = self._stream
        if (yield from stream.skip("{")):
            self._add("{")
            self._open.append(_OpenBracket("}", allowed))
        elif (yield from stream.skip("[")):
            self._add("[")
            self._open.append(_OpenBracket("]", self._types.of_items(allowed)))
        elif (yield from stream.skip(QUOTE)):
            yield from self._string(allowed)
        elif (yield from stream.sees('"')):
            self._add(as_json(unquoted((yield from self._json_string()))))
        elif not (yield from stream.ends_in(QUOTE)):
            yield from self._bare_value(allowed)

    def _string(self, allowed: list[Schema]) -> Parser[None]:
        """It streams, unless the schema wants another type, which its text may spell."""
        if any("string" in shape["type"] for shape in allowed):
            self._add('"')
            if (yield from self._stream.until([QUOTE], lambda text: self._add(as_json(text)[1:-1]))):
                self._add('"')
            return
        parts: list[str] = []
        whole = yield from self._stream.until([QUOTE], parts.append)
        text = "".join(parts)
        self._add(typed(text, allowed, writes_python=True) if whole else text)

    def _json_string(self) -> Parser[str]:
        """With its quotes, as written."""
        stream = self._stream
        parts = [stream.take()]
        while True:
            parts.append((yield from stream.take_run(_IN_JSON_STRING)))
            if not (yield from stream.sees("\\")):
                return "".join(parts) + stream.take()
            escape = yield from stream.peek(2)
            parts.append(stream.take(len(escape)))

    def _bare_value(self, allowed: list[Schema]) -> Parser[None]:
        stream = self._stream
        parts = [(yield from stream.take_run(_BARE_VALUE))]
        while (yield from stream.sees("<")) and not (yield from stream.sees(CALL_END)):
            parts.append(stream.take())
            parts.append((yield from stream.take_run(_BARE_VALUE)))
        text = "".join(parts).rstrip()
        if not (yield from stream.peek()):
            self._add(text)
        elif text in ("null", "None"):
            # The model would have quoted the word, so this is no value even where the schema wants a string.
            self._add("null")
        else:
            self._add(typed(text, allowed, writes_python=True))

    def _begin_member(self, label: str) -> None:
        bracket = self._open[-1]
        self._add(label if bracket.is_empty else f", {label}")
        bracket.is_empty = False

    def _add(self, text: str) -> None:
        if text:
            self._stream.pieces.append(Arguments(self._index, text))
