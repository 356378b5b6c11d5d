"""Rewrites what a chat template has no place for, and would drop or refuse, as turns that it does show."""

import enum
import itertools
import json
from collections.abc import Sequence

from mirada.output.replies.calls import Tool, ToolFormat
from mirada.prompt.text.template import ChatTemplate, Message

MessageContent = str | list[dict[str, str]]


class Rewrite(enum.Enum):
    """A rewrite that a template needs for a certain conversation, beyond those that it always needs."""

    JOIN_SYSTEM_TEXTS = enum.auto()
    JOIN_USER_TEXTS = enum.auto()
    JOIN_ASSISTANT_TEXTS = enum.auto()
    JOIN_RESULT_TEXTS = enum.auto()
    PARTS_AS_TEXT = enum.auto()
    TOOLS_AS_TEXT = enum.auto()
    CALLS_AS_TEXT = enum.auto()
    SYSTEM_AS_USER = enum.auto()
    RESULTS_AS_USER = enum.auto()


_JOINS = {
    "system": Rewrite.JOIN_SYSTEM_TEXTS,
    "user": Rewrite.JOIN_USER_TEXTS,
    "assistant": Rewrite.JOIN_ASSISTANT_TEXTS,
    "tool": Rewrite.JOIN_RESULT_TEXTS,
}


def rewrite_for_template(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    template: ChatTemplate,
    calls: ToolFormat,
    rewrites: frozenset[Rewrite],
) -> list[Message]:
    """`tools` are those that the template cannot show. They go into the system message. Media keeps its order."""
    leading_systems = len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))
    if leading_systems > 1 and not template.takes_later_system:
        messages = [_merged(messages[:leading_systems]), *messages[leading_systems:]]
    if tools:
        first = 1 if leading_systems else 0
        described = {"role": "system", "content": _describe(tools, calls)}
        messages = [_merged([*messages[:first], described]), *messages[first:]]

    function_of_call: dict[str, str] = {}
    turns: list[list[Message]] = []
    previous_changed_role = False
    for index, given in enumerate(messages):
        for call in given.get("tool_calls", ()):
            function_of_call[str(call.get("id"))] = call["function"]["name"]
        if given["role"] == "system":
            message = _system(given, index == 0, template, rewrites)
        elif given["role"] == "tool":
            message = _result(given, function_of_call.get(str(given.get("tool_call_id"))), template, rewrites)
        else:
            message = _with_calls(given, template, calls, rewrites)
        changed_role = message["role"] != given["role"]
        # Some templates insist that the user and the assistant take turns.
        follows_user = bool(turns) and turns[-1][0]["role"] == "user"
        if follows_user and message["role"] == "user" and (changed_role or previous_changed_role):
            turns[-1].append(message)
        else:
            turns.append([message])
        previous_changed_role = changed_role
    return [_with_texts_joined(_merged(turn), template, rewrites) for turn in turns]


def _system(message: Message, first: bool, template: ChatTemplate, rewrites: frozenset[Rewrite]) -> Message:
    has_place = template.takes_system if first else template.takes_later_system
    return message if has_place and Rewrite.SYSTEM_AS_USER not in rewrites else {**message, "role": "user"}


def _with_calls(message: Message, template: ChatTemplate, calls: ToolFormat, rewrites: frozenset[Rewrite]) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not functions:
        return message
    unparsed = any(isinstance(function["arguments"], str) for function in functions)
    has_place = template.takes_unparsed_calls if unparsed else template.takes_calls
    if has_place and (len(functions) == 1 or template.takes_several_calls) and Rewrite.CALLS_AS_TEXT not in rewrites:
        return message
    written = [calls.write(function["name"], function["arguments"]) for function in functions]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": _joined([message["content"], *written], "\n")}


def _result(message: Message, function: str | None, template: ChatTemplate, rewrites: frozenset[Rewrite]) -> Message:
    content = message["content"]
    if template.takes_results and Rewrite.RESULTS_AS_USER not in rewrites:
        if isinstance(content, str) or not template.takes_parts or template.takes_result_parts:
            return message
        if all("text" in part for part in content):
            return {**message, "content": _texts_joined(content)}
    heading = f"Result of {function or message.get('name') or 'the call'}:"
    return {"role": "user", "content": _joined([heading, content], "\n")}


def _with_texts_joined(message: Message, template: ChatTemplate, rewrites: frozenset[Rewrite]) -> Message:
    role = message["role"]
    if isinstance(message["content"], str) or not (role in template.roles_without_parts or _JOINS[role] in rewrites):
        return message
    return {**message, "content": _texts_joined(message["content"])}


def _texts_joined(parts: list[dict[str, str]]) -> MessageContent:
    """Each run of texts becomes one, and a string if there is nothing else."""
    joined: list[dict[str, str]] = []
    for is_text, group in itertools.groupby(parts, lambda part: "text" in part):
        if is_text:
            joined.append({"type": "text", "text": "\n".join(part["text"] for part in group)})
        else:
            joined += group
    return joined[0]["text"] if len(joined) == 1 and "text" in joined[0] else joined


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


def _joined(contents: Sequence[MessageContent], gap: str) -> MessageContent:
    contents = [content for content in contents if content]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return gap.join(texts)
    parts: list[dict[str, str]] = []
    for content in contents:
        first, *others = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts and "text" in first:
            # The gap goes inside a part, since a template may trim each.
            before = parts.pop()["text"] if "text" in parts[-1] else ""
            first = {**first, "text": before + gap + first["text"]}
        parts += [first, *others]
    return parts
