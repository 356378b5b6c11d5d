"""A prompt that is ready to run."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import numpy.typing as npt

from mirada.core.adapters import Adapter
from mirada.core.media import MediaPlan, Placement, Unit

Floats = npt.NDArray[np.float32]


@dataclass(frozen=True)
class Positions:
    """Rotary positions, as the family lays them out. They may be fractional."""

    prompt: Floats
    """[axes, prompt tokens]"""
    offset: float = 0
    """A token after the prompt stands at its index plus this, on every axis."""

    @classmethod
    def consecutive(cls, length: int) -> Self:
        return cls(np.arange(length, dtype=np.float32)[None])

    def between(self, start: int, end: int) -> Floats:
        """[axes, end - start], in the prompt or past it."""
        axes, length = self.prompt.shape
        if end <= length:
            return self.prompt[:, start:end]
        positions = np.empty((axes, end - start), np.float32)
        positions[:] = np.arange(start + self.offset, end + self.offset - 0.5)
        if start < length:
            positions[:, : length - start] = self.prompt[:, start:]
        return positions


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    positions: Positions
    placements: tuple[Placement, ...] = ()
    """They are in the order of their starts, and do not overlap."""
    media: tuple[MediaPlan, ...] = ()
    text: str | None = None
    cache_salt: str | None = None
    item_of: Mapping[bytes, int] = field(default_factory=dict)
    """For each unit's key, the first item of `media` that has it."""
    context: Unit | None = None
    """What a decoder with cross-attention sees from the side."""
    spans: tuple[range, ...] = ()
    """The runs of tokens that see each other, in order."""
    adapter: Adapter | None = None

    def spans_between(self, start: int, end: int) -> tuple[range, ...]:
        """The spans with a token in [start, end)."""
        first = bisect.bisect_right(self.spans, start, key=lambda span: span.stop)
        return self.spans[first : bisect.bisect_left(self.spans, end, key=lambda span: span.start)]

    def span_across(self, cut: int) -> range | None:
        """The span with tokens both before this index and from it on."""
        return next(iter(self.spans_between(cut, cut)), None)

    def placed_between(self, start: int, end: int) -> tuple[Placement, ...]:
        """The placements with a token in [start, end)."""
        first = bisect.bisect_right(self.placements, start, key=lambda placement: placement.end)
        return self.placements[first : bisect.bisect_left(self.placements, end, key=lambda placement: placement.start)]
