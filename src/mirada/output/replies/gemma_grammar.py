"""The grammar of Gemma 4's calls. Keys are bare, and a string stands between two tokens, with nothing escaped."""

import json
import re
from typing import Any

from mirada.core.checks import is_int
from mirada.core.schema.restate import Schema, resolved
from mirada.output.replies.calls import literal
from mirada.output.replies.rules import ON_ALL_KEYS, SchemaRules, is_long, listed_texts, properties_of, text_pattern
from mirada.output.replies.shapes import is_bare, shapes

CALL = "<|tool_call>"
CALL_END = "<tool_call|>"
PREFIX = "call:"
QUOTE = '<|"|>'

_WORD = r'[^\s\x00-\x1f:,{}\[\]<"]+'
_PLAIN_KEY = re.compile(f"{_WORD}( {_WORD})*")
_ON_ALL_ITEMS = ("prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains", "enum", "not", "if")


def spelled_key(key: str) -> str:
    """With its colon. It is quoted only where it could not be read back otherwise."""
    if _PLAIN_KEY.fullmatch(key):
        return f"{key}:"
    return f"{json.dumps(key)}:" if QUOTE in key else f"{QUOTE}{key}{QUOTE}:"


class GemmaRules(SchemaRules):
    """Numbers are spelled as in JSON. So is any value whose schema only a grammar of JSON can enforce."""

    tail = CALL_END

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, str] = {}
        """The name of the rule for each part of the current function's schema, by that part's JSON."""
        self._waiting: list[tuple[str, Any]] = []

    def function(self, name: str, root: Schema) -> str:
        self._values = {}
        arguments = self._value(root)
        # A schema may refer to itself, so a value's rule is named first and written later.
        while self._waiting:
            rule, schema = self._waiting.pop()
            self.define(rule, self._alternatives(schema, root))
        return f"{literal(PREFIX + name)} {arguments}"

    def _value(self, schema: Any) -> str:
        text = json.dumps(schema)
        self.budget.spend(len(text))
        if text not in self._values:
            self._values[text] = self.new_name("value")
            self._waiting.append((self._values[text], schema))
        return self._values[text]

    def _alternatives(self, schema: Any, root: Schema) -> str:
        if schema is not root and "oneOf" in resolved(schema, root):
            return self.json(schema, root)
        bodies = []
        in_json = []
        for shape in shapes(schema, root, self.budget):
            left = []
            for kind in shape["type"]:
                if kind == "string" and is_bare(shape):
                    bodies += self._strings(shape)
                elif kind == "object" and shape.keys().isdisjoint(ON_ALL_KEYS):
                    bodies.append(self._object(shape))
                elif kind == "array" and _is_plain_array(shape):
                    bodies.append(self._array(shape))
                else:
                    left.append(kind)
            if left:
                in_json.append(shape | {"type": left})
        if in_json:
            bodies.append(self.json({"anyOf": in_json}, root))
        return self.either(bodies)

    def _strings(self, shape: Schema) -> list[str]:
        if "enum" in shape:
            return [literal(QUOTE + text + QUOTE) for text in listed_texts(shape, QUOTE)]
        if is_long(shape):
            return [self.long_text(shape, QUOTE, QUOTE)]
        return [self.name(f"{literal(QUOTE)} ({text_pattern(shape, QUOTE)}) {literal(QUOTE)}", "STRING")]

    def _object(self, shape: Schema) -> str:
        """The listed properties in alphabetical order, as the template shows them to the model, and then any others."""
        listed, others = properties_of(shape)
        required = set(shape.get("required", ()))
        # The rules are made from the last key back. `first` is for where nothing has been written, and has no comma.
        first = '""'
        later = '""'
        if others is not False:
            member = f"{self._unlisted_key(list(shape.get('properties', {}) | listed))} {self._value(others)}"
            later = self.name(f'("," {member})*')
            first = self.name(f"({member} {later})?")
        for key in sorted(listed, key=str.lower, reverse=True):
            member = f"{literal(spelled_key(key))} {self._value(listed[key])}"
            if key in required:
                first = self.name(f"{member} {later}")
                later = self.name(f'"," {first}')
            else:
                first = self.name(f"{member} {later} | {first}")
                later = self.name(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'

    def _unlisted_key(self, listed: list[str]) -> str:
        """Any key but those, bare or quoted, with its colon."""
        unlisted = f" & ~({' | '.join(map(literal, listed))})" if listed else ""
        bare = f"(/{_PLAIN_KEY.pattern}/{unlisted})"
        quoted = f"{literal(QUOTE)} ({text_pattern({}, QUOTE)}{unlisted}) {literal(QUOTE)}"
        return self.name(f'({bare} | {quoted}) ":"', "KEY")

    def _array(self, shape: Schema) -> str:
        least = shape.get("minItems", 0)
        item = self._value(shape.get("items", True))
        most_commas = shape["maxItems"] - 1 if "maxItems" in shape else ""
        items = item if most_commas == 0 else f'{item} ("," {item}){{{max(least - 1, 0)},{most_commas}}}'
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'


def _is_plain_array(shape: Schema) -> bool:
    """Whether its items are all alike, and there may be one or more."""
    least = shape.get("minItems", 0)
    if not (shape.keys().isdisjoint(_ON_ALL_ITEMS) and is_int(least) and least >= 0):
        return False
    most = shape.get("maxItems", least + 1)
    items = shape.get("items", True)
    return is_int(most) and most >= max(least, 1) and (items is True or isinstance(items, dict))
