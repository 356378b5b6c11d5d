"""Whisper's prompts and answers. Older fine-tunes lack most of generation_config.json, so the tokenizer stands in."""

import re
from collections.abc import Sequence

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.families.speech import Phrase, Speech, Spelling
from mirada.families.whisper.config import read_context_rows
from mirada.families.whisper.languages import ALIASES, NAMES
from mirada.families.whisper.rules import TimestampRules

TIMES_PER_SECOND = 50
MULTILINGUAL_VOCABULARY = 51865


class WhisperSpeech(Speech):
    times_words = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Spelling, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        config = checkpoint.json("generation_config.json")
        self.seconds = read_context_rows(checkpoint.config) / TIMES_PER_SECOND

        self.opening = self._read_token(config, "decoder_start_token_id", "startoftranscript")
        # Only a user's prompt needs this token, so a checkpoint can do without it.
        self._before_earlier: list[int] = []
        if "prev_sot_token_id" in config or tokenizer.convert_tokens_to_ids("<|startofprev|>") is not None:
            self._before_earlier = [self._read_token(config, "prev_sot_token_id", "startofprev")]
        self.takes_earlier_text = bool(self._before_earlier)
        untimed = self._read_token(config, "no_timestamps_token_id", "notimestamps")
        self._end = self.opening - 1
        self.no_speech = untimed - 1
        self._first_time = untimed + 1
        self._latest_start = self._first_time + int(config.number("max_initial_timestamp_index", TIMES_PER_SECOND))
        suppressed = config.integers("suppress_tokens", checkpoint.config.get("suppress_tokens", []))
        self._allowed = ~np.isin(np.arange(vocabulary), [*suppressed, untimed])

        self.translates = config.flag("is_multilingual", vocabulary >= MULTILINGUAL_VOCABULARY)
        self._language_ids: dict[str, int] = {}
        self._task_ids: dict[str, int] = {}
        if self.translates:
            self._language_ids = self._read_languages(config.section("lang_to_id"))
            tasks = config.section("task_to_id")
            self._task_ids = {task: self._read_token(tasks, task, task) for task in ("transcribe", "translate")}
        self.language_tokens = {token: code for code, token in self._language_ids.items()}
        self.languages = {code: NAMES.get(code, code) for code in self._language_ids or ["en"]}
        self.codes = {name: code for name, code in ALIASES.items() if code in self.languages}
        self.codes |= {spelling: code for code, name in self.languages.items() for spelling in (code, name)}
        stated = str(config.get("language", "")).strip("<|>").lower()
        self.default_language = self.codes.get(stated) if self._language_ids else "en"

    def _read_token(self, config: Config, key: str, name: str) -> int:
        """Without that key, it is the tokenizer's `<|name|>`."""
        token = config.count(key, self._tokenizer.convert_tokens_to_ids(f"<|{name}|>"))
        config.require(token < self._vocabulary, key, f"a token id below {self._vocabulary}")
        return token

    def _read_languages(self, listed: Config) -> dict[str, int]:
        codes = [name.strip("<|>") for name in listed.values]
        if not codes:
            codes = [code for code in NAMES if self._tokenizer.convert_tokens_to_ids(f"<|{code}|>") is not None]
        return {code: self._read_token(listed, f"<|{code}|>", code) for code in codes}

    def plain(self, text: str) -> list[int]:
        # Every special token starts with "<|", so the text is cut between those two characters.
        pieces = re.split(r"(?<=<)(?=\|)", " " + text.strip())
        return [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]

    def prompt(self, language: str, translate: bool, earlier: Sequence[int]) -> list[int]:
        tokens = [*self._before_earlier, *earlier] if earlier else []
        tokens.append(self.opening)
        if self._language_ids:
            tokens.append(self._language_ids[language])
            tokens.append(self._task_ids["translate" if translate else "transcribe"])
        return tokens

    def rules(self) -> TimestampRules:
        """`begin_suppress_tokens` adds nothing here, since an answer begins with a timestamp."""
        return TimestampRules(self._allowed, self._end, self._first_time, self._latest_start)

    def phrases(self, answer: Sequence[int]) -> list[Phrase]:
        phrases: list[Phrase] = []
        text: list[int] = []
        start: float | None = None
        for token in answer:
            if token >= self._first_time:
                time = (token - self._first_time) / TIMES_PER_SECOND
                if text:
                    phrases.append(Phrase(start or 0, time, text))
                    start = None
                    text = []
                else:
                    start = time
            elif token < self._end:
                text.append(token)
        if start is not None:
            phrases.append(Phrase(start, None, text))
        return phrases
