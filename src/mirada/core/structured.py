"""The shape that an answer must have, and the loops that end one."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from mirada.core.checks import check_request as check
from mirada.core.config.fields import Range, check_fields, field_names
from mirada.core.errors import RequestError
from mirada.core.schema.restate import model_schema

MAX_CONSTRAINT_LENGTH = 1 << 18
"""The most characters in a schema, a regex, a grammar, or all choices together."""
MAX_PATTERN_SIZE = 4096

KINDS = ("json", "regex", "choice", "grammar", "json_object")

T = TypeVar("T", "StructuredOutputsParams", "RepetitionDetectionParams")


@dataclass
class StructuredOutputsParams:
    """Exactly one of the first five is given."""

    json: Any = None
    """A JSON schema: a dict, its JSON text, or a pydantic model class. It is kept as text."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """A grammar in Lark's syntax or in GBNF."""
    json_object: bool | None = None
    """Any JSON object."""
    disable_any_whitespace: bool = False
    """JSON on one line, with a space after each comma and colon and no other."""
    disable_additional_properties: bool = False
    """An object that lists properties has no others, unless its schema says so."""
    whitespace_pattern: str | None = None
    """A regex for the whitespace between the parts of JSON."""
    structural_tag: None = None
    """vLLM's, and refused."""

    def __post_init__(self) -> None:
        if self.structural_tag is not None:
            raise RequestError("structured_outputs.structural_tag is not supported; use grammar", "structural_tag")
        check_fields(self, check, "structured_outputs.")
        self.json_object = self.json_object or None
        kinds = [kind for kind in KINDS if getattr(self, kind) is not None]
        check.that(len(kinds) == 1, "structured_outputs", "exactly one of " + ", ".join(KINDS), kinds)
        if self.json is not None:
            self.json = _schema_text(self.json)
        if self.choice is not None:
            all_strings = all(isinstance(choice, str) for choice in self.choice)
            check.that(self.choice and all_strings, "structured_outputs.choice", "a list of strings", self.choice)
            self.choice = list(self.choice)
            _check_text("choice", "|".join(self.choice))
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                _check_text(name, getattr(self, name))

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)


@dataclass
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are one pattern, `min_count` times over."""

    max_pattern_size: Annotated[int, Range(0, MAX_PATTERN_SIZE)] = 0
    """It is counted in tokens, and 0 turns the check off."""
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        check_fields(self, check, "repetition_detection.")
        check.integer("repetition_detection.min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        check.integer("repetition_detection.min_count", self.min_count, 2 if self.max_pattern_size else 0, 2**31)


def checked_copy(kind: type[T], name: str, given: Any) -> T:
    """A copy of an instance, or an instance made from a dict of its fields, in which null means absent."""
    if isinstance(given, kind):
        return dataclasses.replace(given)
    check.that(isinstance(given, Mapping), name, f"a {kind.__name__} or a dict of its fields", given)
    check.names(f"{name} field", given, field_names(kind))
    return kind(**{key: value for key, value in given.items() if value is not None})


def _check_text(name: str, text: str) -> None:
    name = f"structured_outputs.{name}"
    check.that(len(text) <= MAX_CONSTRAINT_LENGTH, name, f"at most {MAX_CONSTRAINT_LENGTH} characters long", len(text))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError(f"{name} has a lone surrogate, which is not text", name) from None


def _schema_text(given: Any) -> str:
    """Text cannot be changed behind our back, and is cheap to copy and to look up."""
    name = "structured_outputs.json"
    schema = model_schema(given) if hasattr(given, "model_json_schema") else given
    check.that(isinstance(schema, str | dict), name, "a JSON schema: a dict, a string or a pydantic model", given)
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {error}", name) from None
    _check_text("json", text)
    return text
