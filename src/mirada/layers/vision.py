"""The vision tower of every family: patches in, and a stack of blocks that attend within a unit or a window."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import MlpConfig, VisionConfig
from mirada.layers.loader import Loader
from mirada.layers.patches import Arranger, Patches, PatchGrid
from mirada.layers.replay import Taps, TowerReplays
from mirada.ops.interface import Compilation, Ops

EXAMPLE_SIDE = 36  # in patches: the compiler tunes for the size that it is shown

Head = Callable[[Tensor], Tensor]
"""Makes new tokens of a state."""


class PatchEmbedding:
    def __init__(self, loader: Loader, name: str, config: VisionConfig, bias: bool) -> None:
        self._ops, self._patch = loader.ops, config.patch
        frames = (config.patch.frames,) if config.patch.frames > 1 else ()
        self._project = Linear.load(loader, name, config.width, 3, *frames, *[config.patch.size] * 2, bias=bias)
        self._mean, self._std = torch.tensor([config.patch.mean, config.patch.std]).to(loader.ops.device)[..., None]

    def grid(self, unit: Unit) -> PatchGrid:
        return unit.data.shape[1] // self._patch.size, unit.data.shape[2] // self._patch.size

    def __call__(self, units: Sequence[Unit], add_to: Tensor | None = None) -> Tensor:
        """[patches, width], in merge order."""
        runs = itertools.groupby(units, lambda unit: (unit.data.shape, unit.data.dtype))
        values = [self._values(list(alike)) for _, alike in runs]
        return self._project(torch.cat(values) if len(values) > 1 else values[0], add_to)

    def _values(self, units: Sequence[Unit]) -> Tensor:
        """[patches, 3 * frames * size * size], normalised, for units of one shape."""
        size, merge, frames = self._patch.size, self._patch.merge, self._patch.frames
        sources = [torch.from_numpy(np.require(unit.data, requirements=["C", "W"])) for unit in units]
        pixels = torch.empty(len(units), *sources[0].shape, dtype=sources[0].dtype, device=self._ops.device)
        for source, place in zip(sources, pixels, strict=True):
            self._ops.upload(source, place)
        rows, columns = self.grid(units[0])
        whole = pixels[:, :, : rows * size, : columns * size].expand(-1, frames, -1, -1, -1)
        cut = whole.unflatten(3, (-1, merge, size)).unflatten(2, (-1, merge, size))
        values = cut.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3, frames * size**2).float()
        if pixels.dtype == torch.uint8:
            values.sub_(self._mean).div_(self._std)
        return self._ops.constant(values.flatten(1))


class VisionBlock:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._heads, width = config.heads, config.width
        norms = (Norm(loader.at(name), width, config.eps, config.centred) for name in config.norms)
        self._attention_norm, self._mlp_norm = norms
        rows = 3 * width // len(config.qkv)
        self._qkv = Linear(loader.ops, [loader.projection(name, rows, width, bias=True) for name in config.qkv])
        self._out = Linear.load(loader, config.output, width, width, bias=True)
        self._mlp = Mlp(loader.at("mlp"), config.mlp, width)

    def __call__(self, ops: Ops, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same. It may overwrite x. A compiler traces this with `ops` of its own."""
        qkv = ops.linear(ops.norm(x, *self._attention_norm.weights), self._qkv.matrix)
        heads = qkv.view(x.shape[0], 3, self._heads, -1).unbind(1)
        attended = ops.rotary_attention(heads, rotary, starts, heads[0].shape[2] ** -0.5)
        normed = ops.add_and_norm(attended.flatten(1), self._out.matrix, x, self._mlp_norm.weights)
        hidden = ops.linear(normed, self._mlp.up.matrix, self._mlp.up.activation)
        return ops.linear(hidden, self._mlp.down.matrix, add_to=x)


def _run_block(ops: Ops, block: VisionBlock, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
    """The block is an argument, so that one compilation serves them all."""
    return block(ops, x, starts, rotary)


class VisionTower:
    def __init__(self, loader: Loader, config: VisionConfig) -> None:
        self._config, self._ops = config, loader.ops
        self.arrange = Arranger(loader.ops, config)
        self._blocks = [VisionBlock(loader.with_role("tower").at(str(index)), config) for index in range(config.layers)]
        self._run_block: Callable[..., Tensor] = functools.partial(_run_block, loader.ops)
        self._replays: TowerReplays | None = None
        self._compilation: Compilation | None = None
        self._may_compile = self._used = False

    def speed_up(self, compiling: bool) -> None:
        """From now on it is captured and compiled, where the back end does that."""
        self._replays = TowerReplays(self._ops) if self._ops.captures_any_work else None
        self._may_compile, self._used = compiling and self._ops.compiles, False

    def between_steps(self, idle: bool) -> None:
        """Compiling starts only once an answer has needed the tower, and is over."""
        if idle and self._used and self._may_compile:
            self._may_compile = False
            with contextlib.suppress(torch.OutOfMemoryError):
                self._compilation = self._ops.compile(_run_block, self._example())
        if self._compilation and (compiled := self._compilation.poll(idle)):
            self._run_block, self._compilation = compiled, None
            if self._replays:
                self._replays.forget()

    def close(self) -> None:
        if compilation := self._compilation:
            compilation.cancel()

    def states(self, x: Tensor, patches: Patches) -> Iterator[Tensor]:
        """The state after each block, valid until the next one is asked for. This is never captured."""
        self._used = True
        for index, block in enumerate(self._blocks):
            starts = patches.unit_starts if index in self._config.full_layers else patches.window_starts
            x = self._run_block(block, x, starts, patches.rotary)
            yield x

    def run(
        self, x: Tensor, patches: Patches, last: Head, inner: Mapping[int, Head] | None = None
    ) -> Generator[None, None, list[Tensor]]:
        """What `last` makes of the last state, then what `inner` make of the states after those blocks."""
        heads = [
            (len(self._blocks) - 1, last),
            *sorted(item for item in (inner or {}).items() if item[0] < len(self._blocks)),
        ]
        taps = tuple(sorted({index for index, _ in heads}))
        if self._replays and (states := self._replays(self._tapped, x, patches, taps)):
            return [head(states[taps.index(index)]) for index, head in heads]
        outputs: dict[int, Tensor] = {}
        for layer, state in enumerate(self.states(x, patches)):
            outputs |= {place: head(state) for place, (index, head) in enumerate(heads) if index == layer}
            yield
        return [outputs[place] for place in range(len(heads))]

    def _tapped(self, x: Tensor, patches: Patches, taps: Taps) -> list[Tensor]:
        return [state.clone() for index, state in enumerate(self.states(x, patches)) if index in taps]

    def _example(self) -> tuple[VisionBlock, Tensor, Tensor, Tensor | None]:
        side = EXAMPLE_SIDE // self._config.patch.merge * self._config.patch.merge
        patches, rows, width = self.arrange([(side, side)] * 2), 2 * side**2, self._config.width
        x = torch.arange(rows * width, device=self._ops.device).view(rows, width).sin()
        return self._blocks[0], self._ops.constant(x), patches.window_starts, patches.rotary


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
