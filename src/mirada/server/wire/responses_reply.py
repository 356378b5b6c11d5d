"""A response, and the events of its stream."""

from collections.abc import Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from mirada.server.wire.chat_reply import TokenLogprob
from mirada.server.wire.sampling import Json
from mirada.server.wire.shared import MediaEntry

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Json]
    logprobs: Sequence[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _Item(TypedDict):
    id: str
    status: ItemStatus


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Json]
    content: list[ReasoningText]


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


OutputItem = MessageItem | ReasoningItem | CallItem


class InputTokens(TypedDict):
    cached_tokens: int
    cache_write_tokens: Literal[0]


class OutputTokens(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: OutputTokens
    total_tokens: int


class Failure(TypedDict):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"] | None
    """Null where `repetition_detection` ended the answer."""


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: Failure | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    instructions: str | None
    metadata: dict[str, str]
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    temperature: float
    top_p: float
    top_logprobs: int
    max_output_tokens: int | None
    previous_response_id: None
    store: Literal[False]
    background: Literal[False]
    truncation: Literal["disabled"]
    stop_reason: NotRequired[int | str | None]
    media: NotRequired[list[MediaEntry]]
    timings: NotRequired[dict[str, float]]


class ResponseEvent(TypedDict):
    """Its type says which of the other fields it has, as in OpenAI's API."""

    type: str
    sequence_number: int
    response: NotRequired[Response]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputText | ReasoningText]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[Sequence[TokenLogprob]]
    name: NotRequired[str]
    arguments: NotRequired[str]
