"""Rewrites what a chat template has no place for, and would drop or refuse, as turns that it does show."""

import json
from collections.abc import Sequence
from typing import Any

from mirada.families.replies.calls import Tool, ToolFormat
from mirada.prompt.template import ChatTemplate, Message

Content = str | list[dict[str, str]]


def fit_to_template(
    messages: Sequence[Message], tools: Sequence[Tool], template: ChatTemplate, calls: ToolFormat
) -> list[Message]:
    """Media keeps its order."""
    leading = next((index for index, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if leading > 1 and not template.takes_later_system:
        messages = [_merged(messages[:leading]), *messages[leading:]]
    if tools and not template.takes_tools:
        first = 1 if leading else 0
        described = {"role": "system", "content": _describe(tools, calls)}
        messages = [_merged([*messages[:first], described]), *messages[first:]]

    names: dict[str, str] = {}
    turns: list[list[Message]] = []
    follows_moved = False
    for index, given in enumerate(messages):
        names |= {str(call.get("id")): call["function"]["name"] for call in given.get("tool_calls", ())}
        message = _fitted(given, index == 0, names, template, calls)
        moved = message["role"] != given["role"]
        # Some templates insist that the user and the assistant take turns.
        if turns and (moved or follows_moved) and message["role"] == turns[-1][0]["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_moved = moved
    return list(map(_merged, turns))


def _fitted(message: Message, first: bool, names: dict[str, str], template: ChatTemplate, calls: ToolFormat) -> Message:
    role, content = message["role"], message["content"]
    if not isinstance(content, str) and role in template.roles_without_parts and all("text" in p for p in content):
        content = "\n".join(part["text"] for part in content)
        message = {**message, "content": content}
    if role == "system" and not (template.takes_system if first else template.takes_later_system):
        return {**message, "role": "user"}
    if role == "tool":
        return _result(message, names.get(str(message.get("tool_call_id"))) or message.get("name"), template)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    unparsed = any(isinstance(function["arguments"], str) for function in functions)
    if not functions or (template.takes_unparsed_calls if unparsed else template.takes_calls):
        return message
    written = [calls.write(function["name"], function["arguments"]) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": _joined([content, *written], "\n")}


def _result(message: Message, function: Any, template: ChatTemplate) -> Message:
    content = message["content"]
    if template.takes_results:
        if isinstance(content, str) or not template.takes_parts or template.takes_result_parts:
            return message
        if all("text" in part for part in content):
            return {**message, "content": "\n".join(part["text"] for part in content)}
    return {"role": "user", "content": _joined([f"Result of {function or 'the call'}:", content], "\n")}


def _describe(tools: Sequence[Tool], calls: ToolFormat) -> str:
    return "\n".join(
        [
            "These functions are available, each with a JSON schema of its parameters:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            "",
            "When one would help, call it in this form, and its result will follow:",
            calls.write("function_name", {"parameter_name": "value"}),
        ]
    )


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    return {**messages[0], "content": _joined([message["content"] for message in messages], "\n\n")}


def _joined(contents: Sequence[Content], gap: str) -> Content:
    contents = [content for content in contents if content]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(texts)
    parts: list[dict[str, str]] = []
    for content in contents:
        first, *others = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts += [{**first, "text": gap + first["text"]} if parts and "text" in first else first, *others]
    return parts
