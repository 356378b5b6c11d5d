"""A transcription or translation: its form and its replies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import BeforeValidator, ConfigDict, Field, Strict
from typing_extensions import TypedDict

from mirada.server.wire.base import Body
from mirada.server.wire.sampling import sampling_body
from mirada.tasks.transcription.records import TranscriptionOptions

_NO = ("false", "False", "0")

if TYPE_CHECKING:
    _Sampling = Body
else:
    _Sampling = sampling_body(lambda name: hasattr(TranscriptionOptions, name), convert=True)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class TranscriptionForm(_Sampling):
    model_config = ConfigDict(strict=False)  # A form's numbers are text.
    is_form = True

    file: Annotated[bytes, Strict()]
    """Sound, or a video with sound, in any ordinary format. Its name and stated type do not matter."""
    model: str | None = None
    language: str | None = None
    """The language that is spoken, as a code or in English. By default it is detected."""
    prompt: str | None = None
    """Text whose style and spellings the transcript should follow."""
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    timestamp_granularities: Annotated[list[Literal["segment", "word"]] | None, BeforeValidator(_listed)] = None
    """`word` needs verbose_json, and adds `words` to the reply."""
    vad_filter: bool | None = None
    """Whether the model hears only what the detector takes for speech. Singing needs it off."""
    stream: bool | None = None
    """For json and text."""
    max_tokens: int | None = Field(None, alias="max_completion_tokens")
    """For each window."""
    priority: int | None = None
    """Lower goes first."""
    cache_salt: str | None = None
    """Requests with different salts share no cache."""

    ignored = ("user", "stream_include_usage", "stream_continuous_usage_stats", "include_stop_str_in_output")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()),
        **dict.fromkeys(("hotwords", "to_language", "vllm_xargs"), ()),
        **dict.fromkeys(("use_beam_search", "watermarking"), _NO),
        "chunking_strategy": ("auto",),
        "length_penalty": ("1", "1.0"),
        "n": ("1",),
    }

    def spellings(self) -> dict[str, str]:
        return {"audio": "file", "max_tokens": "max_completion_tokens"}


class TranslationForm(TranscriptionForm):
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {**TranscriptionForm.refused, "to_language": ("en",)}


class SecondsUsed(TypedDict):
    type: Literal["duration"]
    seconds: int


class TokensUsed(TypedDict):
    type: Literal["tokens"]
    input_tokens: int
    output_tokens: int
    total_tokens: int


class TranscriptionSegment(TypedDict):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class TranscriptionWord(TypedDict):
    word: str
    start: float
    end: float


class TranscriptionReply(TypedDict):
    text: str
    usage: SecondsUsed
    task: NotRequired[str]
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[TranscriptionSegment]]
    words: NotRequired[list[TranscriptionWord]]
    warnings: list[str]
    timings: dict[str, float]


class TranscriptionChoice(TypedDict):
    delta: dict[str, str]
    finish_reason: str | None


class TranscriptionEvent(TypedDict):
    """OpenAI's event, and from `id` on also vLLM's chunk."""

    type: Literal["transcript.text.delta", "transcript.text.done"]
    delta: NotRequired[str]
    text: NotRequired[str]
    usage: NotRequired[TokensUsed]
    warnings: NotRequired[list[str]]
    timings: NotRequired[dict[str, float]]
    id: str
    object: str
    created: int
    model: str
    choices: list[TranscriptionChoice]
