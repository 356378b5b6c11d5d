"""The vision tower of every family: patches in, and a stack of blocks that attend within each unit."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Pixels
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import PatchConfig, VisionConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Ops


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, ...] -> [patches, ...], with the patches of each token together, so merging is a view."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, *rest).transpose(1, 2).flatten(0, 3)


def patches_of(ops: Ops, pixels: Pixels, config: PatchConfig) -> Tensor:
    """[frames, height, width, 3] bytes -> [patches, 3 * frames * size * size], normalised, in merge order."""
    size = config.size
    grid = torch.tensor(pixels, device=ops.device).unfold(1, size, size).unfold(2, size, size)
    patches = in_merge_order(grid.permute(1, 2, 3, 0, 4, 5), config.merge).flatten(2).float()
    mean, std = torch.tensor([config.mean, config.std], device=ops.device)[..., None]
    return ops.constant(patches.sub_(mean).div_(std).flatten(1))


def starts_of(ops: Ops, lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=ops.device)


class VisionBlock:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._ops, self._heads, width = loader.ops, config.heads, config.width
        self._attention_norm, self._mlp_norm = (Norm(loader.at(n), width, config.eps, True) for n in config.norms)
        rows = 3 * width // len(config.qkv)
        self._qkv = Linear(loader.ops, [loader.projection(name, rows, width, bias=True) for name in config.qkv])
        self._out = Linear.load(loader, config.output, width, width, bias=True)
        self._mlp = Mlp(loader.at("mlp"), config.mlp, width)

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        """[patches, width] -> the same. It may overwrite x."""
        queries, keys, values = self._qkv(self._attention_norm(x)).view(x.shape[0], 3, self._heads, -1).unbind(1)
        attended = self._ops.attention(queries, keys, values, starts, queries.shape[2] ** -0.5)
        x = self._out(attended.flatten(1), add_to=x)
        return self._mlp(self._mlp_norm(x), add_to=x)


class VisionTower:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._blocks = [VisionBlock(loader.at(str(index)), config) for index in range(config.layers)]

    def states(self, x: Tensor, starts: Tensor) -> Iterator[Tensor]:
        """The state after each block, valid until the next one is asked for."""
        for block in self._blocks:
            x = block(x, starts)
            yield x
