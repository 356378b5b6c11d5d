"""Qwen2-VL's tower with a learned position table, and DeepStack: inner layers feed the decoder's first ones."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.qwen2_vl.model import Qwen2Vl
from mirada.families.qwen3_vl.layout import Qwen3VlLayout
from mirada.layers.loader import Loader
from mirada.layers.vision import Merger, in_merge_order

MERGER_NAMES = ("norm", "linear_fc1", "linear_fc2")


class Qwen3Vl(Qwen2Vl[Qwen3VlLayout]):
    patch_bias = True

    def load_rest(self, visual: Loader, layout: Qwen3VlLayout) -> None:
        vision, width, side = layout.vision, layout.decoder.width, math.isqrt(layout.table_size)
        self._merger = Merger(visual.at("merger"), vision, width, MERGER_NAMES)
        self._inner_mergers = {
            layer: Merger(visual.at(f"deepstack_merger_list.{index}"), vision, width, MERGER_NAMES, merge_first=True)
            for index, layer in enumerate(layout.deepstack)
        }
        table = visual.tensor("pos_embed.weight", layout.table_size, vision.width)[: side**2]
        self._table = table.to(visual.ops.device, torch.float32).view(1, side, side, -1).permute(0, 3, 1, 2)
        self._ops, self._merge = visual.ops, vision.patch.merge

    def absolute_positions(self, units: Sequence[Unit]) -> Tensor:
        grids = [self._embed.grid(unit) for unit in units]
        tables = {grid: F.interpolate(self._table, grid, mode="bilinear", align_corners=True) for grid in set(grids)}
        return self._ops.constant(
            torch.cat([in_merge_order(tables[g][0].permute(1, 2, 0), self._merge) for g in grids])
        )
