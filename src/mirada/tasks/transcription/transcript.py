"""Joins the windows' segments, and adds up what they cost."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterable

from mirada.core.outputs import RequestOutput
from mirada.core.timings import Timings, rounded
from mirada.tasks.transcription.records import Segment, Transcription, Word
from mirada.tasks.transcription.words import UNSPACED

_BEFORE_DECODING = ("preprocessor_total_time", "queue_time", "encoder_forward_time", "prefill_time")


class Transcript:
    def __init__(self) -> None:
        self.timings = Timings()
        """Those of reading the recording. Each request has its own."""
        self._began = time.perf_counter()
        self.duration = 0.0
        self.warnings: list[str] = []
        self._segments: list[Segment] = []
        self._text = ""
        self._request_timings: Counter[str] = Counter()
        self._first_queue_time: float | None = None
        self._prompt_tokens = 0
        self._output_tokens = 0

    def count(self, output: RequestOutput) -> None:
        """Adds what one request cost."""
        self._prompt_tokens += len(output.prompt_token_ids)
        self._output_tokens += len(output.outputs[0].token_ids)
        self._request_timings.update(output.timings)
        if self._first_queue_time is None:
            self._first_queue_time = output.timings["queue_time"]

    def extend(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            text = segment.text.rstrip()
            if needs_space(self._text[-1:], text[0]):
                text = " " + text
            # No segment may begin before the last one has ended.
            start = max(segment.start, self._segments[-1].end if self._segments else 0)
            words = segment.words and _fitted(segment.words, text, start)
            end = words[-1].end if words else max(start, segment.end)
            self._segments.append(dataclasses.replace(segment, text=text, start=start, end=end, words=words))
            self._text += text

    def so_far(self, language: str | None, progress: float, finished: bool = False) -> Transcription:
        return Transcription(
            text=self._text.lstrip(),
            language=language,
            duration=self.duration,
            segments=list(self._segments),
            warnings=list(self.warnings),
            progress=progress,
            finished=finished,
            num_prompt_tokens=self._prompt_tokens,
            num_output_tokens=self._output_tokens,
            timings=rounded(self._report()) if finished else {},
        )

    def _report(self) -> dict[str, float]:
        """Windows overlap in time, so only the first one's wait counts, and decoding is what the rest leaves over."""
        report = {stage: own + self._request_timings[stage] for stage, own in self.timings.report().items()}
        report["queue_time"] = self._first_queue_time or 0.0
        elapsed = time.perf_counter() - self._began
        return report | {"decode_time": max(0.0, elapsed - sum(report[stage] for stage in _BEFORE_DECODING))}


def _fitted(words: list[Word], text: str, earliest: float) -> list[Word]:
    """With the spaces that their segment's text has at its ends, and with times that never go back."""
    texts = [word.word for word in words]
    texts[0] = text[: len(text) - len(text.lstrip())] + texts[0].lstrip()
    texts[-1] = texts[-1].rstrip()
    fitted = []
    for word, own_text in zip(words, texts, strict=True):
        start = max(word.start, earliest)
        earliest = max(word.end, start)
        fitted.append(Word(start, earliest, own_text, word.probability))
    return fitted


def needs_space(before: str, after: str) -> bool:
    """Whether a space belongs between these two characters, where two segments meet."""
    return not (after.isspace() or after in ",.!?;:" or UNSPACED.search(before + after))
