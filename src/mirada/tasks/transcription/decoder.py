"""From one window to its segments: the language, answers that loop, and answers that stop early."""

import asyncio
import functools
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from mirada.core.media import Samples
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.families.speech import LanguageQuestion, Phrase, Speech
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.scheduler.sequence import Constraint
from mirada.tasks.transcription.answer import (
    MAYBE_NO_SPEECH,
    NO_SPEECH,
    UNSURE,
    LanguageProbabilities,
    WindowAnswer,
    doubted_by_both,
    read_answer,
    read_languages,
    with_measurements,
)
from mirada.tasks.transcription.languages import CLOSE_RIVAL, LanguageRun, LanguageSearch, has_rival, likeliest
from mirada.tasks.transcription.records import Segment
from mirada.tasks.transcription.segments import SegmentMaker
from mirada.tasks.transcription.stretch import Stretch

MOST_PASSES = 8
"""A window is given up when its answers have stopped early so many times."""
SURE_OF_LANGUAGE = 0.5
"""A language is clear above this probability, which the token for no speech competes for too."""
NOT_SPEECH = "the model took the sound for something other than speech"
RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)

# These are in seconds.
SHORTEST_TO_HALVE = 8.0
LEFT_OVER = 0.8
"""So much speech after an answer's last timestamp is decoded again."""
LEFT_UNFINISHED = 0.2
"""Less is enough if the answer had begun another phrase."""
TIME_ERROR = 0.5
"""How far off the model's timestamps may be."""
LONGEST_ECHO = 3.0
"""Only a shorter rest is suspected of holding nothing but words that are already written."""

Generate = Callable[
    [Samples, list[int], SamplingParams, Callable[[], Constraint | None] | None, bool], Awaitable[RequestOutput]
]
"""Runs the model on a window's samples, with a prompt's tokens, parameters and rules, and perhaps aligns the answer."""


@dataclass(frozen=True)
class _Attempt:
    language: str
    searches: bool
    """Whether other languages are still to be looked for."""
    suspected: bool = False
    """Whether there is already cause to think that the sound is not speech."""
    passes: int = 0
    """How many answers stopped before this part of their window."""


@dataclass
class WindowDecoder:
    """One serves all the windows of a recording."""

    speech: Speech
    generate: Generate
    compute: Callable[[Callable[[], list[list[Segment]]]], Future[list[list[Segment]]]]
    """Runs arithmetic on another thread."""
    tokenizer: Tokenizer
    params: SamplingParams
    language: str | None
    """The one that was asked for, or else the first that was clearly heard."""
    translate: bool
    word_timestamps: bool
    previous_tokens: list[int]
    """The user's prompt, which the model takes for the text before each window."""
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self._detects_language = self.language is None
        self._usual_language = self.language
        """Each window is decoded in this language first."""
        self._detection_lock = asyncio.Lock()
        self.question = self.speech.language_question(self.previous_tokens)
        self._first_heard = math.inf
        """Where the model is asked about every window: the start of the earliest that had words."""

    async def segments(self, window: Stretch) -> list[Segment]:
        """Windows must be begun in order, so that the first with a clear language makes it the usual one."""
        if self.question and self._detects_language:
            return await self._segments_in_named_language(window, self.question)
        is_first_clear = False
        async with self._detection_lock:
            language = self._usual_language
            if not language:
                probabilities = await self._detect_language(window)
                language = likeliest(probabilities)
                is_first_clear = probabilities[language] > SURE_OF_LANGUAGE
                if is_first_clear:
                    self._usual_language = language
        segments = await self._decode_window(window, _Attempt(language, self._detects_language))
        if segments and (is_first_clear or not self.language):
            self.language = segments[0].language
        return segments

    async def _segments_in_named_language(self, window: Stretch, question: LanguageQuestion) -> list[Segment]:
        language = likeliest(await self.ask_language(window, question))
        segments = await self._decode_window(window, _Attempt(language, searches=False))
        if segments and window.start < self._first_heard:
            self._first_heard = window.start
            self.language = language
        return segments

    async def ask_language(self, window: Stretch, question: LanguageQuestion) -> LanguageProbabilities:
        """The one that the model names. The question begins the window's prompt, so the caches keep its work."""
        params = SamplingParams(temperature=0, max_tokens=max(map(len, question.codes)), logprobs=0)
        output = await self.generate(window.samples, question.prompt, params, question.rules, False)
        [answer] = output.outputs
        return {question.codes[tuple(answer.token_ids)]: math.exp(answer.cumulative_logprob or 0)}

    async def _detect_language(self, window: Stretch) -> LanguageProbabilities:
        codes = self.speech.language_tokens
        params = SamplingParams(temperature=0, max_tokens=1, logprobs=MAX_LOGPROBS, allowed_token_ids=list(codes))
        output = await self.generate(window.samples, [self.speech.opening], params, None, False)
        [answer] = output.outputs
        [logprobs] = answer.logprobs or [{}]
        chosen = {codes[answer.token_ids[0]]: math.exp(answer.cumulative_logprob or 0)}
        return chosen | read_languages(self.speech, logprobs)

    async def _decode_window(self, window: Stretch, attempt: _Attempt) -> list[Segment]:
        """Runs the model, and tries each remedy that its answer calls for."""
        language = attempt.language
        answer = await self._answer(window, language)
        may_be_speech = answer.no_speech_prob <= NO_SPEECH
        is_invented = answer.is_invented(attempt.suspected) or doubted_by_both(window, answer.text_logprobs)
        attempt = replace(attempt, suspected=attempt.suspected or is_invented)

        if attempt.searches and may_be_speech and has_rival(language, answer.languages):
            attempt = replace(attempt, searches=False)
            search = LanguageSearch(self._detect_language, self._answer)
            runs = await search.runs(window, language, answer.languages)
            if runs != [LanguageRun(window, language)]:
                return await self._decode_runs(runs, attempt)
        if (answer.failed or is_invented) and may_be_speech and window.seconds > SHORTEST_TO_HALVE:
            # Less context ends most loops, and unlike a higher temperature it does no harm to true repetition.
            middle = window.pause_between(window.seconds / 4, window.seconds * 3 / 4, window.seconds / 2)
            halves = [LanguageRun(half, language) for half in window.cut_at(middle)]
            return await self._decode_runs(halves, attempt)
        if is_invented or (not answer.phrases and answer.no_speech_prob > MAYBE_NO_SPEECH):
            self._warn_about(window, NOT_SPEECH)
            return []
        if answer.failed:
            answer = await self._answer_at_higher_temperatures(window, language) or answer
        if answer.avg_logprob < UNSURE and has_rival(language, answer.languages, CLOSE_RIVAL):
            self._warn_about(window, f"the language may not be {language}", fault="wrong")
        return await self._segments_to_the_end(window, answer, attempt)

    async def _decode_runs(self, runs: Sequence[LanguageRun], attempt: _Attempt) -> list[Segment]:
        segments = []
        for run in runs:
            segments += await self._decode_window(run.stretch, replace(attempt, language=run.language))
        return segments

    async def _segments_to_the_end(self, window: Stretch, answer: WindowAnswer, attempt: _Attempt) -> list[Segment]:
        """The answer's segments, and those of any sound that it stopped before."""
        phrases = [phrase for phrase in answer.phrases if phrase.start < window.seconds]
        by_phrase = await self._segments_of(phrases, window, answer, attempt.language)
        segments = list(itertools.chain(*by_phrase))
        end = phrases[-1].end if phrases else None
        least_rest = LEFT_UNFINISHED if answer.unfinished else LEFT_OVER
        if answer.failed:
            self._warn_about(window, "the model repeated itself" if answer.loops else "the model wrote nothing")
        elif not (answer.ended or end):
            self._warn_about(window, "the answer reached its token limit")
        elif end and window.part(end).speech_seconds() >= least_rest:
            if attempt.passes + 1 == MOST_PASSES:
                self._warn_about(window.part(end), f"the model stopped early {MOST_PASSES} times")
            else:
                ends = [phrase.end for phrase in phrases if phrase.end]
                segments = await self._with_rest(window, by_phrase, ends, answer, attempt)
        return [segment for segment in segments if _letters([segment])]

    async def _with_rest(
        self,
        window: Stretch,
        by_phrase: list[list[Segment]],
        ends: Sequence[float],
        answer: WindowAnswer,
        attempt: _Attempt,
    ) -> list[Segment]:
        """Goes on from an answer that stopped early. `ends` are the times at which its phrases end."""
        segments = list(itertools.chain(*by_phrase))
        kept, resume_time = _resume_point(window, ends)
        rest = window.part(resume_time).trimmed()
        # The model has passed over this sound once. Given it alone, it would write something for whatever it is.
        if not rest or (rest.is_false_alarm() and not answer.unfinished):
            return segments
        again = replace(attempt, searches=self._detects_language, suspected=True, passes=attempt.passes + 1)
        more = await self._decode_window(rest, again)
        if not more:
            return segments
        # A last timestamp that is too early leaves the sound of words that are already written.
        is_echo = rest.seconds < LONGEST_ECHO and _letters(segments).endswith(_letters(more))
        if is_echo and not answer.unfinished:
            return segments
        return [*itertools.chain(*by_phrase[:kept]), *more]

    def _warn_about(self, window: Stretch, cause: str, fault: str = "missing") -> None:
        start, end = window.times
        self.warn(f"words may be {fault} between {start:.1f} s and {end:.1f} s: {cause}")

    async def _answer_at_higher_temperatures(self, window: Stretch, language: str) -> WindowAnswer | None:
        """The first that does not fail, if any."""
        for temperature in RETRY_TEMPERATURES:
            if temperature > self.params.temperature:
                params = self.params.clone(temperature=temperature, seed=self.params.seed or 0)
                answer = await self._answer(window, language, params)
                if not answer.failed:
                    return answer
        return None

    async def _answer(self, window: Stretch, language: str, params: SamplingParams | None = None) -> WindowAnswer:
        prompt = self.speech.prompt(language, self.translate, self.previous_tokens)
        params = with_measurements(self.speech, prompt, params or self.params)
        output = await self.generate(window.samples, prompt, params, self.speech.rules, self._aligns(window))
        return read_answer(self.speech, self.tokenizer.decode, output, params.temperature)

    def _aligns(self, window: Stretch) -> bool:
        """Whisper's timestamps are too rough to say on which side of a join a phrase begins."""
        return self.word_timestamps or len(window.pieces()) > 1

    async def _segments_of(
        self, phrases: Sequence[Phrase], window: Stretch, answer: WindowAnswer, language: str
    ) -> list[list[Segment]]:
        """Those of each phrase."""
        maker = SegmentMaker(self.tokenizer, window, answer, language)
        if not (phrases and self._aligns(window)):
            return maker.by_timestamps(phrases)
        work = functools.partial(maker.by_words, phrases, self.speech, self.word_timestamps)
        segments = await asyncio.wrap_future(self.compute(work))
        for piece in maker.left_out:
            self._warn_about(piece, NOT_SPEECH)
        return segments


def _letters(segments: Sequence[Segment]) -> str:
    """Their text without case, spaces and punctuation."""
    text = "".join(segment.text for segment in segments)
    return "".join(filter(str.isalnum, text)).casefold()


def _resume_point(window: Stretch, ends: Sequence[float]) -> tuple[int, float]:
    """How many phrases to keep, and the time at which to go on.

    Only a timestamp at a pause surely parts the words that it claims to, so the last such one is preferred.
    """
    times = [window.pause_between(max(end / 2, end - TIME_ERROR), end + TIME_ERROR, end) for end in ends]
    for kept in range(len(times), 0, -1):
        if window.is_pause(times[kept - 1]):
            return kept, times[kept - 1]
    return len(times), times[-1]
