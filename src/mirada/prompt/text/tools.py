"""Checks the tools of a request and the calls in its history, both in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.output.replies.calls import Tool
from mirada.prompt.text.plain_data import as_mapping

CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")  # They are ignored, since every prefix is cached.
MAX_TOOLS = 512
MAX_NAME_LENGTH = 128
_NAME = re.compile(rf"[\w.:/-]{{1,{MAX_NAME_LENGTH}}}")


def checked_tools(tools: Any) -> list[Tool]:
    if tools is None:
        return []
    check.that(isinstance(tools, list | tuple), "tools", "a list", tools)
    check.that(len(tools) <= MAX_TOOLS, "tools", f"at most {MAX_TOOLS} in number", len(tools))
    names: set[str] = set()
    for index, tool in enumerate(tools):
        names.add(_check_tool(tool, f"tools[{index}]", names))
    return [{key: value for key, value in tool.items() if key not in CACHE_HINTS} for tool in tools]


def _check_tool(tool: Any, tool_field: str, taken_names: set[str]) -> str:
    """Gives the tool's name."""
    function = _function(tool, tool_field)
    field = f"{tool_field}.function"
    name: str = function["name"]
    check.that(_NAME.fullmatch(name), f"{field}.name", f"1 to {MAX_NAME_LENGTH} letters, digits or _.:/-", name)
    check.that(name not in taken_names, f"{field}.name", "a name that no other tool has", name)
    for key, kind, wanted in (
        ("description", str, "a string"),
        ("parameters", dict, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        check.that(isinstance(function.get(key), kind | None), f"{field}.{key}", wanted, function.get(key))
    stated_type = (function.get("parameters") or {}).get("type", "object")
    types = stated_type if isinstance(stated_type, list) else [stated_type]
    check.that("object" in types, f"{field}.parameters.type", "object", stated_type)
    _require_json(tool, tool_field)
    return name


def past_calls(message: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """As templates expect them: with the arguments as a dict, unless they are text that is no JSON object."""
    given = message.get("tool_calls")
    check.that(isinstance(given, list | tuple | None), f"{name}.tool_calls", "a list", given)
    calls = {f"{name}.tool_calls[{index}]": call for index, call in enumerate(given or ())}
    if not calls and message.get("function_call") is not None:  # This is OpenAI's older form.
        calls = {f"{name}.function_call": {"type": "function", "function": message["function_call"]}}
    check.that(not calls or message["role"] == "assistant", f"{name}.role", "assistant, for calls", message["role"])
    return [_past_call(call, field) for field, call in calls.items()]


def _past_call(call: Any, field: str) -> dict[str, Any]:
    call = as_mapping(call)
    function = _function(call, field)
    arguments = function.get("arguments")
    check.that(isinstance(arguments, str | dict | None), f"{field}.function.arguments", "JSON text", arguments)
    _require_json(arguments, f"{field}.function.arguments")
    if isinstance(arguments, str):
        arguments = _parsed(arguments)
    return {**call, "function": {"name": function["name"], "arguments": arguments or {}}}


def _parsed(arguments: str) -> Any:
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict | None) else arguments


def _function(entry: Any, field: str) -> Mapping[str, Any]:
    check.that(isinstance(entry, Mapping), field, "a dict with a type and a function", entry)
    check.that(entry.get("type") in (None, "function"), f"{field}.type", "function", entry.get("type"))
    function: Mapping[str, Any] = entry.get("function")
    check.that(isinstance(function, Mapping), f"{field}.function", "a dict with a name", function)
    check.that(isinstance(function.get("name"), str), f"{field}.function.name", "a string", function.get("name"))
    return function


def _require_json(value: Any, field: str) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} is not JSON: {error}", field) from None
