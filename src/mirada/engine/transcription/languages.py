"""Finds where the language changes within a window. Whisper writes a whole window in one, and garbles any other."""

import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from mirada.engine.transcription.answer import Answer
from mirada.engine.transcription.stretch import Stretch

RIVAL, CLOSE_RIVAL = 0.05, 0.25  # another language's probability, as a share of that of the one in use
LIKELY, CERTAIN = 0.25, 0.9  # probabilities, which no speech competes for too
SHORTEST_PIECE, LONG_PIECE = 2.0, 12.0  # seconds; the language of less than the first is a guess
MOST_CUTS = 4  # one within another
ODDS_WEIGHT = 0.25  # of a language's log probability, beside the mean logprob of its text
LEAST_ODDS = 1e-3

Odds = dict[str, float]
"""The probabilities of the likeliest languages."""


class Run(NamedTuple):
    stretch: Stretch
    language: str


class _Piece(NamedTuple):
    stretch: Stretch
    odds: Odds


def likeliest(odds: Odds) -> str:
    return max(odds, key=odds.__getitem__)


def has_rival(language: str, odds: Odds, share: float = RIVAL) -> bool:
    return any(other != language and odds[other] > share * odds.get(language, 0) for other in odds)


@dataclass(frozen=True)
class LanguageSearch:
    """For one window."""

    detect: Callable[[Stretch], Awaitable[Odds]]
    answer: Callable[[Stretch, str], Awaitable[Answer]]
    _scores: dict[tuple[Stretch, str], float] = field(default_factory=dict)

    async def runs(self, window: Stretch, usual: str, odds: Odds) -> list[Run]:
        """Parts the window into stretches of one language each. With one language, that is the window as it is."""
        pieces = await self._pieces(_Piece(window, odds), RIVAL, MOST_CUTS)
        spoken = [usual]
        for piece in pieces:
            if likeliest(piece.odds) not in spoken and await self._is_foreign(piece, usual):
                spoken.append(likeliest(piece.odds))

        labelled = [Run(piece.stretch, await self._language_of(piece, spoken, ODDS_WEIGHT)) for piece in pieces]
        runs = []
        for language, group in itertools.groupby(labelled, lambda run: run.language):
            stretches = [run.stretch for run in group]
            runs.append(Run(stretches[0].through(stretches[-1]), language))
        return runs if len(runs) > 1 else [Run(window, runs[0].language)]

    async def _pieces(self, whole: _Piece, share: float, cuts: int) -> list[_Piece]:
        """Cuts at pauses for as long as a second language has more than `share` of the first one's probability."""
        stretch, odds = whole
        if not cuts or stretch.seconds <= 2 * SHORTEST_PIECE + 1 or not has_rival(likeliest(odds), odds, share):
            return [whole]
        cut = stretch.pause_between(SHORTEST_PIECE, stretch.seconds - SHORTEST_PIECE, stretch.seconds / 2)
        halves = [_Piece(half, await self.detect(half)) for half in stretch.cut_at(cut)]
        if all(max(half.odds.values()) < LIKELY for half in halves):  # as in music
            return [whole]
        # Each cut costs two runs of the encoder, so short halves that agree need more cause to be cut again.
        agree = len({likeliest(half.odds) for half in halves}) == 1
        pieces = []
        for half in halves:
            share = CLOSE_RIVAL if agree and half.stretch.seconds < LONG_PIECE else RIVAL
            pieces += await self._pieces(half, share, cuts - 1)
        return pieces

    async def _is_foreign(self, piece: _Piece, usual: str) -> bool:
        """An accent or noise misleads the detection, so a new language must also give the better text."""
        language = likeliest(piece.odds)
        if piece.odds[language] < LIKELY or await self._language_of(piece, [usual, language], 0) != language:
            return False
        # The model loops in the right language too, so that alone does not decide between close rivals.
        is_close = piece.odds.get(usual, 0) > CLOSE_RIVAL * piece.odds[language]
        return not is_close or await self._score(piece.stretch, usual) > -math.inf

    async def _language_of(self, piece: _Piece, languages: list[str], odds_weight: float) -> str:
        """Unless the detection is certain, it is the one whose text the model is surest of."""
        if len(languages) == 1:
            return languages[0]
        for language in languages:
            if piece.odds.get(language, 0) > CERTAIN and piece.stretch.seconds > 2 * SHORTEST_PIECE:
                return language
        scores = {}
        for language in languages:
            detected = math.log(max(piece.odds.get(language, 0), LEAST_ODDS))
            scores[language] = await self._score(piece.stretch, language) + odds_weight * detected
        return likeliest(scores)

    async def _score(self, stretch: Stretch, language: str) -> float:
        if (stretch, language) not in self._scores:
            answer = await self.answer(stretch, language)
            self._scores[stretch, language] = answer.avg_logprob if answer.phrases and not answer.loops else -math.inf
        return self._scores[stretch, language]
