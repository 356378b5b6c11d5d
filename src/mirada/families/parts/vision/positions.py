"""Positions on three axes (time, row, column), by the rule that most native-resolution families follow."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from mirada.core.media import Size
from mirada.core.prompt import Positions
from mirada.families.base import PlacedItem


class TokenGrid(NamedTuple):
    """Consecutive media tokens, in order of time, then row, then column."""

    start: int
    times: Sequence[float]
    """From 0."""
    rows: int
    columns: int

    @classmethod
    def of(cls, start: int, size: Size, token_side: int, times: Sequence[float] = (0,)) -> Self:
        return cls(start, times, size.height // token_side, size.width // token_side)


def grid_positions(length: int, grids: Iterable[TokenGrid]) -> Positions:
    """Text moves all axes together. A grid that starts at p gets (p + time, p + row, p + column), and the token
    after it takes the largest position so far plus one."""
    positions = np.empty((3, length), np.float32)
    done = 0
    offset = 0.0
    for grid in grids:
        positions[:, done : grid.start] = np.arange(done, grid.start) + offset
        axes = np.empty((3, len(grid.times), grid.rows, grid.columns))
        axes[0] = np.array(grid.times)[:, None, None]
        axes[1] = np.arange(grid.rows)[:, None]
        axes[2] = np.arange(grid.columns)
        block = axes.reshape(3, -1) + (grid.start + offset)
        done = grid.start + block.shape[1]
        positions[:, grid.start : done] = block
        offset = float(block.max()) + 1 - done
    positions[:, done:] = np.arange(done, length) + offset
    return Positions(positions, offset)


def positions_by_item(length: int, items: Sequence[PlacedItem], token_side: int) -> Positions:
    """Each item is one grid, whose time moves by the plan's `temporal_factor` from one unit to the next."""
    grids = []
    for plan, placements in items:
        times = np.floor(np.arange(plan.units, dtype=np.float32) * np.float32(plan.temporal_factor or 1))
        grids.append(TokenGrid.of(placements[0].start, plan.size, token_side, times.tolist()))
    return grid_positions(length, grids)


def positions_by_unit(length: int, items: Sequence[PlacedItem], token_side: int) -> Positions:
    """Each unit is a grid of its own, as an image is. That suits a prompt which gives times as text."""
    grids = []
    for plan, placements in items:
        grids += [TokenGrid.of(placement.start, plan.size, token_side) for placement in placements]
    return grid_positions(length, grids)
