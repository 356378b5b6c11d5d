"""What the model wrote for one window, and whether to believe it."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mirada.core.outputs import Logprob, RequestOutput
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.core.structured import RepetitionDetectionParams
from mirada.engine.repetition import Repetition
from mirada.families.speech import Phrase, Speech

NO_SPEECH, MAYBE_NO_SPEECH = 0.6, 0.3  # probabilities
UNSURE, GUESSING = -1.0, -2.0  # mean logprobs
REPETITIVE = 2.4  # a compression ratio, which a sentence that is truly said three times reaches too
LOOP = RepetitionDetectionParams(max_pattern_size=64, min_pattern_size=4, min_count=4)


@dataclass(frozen=True)
class Answer:
    phrases: list[Phrase]
    ended: bool
    """By itself, and not at a limit."""
    unfinished: bool
    """Whether it began one more phrase, which is left to the next pass."""
    loops: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    languages: dict[str, float]
    """The probabilities of the likeliest ones, whichever the prompt named."""

    @property
    def failed(self) -> bool:
        return self.loops or (not self.phrases and self.ended and self.no_speech_prob <= MAYBE_NO_SPEECH)

    def is_invented(self, suspected: bool) -> bool:
        """A model rates noise about as likely speech as not, so the weaker its verdict, the more else must agree."""
        least = UNSURE if suspected or self.no_speech_prob > NO_SPEECH else GUESSING
        doubtful = self.avg_logprob < least or self.loops or self.compression_ratio > REPETITIVE
        return doubtful and self.no_speech_prob > MAYBE_NO_SPEECH


def measured(speech: Speech, prompt: list[int], params: SamplingParams) -> SamplingParams:
    """With the logprobs that `read_answer` needs. The word on speech follows `opening`, which may end the prompt."""
    if prompt[-1] == speech.opening:
        return params.clone(repetition_detection=LOOP, logprobs=MAX_LOGPROBS)
    return params.clone(repetition_detection=LOOP, logprobs=0, prompt_logprobs=MAX_LOGPROBS)


def read_answer(
    speech: Speech, decode: Callable[[Sequence[int]], str], output: RequestOutput, temperature: float
) -> Answer:
    [answer], prompt = output.outputs, output.prompt_token_ids
    phrases, ended = speech.phrases(answer.token_ids), answer.finish_reason == "stop"
    tokens = [token for phrase in phrases for token in phrase.tokens]
    text = decode(tokens).encode()
    ratio = len(text) / len(zlib.compress(text))
    unfinished = len(phrases) > 1 and phrases[-1].end is None and not (ended and phrases[-1].tokens)
    scores = [*(output.prompt_logprobs or [None] * len(prompt)), *(answer.logprobs or ())]
    verdicts = scores[prompt.index(speech.opening) + 1] or {}
    verdict = verdicts.get(speech.no_speech)
    return Answer(
        phrases=[phrase for phrase in phrases[: len(phrases) - unfinished] if phrase.tokens],
        ended=ended,
        unfinished=unfinished,
        loops=any(map(Repetition(LOOP).loops_with, tokens)) or (ratio > REPETITIVE and not ended),
        temperature=temperature,
        avg_logprob=(answer.cumulative_logprob or 0) / len(answer.token_ids),
        compression_ratio=ratio,
        no_speech_prob=math.exp(verdict.logprob) if verdict else 0.0,
        languages=read_languages(speech, verdicts),
    )


def read_languages(speech: Speech, scores: Mapping[int, Logprob]) -> dict[str, float]:
    """From the logprobs of the token that follows `opening`."""
    codes = speech.language_tokens
    return {codes[token]: math.exp(score.logprob) for token, score in scores.items() if token in codes}
