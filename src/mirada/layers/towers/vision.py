"""What is particular to a tower for pictures: patches in, and squares of them merged into tokens."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Unit
from mirada.core.utils.lru import Lru
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import MlpConfig, PatchConfig, VisionConfig
from mirada.layers.loader import Loader
from mirada.layers.towers.patches import Arranger, PatchGrid, in_merge_order
from mirada.layers.towers.tower import Block, BlockMaker, Tower
from mirada.ops.interface import Ops

KEPT_BYTES = 64 << 20
KEPT_TABLES = 64


class PatchCutter:
    """Normalises the pixels of units, and makes a row of each patch."""

    def __init__(self, ops: Ops, patch: PatchConfig, channels_last: bool = False) -> None:
        """With `channels_last` a row holds whole pixels, and otherwise one colour after the other."""
        self._ops = ops
        self._patch = patch
        self._channels_last = channels_last
        statistics = torch.tensor([patch.mean, patch.std]).to(ops.device)
        self._mean, self._std = statistics if channels_last else statistics[..., None]

    def grid(self, unit: Unit) -> PatchGrid:
        return unit.data.shape[1] // self._patch.size, unit.data.shape[2] // self._patch.size

    def __call__(self, units: Sequence[Unit]) -> Tensor:
        """[patches, 3 * frames * size * size], in merge order."""
        runs = itertools.groupby(units, lambda unit: (unit.data.shape, unit.data.dtype))
        values = [self._values(list(alike)) for _, alike in runs]
        return torch.cat(values) if len(values) > 1 else values[0]

    def _values(self, units: Sequence[Unit]) -> Tensor:
        """[patches, 3 * frames * size * size], normalised, for units of one shape."""
        size = self._patch.size
        merge = self._patch.merge
        frames = self._patch.frames
        sources = [torch.from_numpy(np.require(unit.data, requirements=["C", "W"])) for unit in units]
        pixels = torch.empty(len(units), *sources[0].shape, dtype=sources[0].dtype, device=self._ops.device)
        for source, place in zip(sources, pixels, strict=True):
            self._ops.upload(source, place)
        rows, columns = self.grid(units[0])
        whole = pixels[:, :, : rows * size, : columns * size].expand(-1, frames, -1, -1, -1)
        cut = whole.unflatten(3, (-1, merge, size)).unflatten(2, (-1, merge, size))
        # The axes become: unit, token row, token column, patch row, patch column, and then those within a patch.
        if self._channels_last:
            values = cut.permute(0, 2, 5, 3, 6, 1, 4, 7, 8).reshape(-1, frames * size**2, 3).float()
        else:
            values = cut.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3, frames * size**2).float()
        if pixels.dtype == torch.uint8:
            values.sub_(self._mean).div_(self._std)
        return self._ops.constant(values.flatten(1))


class PatchEmbedding:
    def __init__(
        self, loader: Loader, name: str, config: VisionConfig, bias: bool, channels_last: bool = False
    ) -> None:
        frames = (config.patch.frames,) if config.patch.frames > 1 else ()
        inputs = [3, *frames, config.patch.size, config.patch.size]
        if len(loader.shape(f"{name}.weight") or ()) == 2:  # It is stored as a linear map, not a convolution.
            inputs = [math.prod(inputs)]
        self._project = Linear.load(loader, name, config.width, *inputs, bias=bias)
        self._cut = PatchCutter(loader.ops, config.patch, channels_last)

    def grid(self, unit: Unit) -> PatchGrid:
        return self._cut.grid(unit)

    def __call__(self, units: Sequence[Unit], add_to: Tensor | None = None) -> Tensor:
        """[patches, width], in merge order."""
        return self._project(self._cut(units), add_to)


class PositionTable:
    """Learned positions of a square of patches, stretched to each grid."""

    def __init__(self, ops: Ops, table: Tensor, merge: int, mode: str, align_corners: bool) -> None:
        """`table` is [patches, width]. The last two are as in torch's `interpolate`."""
        side = math.isqrt(len(table))
        self._table = table[: side**2].to(ops.device, torch.float32).view(1, side, side, -1).permute(0, 3, 1, 2)
        self._ops = ops
        self._merge = merge
        self._mode = mode
        self._align_corners = align_corners
        self._kept: Lru[Tensor] = Lru(KEPT_BYTES, KEPT_TABLES)

    def __call__(self, grids: Sequence[PatchGrid]) -> Tensor:
        """[patches, width], in merge order."""
        tables = {grid: self._stretched(grid) for grid in set(grids)}
        return torch.cat([tables[grid] for grid in grids])

    def _stretched(self, grid: PatchGrid) -> Tensor:
        table = self._kept.get(grid)
        if table is None:
            stretched = F.interpolate(self._table, grid, mode=self._mode, align_corners=self._align_corners)
            table = self._ops.constant(in_merge_order(stretched[0].permute(1, 2, 0), self._merge))
            self._kept.put(grid, table, table.nbytes)
        return table


class VisionTower(Tower):
    def __init__(self, loader: Loader, config: VisionConfig, block: BlockMaker = Block) -> None:
        super().__init__(loader, config, block)
        self.arrange = Arranger(loader.ops, config)


class Merger:
    """Makes each square of patches one token of the decoder's width."""

    def __init__(
        self, loader: Loader, config: VisionConfig, outputs: int, names: tuple[str, str, str], merge_first: bool = False
    ) -> None:
        """`names` are those of the norm and the two projections."""
        self._merged = config.width * config.patch.merge**2
        self._normed = self._merged if merge_first else config.width
        self._norm = Norm(loader.at(names[0]), self._normed, config.eps, config.centred)
        mlp = MlpConfig(hidden=self._merged, activation="gelu", bias=True, up=names[1], down=names[2], gate=None)
        self._mlp = Mlp(loader, mlp, self._merged, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        """[patches, width], in merge order -> [tokens, outputs]"""
        return self._mlp(self._norm(x.view(-1, self._normed)).view(-1, self._merged))
