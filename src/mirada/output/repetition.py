"""Notices an answer that has begun to loop."""

import numpy as np

from mirada.core.structured import RepetitionDetectionParams


class RepetitionDetector:
    """A token costs one pass over the pattern sizes, however long the answer and however high the count."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        sizes = np.arange(1, params.max_pattern_size + 1)
        self._recent = np.full(len(sizes), -1)
        """[sizes] The latest tokens, the last one first."""
        self._runs = np.zeros(len(sizes))
        """[sizes] How many tokens in a row have each equalled the one that far back."""
        self._looping_runs = np.where(sizes >= params.min_pattern_size, sizes * (params.min_count - 1), np.inf)
        """[sizes] The run at which a pattern of that size has occurred `min_count` times."""

    def loops_with(self, token: int) -> bool:
        """Takes the next token, and says whether the answer now ends in a loop."""
        self._runs += 1
        self._runs[self._recent != token] = 0
        self._recent[1:] = self._recent[:-1]
        self._recent[:1] = token
        return bool((self._runs >= self._looping_runs).any())
