"""Reduces what a chat template is given to JSON's types.

A template is a stranger's program, and its sandbox guards only Python's own types. It would let a template call the
`save` of a picture.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mirada.core.checks import show
from mirada.core.errors import RequestError

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")
_MOST_BITS = 8192  # Python will not spell an integer that is much longer.


def plain_data(value: Any, name: str, escape: Callable[[str], str] = str, depth: int = 0) -> Any:
    """A copy in JSON's types, with every string escaped. Any other object gives way to the name of its type."""
    if depth > MAX_DEPTH:
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} deep", name)
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise RequestError(f"{name} is not valid Unicode: it has a lone surrogate", name)
        return escape(str.__str__(value))  # A subclass would bring its own methods along.
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise RequestError(f"{name} holds an integer of more than {_MOST_BITS} bits", name)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple):
        return [plain_data(item, name, escape, depth + 1) for item in value]
    fields = as_mapping(value)
    if isinstance(fields, Mapping):
        copy = {}
        for key, item in fields.items():
            plain_key = plain_data(key if isinstance(key, str | int | float | None) else show(key), name, escape)
            copy[plain_key] = plain_data(item, name, escape, depth + 1)
        return copy
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value)
    return escape(f"<{type(value).__name__}>")


def as_mapping(value: Any) -> Any:
    """The fields of a dataclass, or of a pydantic model such as the openai package's messages. Else the value."""
    if isinstance(value, Mapping | type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if callable(getattr(value, "model_dump", None)) else value
