"""From one window to its segments: the language, silence, answers that loop, and answers that stop early."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from mirada.core.media import Samples
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.transcription.answer import Answer, measured, read_answer
from mirada.engine.transcription.records import Segment
from mirada.engine.transcription.stretch import Stretch
from mirada.families.speech import Phrase, Speech
from mirada.scheduler.sequence import Constraint

MOST_PASSES = 8
SURE_OF_LANGUAGE = 0.5  # a probability, which no speech competes for too
TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
SHORTEST_TO_HALVE = 8.0  # seconds, as are the rest
LEFT_OVER, LEFT_UNFINISHED = 0.8, 0.2  # so much sound after an answer's last time is heard again
TIME_ERROR, LONGEST_ECHO = 0.5, 3.0

Ask = Callable[[Samples, list[int], SamplingParams, Constraint | None], Awaitable[RequestOutput]]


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
        """Windows must be begun in order, so that the first with a clear language sets it for the rest."""
        if window.is_steady():
            return []
        async with self._detecting:
            language = self.language if self.language and self._settled else await self._detect(window)
        segments = await self._hear(window, self.speech.prompt(language, self.translate, self.earlier))
        if segments and not self.language:
            self.language = language
        return segments

    async def _detect(self, window: Stretch) -> str:
        languages = self.speech.language_tokens
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=0, allowed_token_ids=list(languages))
        [answer] = (await self.ask(window.samples, [self.speech.opening], params, None)).outputs
        language = languages[answer.token_ids[0]]
        if math.exp(answer.cumulative_logprob or 0) > SURE_OF_LANGUAGE:
            self.language, self._settled = language, True
        return language

    async def _hear(self, window: Stretch, prompt: list[int], passes: int = 0) -> list[Segment]:
        """`passes` counts the answers that stopped before this part of their window."""
        answer = await self._answer(window, prompt, self.params)
        if answer.is_invented(suspected=passes > 0):
            return []
        if answer.failed and window.seconds > SHORTEST_TO_HALVE:
            # Less context ends most loops, and unlike a higher temperature it does no harm to true repetition.
            middle = window.pause_between(window.seconds / 4, window.seconds * 3 / 4, window.seconds / 2)
            halves = (window.part(0, middle).trimmed(), window.part(middle).trimmed())
            return [segment for half in halves if half for segment in await self._hear(half, prompt, passes)]
        if answer.failed:
            answer = await self._warmer(window, prompt) or answer
        phrases = [phrase for phrase in answer.phrases if phrase.start < window.seconds]
        segments = [self._segment(window, phrase, answer) for phrase in phrases]
        end = phrases[-1].end if phrases else None
        if answer.failed:
            self._doubt(window, "the model repeated itself" if answer.loops else "the model wrote nothing")
        elif not (answer.ended or end):
            self._doubt(window, "the answer reached its token limit")
        elif end and window.part(end).sounding_seconds() >= (LEFT_UNFINISHED if answer.unfinished else LEFT_OVER):
            kept, time = _seam(window, [phrase.end for phrase in phrases if phrase.end])
            rest = window.part(time).trimmed()
            if passes + 1 == MOST_PASSES:
                self._doubt(window.part(end), f"the model stopped early {MOST_PASSES} times")
            elif rest and not rest.is_steady() and (more := await self._hear(rest, prompt, passes + 1)):
                # A last time that is too early leaves the sound of words that are already written.
                is_echo = rest.seconds < LONGEST_ECHO and _bare(segments).endswith(_bare(more))
                segments = segments if is_echo and not answer.unfinished else segments[:kept] + more
        return [segment for segment in segments if _bare([segment])]

    def _doubt(self, window: Stretch, cause: str) -> None:
        start, end = window.times
        self.warn(f"words may be missing between {start:.1f} s and {end:.1f} s: {cause}")

    async def _warmer(self, window: Stretch, prompt: list[int]) -> Answer | None:
        for temperature in TEMPERATURES:
            if temperature > self.params.temperature:
                params = self.params.clone(temperature=temperature, seed=self.params.seed or 0)
                if not (answer := await self._answer(window, prompt, params)).failed:
                    return answer
        return None

    async def _answer(self, window: Stretch, prompt: list[int], params: SamplingParams) -> Answer:
        output = await self.ask(window.samples, prompt, measured(self.speech, prompt, params), self.speech.rules())
        return read_answer(self.speech, self.decode, output, params.temperature)

    def _segment(self, window: Stretch, phrase: Phrase, answer: Answer) -> Segment:
        span = window.part(phrase.start, window.seconds if phrase.end is None else phrase.end)
        start, end = (round(time, 3) for time in (span.trimmed() or span).times)
        measures = answer.temperature, answer.avg_logprob, answer.compression_ratio, answer.no_speech_prob
        return Segment(start, end, self.decode(phrase.tokens), phrase.tokens, window.times[0], *measures)


def _bare(segments: Sequence[Segment]) -> str:
    return "".join(filter(str.isalnum, "".join(segment.text for segment in segments))).casefold()


def _seam(window: Stretch, ends: Sequence[float]) -> tuple[int, float]:
    """How many phrases to keep, and where to go on. Only a time at a pause surely parts the words that it claims to."""
    times = [window.pause_between(max(end / 2, end - TIME_ERROR), end + TIME_ERROR, end) for end in ends]
    seams = list(enumerate(times, 1))
    return next((seam for seam in reversed(seams) if window.is_pause(seam[1])), seams[-1])
