"""SigLIP at any size, with its position table stretched and rotary besides, before Qwen3."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.keye.layout import KeyeLayout
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.layers.basic import Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.vision import Merger, PatchEmbedding, PositionTable, VisionTower


class Keye(Model):
    def __init__(self, loader: Loader, layout: KeyeLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        siglip = loader.at(*TOWER_NAMES).at("vision_model")
        config = layout.vision
        siglip.skip("head", "embeddings.packing_position_embedding")
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", config, bias=True)
        table = siglip.tensor("embeddings.position_embedding.weight", layout.table_size, config.width)
        self._positions = PositionTable(loader.ops, table, config.patch.merge, "bilinear", align_corners=False)
        self._tower = VisionTower(siglip.at("encoder.layers"), config)
        self._norm = Norm(siglip.at("post_layernorm"), config.width, config.eps, centred=True)
        self._merger = Merger(
            loader.at("mlp_AR", "model.mlp_AR", "model.mm_projector"),
            dataclasses.replace(config, eps=1e-5),
            layout.decoder.width,
            ("pre_norm", "linear_1", "linear_2"),
            merge_first=True,
        )

    def encode(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        x = self._embed(units, add_to=self._positions(grids))
        [embeddings] = yield from self._tower.run(x, self._tower.arrange(grids), self._project)
        return Encoded(embeddings)

    def _project(self, x: Tensor) -> Tensor:
        """[patches, the tower's width] -> [tokens, the decoder's width]"""
        return self._merger(self._norm(x))
