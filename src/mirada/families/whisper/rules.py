"""Which tokens Whisper may write next: phrases, each between two timestamps that never go back."""

import copy
from typing import Self

import numpy as np
import numpy.typing as npt

from mirada.core.step import Mask


class TimestampRules:
    """A `Constraint`."""

    def __init__(self, allowed: npt.NDArray[np.bool_], end: int, first_time: int, latest_start: int) -> None:
        """Text tokens are below `end`, and timestamps from `first_time` on. The first is at most `latest_start`."""
        self._allowed = allowed
        self._end = end
        self._first_time = first_time
        self._latest_start = latest_start
        self._time: int | None = None
        self._in_text = False
        self._closed = False
        """Whether the latest token was a timestamp that ended a phrase."""
        self.pooled_from: int | None = first_time
        self.complete = False
        self.failure: str | None = None

    def mask(self) -> Mask:
        allowed = self._allowed.copy()
        if self._time is None:
            allowed[: self._first_time] = False
            allowed[self._latest_start + 1 :] = False
        elif self._in_text:
            allowed[self._first_time : self._time + 1] = False
        elif self._closed:  # The next phrase may start where this one ended.
            allowed[: self._end] = False
            allowed[self._first_time : self._time] = False
        else:
            allowed[self._first_time :] = False
        return np.packbits(allowed, bitorder="little")

    def advance(self, token: int) -> None:
        is_time = token >= self._first_time
        self._closed = is_time and self._in_text
        self._in_text = not is_time
        if is_time:
            self._time = token

    def fork(self) -> Self:
        return copy.copy(self)
