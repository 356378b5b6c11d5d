"""SigLIP at any size, with its position table stretched and rotary besides, before Qwen3."""

import dataclasses
from collections.abc import Sequence

from mirada.core.media import Encoded, Unit
from mirada.families.keye.layout import KeyeLayout
from mirada.families.qwen2_vl.model import DECODER_NAMES, TOWER_NAMES
from mirada.layers.basic import Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.vision import Merger, PatchEmbedding, PositionTable, VisionTower


class Keye(Model):
    def __init__(self, loader: Loader, layout: KeyeLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        visual, vision = loader.at(*TOWER_NAMES).at("vision_model"), layout.vision
        visual.skip("head", "embeddings.packing_position_embedding")
        self._embed = PatchEmbedding(visual, "embeddings.patch_embedding", vision, bias=True)
        table = visual.tensor("embeddings.position_embedding.weight", layout.table_side**2, vision.width)
        self._positions = PositionTable(loader.ops, table, vision.patch.merge, "bilinear", align_corners=False)
        self._tower = VisionTower(visual.at("encoder.layers"), vision)
        self._norm = Norm(visual.at("post_layernorm"), vision.width, vision.eps, centred=True)
        projector = loader.at("mlp_AR", "model.mlp_AR", "model.mm_projector")
        names, sizes = ("pre_norm", "linear_1", "linear_2"), dataclasses.replace(vision, eps=1e-5)
        self._merger = Merger(projector, sizes, layout.decoder.width, names, merge_first=True)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        x, patches = self._embed(units, add_to=self._positions(grids)), self._tower.arrange(grids)
        [embeddings] = yield from self._tower.run(x, patches, lambda state: self._merger(self._norm(state)))
        return Encoded(embeddings)
