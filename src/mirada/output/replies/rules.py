"""What the grammars of calls that are not JSON have in common: they are made from a schema, rule by rule."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from mirada.core.checks import is_int, show
from mirada.core.errors import RequestError
from mirada.core.schema.restate import Schema
from mirada.output.replies.calls import ONE_LINE, Tool, arguments_schema, literal
from mirada.output.replies.shapes import SchemaTooComplexError, WorkBudget, property_of, referred

WORK_PER_GRAMMAR = 16 << 20
LONG_TEXT = 256
"""Above this `maxLength`, the lexer's work on a `text_pattern` starts to count, and at thousands it gives up."""

# These keywords bear on an object as a whole, so a grammar that takes its keys one by one cannot enforce them.
ON_ALL_KEYS = (
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "enum", "not", "if"),
)


class SchemaRules:
    """Writes one grammar. Its methods return expressions in Lark, and keep the rules that those name."""

    tail: str
    """What ends a call."""

    def __init__(self) -> None:
        self.budget = WorkBudget(WORK_PER_GRAMMAR)
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._names: dict[str, str] = {}
        """By the rule's body."""

    def function(self, name: str, root: Schema) -> str:
        """What stands between the opening and the tail of a call to a function with these parameters."""
        raise NotImplementedError

    def for_tools(self, tools: Sequence[Tool]) -> list[str]:
        """The rule `opened`, for what follows a call's opening, and those that it needs."""
        functions = []
        for tool in tools:
            function = tool["function"]
            try:
                functions.append(self.function(function["name"], arguments_schema(function)))
            except SchemaTooComplexError as error:
                cause = f"cannot be enforced in this model's calls, as they have {error}"
                raise RequestError(f"tools: the parameters of {show(function['name'])} {cause}", "tools") from None
        return [f"opened: ({' | '.join(functions)}) {literal(self.tail)}", *self._lines]

    def new_name(self, stem: str) -> str:
        """A stem in capitals makes the rule one lexeme."""
        return f"{stem}_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def name(self, body: str, stem: str = "part") -> str:
        """Makes a rule, and returns its name. Equal rules are kept once."""
        self.budget.spend(len(body))
        if body not in self._names:
            self._names[body] = self.new_name(stem)
            self.define(self._names[body], body)
        return self._names[body]

    def either(self, bodies: list[str]) -> str:
        if not bodies:
            raise SchemaTooComplexError("a part that no value fits")
        return self.name(" | ".join(bodies))

    def long_text(self, shape: Schema, opening: str, closing: str, padding: str = "") -> str:
        """A text with its markers, for a shape that `is_long`. The lexeme is lazy, so the first `closing` ends it.

        That could not hold within the least length, so those characters begin no marker and do not end in padding.
        """
        least, most = _lengths(shape)
        start = rf"[^<]{{{least - 1}}}[^<\n]" if least else ""
        text = f"/{start}(?s:.{{0,{(most or least) - least}}})/"
        name = self.new_name("text")
        self.define(f"{name}[lazy]", f"{literal(opening)} {text} {literal(padding)}? {literal(closing)}")
        return name

    def json(self, schema: Schema, root: Schema) -> str:
        """A part of `root`, as one line of JSON."""
        return self.name("%json " + json.dumps(_standalone(schema, root) | {"x-guidance": ONE_LINE}))


def properties_of(shape: Schema) -> tuple[dict[str, Any], Any]:
    """The schema of each listed property that an object may have, and that of any other, which may be False."""
    required = dict.fromkeys(shape.get("required", ()))
    listed = {name: property_of(shape, name) for name in shape.get("properties", {}) | required}
    possible = {name: schema for name, schema in listed.items() if schema is not False or name in required}
    return possible, shape.get("additionalProperties", "properties" not in shape)


def listed_texts(shape: Schema, closing: str) -> list[str]:
    """The strings of an `enum` that fit its other limits, and that `closing` can end."""
    least, most = _lengths(shape)
    texts = [value for value in shape["enum"] if isinstance(value, str) and closing not in value]
    return [text for text in texts if least <= len(text) and (most is None or len(text) <= most)]


def text_pattern(shape: Schema, closing: str) -> str:
    """In Lark: any text of an allowed length in which `closing` does not occur."""
    least, most = _lengths(shape)
    return f"/(?s:.{{{least},{'' if most is None else most}}})/ & ~(/(?s:.*)/ {literal(closing)} /(?s:.*)/)"


def is_long(shape: Schema) -> bool:
    _, most = _lengths(shape)
    return most is not None and most > LONG_TEXT


def _lengths(shape: Schema) -> tuple[int, int | None]:
    least = shape.get("minLength", 0)
    most = shape.get("maxLength")
    if not (is_int(least) and least >= 0 and (most is None or (is_int(most) and most >= least))):
        raise SchemaTooComplexError("lengths that no string has")
    return least, most


def _standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with its own copy of all that it refers to."""
    numbers: dict[str, int] = {}
    paths: list[str] = []

    def copy(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copy, value))
        if not isinstance(value, dict):
            return value
        copied = {key: copy(part) for key, part in value.items() if key != "$defs"}
        path = value.get("$ref")
        if isinstance(path, str):
            if path not in numbers:
                numbers[path] = len(paths)
                paths.append(path)
            copied["$ref"] = f"#/$defs/{numbers[path]}"
        return copied

    own: Schema = copy(schema)
    definitions = {}
    # Copying a definition may find further references, so the list grows during this loop.
    for path in paths:
        definitions[str(numbers[path])] = copy(referred({"$ref": path}, root))
    return own | {"$defs": definitions}
