from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.smolvlm.layout import SmolVlmLayout
from mirada.layers.basic import Linear, Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.patches import in_merge_order
from mirada.layers.vision import PatchEmbedding, VisionTower


class SmolVlm(Model):
    def __init__(self, loader: Loader, layout: SmolVlmLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, "model.text_model")
        vision, width, merge = loader.at("model.vision_model"), layout.vision.width, layout.vision.patch.merge
        self._embed = PatchEmbedding(vision, "embeddings.patch_embedding", layout.vision, bias=True)
        table = vision.tensor("embeddings.position_embedding.weight", layout.side**2, width)
        self._positions = loader.ops.constant(table[in_merge_order(_position_ids(layout.side), merge)])
        self._tower = VisionTower(vision.at("encoder.layers"), layout.vision)
        self._norm = Norm(vision.at("post_layernorm"), width, layout.vision.eps, centred=True)
        self._merged = width * merge**2
        connector = loader.at("model.connector.modality_projection")
        self._project = Linear.load(connector, "proj", layout.decoder.width, self._merged, bias=False)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        [embeddings] = yield from self._tower.run(x, patches, self._connect)
        return Encoded(embeddings)

    def _connect(self, state: Tensor) -> Tensor:
        return self._project(self._norm(state).view(-1, self._merged))


def _position_ids(side: int) -> Tensor:
    """[side, side]. The reference buckets fractions in float32, which for some sizes is not simply counting."""
    fractions = torch.arange(side, dtype=torch.float32) * torch.tensor(side).reciprocal()
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return buckets[:, None] * side + buckets
