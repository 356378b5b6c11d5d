import itertools
from collections.abc import Sequence

import torch

from mirada.core.media import Encoded, Unit
from mirada.layers.basic import Mlp, Norm
from mirada.layers.config import MlpConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.vision import PatchEmbedding, VisionTower
from mirada_llava.layout import LlavaLayout


class Llava(Model):
    def __init__(self, loader: Loader, layout: LlavaLayout) -> None:
        self.decoder = Decoder(loader.at("language_model"), layout.decoder, "model")
        clip = loader.at("vision_tower.vision_model", "vision_tower")
        vision = layout.vision
        self._embed = PatchEmbedding(clip, "embeddings.patch_embedding", vision, bias=False)
        self._first = clip.constant("embeddings.class_embedding", vision.width)
        self._positions = clip.constant("embeddings.position_embedding.weight", 1 + layout.tokens, vision.width)
        self._norm = Norm(clip.at("pre_layrnorm"), vision.width, vision.eps, centred=True)
        self._tower = VisionTower(clip.at("encoder.layers"), vision)
        self._depth = vision.layers - 1  # The features come from the last block but one.
        clip.skip("post_layernorm")  # LLaVA does not use it, and a tensor that is left over is an error.
        width = layout.decoder.width
        mlp = MlpConfig(hidden=width, activation="gelu", bias=True, up="linear_1", down="linear_2", gate=None)
        self._project = Mlp(loader.at("multi_modal_projector"), mlp, vision.width, width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        patches = self._embed(units).view(len(units), -1, len(self._first))
        x = torch.cat([self._first.expand(len(units), 1, -1), patches], dim=1) + self._positions
        rows = self._tower.arrange([(1, x.shape[1])] * len(units))
        for state in itertools.islice(self._tower.states(self._norm(x.flatten(0, 1)), rows), self._depth):
            features = state.view(x.shape)[:, 1:]
            yield
        return Encoded(self._project(features.flatten(0, 1)))
