"""What a transcription is asked for, and what it gives back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.adapters import LoRARequest
from mirada.core.checks import check_request as check
from mirada.core.sampling import SamplingParams

MAX_PROMPT_LENGTH = 1 << 16
TASKS = ("transcribe", "translate")


@dataclass(frozen=True, kw_only=True)
class TranscriptionOptions:
    language: str | None = None
    """The language that is spoken, as a code (de) or in English (german). By default it is detected."""
    task: str = "transcribe"
    """transcribe, or translate for a text in English."""
    prompt: str | None = None
    """Text whose style and spellings the transcript should follow."""
    word_timestamps: bool = False
    """Whether each segment lists its words, with their times."""
    vad_filter: bool = True
    """Whether the model hears only what the detector takes for speech. Singing needs it off."""
    temperature: float = 0.0
    """0 takes the likeliest tokens."""
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    """The most tokens of each window."""
    priority: int = 0
    cache_salt: str | None = None
    lora_request: LoRARequest | None = None

    def __post_init__(self) -> None:
        check.choice("task", self.task, TASKS)
        for name in ("language", "prompt", "cache_salt"):
            check.that(isinstance(getattr(self, name), str | None), name, "a string", getattr(self, name))
        length = len(self.prompt or "")
        check.that(length <= MAX_PROMPT_LENGTH, "prompt", f"at most {MAX_PROMPT_LENGTH} characters long", length)
        for name in ("word_timestamps", "vad_filter"):
            check.that(isinstance(getattr(self, name), bool), name, "true or false", getattr(self, name))
        check.integer("priority", self.priority)
        # This checks the other options.
        self.sampling()

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Self:
        check.names("option", given, [field.name for field in dataclasses.fields(cls)])
        return cls(**{name: value for name, value in given.items() if value is not None})

    def sampling(self) -> SamplingParams:
        """The options that share their names with fields of `SamplingParams` are those fields."""
        given: dict[str, Any] = {"max_tokens": None}
        for field in dataclasses.fields(SamplingParams):
            value = getattr(self, field.name, None)
            if value is not None:
                given[field.name] = value
        return SamplingParams(**given)


@dataclass(frozen=True)
class Word:
    start: float
    """In seconds from the start of the recording. No word starts before the last one has ended."""
    end: float
    word: str
    """With its punctuation and any space before it, so that a segment's words join into its text."""
    probability: float
    """The mean of its tokens' probabilities."""


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds from the start of the recording."""
    end: float
    text: str
    """With the space that parts it from the one before, in a language that has spaces."""
    token_ids: list[int]
    window_start: float
    """This field and those below describe the window that the segment was heard in."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    language: str
    """The code of the language that it was heard in."""
    words: list[Word] | None = None
    """None unless `word_timestamps` is set. In a script without spaces, each is a character or a few."""


@dataclass
class Transcription:
    """All that has been heard so far. A later one's text and segments begin with this one's."""

    text: str
    language: str | None
    """The code of the first language that is spoken; None if it was not given and nothing has been said."""
    duration: float
    """Of the whole recording, in seconds."""
    segments: list[Segment]
    warnings: list[str]
    progress: float
    """The seconds that are done."""
    finished: bool
    num_prompt_tokens: int
    """Both counts are summed over all windows and retries."""
    num_output_tokens: int
    timings: dict[str, float]
    """Seconds spent in each stage, once it has finished."""
