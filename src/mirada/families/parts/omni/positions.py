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
    done = 0
    next_position = np.float32(0)

    def place_text(until: int, together: bool = False) -> None:
        nonlocal done, next_position
        count = until - done
        if count <= 0:
            return
        if together:
            positions[:, done:until] = next_position
            next_position += np.float32(1)
        else:
            positions[:, done:until] = next_position + np.arange(count, dtype=np.float32)
            next_position += np.float32(count)
        done = until

    for index, span in enumerate(spans):
        place_text(span.start - span.markers)
        place_text(span.start, markers_together)
        done += span.positions.shape[1]
        positions[:, span.start : done] = span.positions + next_position
        next_position = positions[:, done - 1].max() + np.float32(1)
        next_start = spans[index + 1].start if index + 1 < len(spans) else length
        place_text(min(done + span.markers, next_start), markers_together)
    offset = float(next_position) - done
    place_text(length)
    return Positions(positions, offset)
