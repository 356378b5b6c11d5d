"""Qwen3-VL's tower under other names, and an audio tower that treats each second of features as a picture."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.families.qwen2_5_omni.model import AudioTower, Thinker
from mirada.families.qwen2_vl.model import Qwen2Vl
from mirada.families.qwen3_omni.inputs import PIECE, STRIDE
from mirada.families.qwen3_omni.layout import Qwen3OmniLayout
from mirada.families.qwen3_vl.model import Qwen3Vl
from mirada.layers.audio import sinusoids
from mirada.layers.basic import Linear, Mlp
from mirada.layers.config import MlpConfig
from mirada.layers.loader import Loader


class PiecedAudioTower(AudioTower):
    def __init__(self, loader: Loader, layout: Qwen3OmniLayout) -> None:
        super().__init__(loader, layout)
        width, channels = layout.audio.width, layout.channels
        self._convolutions = [
            Linear(self._ops, [loader.projection(f"conv2d{number}", channels, inputs, 3, 3, bias=True)], "gelu")
            for number, inputs in ((1, 1), (2, channels), (3, channels))
        ]
        folded = channels * math.ceil(layout.windows.bands / STRIDE)
        self._fold = Linear.load(loader, "conv_out", width, folded, bias=False)
        self._table = self._ops.constant(sinusoids(math.ceil(PIECE / STRIDE), width))
        mlp = MlpConfig(
            hidden=width, activation=layout.audio.mlp.activation, bias=True, up="proj1", down="proj2", gate=None
        )
        self._mlp = Mlp(loader, mlp, width, layout.decoder.width)

    def embed(self, features: Tensor, tokens: int) -> Tensor:
        x = features.view(-1, min(len(features), PIECE), features.shape[1], 1)  # [pieces, time, bands, channels]
        for convolution in self._convolutions:
            squares = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(2, 3, 2).unfold(1, 3, 2)  # the weights are bands by time
            x = convolution(squares.flatten(3).flatten(0, 2).contiguous()).unflatten(0, squares.shape[:3])
        rows: Tensor = self._fold(x.transpose(2, 3).flatten(2).flatten(0, 1).contiguous()).unflatten(0, x.shape[:2])
        return (rows + self._table[: x.shape[1]]).flatten(0, 1)[:tokens]

    def head(self, rows: Sequence[Tensor]) -> Tensor:
        return self._mlp(self._norm(torch.cat(list(rows))))


class Qwen3Omni(Thinker[Qwen3OmniLayout], Qwen3Vl[Qwen3OmniLayout]):
    audio_tower = PiecedAudioTower
    merger_names = Qwen2Vl.merger_names
    inner_mergers_name = "merger_list"
