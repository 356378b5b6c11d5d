"""From one window to its segments: the language, silence, answers that loop, and answers that stop early."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from mirada.core.media import Samples
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.engine.transcription.answer import (
    MAYBE_NO_SPEECH,
    NO_SPEECH,
    UNSURE,
    Answer,
    measured,
    read_answer,
    read_languages,
)
from mirada.engine.transcription.languages import CLOSE_RIVAL, LanguageSearch, Odds, Run, has_rival, likeliest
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


@dataclass(frozen=True)
class _Attempt:
    language: str
    searches: bool
    """Whether other languages are still to be looked for."""
    suspected: bool = False
    """Whether there is already cause to think that the sound is not speech."""
    passes: int = 0
    """The answers that stopped before this part of their window."""


@dataclass
class Listener:
    """For all the windows of one recording."""

    speech: Speech
    ask: Ask
    decode: Callable[[Sequence[int]], str]
    params: SamplingParams
    language: str | None
    """The one that was asked for, or else the first that was clearly heard."""
    translate: bool
    earlier: list[int]
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self._detects = self.language is None
        self._usual = self.language
        """Each window is heard in this language first."""
        self._detecting = asyncio.Lock()

    async def segments(self, window: Stretch) -> list[Segment]:
        """Windows must be begun in order, so that the first with a clear language makes it the usual one."""
        if window.is_steady():
            return []
        is_first_clear = False
        async with self._detecting:
            if not (language := self._usual):
                odds = await self._detect(window)
                language = likeliest(odds)
                if is_first_clear := odds[language] > SURE_OF_LANGUAGE:
                    self._usual = language
        segments = await self._hear(window, _Attempt(language, self._detects))
        if segments and (is_first_clear or not self.language):
            self.language = segments[0].language
        return segments

    async def _detect(self, window: Stretch) -> Odds:
        languages = self.speech.language_tokens
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=MAX_LOGPROBS, allowed_token_ids=list(languages))
        [answer] = (await self.ask(window.samples, [self.speech.opening], params, None)).outputs
        [scores] = answer.logprobs or [{}]
        chosen = {languages[answer.token_ids[0]]: math.exp(answer.cumulative_logprob or 0)}
        return chosen | read_languages(self.speech, scores)

    async def _hear(self, window: Stretch, attempt: _Attempt) -> list[Segment]:
        language = attempt.language
        answer = await self._answer(window, language)
        may_be_speech = answer.no_speech_prob <= NO_SPEECH
        is_invented = answer.is_invented(attempt.suspected)
        attempt = replace(attempt, suspected=attempt.suspected or is_invented)
        if attempt.searches and may_be_speech and has_rival(language, answer.languages):
            attempt = replace(attempt, searches=False)
            runs = await LanguageSearch(self._detect, self._answer).runs(window, language, answer.languages)
            if runs != [Run(window, language)]:
                heard = [await self._hear(run.stretch, replace(attempt, language=run.language)) for run in runs]
                return [segment for segments in heard for segment in segments]
        if (answer.failed or is_invented) and may_be_speech and window.seconds > SHORTEST_TO_HALVE:
            # Less context ends most loops, and unlike a higher temperature it does no harm to true repetition.
            middle = window.pause_between(window.seconds / 4, window.seconds * 3 / 4, window.seconds / 2)
            halves = [half for half in window.cut_at(middle) if not half.is_steady()]
            return [segment for half in halves for segment in await self._hear(half, attempt)]
        if is_invented or (not answer.phrases and answer.no_speech_prob > MAYBE_NO_SPEECH):
            self._doubt(window, "the model took the sound for something other than speech")
            return []
        if answer.failed:
            answer = await self._warmer(window, language) or answer
        if answer.avg_logprob < UNSURE and has_rival(language, answer.languages, CLOSE_RIVAL):
            self._doubt(window, f"the language may not be {language}", "wrong")
        return await self._written(window, answer, attempt)

    async def _written(self, window: Stretch, answer: Answer, attempt: _Attempt) -> list[Segment]:
        """The answer's segments, and those of any sound that it stopped before."""
        phrases = [phrase for phrase in answer.phrases if phrase.start < window.seconds]
        segments = [self._segment(window, phrase, answer, attempt.language) for phrase in phrases]
        end = phrases[-1].end if phrases else None
        if answer.failed:
            self._doubt(window, "the model repeated itself" if answer.loops else "the model wrote nothing")
        elif not (answer.ended or end):
            self._doubt(window, "the answer reached its token limit")
        elif end and window.part(end).sounding_seconds() >= (LEFT_UNFINISHED if answer.unfinished else LEFT_OVER):
            kept, time = _seam(window, [phrase.end for phrase in phrases if phrase.end])
            rest = window.part(time).trimmed()
            again = replace(attempt, searches=self._detects, suspected=True, passes=attempt.passes + 1)
            if again.passes == MOST_PASSES:
                self._doubt(window.part(end), f"the model stopped early {MOST_PASSES} times")
            elif rest and not rest.is_steady() and (more := await self._hear(rest, again)):
                # A last time that is too early leaves the sound of words that are already written.
                is_echo = rest.seconds < LONGEST_ECHO and _bare(segments).endswith(_bare(more))
                segments = segments if is_echo and not answer.unfinished else segments[:kept] + more
        return [segment for segment in segments if _bare([segment])]

    def _doubt(self, window: Stretch, cause: str, fault: str = "missing") -> None:
        start, end = window.times
        self.warn(f"words may be {fault} between {start:.1f} s and {end:.1f} s: {cause}")

    async def _warmer(self, window: Stretch, language: str) -> Answer | None:
        for temperature in TEMPERATURES:
            if temperature > self.params.temperature:
                params = self.params.clone(temperature=temperature, seed=self.params.seed or 0)
                if not (answer := await self._answer(window, language, params)).failed:
                    return answer
        return None

    async def _answer(self, window: Stretch, language: str, params: SamplingParams | None = None) -> Answer:
        params = params or self.params
        prompt = self.speech.prompt(language, self.translate, self.earlier)
        output = await self.ask(window.samples, prompt, measured(self.speech, prompt, params), self.speech.rules())
        return read_answer(self.speech, self.decode, output, params.temperature)

    def _segment(self, window: Stretch, phrase: Phrase, answer: Answer, language: str) -> Segment:
        span = window.part(phrase.start, window.seconds if phrase.end is None else phrase.end)
        start, end = (round(time, 3) for time in (span.trimmed() or span).times)
        measures = answer.temperature, answer.avg_logprob, answer.compression_ratio, answer.no_speech_prob
        return Segment(start, end, self.decode(phrase.tokens), phrase.tokens, window.times[0], *measures, language)


def _bare(segments: Sequence[Segment]) -> str:
    return "".join(filter(str.isalnum, "".join(segment.text for segment in segments))).casefold()


def _seam(window: Stretch, ends: Sequence[float]) -> tuple[int, float]:
    """How many phrases to keep, and where to go on. Only a time at a pause surely parts the words that it claims to."""
    times = [window.pause_between(max(end / 2, end - TIME_ERROR), end + TIME_ERROR, end) for end in ends]
    seams = list(enumerate(times, 1))
    return next((seam for seam in reversed(seams) if window.is_pause(seam[1])), seams[-1])
