import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.ernie.layout import ErnieLayout
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import ExpertsConfig, MlpConfig
from mirada.layers.decoder import Decoder
from mirada.layers.experts import MixtureOfExperts, Pool, read_experts
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.vision import PatchEmbedding, VisionTower
from mirada.ops.interface import Projection

_BIAS = "moe_statics.e_score_correction_bias"


class TwoPools(MixtureOfExperts):
    def load_pools(self, loader: Loader, config: ExpertsConfig, width: int) -> list[Pool]:
        """For text, then for vision."""
        configs, count, pools = (config, dataclasses.replace(config, hidden=config.second_hidden)), config.count, []
        if loader.has("text_moe.gate.weight"):  # as transformers holds them in memory
            for own, part in zip(configs, map(loader.at, ("text_moe", "vision_moe")), strict=True):
                router = part.projection("gate", count, width, bias=False)
                [bias] = part.tensor(f"gate.{_BIAS}", 1, count)
                pools.append(Pool(loader.ops, own, router, bias, read_experts(part.at("experts"), own, width)))
            return pools
        biases = loader.tensor(_BIAS, 2, count)
        for index, (own, name) in enumerate(zip(configs, ("gate.weight", "gate.weight_1"), strict=True)):
            router = Projection(loader.tensor(name, width, count).t().contiguous())
            experts = read_experts(loader.at("experts"), own, width, first=index * count)
            pools.append(Pool(loader.ops, own, router, biases[index], experts))
        return pools


class Joiner:
    """Makes one row of several that stand side by side."""

    def __init__(self, loader: Loader, inputs: int, outputs: int, eps: float) -> None:
        up, down, norm = ("fc1", "fc2", "ln") if loader.has("ln.weight") else ("0", "2", "3")
        mlp = MlpConfig(hidden=outputs, activation="gelu", bias=True, up=up, down=down, gate=None)
        self._inputs, self._mlp = inputs, Mlp(loader, mlp, inputs, outputs)
        self._norm = Norm(loader.at(norm), outputs, eps, centred=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(self._mlp(x.view(-1, self._inputs)))


class Ernie(Model):
    def __init__(self, loader: Loader, layout: ErnieLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, "model.language_model", "model", mixture=TwoPools)
        vision = dataclasses.replace(layout.vision, patch=dataclasses.replace(layout.vision.patch, frames=1))
        tower = loader.at("vision_model", "model.vision_model", "model.vision_tower")
        self._embed = PatchEmbedding(tower, "patch_embed.proj", vision, bias=False)
        self._tower = VisionTower(tower.at("blocks"), vision)
        self._tower_norm = Norm(tower.at("ln"), vision.width, vision.eps, centred=True)
        resampler, merged = loader.at("model.resampler_model"), vision.width * vision.patch.merge**2
        self._in_space = Joiner(resampler.at("spatial_linear"), merged, merged, vision.eps)
        self._in_time = Joiner(resampler.at("temporal_linear"), 2 * merged, merged, vision.eps)
        self._project = Linear.load(resampler, "mlp", layout.decoder.width, merged, bias=True)
        self._norm = Norm(resampler.at("after_norm"), layout.decoder.width, layout.decoder.eps)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The tower sees each frame alone. An image then stands for both frames of a pair."""
        frames = [Unit(frame[None], unit.tokens) for unit in units for frame in unit.data]
        patches = self._tower.arrange([self._embed.grid(frame) for frame in frames])
        [x] = yield from self._tower.run(self._embed(frames), patches, self._tower_norm)
        yield
        own = self._in_space(x).split([len(unit.data) * unit.tokens for unit in units])
        pairs = [torch.hstack([rows[: u.tokens], rows[-u.tokens :]]) for u, rows in zip(units, own, strict=True)]
        yield
        return Encoded(self._norm(self._project(self._in_time(torch.cat(pairs)))))
