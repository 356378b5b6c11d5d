"""Renders chat messages with a checkpoint's Jinja template, in a sandbox."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.output.replies.calls import ToolFormat
from mirada.prompt.text.sandbox import sandbox

Message = Mapping[str, Any]

_MARK = "7309468125"
"""A text to look for in a template's output. It is made of digits, which no filter changes."""
_REFUSAL = "the chat template refuses these messages: "


def template_source(checkpoint: Checkpoint) -> str | None:
    """The checkpoint's template, from the file that the reference would prefer."""
    source = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        defaults = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
        source = defaults[0].get("template") if defaults else None
    return source if isinstance(source, str) else None


class ChatTemplate:
    """A template does not say what it supports, so each `takes_...` renders an example and looks for its mark."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self.reads_messages = "messages" in source or "{" not in source
        """False for one that makes its prompt from other variables alone."""
        try:
            self._template = sandbox().from_string(source, globals=dict(special_tokens))
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:  # Python compiles it.
            raise RequestError(f"the chat template is not valid: {error}", "chat_template") from None

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The messages and the variables must have been through `plain_data`."""
        if continue_final_message:
            if add_generation_prompt:
                raise RequestError("continue_final_message needs add_generation_prompt=False", "continue_final_message")
            messages = [*messages[:-1], _marked(messages[-1])]
        context = {"tools": None, "documents": None, **(variables or {}), "messages": messages}
        try:
            text = self._template.render(context, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"{_REFUSAL}{error}", "messages") from None
        return _cut_at_mark(text) if continue_final_message else text

    @functools.cached_property
    def takes_strings(self) -> bool:
        return self._shows(_MARK)

    @functools.cached_property
    def takes_parts(self) -> bool:
        return self._shows([{"type": "text", "text": _MARK}])

    @functools.cached_property
    def takes_system(self) -> bool:
        return _MARK in self._try([self._turn("system", _MARK), self._turn("user")])

    @functools.cached_property
    def takes_later_system(self) -> bool:
        return _MARK in self._try([self._turn("system"), self._turn("system", _MARK), self._turn("user")])

    @functools.cached_property
    def takes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": _MARK, "description": "a", "parameters": parameters}}
        return _MARK in self._try([self._turn("user")], variables={"tools": [tool]})

    @functools.cached_property
    def takes_calls(self) -> bool:
        return _MARK in self._exchange({"a": _MARK}, self._text("a"))

    @functools.cached_property
    def takes_unparsed_calls(self) -> bool:
        return _MARK in self._exchange(_MARK, self._text("a"))

    @functools.cached_property
    def takes_several_calls(self) -> bool:
        return _MARK in self._exchange({"a": _MARK}, self._text("a"), calls=2)

    @functools.cached_property
    def takes_results(self) -> bool:
        """A template that knows no calls may print any role, but its model has never seen this one."""
        return self.takes_calls and _MARK in self._exchange({}, self._text(_MARK))

    @functools.cached_property
    def takes_result_parts(self) -> bool:
        return _is_bare(self._exchange({}, [{"type": "text", "text": _MARK}]))

    @functools.cached_property
    def roles_without_parts(self) -> frozenset[str]:
        """The roles whose list of parts would be printed as a list, dropped or refused."""
        parts = [{"type": "text", "text": _MARK}]
        question = self._turn("user")
        texts = {
            "system": self._try([{"role": "system", "content": parts}, question]),
            "assistant": self._try([question, {"role": "assistant", "content": parts}, question]),
        }
        return frozenset(role for role, text in texts.items() if not _is_bare(text))

    def writes(self, markup: str) -> bool:
        return markup in self._source or markup in self._sample

    def writes_calls_as(self, form: ToolFormat) -> bool:
        call = form.write("f", {"a": _MARK})
        written = self._exchange({"a": _MARK}, self._text("a"))
        return "".join(call.split()) in "".join(written.split())  # White space does not count.

    def objection_to(self, name: str, variables: Mapping[str, Any]) -> str | None:
        """What the template says against that one of the variables, whatever the messages are."""
        question = [self._turn("user")]
        if not self._try(question, variables={key: value for key, value in variables.items() if key != name}):
            return None
        try:
            self.render(question, variables=variables)
        except RequestError as error:
            return str(error).removeprefix(_REFUSAL)
        return None

    def reply_opening(self, **variables: Any) -> str:
        """What the template writes to start an answer."""
        question = [self._turn("user", _MARK)]
        without = self._try(question, add_generation_prompt=False, variables=variables)
        whole = self._try(question, add_generation_prompt=True, variables=variables)
        return whole.removeprefix(without) if whole.startswith(without) else whole.rpartition(_MARK)[2]

    @functools.cached_property
    def _sample(self) -> str:
        """A turn of each role, since a template may put a token together from the role's name."""
        turns = [self._turn(role) for role in ("system", "user", "assistant", "user")]
        return self._try(turns) + self._try(turns[1:]) + self._exchange({}, self._text("a"))

    def _text(self, text: str) -> object:
        return text if self.takes_strings else [{"type": "text", "text": text}]

    def _turn(self, role: str, text: str = "a") -> Message:
        return {"role": role, "content": self._text(text)}

    def _exchange(self, arguments: object, result: object, calls: int = 1) -> str:
        """The text of a question, of so many calls with these arguments, and of this result."""
        call_id = "a" * 9  # Some templates insist on this length.
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "tool", "tool_call_id": call_id, "name": "f", "content": result}
        return self._try([self._turn("user"), {**self._turn("assistant", ""), "tool_calls": [call] * calls}, answer])

    def _try(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text is empty if the template refuses."""
        try:
            return self.render(messages, add_generation_prompt, variables=variables)
        except RequestError:
            return ""

    def _shows(self, content: object) -> bool:
        return _is_bare(self._try([{"role": self._role_with_text, "content": content}]))

    @functools.cached_property
    def _role_with_text(self) -> str:
        """The template of a model that only transcribes takes nothing but sound from the user."""
        contents = (_MARK, [{"type": "text", "text": _MARK}])
        texts = [self._try([{"role": "user", "content": content}]) for content in contents]
        return "system" if all(text and _MARK not in text for text in texts) else "user"


def _is_bare(text: str) -> bool:
    """Given a form of content that it does not expect, a template fails, drops the text, or prints the list."""
    return _MARK in text and f"'{_MARK}'" not in text and f'"{_MARK}"' not in text


def _marked(message: Message) -> Message:
    """The mark joins the last text, since a template may put something between parts. Its space shows trimming."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": f"{content}{_MARK} "}
    if "text" not in content[-1]:
        content = [*content, {"type": "text", "text": ""}]
    *parts, last = content
    return {**message, "content": [*parts, {**last, "text": f"{last['text']}{_MARK} "}]}


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_MARK)
    if not mark:
        raise RequestError("the chat template leaves out the final message", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()
