"""Calls as a name and then each key and value in tags. A string is written bare, so only the schema tells its type."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mirada.core.schema import Schema
from mirada.families.replies.calls import Tool, calls_among_text, only_calls
from mirada.families.replies.shapes import TYPES, Budget, TooInvolved, is_quoted, property_of, shapes, type_of
from mirada.families.replies.stream import Arguments, Call, Content, Parser, Stream
from mirada.families.replies.tagged_grammar import tagged_rules
from mirada.families.replies.tags import CALL, CALL_END, Tags

WORK_PER_CALL = 1 << 20

_NAME = re.compile(r"[^\s<>]+")
_NO_TAG = re.compile(r"[^<>\n]+")
_ESCAPE = re.compile(r"\\.")
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class TaggedCalls:
    openings = (CALL,)
    tagged = True

    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        own = (tags.key, tags.key_end, tags.value, tags.value_end, tags.function_end)
        self.markers = (CALL, CALL_END, *(tag for tag in own if tag.startswith("<") and tag.endswith(">")))

    def read(self, stream: Stream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        space = yield from stream.space()
        if not (yield from stream.skip(self._tags.function)):
            return space
        name = yield from stream.all(_NAME)
        is_whole = yield from stream.peek()  # A name that was cut off may be another.
        if not (name in functions and is_whole and (yield from stream.skip(self._tags.name_end))):
            return space + self._tags.function + name
        stream.pieces.append(Call(index, name))
        yield from _ArgumentsReader(stream, self._tags, functions[name].get("parameters") or {}, index).read()
        return None

    def write(self, name: str, arguments: Any) -> str:
        tags = self._tags
        if not isinstance(arguments, Mapping):
            return f"{CALL}{tags.head(name)}{arguments}\n{tags.tail}"
        values = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
        pairs = "".join(f"{tags.key}{key}{tags.after_key}{value}{tags.after_value}" for key, value in values.items())
        return f"{CALL}{tags.head(name)}{pairs}{tags.tail}"

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*only_calls(CALL, parallel), *tagged_rules(tools, self._tags)])

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        return "\n".join([*calls_among_text(CALL, parallel), *tagged_rules(tools, self._tags)])


class _ArgumentsReader:
    """Makes a JSON object of them. Where the answer ends inside an argument, the object stays open."""

    def __init__(self, stream: Stream, tags: Tags, parameters: Schema, index: int) -> None:
        self._tags = tags
        self._value_ends = (tags.padding + tags.value_end, tags.value_end)
        self._stream, self._root, self._index = stream, parameters, index
        self._budget = Budget(WORK_PER_CALL)
        self._objects = self._shapes(parameters)

    def read(self) -> Parser[None]:
        stream, count, strays = self._stream, 0, []
        tags = self._tags
        yield from stream.space()
        while (yield from stream.skip(tags.key)):
            parts: list[str] = []
            if not (yield from self._until([tags.key_end], parts.append)):
                return
            key = "".join(parts).strip()
            if tags.value:  # Without that tag, whitespace here belongs to the value.
                yield from stream.space()
            if (yield from stream.skip(tags.value)):
                yield from stream.skip(tags.padding)
                self._add(f"{', ' if count else '{'}{_json(key)}: ")
                count += 1
                if not (yield from self._value(key)):
                    return
            elif (yield from self._ends_in(tags.value)):
                return
            else:
                strays.append(Content(tags.key + key + tags.key_end))
            yield from stream.space()
        if (yield from stream.skip(tags.function_end)) or (yield from self._ends_in(tags.function_end)):
            yield from stream.space()
        closed = (yield from stream.skip(CALL_END)) or (yield from self._ends_in(CALL_END))
        if closed or not (yield from self._ends_in(tags.key)):
            self._add("}" if count else "{}")
        stream.pieces += strays

    def _value(self, key: str) -> Parser[bool]:
        """False if it is cut off."""
        listing = [shape for shape in self._objects if key in shape.get("properties", ())] or self._objects
        allowed = self._shapes({"anyOf": [property_of(shape, key) for shape in listing]})
        if all(shape["type"] == ["string"] and not is_quoted(shape) for shape in allowed):
            self._add('"')
            whole = yield from self._until(self._value_ends, lambda text: self._add(_json(text)[1:-1]))
            self._add('"' * whole)
            return whole
        bare = any("string" in shape["type"] and not is_quoted(shape) for shape in allowed)
        parts, quotes = list[str](), 0
        while True:
            start = len(parts)
            whole = yield from self._until(self._value_ends, parts.append)
            quotes += _ESCAPE.sub("", "".join(parts[start:])).count('"')
            # The tag may be inside a JSON string, but a line's end cannot.
            in_string = quotes % 2 and not bare and parts[0][0] in '{["'
            if not (whole and in_string) or (yield from self._stream.peek()) in ("", "\n"):
                break
            parts.append(self._tags.value_end)
        self._add(_typed("".join(parts), allowed) if whole else "".join(parts))
        return whole

    def _until(self, tags: Sequence[str], give: Callable[[str], None]) -> Parser[bool]:
        """Reads up to one of the tags. False if the answer ends first."""
        stream = self._stream
        while not (yield from stream.skip_any(tags)):
            for tag in tags:
                if (yield from self._ends_in(tag)):
                    return False
            give(stream.some(_NO_TAG) or stream.take())
        return True

    def _ends_in(self, tag: str) -> Parser[bool]:
        """Takes the rest of the answer if that is no more than a beginning of the tag."""
        for count in range(1, len(tag) + 1):
            if not tag.startswith(rest := (yield from self._stream.peek(count))):
                return False
            if len(rest) < count:
                self._stream.take(count)
                return True
        return False

    def _shapes(self, schema: Any) -> list[Schema]:
        """A schema that says nothing usable allows anything."""
        try:
            found = [shape for shape in shapes(schema, self._root, self._budget) if shape["type"]]
        except TooInvolved:
            found = []
        return found or [{"type": list(TYPES)}]

    def _add(self, text: str) -> None:
        if text:
            self._stream.pieces.append(Arguments(self._index, text))


def _typed(text: str, allowed: list[Schema]) -> str:
    """As JSON: what the text spells, unless the schema would rather have a string."""
    strings = [shape for shape in allowed if "string" in shape["type"]]
    spelled = text.strip() if strings else _FROM_PYTHON.get(text.strip(), text.strip())
    try:
        value = json.loads(spelled, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return _json(text)
    if isinstance(value, str):
        fits = any(map(is_quoted, strings))
    else:
        listed = any(text in shape.get("enum", ()) for shape in strings)
        fits = not listed and any(type_of(value) in shape["type"] for shape in allowed)
    return spelled if fits or not strings else _json(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
