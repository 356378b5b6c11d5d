"""Qwen3's audio encoder, which treats each second of features as a picture before Whisper's blocks."""

import math
from collections.abc import Generator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.parts.audio.encoder import encode_windows
from mirada.families.parts.audio.qwen3_windows import CHUNK_FRAMES, CHUNK_TOKENS, STRIDE
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import MlpConfig, TowerConfig
from mirada.layers.loader import Loader
from mirada.layers.towers.audio import sinusoids
from mirada.layers.towers.tower import Tower


class Qwen3AudioEncoder:
    def __init__(
        self,
        loader: Loader,
        config: TowerConfig,
        bands: int,
        channels: int,
        outputs: int,
        projector: Loader | None = None,
    ) -> None:
        """`channels` are those of the convolutions. `projector` has the last MLP, where it is stored apart."""
        width = config.width
        self._ops = loader.ops
        self._tower = Tower(loader.at("layers"), config)
        self._norm = Norm(loader.at("ln_post"), width, config.eps, centred=True)
        self._convolutions = [
            Linear(loader.ops, [loader.projection(name, channels, inputs, 3, 3, bias=True)], "gelu")
            for name, inputs in (("conv2d1", 1), ("conv2d2", channels), ("conv2d3", channels))
        ]
        self._join_bands = Linear.load(loader, "conv_out", width, channels * math.ceil(bands / STRIDE), bias=False)
        self._positions = loader.ops.constant(sinusoids(CHUNK_TOKENS, width))
        up, down = ("linear_1", "linear_2") if projector else ("proj1", "proj2")
        mlp = MlpConfig(hidden=width, activation=config.mlp.activation, bias=True, up=up, down=down, gate=None)
        self._mlp = Mlp(projector or loader, mlp, width, outputs)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, outputs]"""
        return encode_windows(self._ops, units, self._embed, self._tower, self._project)

    def _embed(self, features: Tensor, tokens: int) -> Tensor:
        """[frames, bands] -> [tokens, width]"""
        frames, bands = features.shape
        x = features.view(-1, min(frames, CHUNK_FRAMES), bands, 1)  # [chunks, time, bands, channels]
        for convolution in self._convolutions:
            # Bands are unfolded first, since the weights are stored as bands by time.
            squares = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(2, 3, 2).unfold(1, 3, 2)
            x = convolution(squares.flatten(3).flatten(0, 2).contiguous()).unflatten(0, squares.shape[:3])
        moments = x.transpose(2, 3).flatten(2).flatten(0, 1).contiguous()
        rows: Tensor = self._join_bands(moments).unflatten(0, x.shape[:2])
        return (rows + self._positions[: x.shape[1]]).flatten(0, 1)[:tokens]

    def _project(self, windows: Sequence[Tensor]) -> Tensor:
        """[tokens, width] for each window -> [all tokens, outputs]"""
        return self._mlp(self._norm(torch.cat(list(windows))))
