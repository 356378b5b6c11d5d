"""The 12B's encoders, which have no tower: each token is a projection of its own pixels or samples."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.gemma4.config import RawPictureConfig, RawSoundConfig
from mirada.families.gemma4.embedder import AxialPositions, MediaEmbedder
from mirada.families.parts.towers import upload
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader
from mirada.layers.towers.vision import PatchCutter

_EPS = 1e-5  # The layer norms have PyTorch's default, whatever the config says.


class RawPictureEncoder:
    def __init__(self, loader: Loader, config: RawPictureConfig, outputs: int) -> None:
        self._ops = loader.ops
        width = config.width
        inputs = 3 * config.patch.size**2
        vision = loader.at("model.vision_embedder", "model.embed_vision")
        self._cut = PatchCutter(loader.ops, config.patch, channels_last=True)
        self._pixel_norm = Norm(vision.at("patch_ln1"), inputs, _EPS, centred=True)
        self._project = Linear.load(vision, "patch_dense", width, inputs, bias=True)
        self._patch_norm = Norm(vision.at("patch_ln2"), width, _EPS, centred=True)
        tables = vision.tensor("pos_embedding", config.positions, 2, width).transpose(0, 1)
        self._positions = AxialPositions(loader.ops, tables, merge=1)
        self._position_norm = Norm(vision.at("pos_norm"), width, _EPS, centred=True)
        embedder = loader.at("model.embed_vision.multimodal_embedder", "model.embed_vision")
        self._embedder = MediaEmbedder(embedder, outputs, width, config.eps)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, outputs]"""
        x = self._patch_norm(self._project(self._pixel_norm(self._cut(units))))
        yield
        self._ops.add(self._positions([self._cut.grid(unit) for unit in units]), to=x)
        return self._embedder(self._position_norm(x))


class RawSoundEncoder:
    def __init__(self, loader: Loader, config: RawSoundConfig, outputs: int) -> None:
        self._ops = loader.ops
        self._embedder = MediaEmbedder(loader.at("model.embed_audio"), outputs, config.samples, config.eps)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, outputs]"""
        samples = torch.cat([upload(self._ops, unit) for unit in units])
        yield
        return self._embedder(self._ops.constant(samples))
