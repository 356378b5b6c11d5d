"""A text completion: its body and its reply."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NotRequired

from pydantic import SkipValidation
from typing_extensions import TypedDict

from mirada.server.wire.sampling import GenerationBody
from mirada.server.wire.shared import MediaEntry, PromptLogprobs, Usage


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    echo: bool | None = None
    """The text and the logprobs begin with the prompt's. With it, max_tokens may be 0."""
    logprobs: int | None = None
    """Report each token's logprob, and this many of the likeliest."""
    best_of: int | None = None
    """Only 1, or the same as n."""
    add_special_tokens: bool | None = None

    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.refused,
        **dict.fromkeys(("prompt_embeds", "truncation_side"), ()),
        "suffix": ("",),
        "return_token_offsets": (False,),
    }


class TextLogprobs(TypedDict):
    tokens: Sequence[str]
    token_logprobs: Sequence[float | None]
    top_logprobs: Sequence[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None
    stop_reason: NotRequired[int | str | None]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


class TextCompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: NotRequired[Usage | None]
    media: NotRequired[list[MediaEntry]]
    timings: NotRequired[dict[str, float]]
