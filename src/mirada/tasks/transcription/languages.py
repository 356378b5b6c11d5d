"""Finds where the language changes within a window. Whisper writes a whole window in one, and garbles any other."""

import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from mirada.tasks.transcription.answer import LanguageProbabilities, WindowAnswer
from mirada.tasks.transcription.stretch import Stretch

# Another language is a rival if its probability is above this share of that of the one in use.
RIVAL = 0.05
CLOSE_RIVAL = 0.25
# These are bounds on a language's probability, which the token for no speech competes for too.
LIKELY = 0.25
CERTAIN = 0.9
SHORTEST_PIECE = 2.0
"""The language of fewer seconds than this is a guess."""
LONG_PIECE = 12.0
MOST_CUTS = 4
"""A piece is cut again at most so many times."""
DETECTION_WEIGHT = 0.25
"""The weight of a language's log probability, beside the mean logprob of the text in that language."""
LEAST_PROBABILITY = 1e-3


class LanguageRun(NamedTuple):
    stretch: Stretch
    language: str


class _Detected(NamedTuple):
    """A piece of a window, and what the model makes of its language."""

    stretch: Stretch
    probabilities: LanguageProbabilities


def likeliest(probabilities: LanguageProbabilities) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def has_rival(language: str, probabilities: LanguageProbabilities, share: float = RIVAL) -> bool:
    return any(
        other != language and probabilities[other] > share * probabilities.get(language, 0) for other in probabilities
    )


@dataclass(frozen=True)
class LanguageSearch:
    """One serves one window, and remembers the answers that it has asked for."""

    detect: Callable[[Stretch], Awaitable[LanguageProbabilities]]
    answer: Callable[[Stretch, str], Awaitable[WindowAnswer]]
    _scores: dict[tuple[Stretch, str], float] = field(default_factory=dict)

    async def runs(self, window: Stretch, usual: str, probabilities: LanguageProbabilities) -> list[LanguageRun]:
        """Parts the window into stretches of one language each. With one language, that is the window as it is."""
        pieces = await self._pieces(_Detected(window, probabilities), RIVAL, MOST_CUTS)
        spoken = [usual]
        for piece in pieces:
            if likeliest(piece.probabilities) not in spoken and await self._is_foreign(piece, usual):
                spoken.append(likeliest(piece.probabilities))

        labelled = [
            LanguageRun(piece.stretch, await self._language_of(piece, spoken, DETECTION_WEIGHT)) for piece in pieces
        ]
        runs = []
        for language, group in itertools.groupby(labelled, lambda run: run.language):
            stretches = [run.stretch for run in group]
            runs.append(LanguageRun(stretches[0].through(stretches[-1]), language))
        return runs if len(runs) > 1 else [LanguageRun(window, runs[0].language)]

    async def _pieces(self, whole: _Detected, share: float, cuts: int) -> list[_Detected]:
        """Cuts at pauses for as long as a second language has more than `share` of the first one's probability."""
        stretch, probabilities = whole
        if not cuts or stretch.seconds <= 2 * SHORTEST_PIECE + 1:
            return [whole]
        if not has_rival(likeliest(probabilities), probabilities, share):
            return [whole]
        cut = stretch.pause_between(SHORTEST_PIECE, stretch.seconds - SHORTEST_PIECE, stretch.seconds / 2)
        halves = [_Detected(half, await self.detect(half)) for half in stretch.cut_at(cut)]
        # In music, for one, no language is likely anywhere.
        if all(max(half.probabilities.values()) < LIKELY for half in halves):
            return [whole]
        # Each cut costs two runs of the encoder, so short halves that agree need more cause to be cut again.
        agree = len({likeliest(half.probabilities) for half in halves}) == 1
        pieces = []
        for half in halves:
            share = CLOSE_RIVAL if agree and half.stretch.seconds < LONG_PIECE else RIVAL
            pieces += await self._pieces(half, share, cuts - 1)
        return pieces

    async def _is_foreign(self, piece: _Detected, usual: str) -> bool:
        """An accent or noise misleads the detection, so a new language must also give the better text."""
        language = likeliest(piece.probabilities)
        if piece.probabilities[language] < LIKELY or await self._language_of(piece, [usual, language], 0) != language:
            return False
        # The model loops in the right language too, so that alone does not decide between close rivals.
        is_close = piece.probabilities.get(usual, 0) > CLOSE_RIVAL * piece.probabilities[language]
        return not is_close or await self._score(piece.stretch, usual) > -math.inf

    async def _language_of(self, piece: _Detected, languages: list[str], detection_weight: float) -> str:
        """Unless the detection is certain, it is the one whose text the model is surest of."""
        if len(languages) == 1:
            return languages[0]
        for language in languages:
            if piece.probabilities.get(language, 0) > CERTAIN and piece.stretch.seconds > 2 * SHORTEST_PIECE:
                return language
        scores = {}
        for language in languages:
            detected = math.log(max(piece.probabilities.get(language, 0), LEAST_PROBABILITY))
            scores[language] = await self._score(piece.stretch, language) + detection_weight * detected
        return likeliest(scores)

    async def _score(self, stretch: Stretch, language: str) -> float:
        """The mean logprob of the text in that language, or minus infinity if there is none or it loops."""
        if (stretch, language) not in self._scores:
            answer = await self.answer(stretch, language)
            self._scores[stretch, language] = answer.avg_logprob if answer.phrases and not answer.loops else -math.inf
        return self._scores[stretch, language]
