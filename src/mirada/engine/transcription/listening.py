"""From one window to its segments: the language, silence, answers that loop, and answers that stop early."""

import asyncio
import math
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from mirada.core.media import Samples
from mirada.core.outputs import Logprobs, RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.core.structured import RepetitionDetectionParams
from mirada.engine.repetition import Repetition
from mirada.engine.transcription.records import Segment
from mirada.engine.transcription.stretch import Stretch
from mirada.families.speech import Phrase, Speech
from mirada.scheduler.sequence import Constraint

# These three are the thresholds of OpenAI's API.
NO_SPEECH, UNSURE, REPETITIVE = 0.6, -1.0, 2.4
LOOP = RepetitionDetectionParams(max_pattern_size=64, min_pattern_size=4, min_count=4)
TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
SHORTEST_TO_HALVE = 8.0  # seconds, as are the rest
LEFT_OVER = 0.5  # of sound after an answer's last time, from which on it is heard again
TIME_ERROR = 0.5

Ask = Callable[[Samples, list[int], SamplingParams, Constraint | None], Awaitable[RequestOutput]]


@dataclass(frozen=True)
class _Answer:
    phrases: list[Phrase]
    ended: bool
    loops: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Listener:
    """For all the windows of one recording."""

    speech: Speech
    ask: Ask
    decode: Callable[[Sequence[int]], str]
    params: SamplingParams
    language: str | None
    translate: bool
    earlier: list[int]
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self._detecting, self._settled = asyncio.Lock(), self.language is not None

    async def segments(self, window: Stretch) -> list[Segment]:
        """Windows must be begun in order, so that the first with speech sets the language."""
        async with self._detecting:
            language = self.language if self.language and self._settled else await self._detect(window)
        segments = await self._hear(window, self.speech.prompt(language, self.translate, self.earlier))
        if segments and not self.language:
            self.language = language
        return segments

    async def _detect(self, window: Stretch) -> str:
        languages = self.speech.language_tokens
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=MAX_LOGPROBS, allowed_token_ids=list(languages))
        [answer] = (await self.ask(window.samples, [self.speech.opening], params, None)).outputs
        language = languages[answer.token_ids[0]]
        if self._no_speech((answer.logprobs or [])[0]) <= NO_SPEECH and not window.is_steady():
            self.language, self._settled = language, True
        return language

    async def _hear(self, window: Stretch, prompt: list[int]) -> list[Segment]:
        answer = await self._answer(window, prompt, self.params)
        if answer.no_speech_prob > NO_SPEECH and (answer.avg_logprob < UNSURE or window.is_steady()):
            return []
        if answer.loops and window.seconds > SHORTEST_TO_HALVE:
            # Less context ends most loops, and unlike a higher temperature it does no harm to true repetition.
            middle = window.pause_between(window.seconds / 4, window.seconds * 3 / 4, window.seconds / 2)
            halves = (window.part(0, middle).trimmed(), window.part(middle).trimmed())
            return [segment for half in halves if half for segment in await self._hear(half, prompt)]
        if answer.loops:
            answer = await self._warmer(window, prompt) or answer
        phrases = [phrase for phrase in answer.phrases if phrase.start < window.seconds]
        if not answer.ended and len(phrases) > 1 and phrases[-1].end is None:
            del phrases[-1]
        segments = [self._segment(window, phrase, answer) for phrase in phrases]
        if answer.loops or not (answer.ended or (phrases and phrases[-1].end)):
            fault = "repeats itself" if answer.loops else "was cut at the token limit"
            self.warn("the text from {:.1f} s to {:.1f} s {}, and may lack words".format(*window.times, fault))
        elif phrases and phrases[-1].end and (rest := _rest(window, phrases[-1].end)):
            segments += await self._hear(rest, prompt)
        return [segment for segment in segments if segment.text.strip()]

    async def _warmer(self, window: Stretch, prompt: list[int]) -> _Answer | None:
        for temperature in TEMPERATURES:
            if temperature > self.params.temperature:
                params = self.params.clone(temperature=temperature, seed=self.params.seed or 0)
                if not (answer := await self._answer(window, prompt, params)).loops:
                    return answer
        return None

    async def _answer(self, window: Stretch, prompt: list[int], params: SamplingParams) -> _Answer:
        verdict = prompt.index(self.speech.opening) + 1  # where the model says whether it hears speech
        wanted = {"prompt_logprobs": MAX_LOGPROBS, "logprobs": 0} if prompt[verdict:] else {"logprobs": MAX_LOGPROBS}
        params = params.clone(repetition_detection=LOOP, **wanted)
        output = await self.ask(window.samples, prompt, params, self.speech.rules())
        [answer] = output.outputs
        scores = [*(output.prompt_logprobs or [None] * len(prompt)), *(answer.logprobs or ())]
        phrases = self.speech.phrases(answer.token_ids)
        tokens = [token for phrase in phrases for token in phrase.tokens]
        text, ended = self.decode(tokens).encode(), answer.finish_reason == "stop"
        ratio = len(text) / len(zlib.compress(text))
        loops = any(map(Repetition(LOOP).loops_with, tokens)) or (ratio > REPETITIVE and not ended)
        mean = (answer.cumulative_logprob or 0) / len(answer.token_ids)
        return _Answer(phrases, ended, loops, params.temperature, mean, ratio, self._no_speech(scores[verdict]))

    def _no_speech(self, likeliest: Logprobs | None) -> float:
        entry = (likeliest or {}).get(self.speech.no_speech)
        return math.exp(entry.logprob) if entry else 0.0

    def _segment(self, window: Stretch, phrase: Phrase, answer: _Answer) -> Segment:
        span = window.part(phrase.start, window.seconds if phrase.end is None else phrase.end)
        start, end = (round(time, 3) for time in (span.trimmed() or span).times)
        measures = answer.temperature, answer.avg_logprob, answer.compression_ratio, answer.no_speech_prob
        return Segment(start, end, self.decode(phrase.tokens), phrase.tokens, window.times[0], *measures)


def _rest(window: Stretch, end: float) -> Stretch | None:
    """The sound after an answer's last time. That time is not exact, so it starts at the pause next to it."""
    if window.part(end).sounding_seconds() < LEFT_OVER:
        return None
    return window.part(window.pause_between(max(end / 2, end - TIME_ERROR), end + TIME_ERROR, end)).trimmed()
