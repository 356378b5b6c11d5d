"""Positions on three axes (time, row, column), by the rule that most native-resolution families follow."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mirada.core.prompt import Positions
from mirada.layers.config import RotaryConfig


class Grid(NamedTuple):
    """Consecutive media tokens, in order of time, then row, then column."""

    start: int
    times: Sequence[float]
    """From 0."""
    rows: int
    columns: int


def grid_positions(length: int, grids: Iterable[Grid]) -> Positions:
    """Text moves all axes together. A grid that starts at p gets (p + time, p + row, p + column), and the token
    after it takes the largest position so far plus one."""
    positions = np.empty((3, length), np.float32)
    done, offset = 0, 0.0
    for grid in grids:
        positions[:, done : grid.start] = np.arange(done, grid.start) + offset
        axes = np.meshgrid(grid.times, np.arange(grid.rows), np.arange(grid.columns), indexing="ij")
        block = np.reshape(axes, (3, -1)) + (grid.start + offset)
        done = grid.start + block.shape[1]
        positions[:, grid.start : done] = block
        offset = float(block.max()) + 1 - done
    positions[:, done:] = np.arange(done, length) + offset
    return Positions(positions, offset)


def sectioned(rotary: RotaryConfig, sections: Sequence[int]) -> RotaryConfig:
    """The first frequencies follow time, the next rows, and the last columns."""
    return dataclasses.replace(rotary, axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)))


def interleaved(rotary: RotaryConfig, sections: Sequence[int]) -> RotaryConfig:
    """The axes take turns. Once rows or columns have had their share, their turns go to time."""
    axes = (index % 3 if index // 3 < sections[index % 3] else 0 for index in range(len(rotary.frequencies)))
    return dataclasses.replace(rotary, axes=tuple(axes))
