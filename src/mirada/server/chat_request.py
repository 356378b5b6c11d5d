"""The body of a chat completion, checked and put in the engine's terms."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.server.errors import HttpError
from mirada.server.media_guard import guard_media

_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))
_PROMPT_FLAGS = ("add_generation_prompt", "continue_final_message")
_OPTIONS = (*_PROMPT_FLAGS, "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs", "cache_salt", "priority")
_OPENAI = ("model", "messages", "stream", "stream_options", "max_completion_tokens", "top_logprobs")
# These cannot change an answer.
_IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls")
# What cannot be honoured, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
    "echo": (False,),
    **dict.fromkeys(("structured_outputs", "chat_template", "audio", "prediction", "reasoning_effort"), ()),
}


@dataclass(frozen=True)
class ChatRequest:
    messages: Any
    params: SamplingParams
    options: dict[str, Any]
    """Keyword arguments of `AsyncLLM.chat`."""
    stream: bool
    include_usage: bool


def read_chat_request(
    body: dict[str, Any], model: str, defaults: SamplingParams, enable_mm_embeds: bool
) -> ChatRequest:
    fields = _present(body)
    check.names("field", fields, (*_OPENAI, *_SAMPLING, *_OPTIONS, *_IGNORED, *_UNSUPPORTED))
    if fields.get("model", model) != model:
        message = f"this server has the model {show(model)}, not {show(fields['model'])}"
        raise HttpError(404, message, "model", "model_not_found")
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and _present(fields[name]) not in harmless:
            raise RequestError(f"{name} is not supported by this server", name)
    for name in (*_PROMPT_FLAGS, "stream", "logprobs"):
        check.flag(name, fields.get(name, False))
    guard_media(fields.get("messages"), enable_mm_embeds)
    return ChatRequest(
        messages=fields.get("messages"),
        params=_sampling(fields, defaults),
        options={name: fields[name] for name in _OPTIONS if name in fields},
        stream=fields.get("stream", False),
        include_usage=_includes_usage(_present(fields.get("stream_options", {}))),
    )


def _sampling(fields: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    given = {name: fields[name] for name in _SAMPLING if name in fields}
    if "max_completion_tokens" in fields:
        check.integer("max_completion_tokens", fields["max_completion_tokens"], 1)
    given["max_tokens"] = fields.get("max_completion_tokens", fields.get("max_tokens", defaults.max_tokens))
    alternatives = fields.get("top_logprobs", 0)
    check.integer("top_logprobs", alternatives, 0, MAX_LOGPROBS)
    if alternatives and not fields.get("logprobs"):
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    given["logprobs"] = alternatives if fields.get("logprobs") else None
    return defaults.clone(**given)


def _includes_usage(options: Any) -> bool:
    check.that(isinstance(options, dict), "stream_options", "an object", options)
    asked = [name for name, value in options.items() if value is not False]
    check.names("stream option", asked, ("include_usage",))
    check.flag("stream_options.include_usage", options.get("include_usage", False))
    return bool(asked)


def _present(value: Any) -> Any:
    """Null means absent."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
