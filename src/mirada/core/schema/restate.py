"""Restates a JSON schema in terms that a grammar can enforce. Each part of the result may allow less, but never more.

A `oneOf` that stays is judged by its restated branches: the grammar takes it only if those exclude one another.
"""

import functools
import itertools
import json
import re
import sys
import urllib.parse
from collections.abc import Iterator, Sized
from typing import Any, TypeVar

from mirada.core.checks import check_request as check
from mirada.core.checks import depth_of, show
from mirada.core.errors import RequestError
from mirada.core.schema.automaton import WorkLimit
from mirada.core.schema.lookaround import looks_around, plain_patterns

MAX_SCHEMA_DEPTH = 64
MOST_UNION_WORK = 500_000  # This counts the branches, tags and characters of references that are read.
MOST_COPIED = 500_000  # This counts the characters of schemas that are repeated for the keys of records.
MOST_OPTIONAL = 1000  # So many properties may come next at one place. The work for a token grows with their square.
FIELD = "structured_outputs.json"

Schema = dict[str, Any]
S = TypeVar("S", bound=Sized)

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_COMBINING = ("allOf", "anyOf", "oneOf")
_DIRECT = ("items", "prefixItems", "additionalItems", "additionalProperties", *_COMBINING)
# These allow anything, but llguidance refuses them beside a reference that recurs.
_REMARKS = ("discriminator", "deprecated", "example")
# These say how a value is stored or shown, and nothing of its spelling.
_HINTS = ("password", "binary", "path", "file-path", "directory-path", "int32", "int64", "float", "double")
# These are the formats that llguidance knows.
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# llguidance holds these to their syntax, but not to the lengths of RFC 5321, section 4.5.3.1, and RFC 1035.
_FORMAT_LENGTHS: dict[str, Schema] = {
    "email": {"maxLength": 254, "pattern": "^[^@]{1,64}@"},
    "hostname": {"maxLength": 253},
}
_UUIDS = tuple(f"uuid{version}" for version in range(1, 9))
_DECIMAL_START = r"^(?!^[-+.]*$)[+-]?0*"  # The patterns that pydantic 2.12 gives a Decimal begin with this.


def model_schema(model: Any) -> Any:
    """The JSON schema of a pydantic model. Left to itself, pydantic may describe a Decimal as any string."""
    pydantic = sys.modules.get("pydantic")
    if not (pydantic and pydantic.BaseModel in getattr(model, "__mro__", ())):
        return model.model_json_schema()
    usual = pydantic.json_schema.GenerateJsonSchema

    def decimal_schema(generator: Any, field: Schema) -> Schema:
        number = usual.decimal_schema(generator, field).get("anyOf", [{"type": "number"}])[0]
        return _decimal(number, field.get("max_digits"), field.get("decimal_places"))

    return model.model_json_schema(schema_generator=type("Generator", (usual,), {"decimal_schema": decimal_schema}))


def enforceable(text: str, closed: bool) -> Schema:
    """With `closed`, an object that lists all its properties in one place has no others unless it says so."""
    try:
        root = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{FIELD} is not JSON: {error}", FIELD) from None
    check.that(isinstance(root, dict), FIELD, "a JSON object", root)
    if depth_of(root) > MAX_SCHEMA_DEPTH:
        raise RequestError(f"{FIELD} is nested more than {MAX_SCHEMA_DEPTH} deep", FIELD)
    if "x-guidance" in root:
        raise RequestError(f"{FIELD}: x-guidance is not supported; use whitespace_pattern", FIELD)
    partial = _partial(root) if closed else set()
    unions = _TaggedUnions(root)
    records = _Records()
    patterns = _Patterns()
    for schema in _schemas(root):
        _restate_decimals(schema)
        _restate_format(schema)
        records.restate(schema)
        patterns.restate(schema)
        unions.restate(schema)
        for key in [key for key in schema if key in _REMARKS or key.startswith("x-")]:
            del schema[key]
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        if closed and _lists_properties(schema) and id(schema) not in partial:
            schema.setdefault("additionalProperties", False)
    _check_optional(root)
    return dict(root)


def _schemas(schema: Any) -> Iterator[Schema]:
    """Parents first, so that a parent may still change its children."""
    if not isinstance(schema, dict):
        return
    yield schema
    for key, value in list(schema.items()):
        if key in _BY_NAME and isinstance(value, dict):
            for child in value.values():
                yield from _schemas(child)
        elif key in _DIRECT:
            for child in value if isinstance(value, list) else [value]:
                yield from _schemas(child)


def _lists_properties(schema: Schema) -> bool:
    return "properties" in schema or "patternProperties" in schema


def _partial(root: Schema) -> set[int]:
    """The ids of the schemas that list only some of an object's properties. Closed, they would shut out the rest."""
    found = set[int]()
    waiting = []
    for schema in _schemas(root):
        listed = schema.get("properties")
        requires_unlisted = (
            isinstance(listed, dict) and "patternProperties" not in schema and not _required(schema) <= set(listed)
        )
        places_with_properties = len(_joined(schema, root)) + (1 if _lists_properties(schema) else 0)
        if requires_unlisted or places_with_properties > 1:
            waiting.append(schema)
    while waiting:
        schema = waiting.pop()
        if id(schema) not in found:
            found.add(id(schema))
            waiting += (part for choices in _joined(schema, root) for part in choices)
    return found


def _required(schema: Schema) -> set[str]:
    return {name for name in _list_at(schema, "required") if isinstance(name, str)}


def _list_at(schema: Schema, key: str) -> list[Any]:
    """Whatever is malformed here is left for llguidance to refuse."""
    value = schema.get(key)
    return value if isinstance(value, list) else []


def _joined(schema: Schema, root: Schema) -> list[list[Schema]]:
    """The other schemas that may list properties of the same object. One of each list applies."""
    groups = [[part] for part in _list_at(schema, "allOf")]
    groups += [_list_at(schema, "anyOf"), _list_at(schema, "oneOf")]
    if "$ref" in schema:
        groups.append([resolved(schema, root)])
    keys = {"properties", "patternProperties", "$ref", *_COMBINING}
    groups = [[part for part in group if isinstance(part, dict) and keys & part.keys()] for group in groups]
    return [group for group in groups if group]


class _TaggedUnions:
    """Branches that must each give their own tag exclude one another, so `anyOf` is as strict as `oneOf`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._work = 0

    def restate(self, schema: Schema) -> None:
        discriminator = schema.get("discriminator")
        branches = schema.get("oneOf")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not (isinstance(tag, str) and isinstance(branches, list)) or "anyOf" in schema:
            return
        leaves = [list(self._leaves(branch, tag)) for branch in branches]
        taken: set[Any] = set()
        for own in leaves:
            tags = [tags for _, tags in own]
            values = set().union(*tags)
            if not (tags and all(tags) and taken.isdisjoint(values)):
                return
            taken |= values
        for leaf, _ in itertools.chain.from_iterable(leaves):
            leaf.setdefault("type", "object")
            if tag not in self._counted(leaf.setdefault("required", [])):
                leaf["required"].append(tag)
        schema["anyOf"] = schema.pop("oneOf")

    def _leaves(self, branch: Any, tag: str) -> Iterator[tuple[Schema, set[Any]]]:
        """Each comes with its tags. A branch may be a union itself, and each of its values is then one of a leaf."""
        seen = dict[int, Schema]()
        waiting = [branch]
        while waiting:
            schema = self._resolved(waiting.pop())
            if id(schema) not in seen:
                seen[id(schema)] = schema
                tags = self._tags(schema, tag)
                choices = schema.get("oneOf", schema.get("anyOf"))
                if isinstance(choices, list) and not tags:
                    waiting += self._counted(choices)
                else:
                    yield schema, tags

    def _tags(self, schema: Schema, tag: str) -> set[Any]:
        """The values that an object's tag is held to. Empty if it is free."""
        properties = schema.get("properties")
        is_object = schema.get("type", "object") == "object" and isinstance(schema.get("required", []), list)
        field = self._resolved(properties.get(tag)) if is_object and isinstance(properties, dict) else {}
        values = [field["const"]] if "const" in field else field.get("enum")
        if not isinstance(values, list) or any(isinstance(value, list | dict) for value in self._counted(values)):
            return set()
        return set(values)

    def _resolved(self, schema: Any) -> Schema:
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            self._counted(schema["$ref"])
        return resolved(schema, self._root)

    def _counted(self, items: S) -> S:
        """Through references, a short schema can have any part of itself read over and over."""
        self._work += len(items)
        if self._work > MOST_UNION_WORK:
            raise RequestError(f"{FIELD} is too complex: its unions refer to too much", FIELD)
        return items


def resolved(schema: Any, root: Schema) -> Schema:
    """What a schema refers to, or else the schema itself. It is empty if the reference leads nowhere."""
    path = schema.get("$ref") if isinstance(schema, dict) else None
    if isinstance(path, str):
        schema = root if path == "#" or path.startswith("#/") else None
        for key in path.split("/")[1:]:
            name = urllib.parse.unquote(key).replace("~1", "/").replace("~0", "~")
            schema = schema.get(name) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _check_optional(root: Schema) -> None:
    """Refuses now what would end an answer halfway, once the grammar's parser had too many keys to follow."""
    opening: dict[int, int] = {}  # This counts the optional properties that can open each object, in all its branches.
    most = 0
    waiting = list(_schemas(root))
    while waiting:  # Branches come first, and without recursion, since references can form a long chain.
        schema = waiting[-1]
        parts = list(itertools.chain.from_iterable(_joined(schema, root)))
        if id(schema) not in opening:
            opening[id(schema)] = 0
            waiting += [part for part in parts if id(part) not in opening]
            continue
        waiting.pop()
        runs = _optional_runs(schema)
        opening[id(schema)] = runs[0] + sum(opening[id(part)] for part in parts)
        most = max(most, opening[id(schema)], *runs)
    if most > MOST_OPTIONAL:
        problem = f"{FIELD} has {most} optional properties in a row, more than the limit of {MOST_OPTIONAL}"
        raise RequestError(f"{problem}; require some of them, or group them in objects", FIELD)


def _optional_runs(schema: Schema) -> list[int]:
    """How many optional properties stand before the first required one, and after each."""
    names = _required(schema)
    properties = schema.get("properties")
    runs = [0]
    for name in properties if isinstance(properties, dict) else ():
        if name in names:
            runs.append(0)
        else:
            runs[-1] += 1
    return runs


def _restate_format(schema: Schema) -> None:
    """zod gives its own formats, such as ulid, a pattern that says all there is to them."""
    name = schema.get("format")
    parts = _list_at(schema, "allOf")
    has_pattern = any(isinstance(part, dict) and "pattern" in part for part in (schema, *parts))
    if name in _UUIDS and "pattern" not in schema:
        schema.update(format="uuid", pattern=f"^.{{14}}{schema['format'][-1]}.{{4}}[89ab]")
    elif name in _HINTS or (has_pattern and name not in _FORMATS):
        schema.pop("format", None)
    elif isinstance(name, str) and name in _FORMAT_LENGTHS and schema.get("allOf", []) == parts:
        schema["allOf"] = [*parts, dict(_FORMAT_LENGTHS[name])]


class _Records:
    """A record, as zod and pydantic write one, has a rule for its keys. llguidance has no `propertyNames`."""

    def __init__(self) -> None:
        self._copied = 0

    def restate(self, schema: Schema) -> None:
        names = schema.get("propertyNames")
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return
        rules = {key: rule for key, rule in names.items() if key not in ("type", "title", "description")}
        values = schema.get("additionalProperties", {})
        if rules and _lists_properties(schema):
            return
        match list(rules.items()):
            case []:
                pass
            case [("enum", list(keys))] if all(isinstance(key, str) for key in keys):
                schema.update(properties={key: self._copy(values) for key in keys}, additionalProperties=False)
            case [("pattern", str(pattern))]:
                schema.update(patternProperties={pattern: values}, additionalProperties=False)
            case _:
                return
        del schema["propertyNames"]

    def _copy(self, values: Any) -> Any:
        """Records inside records multiply the copies."""
        text = json.dumps(values)
        self._copied += len(text)
        if self._copied > MOST_COPIED:
            raise RequestError(f"{FIELD} is too complex: its records have too many keys", FIELD)
        return json.loads(text)


class _Patterns:
    """Takes the look-around out of patterns. A schema often has the same one many times."""

    def __init__(self) -> None:
        self._plain = functools.cache(functools.partial(plain_patterns, work=WorkLimit()))

    def restate(self, schema: Schema) -> None:
        pattern = schema.get("pattern")
        if not (isinstance(pattern, str) and looks_around(pattern) and isinstance(schema.get("allOf", []), list)):
            return
        try:
            *others, schema["pattern"] = self._plain(pattern)
        except ValueError as error:
            raise RequestError(f"{FIELD}: the pattern {show(pattern)} cannot be enforced: {error}", FIELD) from None
        if others:
            schema["allOf"] = [*schema.get("allOf", []), *({"pattern": other} for other in others)]


def _restate_decimals(schema: Schema) -> None:
    match schema.get("anyOf"):
        case [{"type": "number"} as number, text, *others] if digits := _decimal_digits(text):
            schema["anyOf"] = [_decimal(number, *digits), *others]
    if digits := _decimal_digits(schema):
        schema["pattern"] = _decimal({}, *digits)["pattern"]


def _decimal_digits(schema: Any) -> tuple[int | None, int | None] | None:
    """The most digits and the most decimal places, if this is a Decimal whose pattern looks ahead."""
    pattern = schema.get("pattern") if isinstance(schema, dict) else None
    if not (isinstance(pattern, str) and pattern.startswith(_DECIMAL_START)):
        return None
    counts = [int(count) for count in re.findall(r"\\d\{0,(\d{1,4})\}", pattern)]
    if "(?=" not in pattern:
        return None, counts[0] if counts else None
    if len(counts) == 3:
        return counts[0] + counts[2], counts[2]
    return (counts[0], None) if counts else None


def _decimal(number: Schema, digits: int | None, places: int | None) -> Schema:
    """Only a number can be held to bounds, and only a string keeps every digit."""
    splits: list[tuple[int | None, int | None]]
    if digits is None:
        splits = [(None, places)]
    elif places is None:
        splits = [(whole, digits - whole) for whole in range(min(digits, 64) + 1)]
    else:
        splits = [(max(0, digits - places), min(digits, places))]
    if set(number) <= {"type"}:
        return {"type": "string", "pattern": f"^-?(?:{'|'.join(_spelling(*split) for split in splits)})$"}
    return {"anyOf": [{"allOf": [number, _within(*split)]} for split in splits]}


def _spelling(whole: int | None, places: int | None) -> str:
    fraction = "" if places == 0 else rf"\.[0-9]{{1,{places or ''}}}"
    if whole == 0:
        return f"0{fraction}"
    return f"(?:0|[1-9][0-9]{{0,{'' if whole is None else whole - 1}}})(?:{fraction})?"


def _within(whole: int | None, places: int | None) -> Schema:
    """The number passes through a float, which keeps 15 digits."""
    limits: Schema = {} if places is None else {"multipleOf": float(f"1e-{min(places, 6)}")}
    if whole is not None:
        limits |= {"exclusiveMinimum": -(10 ** min(whole, 15)), "exclusiveMaximum": 10 ** min(whole, 15)}
    return limits
