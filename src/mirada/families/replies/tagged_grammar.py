"""The grammar of calls whose keys and values each stand in tags."""

import json
from collections.abc import Sequence
from typing import Any

from mirada.core.checks import is_int, show
from mirada.core.errors import RequestError
from mirada.core.schema import Schema
from mirada.families.replies.calls import ONE_LINE, Tool, arguments_schema, literal
from mirada.families.replies.shapes import Budget, TooInvolved, is_quoted, property_of, referred, shapes
from mirada.families.replies.tags import Tags

WORK = 16 << 20

_ON_ALL_KEYS = (
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "enum", "not", "if"),
)
_FIRST_CHARACTERS = {"integer": r"\-0-9", "number": r"\-0-9", "boolean": "tf", "object": r"\{", "array": r"\["}


def tagged_rules(tools: Sequence[Tool], tags: Tags) -> list[str]:
    """The rule `opened`, for what follows a call's opening, and those that it needs."""
    rules, functions = _Rules(tags), []
    for function in (tool["function"] for tool in tools):
        try:
            functions.append(literal(tags.head(function["name"])) + " " + rules.arguments(arguments_schema(function)))
        except TooInvolved as error:
            cause = f"cannot be enforced in this model's calls, as they have {error}"
            raise RequestError(f"tools: the parameters of {show(function['name'])} {cause}", "tools") from None
    return [f"opened: ({' | '.join(functions)}) {literal(tags.tail)}", *rules.lines()]


class _Rules:
    def __init__(self, tags: Tags) -> None:
        self._tags = tags
        self._end = literal(tags.after_value)
        self._names: dict[str, str] = {}
        self._budget = Budget(WORK)

    def lines(self) -> list[str]:
        return [f"{name}: {body}" for body, name in self._names.items()]

    def arguments(self, root: Schema) -> str:
        return self._either([self._object(shape, root) for shape in shapes(root, root, self._budget) if shape["type"]])

    def _name(self, body: str, stem: str = "part") -> str:
        """A stem in capitals makes it one lexeme."""
        self._budget.spend(len(body))
        return self._names.setdefault(body, f"{stem}_{len(self._names)}")

    def _either(self, bodies: list[str]) -> str:
        if not bodies:
            raise TooInvolved("a part that no value fits")
        return self._name(" | ".join(bodies))

    def _object(self, shape: Schema, root: Schema) -> str:
        """The listed properties in their order, and then any others."""
        if keyword := next((key for key in _ON_ALL_KEYS if key in shape), None):
            raise TooInvolved(f"{keyword} at their top level")
        required = dict.fromkeys(shape.get("required", ()))
        names, parts = [*shape.get("properties", {}) | required], []
        for name in names:
            if (schema := property_of(shape, name)) is not False or name in required:
                key = literal(self._tags.key + name + self._tags.after_key)
                parts.append(f"({key} {self._value(schema, root)})" + "?" * (name not in required))
        if (others := shape.get("additionalProperties", "properties" not in shape)) is not False:
            unlisted = r"/[^<>\s]([^<>\n]*[^<>\s])?/" + (f" & ~({' | '.join(map(literal, names))})" if names else "")
            key = self._name(f"{literal(self._tags.key)} ({unlisted}) {literal(self._tags.after_key)}", "KEY")
            parts.append(f"({key} {self._value(others, root)})*")
        return " ".join(parts) or '""'

    def _value(self, schema: Any, root: Schema) -> str:
        """With its closing tag. Strings are bare, and all else is JSON."""
        found = shapes(schema, root, self._budget)
        bare = [shape for shape in found if "string" in shape["type"] and not is_quoted(shape)]
        if found and not bare:
            return self._json(schema, root)
        others = [shape | {"type": [kind for kind in shape["type"] if kind != "string"]} for shape in bare]
        others += [shape for shape in found if "string" not in shape["type"] or is_quoted(shape)]
        others = [shape for shape in others if shape["type"]]
        # Text that begins like a value with limits of its own would be read as one, and so get around them.
        limited = (kind for shape in others if len(shape) > 1 for kind in shape["type"])
        taken = "".join(dict.fromkeys(_FIRST_CHARACTERS.get(kind, '"' * (kind == "string")) for kind in limited))
        texts = [text for shape in bare for text in self._texts(shape, taken)]
        return self._either(texts + [self._json(shape, root) for shape in others])

    def _texts(self, shape: Schema, taken: str) -> list[str]:
        least, most = shape.get("minLength", 0), shape.get("maxLength", "")
        if not (is_int(least) and least >= 0 and (most == "" or (is_int(most) and most >= least))):
            raise TooInvolved("lengths that no string has")
        closing = self._tags.value_end
        if "enum" in shape:
            texts = (value for value in shape["enum"] if isinstance(value, str) and closing not in value)
            fitting = (text for text in texts if least <= len(text) <= shape.get("maxLength", len(text)))
            return [literal(text + self._tags.after_value) for text in fitting]
        tag = closing.replace("/", r"\/")
        text = f"/(?s:.{{{least},{most}}})/ & ~/(?s:.*{tag}.*)/" + (rf" & ~/\s*[{taken}](?s:.*)/" if taken else "")
        return [self._name(f"({text}) {self._end}", "TEXT")]

    def _json(self, schema: Schema, root: Schema) -> str:
        text = json.dumps(_standalone(schema, root) | {"x-guidance": ONE_LINE})
        return f"{self._name('%json ' + text)} {self._end}"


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
        if isinstance(path := value.get("$ref"), str):
            if numbers.setdefault(path, len(paths)) == len(paths):
                paths.append(path)
            copied["$ref"] = f"#/$defs/{numbers[path]}"
        return copied

    own: Schema = copy(schema)
    definitions = {str(numbers[path]): copy(referred({"$ref": path}, root)) for path in paths}  # paths grows meanwhile
    return own | {"$defs": definitions}
