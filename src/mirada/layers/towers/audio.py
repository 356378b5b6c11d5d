"""What is particular to a tower for sound: convolutions along time, and a table of positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.loader import Loader
from mirada.ops.activation import Activation


class Conv1d:
    """Three frames wide and padded with zeros. It runs as a product, of each frame beside its neighbours."""

    def __init__(
        self, loader: Loader, name: str, outputs: int, inputs: int, stride: int = 1, activation: Activation = "gelu"
    ) -> None:
        self._stride = stride
        self._project = Linear(loader.ops, [loader.projection(name, outputs, inputs, 3, bias=True)], activation)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """One unit's [frames, inputs] -> [frames / stride, rounded up, outputs]"""
        return self._project(F.pad(x, (0, 0, 1, 1)).unfold(0, 3, self._stride).flatten(1), add_to)


def sinusoids(length: int, width: int) -> Tensor:
    """[length, width] float32: sines, then cosines, with periods from 2π to 10,000 times that."""
    rates = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2))
    angles = torch.arange(length)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)
