"""Positions in a prompt whose items may be sound, pictures, or both on one clock."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mirada.core.prompt import Floats, Positions


class Span(NamedTuple):
    """An item's media tokens, which are consecutive."""

    start: int
    positions: Floats
    """[3, tokens], from 0."""
    markers: int
    """The tokens on each side that frame it."""


def span_positions(length: int, spans: Sequence[Span], markers_together: bool) -> Positions:
    """What follows a span goes on from its last token, even if an earlier one stands further on.

    Each run is counted from its own start in float32, so fractions are rounded as in the reference.
    """
    positions = np.empty((3, length), np.float32)
    done, at = 0, np.float32(0)

    def text(until: int, together: bool = False) -> None:
        nonlocal done, at
        if (count := until - done) > 0:
            positions[:, done:until] = at if together else at + np.arange(count, dtype=np.float32)
            done, at = until, at + np.float32(1 if together else count)

    for index, span in enumerate(spans):
        text(span.start - span.markers)
        text(span.start, markers_together)
        done += span.positions.shape[1]
        positions[:, span.start : done] = span.positions + at
        at = positions[:, done - 1].max() + np.float32(1)
        text(min(done + span.markers, spans[index + 1].start if index + 1 < len(spans) else length), markers_together)
    offset = float(at) - done
    text(length)
    return Positions(positions, offset)
