"""What the encoders of all sizes share: learned positions on two axes, and the last step to the decoder's width."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mirada.families.gemma4.pictures import SOFT_TOKENS
from mirada.layers.basic import Linear
from mirada.layers.loader import Loader
from mirada.layers.towers.patches import PatchGrid, in_merge_order
from mirada.ops.interface import Ops


class AxialPositions:
    """A patch's position is the sum of a vector for its column and one for its row."""

    def __init__(self, ops: Ops, tables: Tensor, merge: int) -> None:
        """`tables` is [2, positions, width], the columns' first."""
        self._ops = ops
        self._merge = merge
        reachable = tables[:, : SOFT_TOKENS[-1] * merge].clone()
        self._of_column, self._of_row = ops.constant(reachable)

    def __call__(self, grids: Sequence[PatchGrid]) -> Tensor:
        """[patches, width], in merge order."""
        places = [in_merge_order(torch.from_numpy(np.indices(grid)).permute(1, 2, 0), self._merge) for grid in grids]
        rows, columns = self._ops.upload(torch.cat(places)).unbind(1)
        return self._ops.add(self._of_row[rows], to=self._of_column[columns])


class MediaEmbedder:
    """An RMS norm without a gain, and a projection."""

    def __init__(self, loader: Loader, outputs: int, inputs: int, eps: float) -> None:
        self._ops = loader.ops
        self._ones = loader.ops.constant(torch.ones(inputs))
        self._eps = eps
        self._project = Linear.load(loader, "embedding_projection", outputs, inputs, bias=False)

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        return self._project(self._ops.norm(x, self._ones, None, self._eps))
