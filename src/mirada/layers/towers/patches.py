"""Where a batch's patches stand in the tower, and which of them attend to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.utils.lru import Lru
from mirada.layers.basic import Rotary
from mirada.layers.config import VisionConfig
from mirada.ops.interface import Ops

KEPT_BYTES = 16 << 20
KEPT_GRIDS = 256

PatchGrid = tuple[int, int]
"""Rows and columns."""


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, ...] -> [patches, ...], with the patches of each token together, so merging is a view."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, *rest).transpose(1, 2).flatten(0, 3)


@dataclass(frozen=True)
class Patches:
    """How a batch of units goes through the tower. With windows, each window's tokens are brought together."""

    unit_starts: Tensor
    """[units + 1] int32: the first patch of each unit, and then the number of patches."""
    window_starts: Tensor
    """The same for windows. Without any, it is `unit_starts` itself."""
    rotary: Tensor | None
    """[patches, 2 * pairs]: the table that `Ops.rotate` takes."""
    order: Tensor | None = None
    """[2, tokens]: the token that stands at each place, and the place of each token."""

    def sort(self, x: Tensor) -> Tensor:
        """[patches, width], from merge order to the tower's."""
        return x if self.order is None else x.view(self.order.shape[1], -1)[self.order[0]].view(x.shape)

    def unsort(self, tokens: Tensor) -> Tensor:
        """[tokens, width], from the tower's order back."""
        return tokens if self.order is None else tokens[self.order[1]]


class _Arranged(NamedTuple):
    """One grid, in main memory."""

    order: npt.NDArray[np.int64]
    """[2, tokens]"""
    positions: npt.NDArray[np.float32]
    """[2, patches], in the tower's order."""
    windows: npt.NDArray[np.int64]
    """The patches in each."""


class Arranger:
    """Makes the `Patches` of a batch from its units' grids."""

    def __init__(self, ops: Ops, config: VisionConfig) -> None:
        self._ops = ops
        self._merge = config.patch.merge
        self._window = config.window
        self._rotary = config.rotary and Rotary(ops, config.rotary)
        self._kept: Lru[_Arranged] = Lru(KEPT_BYTES, KEPT_GRIDS)

    def __call__(self, grids: Sequence[PatchGrid]) -> Patches:
        sizes = np.array([rows * columns for rows, columns in grids])
        unit_starts = self._starts(sizes)
        window_starts = unit_starts
        parts = [self._arranged(grid) for grid in grids] if self._window or self._rotary else []
        order = None
        rotary = None
        if self._window:
            firsts = (sizes.cumsum() - sizes) // self._merge**2
            order = self._upload(np.hstack([part.order + first for part, first in zip(parts, firsts, strict=True)]))
            window_starts = self._starts(np.hstack([part.windows for part in parts]))
        if self._rotary:
            rotary = self._rotary.table(self._upload(np.hstack([part.positions for part in parts])))
        return Patches(unit_starts, window_starts, rotary, order)

    def _arranged(self, grid: PatchGrid) -> _Arranged:
        found = self._kept.get(grid)
        if found is None:
            found = self._arrange(grid)
            self._kept.put(grid, found, sum(array.nbytes for array in found))
        return found

    def _arrange(self, grid: PatchGrid) -> _Arranged:
        """Sorts the tokens by window. The windows at the far edges are smaller than the rest."""
        merge = self._merge
        rows, columns = np.indices([side // merge for side in grid]).reshape(2, -1)
        size = self._window or max(grid)
        window_of_token = rows // size * grid[1] + columns // size
        order = window_of_token.argsort(kind="stable")
        corners = np.stack([rows, columns])[:, order, None] * merge
        positions = (corners + np.indices((merge, merge)).reshape(2, 1, -1)).reshape(2, -1).astype(np.float32)
        _, window_tokens = np.unique(window_of_token, return_counts=True)
        return _Arranged(np.stack([order, order.argsort()]), positions, window_tokens * merge**2)

    def _starts(self, lengths: npt.NDArray[Any]) -> Tensor:
        return self._upload(np.append(0, lengths.cumsum()).astype(np.int32))

    def _upload(self, array: npt.NDArray[Any]) -> Tensor:
        return self._ops.upload(torch.from_numpy(np.ascontiguousarray(array)))
