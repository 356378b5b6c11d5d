"""Convolutions over one [height, width, channels] grid. With the channels last, a dense one is a plain product."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.layers.basic import Linear
from mirada.layers.loader import Loader

_LINES_AT_ONCE = 16  # The windows are written out for only so many lines of output, to bound their memory.


class DenseConv:
    def __init__(
        self, loader: Loader, name: str, outputs: int, inputs: int, size: int = 1, stride: int = 1, bias: bool = False
    ) -> None:
        self.size = size
        self.stride = stride
        stored = loader.without_adapters().projection(name, outputs, inputs, size, size, bias=bias)
        weight = stored.weight.unflatten(1, (inputs, -1)).transpose(1, 2).flatten(1)
        self._product = Linear(loader.ops, [dataclasses.replace(stored, stored=weight)])

    def __call__(self, x: Tensor) -> Tensor:
        """[height, width, inputs], already padded -> [fewer, fewer, outputs]"""
        windows = x.unfold(0, self.size, self.stride).unfold(1, self.size, self.stride).permute(0, 1, 3, 4, 2)
        bands = windows.split(_LINES_AT_ONCE) if self.size > 1 else [windows]
        rows = [self._product(band.contiguous().flatten(2).flatten(0, 1)) for band in bands]
        joined = torch.cat(rows) if len(rows) > 1 else rows[0]
        return joined.view(*windows.shape[:2], -1)


class DepthwiseConv:
    def __init__(self, loader: Loader, name: str, channels: int, size: int, stride: int = 1) -> None:
        self.size = size
        self.stride = stride
        self._weight = loader.constant(f"{name}.weight", channels, 1, size, size)

    def __call__(self, x: Tensor) -> Tensor:
        """[height, width, channels], already padded -> [fewer, fewer, channels]"""
        y = F.conv2d(x[None].permute(0, 3, 1, 2), self._weight, stride=self.stride, groups=x.shape[2])
        return y[0].permute(1, 2, 0).contiguous()
