"""Gives a value that a model wrote without quotes the type that the tool's schema wants."""

import json
from typing import Any

from mirada.core.schema.restate import Schema
from mirada.output.replies.shapes import (
    TYPES,
    SchemaTooComplexError,
    WorkBudget,
    is_quoted,
    property_of,
    shapes,
    type_of,
)

WORK_PER_CALL = 1 << 20

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class ArgumentTypes:
    """The shapes that a function's schema allows at each place in one call."""

    def __init__(self, function: Schema) -> None:
        self._root = function.get("parameters") or {}
        self._budget = WorkBudget(WORK_PER_CALL)
        self.whole = self._shapes(self._root)
        """Those of the object that holds all the arguments."""

    def of_property(self, objects: list[Schema], key: str) -> list[Schema]:
        listing = [shape for shape in objects if key in shape.get("properties", ())]
        listing = listing or [shape for shape in objects if "object" in shape["type"]]
        return self._shapes({"anyOf": [property_of(shape, key) for shape in listing]})

    def of_items(self, arrays: list[Schema]) -> list[Schema]:
        """The items of a tuple may be of any type."""
        arrays = [shape for shape in arrays if "array" in shape["type"]]
        return self._shapes({"anyOf": ["prefixItems" in shape or shape.get("items", True) for shape in arrays]})

    def _shapes(self, schema: Any) -> list[Schema]:
        """A schema that says nothing usable allows anything."""
        try:
            found = [shape for shape in shapes(schema, self._root, self._budget) if shape["type"]]
        except SchemaTooComplexError:
            found = []
        return found or [{"type": list(TYPES)}]


def typed(text: str, allowed: list[Schema], writes_python: bool) -> str:
    """As JSON: what the text spells, unless the schema would rather have a string.

    Unless the model `writes_python`, `True`, `False` and `None` are strings wherever a string is allowed.
    """
    strings = [shape for shape in allowed if "string" in shape["type"]]
    spelled = text.strip()
    if writes_python or not strings:
        spelled = _FROM_PYTHON.get(spelled, spelled)
    try:
        # `int` raises for NaN and Infinity, which are not JSON.
        value = json.loads(spelled, parse_constant=int)
    except (ValueError, RecursionError):
        return as_json(text)
    if isinstance(value, str):
        fits = any(map(is_quoted, strings))
    else:
        listed = any(text in shape.get("enum", ()) for shape in strings)
        fits = not listed and any(type_of(value) in shape["type"] for shape in allowed)
    return spelled if fits or not strings else as_json(text)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
