"""What a JSON schema allows at its top level, for calls whose arguments are written one by one."""

from collections.abc import Iterator, Mapping
from typing import Any

from mirada.core.checks import is_int, show
from mirada.core.schema.restate import MAX_SCHEMA_DEPTH, Schema, resolved

TYPES = ("string", "integer", "number", "boolean", "null", "object", "array")
_REMARKS = frozenset(("title", "description", "default", "examples", "$schema", "$comment", "$defs", "definitions"))

_WORK_PER_SHAPE = 100
_GROWING = ("enum", "properties", "required", "allOf")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}


class SchemaTooComplexError(Exception):
    """Its text completes the words "the schema has"."""


class WorkBudget:
    """Bounds the work on schemas, which combining can make exponential. A unit is about a character's worth."""

    def __init__(self, units: int) -> None:
        self._left = units

    def spend(self, units: int) -> None:
        self._left -= units
        if self._left < 0:
            raise SchemaTooComplexError("too many parts or alternatives")


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value), "object")


def shapes(schema: Any, root: Schema, budget: WorkBudget) -> list[Schema]:
    """Alternatives with no reference or combination at their top, but for an `allOf` of further patterns. Each has a
    `type`, which is a list that may be empty, and an `enum` for a `const`. The schema may be malformed."""

    def charged(shape: Schema) -> Schema:
        budget.spend(_WORK_PER_SHAPE + len(shape) + sum(len(shape.get(key, ())) for key in _GROWING))
        return shape

    def flatten(part: Any, depth: int) -> list[Schema]:
        if depth > MAX_SCHEMA_DEPTH:
            raise SchemaTooComplexError("a reference to itself")
        found = [charged(_own_shape(part if isinstance(part, dict) else {}))]
        if not isinstance(part, dict):
            return [] if part is False else found
        for group in _alternatives(part, root):
            others = [shape for one in group for shape in flatten(one, depth + 1)]
            found = [charged(_intersection(shape, other)) for shape in found for other in others]
        return found

    return flatten(schema, 0)


def is_quoted(shape: Schema) -> bool:
    """Whether a grammar has its strings written as JSON, which is the only form in which it can check them."""
    return any(key in shape for key in ("pattern", "format", "not", "if"))


def is_bare(shape: Schema) -> bool:
    """Whether it allows strings that are written without quotes."""
    return "string" in shape["type"] and not is_quoted(shape)


def property_of(shape: Schema, name: str) -> Any:
    return shape.get("properties", {}).get(name, shape.get("additionalProperties", True))


def referred(schema: Schema, root: Schema) -> Schema:
    target = resolved(schema, root) if str(schema["$ref"]).startswith("#") else None
    if not target:
        raise SchemaTooComplexError(f"a reference to nothing, {show(schema['$ref'])}")
    return target


def _alternatives(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """The groups of subschemas that the schema combines. One of each group applies."""
    if "$ref" in schema:
        yield [referred(schema, root)]
    for part in _listed(schema, "allOf"):
        yield [part]
    for key in ("anyOf", "oneOf"):
        if parts := _listed(schema, key):
            yield parts


def _listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def _own_shape(schema: Schema) -> Schema:
    """What the schema says itself, without its references and combinations."""
    apart = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum", "properties", "required")
    shape = {key: value for key, value in schema.items() if key not in apart and key not in _REMARKS}
    named = [schema["type"]] if isinstance(schema.get("type"), str) else _listed(schema, "type") or TYPES
    shape["type"] = [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    if "const" in schema and "enum" in schema and repr(schema["const"]) not in map(repr, _listed(schema, "enum")):
        shape["type"] = []
    if values:
        present = set(map(type_of, values))
        shape["enum"] = values
        shape["type"] = [kind for kind in shape["type"] if kind in present]
    if isinstance(schema.get("properties"), Mapping):
        shape["properties"] = schema["properties"]
    required = [name for name in _listed(schema, "required") if isinstance(name, str)]
    if required:
        shape["required"] = required
    return shape


def _intersection(one: Schema, other: Schema) -> Schema:
    """The shape of the values that fit both."""
    both = one | other
    for key in one.keys() & other.keys():
        first = one[key]
        second = other[key]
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
            raise SchemaTooComplexError(f"two values of {key} that apply together")
    # A property that only one of them lists is an additional one to the other.
    for listing, limiting in ((one, other), (other, one)):
        if "properties" in listing and "additionalProperties" in limiting:
            others = limiting["additionalProperties"]
            unlisted = [name for name in listing["properties"] if name not in limiting.get("properties", ())]
            limited = {name: others is not False and {"allOf": [both["properties"][name], others]} for name in unlisted}
            both["properties"] = {**both["properties"], **limited}
    return both
