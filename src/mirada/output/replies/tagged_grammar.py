"""The grammar of calls whose keys and values each stand in tags."""

from typing import Any

from mirada.core.schema.restate import Schema
from mirada.output.replies.calls import literal
from mirada.output.replies.rules import ON_ALL_KEYS, SchemaRules, is_long, listed_texts, properties_of, text_pattern
from mirada.output.replies.shapes import SchemaTooComplexError, is_bare, shapes
from mirada.output.replies.tags import Tags

_FIRST_CHARACTERS = {
    "integer": r"\-0-9",
    "number": r"\-0-9",
    "boolean": "tfTF",
    "object": r"\{",
    "array": r"\[",
    "string": '"',
    "null": "",
}
"""What a value of each type may begin with, as members of a regex's class."""


class TaggedRules(SchemaRules):
    def __init__(self, tags: Tags) -> None:
        super().__init__()
        self.tail = tags.tail
        self._tags = tags
        self._end = literal(tags.after_value)

    def function(self, name: str, root: Schema) -> str:
        objects = [self._object(shape, root) for shape in shapes(root, root, self.budget) if shape["type"]]
        return f"{literal(self._tags.head(name))} {self.either(objects)}"

    def _object(self, shape: Schema, root: Schema) -> str:
        """The listed properties in their order, and then any others."""
        for keyword in ON_ALL_KEYS:
            if keyword in shape:
                raise SchemaTooComplexError(f"{keyword} at their top level")
        listed, others = properties_of(shape)
        required = set(shape.get("required", ()))
        parts = []
        for name, schema in listed.items():
            key = literal(self._tags.key + name + self._tags.after_key)
            argument = f"({key} {self._value(schema, root)})"
            parts.append(argument if name in required else argument + "?")
        if others is not False:
            key = self._unlisted_key(list(shape.get("properties", {}) | listed))
            parts.append(f"({key} {self._value(others, root)})*")
        return " ".join(parts) or '""'

    def _unlisted_key(self, listed: list[str]) -> str:
        """Any key but those, with its tags."""
        key = r"/[^<>\s]([^<>\n]*[^<>\s])?/"
        if listed:
            key += f" & ~({' | '.join(map(literal, listed))})"
        return self.name(f"{literal(self._tags.key)} ({key}) {literal(self._tags.after_key)}", "KEY")

    def _value(self, schema: Any, root: Schema) -> str:
        """A value with its closing tag. Strings are bare, and all else is JSON."""
        found = shapes(schema, root, self.budget)
        bare = [shape for shape in found if is_bare(shape)]
        if found and not bare:
            return self._json(schema, root)
        as_json = [shape | {"type": [kind for kind in shape["type"] if kind != "string"]} for shape in bare]
        as_json += [shape for shape in found if not is_bare(shape)]
        as_json = [shape for shape in as_json if shape["type"]]
        # Text that begins like a value with limits of its own would be read as one, and so get around them.
        limited_types = [kind for shape in as_json if len(shape) > 1 for kind in shape["type"]]
        forbidden_starts = "".join(dict.fromkeys(_FIRST_CHARACTERS[kind] for kind in limited_types))
        texts = [text for shape in bare for text in self._texts(shape, forbidden_starts)]
        return self.either(texts + [self._json(shape, root) for shape in as_json])

    def _texts(self, shape: Schema, forbidden_starts: str) -> list[str]:
        """The alternatives for a bare string, each with its closing tag."""
        closing = self._tags.value_end
        if "enum" in shape:
            return [literal(text + self._tags.after_value) for text in listed_texts(shape, closing)]
        if is_long(shape) and not forbidden_starts:
            return [self.long_text(shape, "", closing, self._tags.padding) + r' "\n"']
        pattern = text_pattern(shape, closing)
        if forbidden_starts:
            pattern += rf" & ~/\s*[{forbidden_starts}](?s:.*)/"
        return [self.name(f"({pattern}) {self._end}", "TEXT")]

    def _json(self, schema: Schema, root: Schema) -> str:
        return f"{self.json(schema, root)} {self._end}"
