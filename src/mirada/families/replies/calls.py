"""What shared code asks of a format for tool calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.schema import FIELD, enforceable
from mirada.families.replies.stream import Parser, Stream

Tool = Mapping[str, Any]
"""`{"type": "function", "function": {"name": ..., "parameters": ...}}`"""

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""llguidance's options for JSON as templates write it."""


class ToolFormat(Protocol):
    @property
    def opening(self) -> str:
        """The text that starts a call."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All of the markup that a vocabulary may have as special tokens."""

    def read(self, stream: Stream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        """Reads what follows an opening. `functions` are by name. Returns None after a call, and otherwise the text
        that it took."""

    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would write it."""

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        """In llguidance's Lark: one call, or if `parallel`, at least one."""


def literal(text: str) -> str:
    """In Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """What a grammar holds a function's arguments to: an object, with no keys but those that the schema names."""
    parameters = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    try:
        return enforceable(json.dumps(parameters), closed=True)
    except RequestError as error:
        field = f"tools: the parameters of {show(function['name'])}"
        raise RequestError(str(error).replace(FIELD, field, 1), "tools") from None
