"""A tower that sees each frame, a resampler in space and time, and a decoder with experts for text and for vision."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.ernie.layout import ErnieLayout
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import ExpertsConfig, MlpConfig
from mirada.layers.decoder import Decoder
from mirada.layers.expert_weights import read_experts
from mirada.layers.experts import MixtureOfExperts, StoredPool
from mirada.layers.layer import DecoderLayer
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.vision import PatchEmbedding, VisionTower
from mirada.ops.interface import Projection

_BIAS = "moe_statics.e_score_correction_bias"


class TwoPools(MixtureOfExperts):
    def load_pools(self, loader: Loader, config: ExpertsConfig, width: int) -> list[StoredPool]:
        """The pool for text, and then that for vision."""
        configs = [config, dataclasses.replace(config, hidden=config.second_hidden)]
        count = config.count
        pools = []
        if loader.has("text_moe.gate.weight"):  # This is how transformers holds them in memory.
            for own, name in zip(configs, ("text_moe", "vision_moe"), strict=True):
                part = loader.at(name)
                router = part.projection("gate", count, width, bias=False)
                [bias] = part.tensor(f"gate.{_BIAS}", 1, count)
                pools.append(StoredPool(own, router, bias, read_experts(part.at("experts"), own, width)))
            return pools
        biases = loader.tensor(_BIAS, 2, count)
        for index, (own, name) in enumerate(zip(configs, ("gate.weight", "gate.weight_1"), strict=True)):
            router = Projection(loader.tensor(name, width, count).t().contiguous())
            experts = read_experts(loader.at("experts"), own, width, first=index * count)
            pools.append(StoredPool(own, router, biases[index], experts))
        return pools


class Joiner:
    """Makes one row of several that stand side by side."""

    def __init__(self, loader: Loader, inputs: int, outputs: int, eps: float) -> None:
        up, down, norm = ("fc1", "fc2", "ln") if loader.has("ln.weight") else ("0", "2", "3")
        mlp = MlpConfig(hidden=outputs, activation="gelu", bias=True, up=up, down=down, gate=None)
        self._inputs = inputs
        self._mlp = Mlp(loader, mlp, inputs, outputs)
        self._norm = Norm(loader.at(norm), outputs, eps, centred=True)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows * n, inputs / n] -> [rows, outputs]"""
        return self._norm(self._mlp(x.view(-1, self._inputs)))


class Ernie(Model):
    def __init__(self, loader: Loader, layout: ErnieLayout) -> None:
        layer = functools.partial(DecoderLayer, mixture=TwoPools)
        self.decoder = Decoder(loader, layout.decoder, "model.language_model", "model", layer=layer)

        config = dataclasses.replace(layout.vision, patch=dataclasses.replace(layout.vision.patch, frames=1))
        tower = loader.at("vision_model", "model.vision_model", "model.vision_tower")
        self._embed = PatchEmbedding(tower, "patch_embed.proj", config, bias=False)
        self._tower = VisionTower(tower.at("blocks"), config)
        self._tower_norm = Norm(tower.at("ln"), config.width, config.eps, centred=True)

        resampler = loader.at("model.resampler_model")
        merged = config.width * config.patch.merge**2
        self._join_in_space = Joiner(resampler.at("spatial_linear"), merged, merged, config.eps)
        self._join_in_time = Joiner(resampler.at("temporal_linear"), 2 * merged, merged, config.eps)
        self._project = Linear.load(resampler, "mlp", layout.decoder.width, merged, bias=True)
        self._norm = Norm(resampler.at("after_norm"), layout.decoder.width, layout.decoder.eps)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The tower sees each frame alone. An image then stands for both frames of a pair."""
        frames = [Unit(frame[None], unit.tokens) for unit in units for frame in unit.data]
        patches = self._tower.arrange([self._embed.grid(frame) for frame in frames])
        [x] = yield from self._tower.run(self._embed(frames), patches, self._tower_norm)
        yield
        rows_by_unit = self._join_in_space(x).split([len(unit.data) * unit.tokens for unit in units])
        pairs = []
        for unit, rows in zip(units, rows_by_unit, strict=True):
            pairs.append(torch.hstack([rows[: unit.tokens], rows[-unit.tokens :]]))
        yield
        return Encoded(self._norm(self._project(self._join_in_time(torch.cat(pairs)))))
