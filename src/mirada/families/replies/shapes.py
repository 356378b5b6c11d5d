"""What a JSON schema allows at its top level, for calls whose arguments are written one by one."""

from collections.abc import Iterator, Mapping
from typing import Any

from mirada.core.checks import is_int, show
from mirada.core.schema import MAX_SCHEMA_DEPTH, Schema, resolved

TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")
_REMARKS = frozenset(("title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"))

_STEP = 100
_GROWING = ("enum", "properties", "required", "allOf")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}


class TooInvolved(Exception):
    """Its text says what the schema has."""


class Budget:
    """Bounds the work on schemas, which combining can make exponential. A unit is about a character's worth."""

    def __init__(self, units: int) -> None:
        self._left = units

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise TooInvolved("too many parts or alternatives")


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "object")


def shapes(schema: Any, root: Schema, budget: Budget) -> list[Schema]:
    """Alternatives with no reference or combination at their top, but for an `allOf` of further patterns. Each has a
    `type`, which is a list that may be empty, and an `enum` for a `const`. The schema may be malformed."""

    def paid(shape: Schema) -> Schema:
        budget.spend(_STEP + len(shape) + sum(len(shape.get(key, ())) for key in _GROWING))
        return shape

    def flatten(part: Any, depth: int) -> list[Schema]:
        if depth > MAX_SCHEMA_DEPTH:
            raise TooInvolved("a reference to itself")
        found = [paid(_own(part if isinstance(part, dict) else {}))]
        if not isinstance(part, dict):
            return [] if part is False else found
        for group in _groups(part, root):
            others = [shape for one in group for shape in flatten(one, depth + 1)]
            found = [paid(_both(shape, other)) for shape in found for other in others]
        return found

    return flatten(schema, 0)


def is_quoted(shape: Schema) -> bool:
    """Whether a grammar has its strings written as JSON, which is the only form in which it can check them."""
    return any(key in shape for key in ("pattern", "format", "not", "if"))


def property_of(shape: Schema, name: str) -> Any:
    return shape.get("properties", {}).get(name, shape.get("additionalProperties", True))


def referred(schema: Schema, root: Schema) -> Schema:
    if not (str(schema["$ref"]).startswith("#") and (target := resolved(schema, root))):
        raise TooInvolved(f"a reference to nothing, {show(schema['$ref'])}")
    return target


def _groups(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """One schema of each group applies."""
    if "$ref" in schema:
        yield [referred(schema, root)]
    yield from ([part] for part in _listed(schema, "allOf"))
    yield from (parts for key in ("anyOf", "oneOf") if (parts := _listed(schema, key)))


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def _own(schema: Schema) -> Schema:
    apart = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum", "properties", "required")
    shape = {key: value for key, value in schema.items() if key not in apart and key not in _REMARKS}
    named = [schema["type"]] if isinstance(schema.get("type"), str) else _listed(schema, "type") or TYPES
    shape["type"] = [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        present = set(map(type_of, values))
        shape |= {"enum": values, "type": [kind for kind in shape["type"] if kind in present]}
    if isinstance(schema.get("properties"), Mapping):
        shape["properties"] = schema["properties"]
    if required := [name for name in _listed(schema, "required") if isinstance(name, str)]:
        shape["required"] = required
    return shape


def _both(one: Schema, other: Schema) -> Schema:
    both = one | other
    for key in one.keys() & other.keys():
        first, second = one[key], other[key]
        if key in ("type", "enum"):
            allowed = set(map(repr, second))
            both[key] = [value for value in first if repr(value) in allowed]
        elif key == "required":
            both[key] = list(dict.fromkeys(first + second))
        elif key == "properties":
            twice = {name: {"allOf": [first[name], second[name]]} for name in first.keys() & second.keys()}
            both[key] = {**first, **second, **twice}
        elif key in ("pattern", "allOf"):
            both["allOf"] = [*one.get("allOf", ()), *other.get("allOf", ()), {"pattern": one["pattern"]}]
        elif key == "maxLength" and is_int(first) and is_int(second):
            both[key] = min(first, second)
        elif first != second:
            raise TooInvolved(f"two values of {key} that apply together")
    return both
