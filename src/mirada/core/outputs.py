"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "repetition", "error"]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str = ""


Logprobs = dict[int, Logprob]
"""At one position: the chosen token first, then the likeliest ones."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    """Given when logprobs were asked for."""
    logprobs: Sequence[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop string or stop token that ended the answer; None for the model's own end token.
    After "repetition" it is "repetition_detected", and after "error" it says why the constraint could not be met."""
    accepted_prediction_tokens: int | None = None
    """Given with a `prediction`: how many of its tokens the answer has repeated."""
    rejected_prediction_tokens: int | None = None
    """The prediction's other tokens. It is 0 until the answer has finished."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """All of a request's answers so far."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    media: list[dict[str, Any]] = field(default_factory=list)
    """For each media item: its type, tokens, sizes, units and warnings, and how many units were encoded."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds spent in each stage, once the request has finished."""


@dataclass
class EmbeddingOutput:
    embedding: list[float]
    """It has length 1, so that the product of two is their cosine."""

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    """`media` and `timings` are as in a `RequestOutput`."""

    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    media: list[dict[str, Any]]
    timings: dict[str, float]
    finished: bool = True
