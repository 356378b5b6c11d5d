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
from mirada.layers.vision import PatchEmbedding, VisionTower

EPS = 1e-5


class Projector:
    def __init__(self, loader: Loader, inputs: int, outputs: int) -> None:
        folded, hidden = inputs * FOLD**2, inputs * FOLD
        self._first_norm = Norm(loader.at("1"), folded, EPS, centred=True)
        self._narrow = Linear(loader.ops, [loader.projection("2", hidden, folded, bias=True)], "gelu")
        self._second_norm = Norm(loader.at("4"), hidden, EPS, centred=True)
        mlp = MlpConfig(hidden=outputs, activation="gelu", bias=True, up="5", down="7", gate=None)
        self._mlp = Mlp(loader, mlp, hidden, outputs)

    def __call__(self, tiles: Tensor) -> Tensor:
        """[tiles, side, side, inputs] -> [tokens, outputs]. Squares at the far edges are filled up with zeros."""
        missing = -tiles.shape[1] % FOLD
        squares = F.pad(tiles, (0, 0, 0, missing, 0, missing)).unflatten(2, (-1, FOLD)).unflatten(1, (-1, FOLD))
        folded = squares.transpose(2, 3).flatten(3).flatten(0, 2)
        return self._mlp(self._second_norm(self._narrow(self._first_norm(folded))))


class Vila(Model):
    def __init__(self, loader: Loader, layout: VilaLayout) -> None:
        self.decoder = Decoder(loader.at("llm"), layout.decoder, "model")
        siglip, vision = loader.at("vision_tower.vision_model", "vision_tower"), layout.vision
        siglip.skip(f"encoder.layers.{vision.layers}", "post_layernorm", "head")
        self._embed = PatchEmbedding(siglip, "embeddings.patch_embedding", vision, bias=True)
        self._positions = siglip.constant("embeddings.position_embedding.weight", layout.side**2, vision.width)
        self._tower = VisionTower(siglip.at("encoder.layers"), vision)
        self._projector = Projector(loader.at("mm_projector.layers"), vision.width, layout.decoder.width)
        self._shape = (-1, layout.side, layout.side, vision.width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        x = self._embed(units, add_to=self._positions.repeat(len(units), 1))
        patches = self._tower.arrange([self._embed.grid(unit) for unit in units])
        [embeddings] = yield from self._tower.run(x, patches, lambda state: self._projector(state.view(self._shape)))
        return Encoded(embeddings)
