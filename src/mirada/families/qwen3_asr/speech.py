"""An answer is `language NAME<asr_text>TEXT`, without times. The prompt holds all of it but the text."""

import functools
import re
from collections.abc import Sequence

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.families.qwen3_asr.layout import AUDIO, AUDIO_END, AUDIO_START
from mirada.families.qwen3_asr.rules import OneOfAnswers, shortest_starts
from mirada.families.speech import LanguageQuestion, Phrase, Speech, Spelling

TEXT_MARK = "<asr_text>"
_LISTED = """
ar Arabic, cs Czech, da Danish, de German, el Greek, en English, es Spanish, fa Persian, fi Finnish, fil Filipino,
fr French, hi Hindi, hu Hungarian, id Indonesian, it Italian, ja Japanese, ko Korean, mk Macedonian, ms Malay, nl Dutch,
pl Polish, pt Portuguese, ro Romanian, ru Russian, sv Swedish, th Thai, tr Turkish, vi Vietnamese, yue Cantonese,
zh Chinese
"""
NAMES = dict(entry.split() for entry in _LISTED.split(","))
ALIASES = {"mandarin": "zh", "tagalog": "fil", "tl": "fil"}
UNDETERMINED = "und"
"""Stands for the name `None`. No text follows it where there is no speech, but some fine-tunes always write it."""


class Qwen3AsrSpeech(Speech):
    seconds = 20.0  # The model takes more, but a window is also a segment.
    most_tokens = 1024
    default_language = None
    translates = False
    takes_earlier_text = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Spelling, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self.opening = self._token(TEXT_MARK)
        self.no_speech = self._token("<|im_end|>")
        self._first_marker = self._token("<|endoftext|>")
        """All tokens of text come before it."""
        self.language_tokens = {}
        self.languages = {code: name.lower() for code, name in NAMES.items()}
        self.codes = ALIASES | {spelling: code for code, name in self.languages.items() for spelling in (code, name)}

        self._before_context = self._encode("<|im_start|>system\n")
        user_turn = f"<|im_start|>user\n{AUDIO_START}{AUDIO}{AUDIO_END}<|im_end|>\n"
        self._after_context = self._encode(f"<|im_end|>\n{user_turn}<|im_start|>assistant\n")
        self._label = self._encode("language")
        names = NAMES | {UNDETERMINED: "None"}
        self._names = {code: self._encode(f" {name}{TEXT_MARK}") for code, name in names.items()}
        self._answers = shortest_starts(self._names)

    def _token(self, spelling: str) -> int:
        token: int | None = self._tokenizer.convert_tokens_to_ids(spelling)
        if token is None:
            raise CheckpointError(f"its tokenizer lacks {spelling}")
        return token

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def plain(self, text: str) -> list[int]:
        tokens = self._encode(text.strip())
        if max(tokens, default=0) < self._first_marker:
            return tokens
        # Every marker starts with "<", so the text is cut after that character.
        return [token for piece in re.split("(?<=<)", text.strip()) for token in self._encode(piece)]

    def language_question(self, earlier: Sequence[int]) -> LanguageQuestion:
        rules = functools.partial(OneOfAnswers, self._answers, self._vocabulary)
        return LanguageQuestion(self._up_to_name(earlier), rules, self._answers)

    def prompt(self, language: str, translate: bool, earlier: Sequence[int]) -> list[int]:
        return self._up_to_name(earlier) + self._names[language]

    def _up_to_name(self, context: Sequence[int]) -> list[int]:
        return [*self._before_context, *context, *self._after_context, *self._label]

    def rules(self) -> None:
        return None

    def phrases(self, answer: Sequence[int]) -> list[Phrase]:
        text: list[int] = []
        for token in answer:
            if token == self.opening:
                text = self._without_opening(text)
            elif token < self._first_marker:
                text.append(token)
        return [Phrase(0, None, text)] if text else []

    def _without_opening(self, text: list[int]) -> list[int]:
        """The model may open its answer once more. `text` is what came before the mark."""
        for label in (self._encode(" language"), self._label):
            for name in self._names.values():
                opening = label + name[:-1]
                if text[-len(opening) :] == opening:
                    return text[: -len(opening)]
        return text
