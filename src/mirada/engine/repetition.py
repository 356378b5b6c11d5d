"""Notices an answer that has begun to loop."""

import numpy as np

from mirada.core.structured import RepetitionDetectionParams


class Repetition:
    """A token costs one pass over the pattern sizes, however long the answer and however high the count."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        sizes = np.arange(1, params.max_pattern_size + 1)
        self._needed = np.where(sizes >= params.min_pattern_size, sizes * (params.min_count - 1), np.inf)
        self._recent = np.full(len(sizes), -1)  # the latest first
        self._runs = np.zeros(len(sizes))  # for each size, how many tokens in a row equal the one that far back

    def loops_with(self, token: int) -> bool:
        self._runs = (self._runs + 1) * (self._recent == token)
        self._recent[1:] = self._recent[:-1]
        self._recent[:1] = token
        return bool((self._runs >= self._needed).any())
