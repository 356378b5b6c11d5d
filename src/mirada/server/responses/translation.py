"""A request for a response as a chat's body, and that chat's errors in the request's own names."""

import re
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.server.wire.chat import ChatBody
from mirada.server.wire.responses import AsInChat, ResponsesBody
from mirada.server.wire.responses_input import CallOutput, InputItem, InputMessage, PastCall, PastThought
from mirada.server.wire.sampling import Json

_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""  # Quoted text is the client's own, and stays as it is.
_PATH = re.compile(rf"{_QUOTED}|(?<![\w.])\w+(?:\[\d+\]|\.\w+)*")
_STEP = re.compile(r"(?=[.\[])")
_MOST_STEPS = 5  # No name that has another spelling is longer than this.


class ChatTranslation:
    def __init__(self, body: ResponsesBody) -> None:
        self._body = body
        self._messages = list[Json]()
        self._names = dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens")
        self._names |= {"reasoning_effort": "reasoning.effort", "response_format": "text.format"}
        self._names["response_format.json_schema"] = "text.format"

    def chat(self) -> ChatBody:
        body = self._body
        form = self._body.text.format
        choice = self._body.tool_choice
        self._read_input()
        functions = [tool.given("name", "description", "parameters", "strict") for tool in body.tools]
        self._names |= {f"tools[{index}].function": f"tools[{index}]" for index in range(len(functions))}
        named = None if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}}
        last = body.input[-1] if body.input else None
        unfinished = isinstance(last, InputMessage) and last.status in ("in_progress", "incomplete")
        own = {
            "messages": self._messages,
            "continue_final_message": (unfinished and self._messages[-1]["role"] == "assistant") or None,
            "tools": [{"type": "function", "function": function} for function in functions] or None,
            "tool_choice": named or choice,
            "response_format": {"type": form.type, "json_schema": {"schema": form.json_schema}},
            "reasoning_effort": body.reasoning.effort,
            "verbosity": body.text.verbosity,
            "max_completion_tokens": body.max_output_tokens,
            "logprobs": body.wants_logprobs,
            "top_logprobs": body.top_logprobs if body.wants_logprobs else None,
        }
        return ChatBody.read(body.given(*AsInChat.model_fields) | own)

    def respell(self, error: RequestError) -> None:
        error.args = (_PATH.sub(lambda path: self._spelled(path[0]), str(error)),)
        if error.field:
            error.field = "input" if error.field in ("messages", "prompt") else self._spelled(error.field)

    def _spelled(self, path: str) -> str:
        steps = _STEP.split(path, _MOST_STEPS)
        for count in range(len(steps), 0, -1):
            if name := self._names.get("".join(steps[:count])):
                return name + "".join(steps[count:])
        return path

    def _read_input(self) -> None:
        body = self._body
        if body.instructions:
            self._begin("system", "instructions", content=body.instructions)
        if isinstance(body.input, str):
            self._begin("user", "input", content=body.input)
        else:
            for index, item in enumerate(body.input):
                self._add(item, f"input[{index}]")
        check.that(self._messages, "input", "a string or at least one item", body.input)

    def _add(self, item: InputItem, name: str) -> None:
        """The thought, the text and the calls of one answer are separate items, but one message."""
        last = self._messages[-1] if self._messages else {}
        answering = last.get("role") == "assistant"
        if isinstance(item, CallOutput):
            self._begin("tool", name, content=item.output, tool_call_id=item.call_id, name=item.name)
            self._name(".content", f"{name}.output")
        elif isinstance(item, PastThought):
            if thought := "\n\n".join(part.text for part in item.content or item.summary or ()):
                self._begin("assistant", name, reasoning=thought)
        elif isinstance(item, PastCall):
            calls = (last if answering else self._begin("assistant", name)).setdefault("tool_calls", [])
            self._name(f".tool_calls[{len(calls)}].function", name)
            calls.append({"id": item.call_id, "type": "function", "function": item.given("name", "arguments")})
        elif item.role == "assistant" and answering and ("content" not in last or "tool_calls" in last):
            self._extend(last, item.content, f"{name}.content")
        else:
            self._begin(item.role, name, content=item.content)

    def _extend(self, message: Json, content: str | list[Any], name: str) -> None:
        if not message.get("content"):
            message["content"] = content
            self._name(".content", name)
            return
        if isinstance(message["content"], str):
            message["content"] = [message["content"]]
        for index, part in enumerate([content] if isinstance(content, str) else content):
            self._name(f".content[{len(message['content'])}]", name if part is content else f"{name}[{index}]")
            message["content"].append(part)

    def _begin(self, role: str, source: str, **fields: Any) -> Json:
        self._messages.append({"role": role, **fields})
        self._name("", source)
        return self._messages[-1]

    def _name(self, within: str, source: str) -> None:
        """Notes where a piece of the last message came from."""
        self._names[f"messages[{len(self._messages) - 1}]{within}"] = source
