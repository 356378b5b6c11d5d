"""Qwen2-VL's tower with a learned position table, and DeepStack: inner layers feed the decoder's first ones."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from mirada.core.media import Unit
from mirada.families.qwen2_vl.model import Qwen2Vl
from mirada.families.qwen3_vl.layout import DeepStackLayout
from mirada.layers.loader import Loader
from mirada.layers.vision import Merger, PositionTable

AnyLayout = TypeVar("AnyLayout", bound=DeepStackLayout)


class Qwen3Vl(Qwen2Vl[AnyLayout]):
    patch_bias = True
    merger_names = ("norm", "linear_fc1", "linear_fc2")
    inner_mergers_name = "deepstack_merger_list"

    def load_rest(self, visual: Loader, layout: AnyLayout) -> None:
        vision, width = layout.vision, layout.decoder.width
        super().load_rest(visual, layout)
        inner = visual.at(self.inner_mergers_name)
        self._inner_mergers = {
            layer: Merger(inner.at(str(index)), vision, width, self.merger_names, merge_first=True)
            for index, layer in enumerate(layout.deepstack)
        }
        table = visual.tensor("pos_embed.weight", layout.table_size, vision.width)
        self._positions = PositionTable(visual.ops, table, vision.patch.merge, "bilinear", align_corners=True)

    def absolute_positions(self, units: Sequence[Unit]) -> Tensor:
        return self._positions([self._embed.grid(unit) for unit in units])
