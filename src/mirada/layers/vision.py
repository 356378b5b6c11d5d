"""The vision tower of every family: patches in, and a stack of blocks that attend within a unit or a window."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.layers.basic import Linear, Mlp, Norm, Rotary
from mirada.layers.config import MlpConfig, VisionConfig
from mirada.layers.loader import Loader

PatchGrid = tuple[int, int]
"""Rows and columns."""


def in_merge_order(grid: Tensor, merge: int) -> Tensor:
    """[rows, columns, ...] -> [patches, ...], with the patches of each token together, so merging is a view."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, *rest).transpose(1, 2).flatten(0, 3)


class PatchEmbedding:
    def __init__(self, loader: Loader, name: str, config: VisionConfig, bias: bool) -> None:
        self._ops, self._patch = loader.ops, config.patch
        frames = (config.patch.frames,) if config.patch.frames > 1 else ()
        self._project = Linear.load(loader, name, config.width, 3, *frames, *[config.patch.size] * 2, bias=bias)

    def grid(self, unit: Unit) -> PatchGrid:
        return unit.data.shape[1] // self._patch.size, unit.data.shape[2] // self._patch.size

    def __call__(self, units: Sequence[Unit], add_to: Tensor | None = None) -> Tensor:
        """[patches, width], in merge order."""
        return self._project(torch.cat([self._values(unit) for unit in units]), add_to)

    def _values(self, unit: Unit) -> Tensor:
        """[patches, 3 * frames * size * size], normalised."""
        patch, device = self._patch, self._ops.device
        pixels = torch.tensor(unit.data, device=device).expand(patch.frames, -1, -1, -1)
        grid = pixels.unfold(1, patch.size, patch.size).unfold(2, patch.size, patch.size).permute(1, 2, 3, 0, 4, 5)
        values = in_merge_order(grid, patch.merge).flatten(2).float()
        if pixels.dtype == torch.uint8:
            mean, std = torch.tensor([patch.mean, patch.std], device=device)[..., None]
            values.sub_(mean).div_(std)
        return self._ops.constant(values.flatten(1))


@dataclass(frozen=True)
class Patches:
    """How a batch of units goes through the tower. With windows, each window's tokens are brought together."""

    unit_starts: Tensor
    window_starts: Tensor
    rotary: Tensor | None
    order: Tensor | None
    """[tokens]: the token that stands at each place."""

    def sort(self, x: Tensor) -> Tensor:
        """[patches, width], from merge order to the tower's."""
        return x if self.order is None else x.view(len(self.order), -1)[self.order].view(x.shape)

    def unsort(self, tokens: Tensor) -> Tensor:
        """[tokens, width], from the tower's order back."""
        return tokens if self.order is None else tokens[self.order.argsort()]


class VisionBlock:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._ops, self._heads, width = loader.ops, config.heads, config.width
        norms = (Norm(loader.at(name), width, config.eps, config.centred) for name in config.norms)
        self._attention_norm, self._mlp_norm = norms
        rows = 3 * width // len(config.qkv)
        self._qkv = Linear(loader.ops, [loader.projection(name, rows, width, bias=True) for name in config.qkv])
        self._out = Linear.load(loader, config.output, width, width, bias=True)
        self._mlp = Mlp(loader.at("mlp"), config.mlp, width)

    def __call__(self, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same. It may overwrite x."""
        queries, keys, values = self._qkv(self._attention_norm(x)).view(x.shape[0], 3, self._heads, -1).unbind(1)
        if rotary is not None:
            self._ops.rotate(queries, rotary)
            self._ops.rotate(keys, rotary)
        attended = self._ops.attention(queries, keys, values, starts, queries.shape[2] ** -0.5)
        normed = self._ops.add_and_norm(attended.flatten(1), self._out.matrix, x, self._mlp_norm.weights)
        return self._mlp(normed, add_to=x)


class VisionTower:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._config, self._device = config, loader.ops.device
        self._rotary = config.rotary and Rotary(loader.ops, config.rotary)
        self._blocks = [VisionBlock(loader.at(str(index)), config) for index in range(config.layers)]

    def arrange(self, grids: Sequence[PatchGrid]) -> Patches:
        merge, size = self._config.patch.merge, self._config.window
        unit_starts = window_starts = self._starts([rows * columns for rows, columns in grids])
        order = rotary = None
        if size:
            windows = list(_windows([(rows // merge, columns // merge) for rows, columns in grids], size))
            order = torch.cat(windows).to(self._device)
            window_starts = self._starts([len(window) * merge**2 for window in windows])
        if self._rotary:
            places = (torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), dim=2) for grid in grids)
            positions = torch.cat([in_merge_order(place, merge) for place in places]).to(self._device, torch.float32)
            rotary = self._rotary.table(Patches(unit_starts, window_starts, None, order).sort(positions).T.contiguous())
        return Patches(unit_starts, window_starts, rotary, order)

    def states(self, x: Tensor, patches: Patches) -> Iterator[Tensor]:
        """The state after each block, valid until the next one is asked for."""
        for index, block in enumerate(self._blocks):
            starts = patches.unit_starts if index in self._config.full_layers else patches.window_starts
            x = block(x, starts, patches.rotary)
            yield x

    def _starts(self, lengths: Sequence[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self._device)


def _windows(grids: Sequence[PatchGrid], size: int) -> Iterator[Tensor]:
    """The tokens of each window, for grids of tokens. Windows at the far edges are smaller."""
    first = 0
    for rows, columns in grids:
        for band in torch.arange(first, first + rows * columns).view(rows, columns).split(size):
            yield from (window.flatten() for window in band.split(size, dim=1))
        first += rows * columns


class Merger:
    """Makes each square of patches one token of the decoder's width."""

    def __init__(
        self, loader: Loader, config: VisionConfig, outputs: int, names: tuple[str, str, str], merge_first: bool = False
    ) -> None:
        """`names` are those of the norm and the two projections."""
        self._merged = config.width * config.patch.merge**2
        self._normed = self._merged if merge_first else config.width
        self._norm = Norm(loader.at(names[0]), self._normed, config.eps, config.centred)
        mlp = MlpConfig(hidden=self._merged, activation="gelu", bias=True, up=names[1], down=names[2], gate=None)
        self._mlp = Mlp(loader, mlp, self._merged, outputs)

    def __call__(self, x: Tensor) -> Tensor:
        return self._mlp(self._norm(x.view(-1, self._normed)).view(-1, self._merged))
