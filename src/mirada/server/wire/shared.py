"""The parts that the replies of several routes have."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12.

from mirada.core.outputs import Logprobs, RequestOutput
from mirada.core.utils.lazy import Mapped

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class CachedTokens(TypedDict):
    cached_tokens: int


class PredictionTokens(TypedDict):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens
    completion_tokens_details: NotRequired[PredictionTokens]


class MediaEntry(TypedDict):
    type: str
    tokens: int
    source_size: NotRequired[list[int]]
    size: NotRequired[list[int]]
    units: int
    warnings: list[str]
    box_scale: NotRequired[list[int]]
    timestamps: NotRequired[list[float]]
    temporal_factor: NotRequired[float]
    duration: NotRequired[float]
    page: NotRequired[int]
    units_encoded: NotRequired[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = Sequence[dict[str, RankedLogprob] | None]


def usage_of(outputs: Iterable[RequestOutput]) -> Usage:
    prompt = 0
    completion = 0
    cached = 0
    predicted = []
    for output in outputs:
        prompt = prompt + len(output.prompt_token_ids)
        cached = cached + output.num_cached_tokens
        completion += sum(len(answer.token_ids) for answer in output.outputs)
        predicted += [answer for answer in output.outputs if answer.accepted_prediction_tokens is not None]
    usage: Usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    if predicted:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": sum(answer.accepted_prediction_tokens or 0 for answer in predicted),
            "rejected_prediction_tokens": sum(answer.rejected_prediction_tokens or 0 for answer in predicted),
        }
    return usage


def media_and_timings(output: RequestOutput) -> Any:
    return {"media": output.media, "timings": output.timings}


def longest(timings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The prompts of one request run side by side, so each stage is given its longest time."""
    found: dict[str, float] = {}
    for own in timings:
        for stage, seconds in own.items():
            found[stage] = max(seconds, found.get(stage, 0))
    return found


def likeliest(entries: Logprobs, count: int) -> list[int]:
    return sorted(entries, key=lambda token: entries[token].rank)[:count]


def finite(logprob: float) -> float:
    return max(LEAST_LOGPROB, logprob)


def prompt_logprobs_of(positions: Sequence[Logprobs | None]) -> PromptLogprobs:
    return Mapped(_ranked, positions)


def _ranked(entries: Logprobs | None) -> dict[str, RankedLogprob] | None:
    if entries is None:
        return None
    return {
        str(token): {"logprob": finite(entry.logprob), "rank": entry.rank, "decoded_token": entry.decoded_token}
        for token, entry in entries.items()
    }
