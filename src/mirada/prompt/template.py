"""Renders chat messages with a checkpoint's Jinja template, in a sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.families.replies.calls import ToolFormat

Message = Mapping[str, Any]

_MARK = "7309468125"


def template_source(checkpoint: Checkpoint) -> str | None:
    """In the reference's order of preference."""
    source = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        source = next((e.get("template") for e in source if isinstance(e, dict) and e.get("name") == "default"), None)
    return source if isinstance(source, str) else None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self.reads_messages = "messages" in source or "{" not in source
        """False for one that makes its prompt from other variables alone."""
        try:
            self._template = _environment().from_string(source, globals=dict(special_tokens))
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:  # Python compiles it too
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
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refuses these messages: {error}", "messages") from None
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
        """Those whose list of parts would be printed as a list, dropped or refused."""
        parts, asked = [{"type": "text", "text": _MARK}], self._turn("user")
        system, assistant = ({"role": role, "content": parts} for role in ("system", "assistant"))
        texts = {"system": self._try([system, asked]), "assistant": self._try([asked, assistant, asked])}
        return frozenset(role for role, text in texts.items() if not _is_bare(text))

    def writes(self, markup: str) -> bool:
        return markup in self._source or markup in self._sample

    def writes_calls_as(self, form: ToolFormat) -> bool:
        call = form.write("f", {"a": _MARK})
        return "".join(call.split()) in "".join(self._exchange({"a": _MARK}, self._text("a")).split())

    def reply_opening(self, **variables: Any) -> str:
        """What the template writes to start an answer."""
        question = [self._turn("user", _MARK)]
        without, whole = self._try(question, False, variables), self._try(question, True, variables)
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
        call_id = "a" * 9  # some templates insist on this length
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "tool", "tool_call_id": call_id, "name": "f", "content": result}
        return self._try([self._turn("user"), {**self._turn("assistant", ""), "tool_calls": [call] * calls}, answer])

    def _try(self, messages: Sequence[Message], answer: bool = True, variables: Mapping[str, Any] | None = None) -> str:
        try:
            return self.render(messages, answer, variables=variables)
        except RequestError:
            return ""

    def _shows(self, content: object) -> bool:
        return _is_bare(self._try([{"role": "user", "content": content}]))


def _is_bare(text: str) -> bool:
    """Given a form of content that it does not expect, a template fails, drops the text, or prints the list."""
    return _MARK in text and f"'{_MARK}'" not in text and f'"{_MARK}"' not in text


def _marked(message: Message) -> Message:
    """The mark joins the last text, since a template may put something between parts. Its space shows trimming."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": f"{content}{_MARK} "}
    *parts, last = content if "text" in content[-1] else [*content, {"type": "text", "text": ""}]
    return {**message, "content": [*parts, {**last, "text": f"{last['text']}{_MARK} "}]}


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_MARK)
    if not mark:
        raise RequestError("the chat template leaves out the final message", "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Python and Jinja look up names such as `__html__` on an object themselves, outside the sandbox."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__({_public(name): value for name, value in dict(*args, **values).items()})

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_public(name), value)


class _Dict:
    """In place of the class, whose unbound methods would change what the sandbox keeps unchanged."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)


def _public(name: str) -> str:
    if str(name).startswith("_"):
        raise jinja2.exceptions.SecurityError(f"a namespace cannot hold {name}")
    return name


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """With the reference's order of arguments. Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["namespace"] = _Namespace
    environment.globals["dict"] = _Dict()
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment
