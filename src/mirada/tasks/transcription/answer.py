"""What the model wrote for one window, and whether to believe it."""

import math
import statistics
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mirada.core.outputs import CompletionOutput, Logprob, RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.core.structured import RepetitionDetectionParams
from mirada.families.speech import Phrase, Speech
from mirada.output.repetition import RepetitionDetector
from mirada.tasks.transcription.stretch import Stretch

# These are bounds on the probability that the model gives to there being no speech.
NO_SPEECH = 0.6
MAYBE_NO_SPEECH = 0.3
# These are bounds on the mean logprob of an answer's tokens.
UNSURE = -1.0
GUESSING = -2.0
HESITANT = -0.7
REPETITIVE = 2.4
"""A text that compresses better than this is suspect, although a sentence that is truly said three times does too."""
LOOP = RepetitionDetectionParams(max_pattern_size=64, min_pattern_size=4, min_count=4)

LanguageProbabilities = dict[str, float]
"""Those of the likeliest languages, by their codes."""


@dataclass(frozen=True)
class WindowAnswer:
    phrases: list[Phrase]
    ended: bool
    """Whether it ended by itself, and not at a limit."""
    unfinished: bool
    """Whether it began one more phrase, which is left to the next pass."""
    loops: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    languages: LanguageProbabilities
    """What the model heard, whichever language the prompt named."""
    output: CompletionOutput | None = None

    @property
    def failed(self) -> bool:
        """Whether it loops, or is empty although the model heard speech."""
        return self.loops or (not self.phrases and self.ended and self.no_speech_prob <= MAYBE_NO_SPEECH)

    @property
    def text_logprobs(self) -> list[float]:
        """Those of the phrases' tokens."""
        if not (self.output and self.output.logprobs):
            return []
        text = {token for phrase in self.phrases for token in phrase.tokens}
        chosen = zip(self.output.token_ids, self.output.logprobs, strict=True)
        return [scores[token].logprob for token, scores in chosen if token in text]

    def is_invented(self, suspected: bool) -> bool:
        """A model rates noise about as likely speech as not, so the weaker its verdict, the more else must agree."""
        least = UNSURE if suspected or self.no_speech_prob > NO_SPEECH else GUESSING
        doubtful = self.avg_logprob < least or self.loops or self.compression_ratio > REPETITIVE
        return doubtful and self.no_speech_prob > MAYBE_NO_SPEECH


def doubted_by_both(sound: Stretch, logprobs: Sequence[float]) -> bool:
    """Whether neither the detector is sure of the sound, nor the model of the text that it wrote for it.

    This needs no probability of there being no speech, which some models, such as large-v3-turbo, never give.
    """
    return bool(logprobs) and statistics.fmean(logprobs) < HESITANT and sound.is_doubtful()


def with_measurements(speech: Speech, prompt: list[int], params: SamplingParams) -> SamplingParams:
    """Asks for the logprobs that `read_answer` needs: those after `opening`, which may be the prompt's last token."""
    if prompt[-1] == speech.opening:
        return params.clone(repetition_detection=LOOP, logprobs=MAX_LOGPROBS)
    return params.clone(repetition_detection=LOOP, logprobs=0, prompt_logprobs=MAX_LOGPROBS)


def read_answer(
    speech: Speech, decode: Callable[[Sequence[int]], str], output: RequestOutput, temperature: float
) -> WindowAnswer:
    [answer] = output.outputs
    ended = answer.finish_reason == "stop"
    phrases = speech.phrases(answer.token_ids)
    tokens = [token for phrase in phrases for token in phrase.tokens]
    text = decode(tokens).encode()
    compression_ratio = len(text) / len(zlib.compress(text))
    repeats = any(map(RepetitionDetector(LOOP).loops_with, tokens))

    unfinished = len(phrases) > 1 and phrases[-1].end is None and not (ended and phrases[-1].tokens)
    if unfinished:
        phrases = phrases[:-1]
    after_opening = _logprobs_after(speech.opening, output)
    no_speech = after_opening.get(speech.no_speech)
    return WindowAnswer(
        phrases=[phrase for phrase in phrases if phrase.tokens],
        ended=ended,
        unfinished=unfinished,
        loops=repeats or (compression_ratio > REPETITIVE and not ended),
        temperature=temperature,
        avg_logprob=(answer.cumulative_logprob or 0) / len(answer.token_ids),
        compression_ratio=compression_ratio,
        no_speech_prob=math.exp(no_speech.logprob) if no_speech else 0.0,
        languages=read_languages(speech, after_opening),
        output=answer,
    )


def _logprobs_after(token: int, output: RequestOutput) -> Mapping[int, Logprob]:
    """Those at the position that follows a token of the prompt."""
    prompt = output.prompt_token_ids
    of_prompt = output.prompt_logprobs or [None] * len(prompt)
    positions = [*of_prompt, *(output.outputs[0].logprobs or ())]
    return positions[prompt.index(token) + 1] or {}


def read_languages(speech: Speech, scores: Mapping[int, Logprob]) -> LanguageProbabilities:
    """From the logprobs of the token that follows `opening`."""
    codes = speech.language_tokens
    return {codes[token]: math.exp(score.logprob) for token, score in scores.items() if token in codes}
