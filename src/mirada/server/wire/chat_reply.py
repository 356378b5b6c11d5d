"""A chat completion, whole or in chunks."""

from collections.abc import Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from mirada.server.wire.shared import MediaEntry, PromptLogprobs, Usage


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChoiceLogprobs(TypedDict):
    content: Sequence[TokenLogprob]


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, only the first piece of a call has its id, type and name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str
    reasoning_content: str
    """The same, under SGLang's name."""
    tool_calls: list[ToolCall]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChoiceLogprobs | None
    finish_reason: str | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: NotRequired[Usage | None]
    media: NotRequired[list[MediaEntry]]
    timings: NotRequired[dict[str, float]]
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]


class Plan(TypedDict):
    prompt_tokens: int
    max_model_len: int
    fits: bool
    media: list[MediaEntry]
