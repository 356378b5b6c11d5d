"""Calls as a name and then each key and value in tags. A string is written bare, so only the schema tells its type."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.schema.restate import Schema
from mirada.output.replies.argument_types import ArgumentTypes, as_json, typed
from mirada.output.replies.calls import Tool, calls_among_text, only_calls
from mirada.output.replies.shapes import is_bare
from mirada.output.replies.stream import Arguments, Call, Content, Parser, ReplyStream
from mirada.output.replies.tagged_grammar import TaggedRules
from mirada.output.replies.tags import CALL, CALL_END, Tags

_NAME = re.compile(r"[^\s<>]+")
_ESCAPE = re.compile(r"\\.")


class TaggedCalls:
    openings = (CALL,)
    tagged = True

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        own = (tags.key, tags.key_end, tags.value, tags.value_end, tags.function_end)
        self.markers = (CALL, CALL_END, *(tag for tag in own if tag.startswith("<") and tag.endswith(">")))

    def read(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        space = yield from stream.space()
        if not (yield from stream.skip(self._tags.function)):
            return space
        name = yield from stream.take_run(_NAME)
        # A name that the answer's end has cut off may be the start of another.
        is_whole = yield from stream.peek()
        if not (name in functions and is_whole and (yield from stream.skip(self._tags.name_end))):
            return space + self._tags.function + name
        stream.pieces.append(Call(index, name))
        yield from _ArgumentsReader(stream, self._tags, ArgumentTypes(functions[name]), index).read()
        return None

    def write(self, name: str, arguments: Any) -> str:
        tags = self._tags
        if not isinstance(arguments, Mapping):
            return f"{CALL}{tags.head(name)}{arguments}\n{tags.tail}"
        values = {key: value if isinstance(value, str) else as_json(value) for key, value in arguments.items()}
        pairs = "".join(f"{tags.key}{key}{tags.after_key}{value}{tags.after_value}" for key, value in values.items())
        return f"{CALL}{tags.head(name)}{pairs}{tags.tail}"

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*only_calls(CALL, parallel), *TaggedRules(self._tags).for_tools(tools)])

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*calls_among_text(CALL, parallel), *TaggedRules(self._tags).for_tools(tools)])


class _ArgumentsReader:
    """Makes a JSON object of them. Where the answer ends inside an argument, the object stays open."""

    def __init__(self, stream: ReplyStream, tags: Tags, types: ArgumentTypes, index: int) -> None:
        self._tags = tags
        self._value_ends = (tags.padding + tags.value_end, tags.value_end)
        self._stream = stream
        self._types = types
        self._index = index

    def read(self) -> Parser[None]:
        stream = self._stream
        tags = self._tags
        count = 0
        # A key without a value is no argument, so it follows the call as content.
        strays = []
        yield from stream.space()
        while (yield from stream.skip(tags.key)):
            parts: list[str] = []
            if not (yield from stream.until([tags.key_end], parts.append)):
                return
            key = "".join(parts).strip()
            # Without a tag that opens the value, whitespace here belongs to the value.
            if tags.value:
                yield from stream.space()
            if (yield from stream.skip(tags.value)):
                yield from stream.skip(tags.padding)
                separator = ", " if count else "{"
                self._add(f"{separator}{as_json(key)}: ")
                count += 1
                if not (yield from self._value(key)):
                    return
            elif (yield from stream.ends_in(tags.value)):
                return
            else:
                strays.append(Content(tags.key + key + tags.key_end))
            yield from stream.space()
        if (yield from stream.skip(tags.function_end)) or (yield from stream.ends_in(tags.function_end)):
            yield from stream.space()
        closed = (yield from stream.skip(CALL_END)) or (yield from stream.ends_in(CALL_END))
        if closed or not (yield from stream.ends_in(tags.key)):
            self._add("}" if count else "{}")
        stream.pieces += strays

    def _value(self, key: str) -> Parser[bool]:
        """Reads the value of that key. Returns False if it is cut off."""
        allowed = self._types.of_property(self._types.whole, key)
        if all(shape["type"] == ["string"] and is_bare(shape) for shape in allowed):
            return (yield from self._string_value())
        return (yield from self._typed_value(allowed))

    def _string_value(self) -> Parser[bool]:
        """Its type is known from the start, so it streams."""
        self._add('"')
        whole = yield from self._stream.until(self._value_ends, lambda text: self._add(as_json(text)[1:-1]))
        if whole:
            self._add('"')
        return whole

    def _typed_value(self, allowed: list[Schema]) -> Parser[bool]:
        """Its type depends on all of its text, so it is kept back until it ends."""
        may_be_bare = any(map(is_bare, allowed))
        parts: list[str] = []
        quotes = 0
        while True:
            start = len(parts)
            whole = yield from self._stream.until(self._value_ends, parts.append)
            quotes += _ESCAPE.sub("", "".join(parts[start:])).count('"')
            # The closing tag may be inside a JSON string, but a line's end cannot.
            in_string = quotes % 2 == 1 and not may_be_bare and parts[0][0] in '{["'
            if not (whole and in_string) or (yield from self._stream.peek()) in ("", "\n"):
                break
            parts.append(self._tags.value_end)
        text = "".join(parts)
        self._add(typed(text, allowed, self._tags.writes_python) if whole else text)
        return whole

    def _add(self, text: str) -> None:
        if text:
            self._stream.pieces.append(Arguments(self._index, text))
