"""Qwen2-VL's tower with a learned position table, and DeepStack: inner layers feed the decoder's first ones."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.lru import Lru
from mirada.core.media import Unit
from mirada.families.qwen2_vl.model import Qwen2Vl
from mirada.families.qwen3_vl.layout import DeepStackLayout
from mirada.layers.loader import Loader
from mirada.layers.patches import PatchGrid, in_merge_order
from mirada.layers.vision import Merger

KEPT_BYTES, KEPT_TABLES = 64 << 20, 64

AnyLayout = TypeVar("AnyLayout", bound=DeepStackLayout)


class Qwen3Vl(Qwen2Vl[AnyLayout]):
    patch_bias = True
    merger_names = ("norm", "linear_fc1", "linear_fc2")
    inner_mergers_name = "deepstack_merger_list"

    def load_rest(self, visual: Loader, layout: AnyLayout) -> None:
        vision, width, side = layout.vision, layout.decoder.width, math.isqrt(layout.table_size)
        super().load_rest(visual, layout)
        inner = visual.at(self.inner_mergers_name)
        self._inner_mergers = {
            layer: Merger(inner.at(str(index)), vision, width, self.merger_names, merge_first=True)
            for index, layer in enumerate(layout.deepstack)
        }
        table = visual.tensor("pos_embed.weight", layout.table_size, vision.width)[: side**2]
        self._table = table.to(visual.ops.device, torch.float32).view(1, side, side, -1).permute(0, 3, 1, 2)
        self._ops, self._merge = visual.ops, vision.patch.merge
        self._kept: Lru[Tensor] = Lru(KEPT_BYTES, KEPT_TABLES)

    def absolute_positions(self, units: Sequence[Unit]) -> Tensor:
        grids = [self._embed.grid(unit) for unit in units]
        tables = {grid: self._stretched(grid) for grid in set(grids)}
        return torch.cat([tables[grid] for grid in grids])

    def _stretched(self, grid: PatchGrid) -> Tensor:
        if (table := self._kept.get(grid)) is None:
            stretched = F.interpolate(self._table, grid, mode="bilinear", align_corners=True)
            table = self._ops.constant(in_merge_order(stretched[0].permute(1, 2, 0), self._merge))
            self._kept.put(grid, table, table.nbytes)
        return table
