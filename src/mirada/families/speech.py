"""What transcription asks of a family that writes down speech, one window at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from mirada.checkpoint.files import Checkpoint
from mirada.scheduler.sequence import Constraint


class Spelling(Protocol):
    """The part of the tokenizer that a family needs."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def convert_tokens_to_ids(self, tokens: str) -> Any: ...


class Phrase(NamedTuple):
    start: float
    """In seconds from the start of the window."""
    end: float | None
    """None if the answer stopped before it said."""
    tokens: list[int]
    """Of text only. There are none if the answer stopped right after `start`."""


class LanguageQuestion(NamedTuple):
    """How to ask a model that spells out the name of what it hears, and does so anew for every window."""

    prompt: list[int]
    rules: Callable[[], Constraint]
    codes: Mapping[tuple[int, ...], str]
    """By each answer that the rules allow."""


class Speech(ABC):
    seconds: float
    """Of the longest window."""
    most_tokens: int | None = None
    """Of an answer, where the model's context is no useful bound."""
    languages: Mapping[str, str]
    """English names in lower case, by code."""
    codes: Mapping[str, str]
    """By every name and code that is in use, in lower case."""
    default_language: str | None
    """The code of the one that the checkpoint is made for, if it says."""
    language_tokens: Mapping[int, str]
    """Codes, by the token that follows `opening`. Empty if there is one language, or a `language_question`."""
    translates: bool
    """Into English."""
    takes_earlier_text: bool
    """Whether a prompt can hold text that came before the window."""
    times_words: bool = False
    """Whether the model has alignment heads. Only then can a window hold speech from both sides of a long pause."""
    opening: int
    """The prompt token after which the model says what it hears: a language, or `no_speech`."""
    no_speech: int

    @abstractmethod
    def __init__(self, checkpoint: Checkpoint, tokenizer: Spelling, vocabulary: int) -> None: ...

    @abstractmethod
    def plain(self, text: str) -> list[int]:
        """A user's text, in which nothing spells a special token."""

    @abstractmethod
    def prompt(self, language: str, translate: bool, earlier: Sequence[int]) -> list[int]:
        """`earlier` is text that is taken to have come before the window."""

    @abstractmethod
    def rules(self) -> Constraint | None:
        """For one answer."""

    def language_question(self, earlier: Sequence[int]) -> LanguageQuestion | None:
        """None if `language_tokens` tell the language."""
        return None

    @abstractmethod
    def phrases(self, answer: Sequence[int]) -> list[Phrase]: ...
