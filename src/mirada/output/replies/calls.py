"""What shared code asks of a format for tool calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.schema.restate import FIELD, enforceable
from mirada.output.replies.stream import Parser, ReplyStream

Tool = Mapping[str, Any]
"""`{"type": "function", "function": {"name": ..., "parameters": ...}}`"""

NAME = re.compile(r"[\w.:/-]+")
"""A function's."""

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""llguidance's options for JSON as templates write it."""


class ToolFormat(Protocol):
    @property
    def openings(self) -> tuple[str, ...]:
        """The texts that may start a call."""

    @property
    def tagged(self) -> bool:
        """Whether a call has markup of its own. If not, an answer that is one piece of other JSON holds no calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All of the markup that a vocabulary may have as special tokens."""

    def read(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        """Reads what follows an opening. `functions` are by name. Returns None after a call, and otherwise the text
        that it took."""

    def write(self, name: str, arguments: Any) -> str:
        """A call as the model would write it."""

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        """In llguidance's Lark: one call, or if `parallel`, at least one."""

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        """In llguidance's Lark: any text, in which whatever `read` would take for a call is a valid one."""


def literal(text: str) -> str:
    """The text as a string in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(lexeme: str) -> str:
    """In Lark: one or more characters, among which the lexeme does not occur."""
    return f"/(?s:.+)/ & ~(/(?s:.*)/ {lexeme} /(?s:.*)/)"


def only_calls(opening: str, parallel: bool, between: str = "\n") -> list[str]:
    """The first rules of a grammar of tagged calls. The rule `opened` is what follows a call's opening."""
    start = f"start: call ({literal(between)} call)*" if parallel else "start: call"
    return [start, f"call: {literal(opening)} opened"]


def calls_among_text(opening: str, parallel: bool) -> list[str]:
    """As `only_calls`, with text around them.

    The text before a call and its opening are one lexeme, since the lexer never steps back.
    """
    return [
        "start: call* TEXT?" if parallel else "start: call | TEXT?",
        "call: BEFORE opened",
        f"BEFORE: TEXT? {literal(opening)}",
        f"TEXT: {text_without(literal(opening))}",
    ]


def arguments_rule(index: int, function: Mapping[str, Any]) -> str:
    """In Lark: the rule `arguments_{index}`, for a function's arguments as one line of JSON."""
    schema = arguments_schema(function) | {"x-guidance": ONE_LINE}
    return f"arguments_{index}: %json {json.dumps(schema)}"


def arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """What a grammar holds a function's arguments to: an object, with no keys but those that the schema names."""
    parameters = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    try:
        return enforceable(json.dumps(parameters), closed=True)
    except RequestError as error:
        field = f"tools: the parameters of {show(function['name'])}"
        raise RequestError(str(error).replace(FIELD, field, 1), "tools") from None
