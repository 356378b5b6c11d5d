"""The bodies and replies of SGLang's own routes."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypeAlias, TypeVar

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from mirada.core.sampling import MAX_LOGPROBS
from mirada.server.wire.base import Body
from mirada.server.wire.sampling import Json
from mirada.server.wire.shared import MediaEntry

MAX_RID_LENGTH = 1024

T = TypeVar("T")
PerPrompt: TypeAlias = T | Annotated[list[T | None], Field(fail_fast=True)] | None
"""One value for all prompts, or in a batch a list with an entry for each."""
MediaItem = str | Json | None
MediaData = MediaItem | list[MediaItem | list[MediaItem]]


class GenerateSampling(Body):
    max_new_tokens: int | None = Field(None, ge=0)
    """128 if absent; null goes on to the end of the context; 0 only scores the prompt."""
    min_new_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    sampling_seed: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None

    ignored = ("stream_interval", "spaces_between_special_tokens")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "stop_regex": ([],),
        "structural_tag": ("",),
        "custom_params": ({},),
        "beam_width": (1,),
        "watermark": (),
    }


class GenerateBody(Body):
    """In a batch, a list has an entry for each prompt, and any other value holds for all of them."""

    alternatives = ("text", "input_ids")

    # These are checked one prompt at a time.
    text: SkipValidation[str | list[str] | None] = None
    input_ids: SkipValidation[list[int] | list[list[int]] | None] = None
    """Wins over text."""
    image_data: SkipValidation[MediaData] = None
    video_data: SkipValidation[MediaData] = None
    audio_data: SkipValidation[MediaData] = None
    sampling_params: SkipValidation[GenerateSampling | list[GenerateSampling] | None] = None

    rid: PerPrompt[Annotated[str, Field(max_length=MAX_RID_LENGTH)]] = None
    return_logprob: PerPrompt[bool] = None
    logprob_start_len: PerPrompt[Annotated[int, Field(ge=-1)]] = None
    """The first token of the prompt to report; -1 for none."""
    top_logprobs_num: PerPrompt[Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]] = None
    cache_salt: PerPrompt[str] = None
    return_text_in_logprobs: bool | None = None
    stream: bool | None = None
    priority: int | None = None
    """Higher goes first."""
    use_audio_in_video: bool | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None

    ignored = (
        *("model", "modalities", "log_metrics", "no_logs", "custom_labels", "conversation_id", "session_id"),
        *("routing_key", "mm_hashes", "mm_content_hashes", "routed_experts_start_len"),
    )
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("input_embeds", "session_params", "custom_logit_processor", "max_thinking_tokens"), ()),
        **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_sampling_mask"), (False,)),
        **dict.fromkeys(("return_bytes", "return_entropy", "return_prompt_token_ids", "background"), (False,)),
        "require_reasoning": (False,),
        **dict.fromkeys(("lora_path", "extra_key"), ("",)),
        **dict.fromkeys(("video_config", "images_config"), ({},)),
        "token_ids_logprob": ([],),
    }


class AbortBody(Body):
    rid: str | None = None
    abort_all: bool | None = None

    ignored = ("abort_message",)


Scored = tuple[float | None, int, str | None]
"""A logprob, its token, and the token's text if that was asked for."""


class Finish(TypedDict):
    type: Literal["stop", "length", "abort"]
    matched: NotRequired[int | str]
    length: NotRequired[int]
    message: NotRequired[str]


class MetaInfo(TypedDict):
    id: str
    finish_reason: Finish | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: NotRequired[float]
    input_token_logprobs: NotRequired[Sequence[Scored]]
    output_token_logprobs: NotRequired[Sequence[Scored]]
    output_token_logprobs_length: NotRequired[int]
    input_top_logprobs: NotRequired[Sequence[list[Scored] | None]]
    output_top_logprobs: NotRequired[Sequence[list[Scored] | None]]


class Generated(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]
    media: NotRequired[list[MediaEntry]]
    timings: NotRequired[dict[str, float]]


class ModelInfo(TypedDict):
    model_path: str
    tokenizer_path: str
    served_model_name: str
    is_generation: bool
    has_image_understanding: bool
    has_audio_understanding: bool
