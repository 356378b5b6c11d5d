"""Finds what a chat template would leave out of a conversation, by rendering it with a number in place of each text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.errors import RequestError
from mirada.output.replies.calls import Tool
from mirada.prompt.text.rewriting import Rewrite
from mirada.prompt.text.template import Message

_MARK = "5820147396"
_MARKED = re.compile(rf"{_MARK}(\d+?){_MARK}")

Render = Callable[[Sequence[Message], Sequence[Tool], frozenset[Rewrite]], str]

# For each role, these rewrites may bring a lost text back. The least change comes first.
_FOR_USER = (Rewrite.JOIN_USER_TEXTS, Rewrite.PARTS_AS_TEXT)
_REMEDIES = {
    "user": _FOR_USER,
    "system": (Rewrite.JOIN_SYSTEM_TEXTS, Rewrite.SYSTEM_AS_USER, *_FOR_USER),
    "tool": (Rewrite.JOIN_RESULT_TEXTS, Rewrite.RESULTS_AS_USER, *_FOR_USER),
    "assistant": (Rewrite.JOIN_ASSISTANT_TEXTS, Rewrite.PARTS_AS_TEXT),
}


@dataclass(frozen=True)
class _MarkedText:
    name: str
    remedies: Sequence[Rewrite]


def needed_rewrites(messages: Sequence[Message], tools: Sequence[Tool], render: Render) -> frozenset[Rewrite]:
    """The rewrites with which the template shows every text. If there are none, the conversation is refused."""
    marks = _Marks()
    marked_messages = [marks.message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    marked_tools = [marks.tool(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    rewrites = frozenset[Rewrite]()
    refusal = None
    while True:
        try:
            shown = set(map(int, _MARKED.findall(render(marked_messages, marked_tools, rewrites))))
        except RequestError:
            if refusal is None:
                return rewrites  # The real conversation will say what the template objects to.
            raise refusal from None
        lost = next((text for number, text in enumerate(marks.texts) if number not in shown), None)
        if lost is None:
            return rewrites
        refusal = RequestError(f"the chat template has no place for {lost.name}, and would leave it out", lost.name)
        remedy = next((one for one in lost.remedies if one not in rewrites), None)
        if remedy is None:
            raise refusal
        rewrites |= {remedy}


class _Marks:
    """Puts a numbered mark in place of each text. A mark's number is its index in `texts`."""

    def __init__(self) -> None:
        self.texts: list[_MarkedText] = []

    def message(self, message: Message, name: str) -> Message:
        """A past thought gets no mark, since templates drop those on purpose."""
        marked = dict(message)
        remedies = _REMEDIES[message["role"]]
        if "tool_calls" in message:
            remedies = (Rewrite.JOIN_ASSISTANT_TEXTS, Rewrite.CALLS_AS_TEXT, *remedies)
            marked["tool_calls"] = [
                self._call(call, f"{name}.tool_calls[{index}]", remedies)
                for index, call in enumerate(message["tool_calls"])
            ]
        content = message["content"]
        if isinstance(content, str):
            marked["content"] = self._mark(f"{name}.content", remedies) if content.strip() else ""
        else:
            marked["content"] = [
                self._part(part, f"{name}.content[{index}]", remedies) for index, part in enumerate(content)
            ]
        return marked

    def tool(self, tool: Tool, name: str) -> Tool:
        remedies = (Rewrite.TOOLS_AS_TEXT, *_REMEDIES["system"])
        key = self._mark(name, remedies)
        schema = {"type": "object", "properties": {key: {"type": "string", "description": "a"}}, "required": [key]}
        function = {**tool["function"], "description": self._mark(name, remedies), "parameters": schema}
        return {**tool, "function": function}

    def _part(self, part: dict[str, str], name: str, remedies: Sequence[Rewrite]) -> dict[str, str]:
        return {**part, "text": self._mark(name, remedies)} if part.get("text", "").strip() else part

    def _call(self, call: dict[str, Any], name: str, remedies: Sequence[Rewrite]) -> dict[str, Any]:
        mark = self._mark(name, remedies)
        arguments = mark if isinstance(call["function"]["arguments"], str) else {"a": mark}
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _mark(self, name: str, remedies: Sequence[Rewrite]) -> str:
        self.texts.append(_MarkedText(name, remedies))
        return f"{_MARK}{len(self.texts) - 1}{_MARK}"
