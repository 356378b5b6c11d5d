"""SigLIP without its last layer, a fold of its patches into tokens, and a projector, before Qwen2."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.vila.layout import FOLD, VilaLayout
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import MlpConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.vision import PatchEmbedding, VisionTower

_EPS = 1e-5


class Vila(Model):
    def __init__(self, loader: Loader, layout: VilaLayout) -> None:
        self.decoder = Decoder(loader.at("llm"), layout.decoder, "model")
        siglip = loader.at("vision_tower.vision_model", "vision_tower")
        config = layout.vision
        siglip.skip(f"encoder.layers.{config.layers}", "post_layernorm", "head")
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", config, bias=True)
        self._positions = siglip.constant("embeddings.position_embedding.weight", layout.side**2, config.width)
        self._tower = VisionTower(siglip.at("encoder.layers"), config)
        projector = loader.at("mm_projector.layers")
        self._projector = FoldingProjector(projector, layout.side, config.width, layout.decoder.width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        [embeddings] = yield from self._tower.run(x, patches, self._projector)
        return Encoded(embeddings)


class FoldingProjector:
    def __init__(self, loader: Loader, side: int, inputs: int, outputs: int) -> None:
        """`side` is that of a tile, in patches."""
        folded = inputs * FOLD**2
        hidden = inputs * FOLD
        self._side = side
        self._first_norm = Norm(loader.at("1"), folded, _EPS, centred=True)
        self._narrow = Linear(loader.ops, [loader.projection("2", hidden, folded, bias=True)], "gelu")
        self._second_norm = Norm(loader.at("4"), hidden, _EPS, centred=True)
        mlp = MlpConfig(hidden=outputs, activation="gelu", bias=True, up="5", down="7", gate=None)
        self._mlp = Mlp(loader, mlp, hidden, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        """[patches, inputs] -> [tokens, outputs]. Squares at a tile's far edges are filled up with zeros."""
        tiles = x.view(-1, self._side, self._side, x.shape[1])
        missing = -self._side % FOLD
        squares = F.pad(tiles, (0, 0, 0, missing, 0, missing)).unflatten(2, (-1, FOLD)).unflatten(1, (-1, FOLD))
        folded = squares.transpose(2, 3).flatten(3).flatten(0, 2)
        return self._mlp(self._second_norm(self._narrow(self._first_norm(folded))))
