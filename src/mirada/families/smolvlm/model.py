"""SigLIP on each tile, and a pixel shuffle with one linear map, before Llama."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.smolvlm.layout import SmolVlmLayout
from mirada.layers.basic import Linear, Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.patches import in_merge_order
from mirada.layers.towers.vision import PatchEmbedding, VisionTower


class SmolVlm(Model):
    def __init__(self, loader: Loader, layout: SmolVlmLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, "model.text_model")
        siglip = loader.at("model.vision_model")
        config = layout.vision
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", config, bias=True)
        table = siglip.tensor("embeddings.position_embedding.weight", layout.side**2, config.width)
        self._positions = loader.ops.constant(table[in_merge_order(position_ids(layout.side), config.patch.merge)])
        self._tower = VisionTower(siglip.at("encoder.layers"), config)
        self._norm = Norm(siglip.at("post_layernorm"), config.width, config.eps, centred=True)
        self._merged_width = config.width * config.patch.merge**2
        connector = loader.at("model.connector.modality_projection")
        self._project = Linear.load(connector, "proj", layout.decoder.width, self._merged_width, bias=False)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        [embeddings] = yield from self._tower.run(x, patches, self._connect)
        return Encoded(embeddings)

    def _connect(self, x: Tensor) -> Tensor:
        """[patches, the tower's width] -> [tokens, the decoder's width]"""
        return self._project(self._norm(x).view(-1, self._merged_width))


def position_ids(side: int) -> Tensor:
    """[side, side]. The reference buckets fractions in float32, which for some sizes is not simply counting."""
    fractions = torch.arange(side, dtype=torch.float32) * torch.tensor(side).reciprocal()
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return buckets[:, None] * side + buckets
