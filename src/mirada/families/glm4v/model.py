"""Normed patches with a stretched table of positions, a tower with RMS norms, and a merger with a gated MLP."""

from collections.abc import Sequence

from mirada.core.media import Encoded, Unit
from mirada.families.glm4v.layout import Glm4vLayout
from mirada.families.parts.glm.merger import GatedMerger
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.layers.basic import Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.vision import PatchEmbedding, PositionTable, VisionTower


class Glm4v(Model):
    def __init__(self, loader: Loader, layout: Glm4vLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        if layout.has_draft_layer:
            loader.at(*DECODER_NAMES).skip(f"layers.{len(layout.decoder.layers)}")
        visual = loader.at(*TOWER_NAMES)
        config = layout.vision
        self._ops = loader.ops
        self._embed = PatchEmbedding(visual, "patch_embed.proj", config, bias=True)
        self._norm = Norm(visual.at("post_conv_layernorm"), config.width, config.eps)
        table = visual.tensor("embeddings.position_embedding.weight", layout.table_size, config.width)
        self._positions = PositionTable(loader.ops, table, config.patch.merge, "bicubic", align_corners=False)
        self._tower = VisionTower(visual.at("blocks"), config)
        self._merger = GatedMerger(visual, layout)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        x = self._ops.add(self._positions(grids), to=self._norm(self._embed(units)))
        [embeddings] = yield from self._tower.run(x, self._tower.arrange(grids), self._merger)
        return Encoded(embeddings)
