"""GLM-4V without learned positions, and with norms on the tower's queries and keys."""

from collections.abc import Sequence

from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.glm_ocr.layout import GlmOcrLayout
from mirada.families.parts.glm.merger import GatedMerger
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.layers.basic import Norm
from mirada.layers.config import TowerConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.tower import Block
from mirada.layers.towers.vision import PatchEmbedding, VisionTower


class GlmOcr(Model):
    def __init__(self, loader: Loader, layout: GlmOcrLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        loader.skip(*layout.mtp.prefixes)  # Speculative decoding loads the draft head, if it is asked for.
        visual = loader.at(*TOWER_NAMES)
        self._embed = PatchEmbedding(visual, "patch_embed.proj", layout.vision, bias=True)
        self._tower = VisionTower(visual.at("blocks"), layout.vision, QkNormBlock)
        self._merger = GatedMerger(visual, layout)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        grids = [self._embed.grid(unit) for unit in units]
        [embeddings] = yield from self._tower.run(self._embed(units), self._tower.arrange(grids), self._merger)
        return Encoded(embeddings)


class QkNormBlock(Block):
    def __init__(self, loader: Loader, config: TowerConfig) -> None:
        super().__init__(loader, config)
        head_dim = config.width // config.heads
        self._query_norm = Norm(loader.at("attn.q_norm"), head_dim, config.eps)
        self._key_norm = Norm(loader.at("attn.k_norm"), head_dim, config.eps)

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        queries, keys, values = super().heads(x)
        return self._query_norm(queries), self._key_norm(keys), values
