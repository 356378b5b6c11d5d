"""Whisper's prompts and answers. Older fine-tunes lack most of generation_config.json, so the tokenizer stands in."""

import re
from collections.abc import Sequence

import numpy as np

from mirada.checkpoint.files import Checkpoint
from mirada.families.speech import Phrase, Speech, Spelling
from mirada.families.whisper.languages import ALIASES, NAMES
from mirada.families.whisper.rules import TimestampRules

TIMES_PER_SECOND = 50
MULTILINGUAL_VOCABULARY = 51865


class WhisperSpeech(Speech):
    def __init__(self, checkpoint: Checkpoint, tokenizer: Spelling, vocabulary: int) -> None:
        self._tokenizer, config = tokenizer, checkpoint.json("generation_config.json")

        def token(name: str, key: str, section: str | None = None) -> int:
            source = config.section(section) if section else config
            found = source.count(key, tokenizer.convert_tokens_to_ids(f"<|{name}|>"))
            source.require(found < vocabulary, key, f"a token id below {vocabulary}")
            return found

        self.seconds = checkpoint.config.count("max_source_positions", 1500) / TIMES_PER_SECOND
        self.opening = token("startoftranscript", "decoder_start_token_id")
        self._earlier = token("startofprev", "prev_sot_token_id")
        untimed = token("notimestamps", "no_timestamps_token_id")
        self.no_speech, self._first_time = untimed - 1, untimed + 1
        self._end = self.opening - 1
        self._latest_start = self._first_time + int(config.number("max_initial_timestamp_index", TIMES_PER_SECOND))
        suppressed = config.integers("suppress_tokens", checkpoint.config.get("suppress_tokens", []))
        self._allowed = ~np.isin(np.arange(vocabulary), [*suppressed, untimed])

        self.translates = config.flag("is_multilingual", vocabulary >= MULTILINGUAL_VOCABULARY)
        codes = [name.strip("<|>") for name in config.section("lang_to_id").values]
        codes = codes or [code for code in NAMES if tokenizer.convert_tokens_to_ids(f"<|{code}|>") is not None]
        self._languages = {code: token(code, f"<|{code}|>", "lang_to_id") for code in codes if self.translates}
        self._tasks = {task: token(task, task, "task_to_id") for task in ("transcribe", "translate") if self.translates}
        self.language_tokens = {number: code for code, number in self._languages.items()}
        self.languages = {code: NAMES.get(code, code) for code in self._languages or ["en"]}
        self.codes = {name: code for name, code in ALIASES.items() if code in self.languages}
        self.codes |= {spelling: code for code, name in self.languages.items() for spelling in (code, name)}
        stated = str(config.get("language", "")).strip("<|>").lower()
        self.default_language = self.codes.get(stated) if self._languages else "en"

    def plain(self, text: str) -> list[int]:
        pieces = re.split(r"(?<=<)(?=\|)", " " + text.strip())
        return [token for piece in pieces for token in self._tokenizer.encode(piece, add_special_tokens=False)]

    def prompt(self, language: str, translate: bool, earlier: Sequence[int]) -> list[int]:
        task = "translate" if translate else "transcribe"
        asked = [self._languages[language], self._tasks[task]] if self._languages else []
        return [*([self._earlier, *earlier] if earlier else []), self.opening, *asked]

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
                start, text = None if text else time, []
            elif token < self._end:
                text.append(token)
        return phrases if start is None else [*phrases, Phrase(start, None, text)]
