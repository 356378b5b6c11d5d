"""The body of an encoder, for pictures and for sound: a stack of blocks that attend within a unit or a window."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping

import torch
from torch import Tensor

from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import TowerConfig
from mirada.layers.loader import Loader
from mirada.layers.patches import Patches
from mirada.layers.replay import Taps, TowerReplays
from mirada.ops.interface import Compilation, Ops

EXAMPLE_SIDE = 36  # in patches: the compiler tunes for the size that it is shown

Head = Callable[[Tensor], Tensor]
"""Makes new tokens of a state."""


class Block:
    def __init__(self, loader: Loader, config: TowerConfig) -> None:
        self._heads, width = config.heads, config.width
        norms = (Norm(loader.at(name), width, config.eps, config.centred) for name in config.norms)
        self._attention_norm, self._mlp_norm = norms
        rows = 3 * width // len(config.qkv)
        qkv = [loader.projection(name, rows, width, bias=name not in config.unbiased) for name in config.qkv]
        self._qkv = Linear(loader.ops, qkv)
        biased = config.output not in config.unbiased
        self._out = Linear.load(loader.with_role("tower_out"), config.output, width, width, bias=biased)
        self._mlp = Mlp(loader.at(config.mlp_prefix) if config.mlp_prefix else loader, config.mlp, width)

    def __call__(self, ops: Ops, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same. It may overwrite x. A compiler traces this with `ops` of its own."""
        heads = self.heads(ops, x)
        return self.finish(ops, x, ops.rotary_attention(heads, rotary, starts, heads[0].shape[2] ** -0.5))

    def heads(self, ops: Ops, x: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values."""
        qkv = ops.linear(ops.norm(x, *self._attention_norm.weights), self._qkv.matrix)
        return qkv.view(x.shape[0], 3, self._heads, -1).unbind(1)

    def finish(self, ops: Ops, x: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention, where rows no longer see each other."""
        normed = ops.add_and_norm(attended.flatten(1), self._out.matrix, x, self._mlp_norm.weights)
        hidden = ops.linear(normed, self._mlp.up.matrix, self._mlp.up.activation)
        return ops.linear(hidden, self._mlp.down.matrix, add_to=x)


def _run_block(ops: Ops, block: Block, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
    """The block is an argument, so that one compilation serves them all."""
    return block(ops, x, starts, rotary)


class Tower:
    def __init__(self, loader: Loader, config: TowerConfig) -> None:
        self._config, self._ops = config, loader.ops
        self._blocks = [Block(loader.with_role("tower").at(str(index)), config) for index in range(config.layers)]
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

    def example_patches(self) -> Patches:
        starts = self._ops.upload(torch.arange(3, dtype=torch.int32) * EXAMPLE_SIDE**2)
        return Patches(starts, starts, None)

    def _example(self) -> tuple[Block, Tensor, Tensor, Tensor | None]:
        patches, width = self.example_patches(), self._config.width
        x = torch.arange(int(patches.unit_starts[-1]) * width, device=self._ops.device).view(-1, width).sin()
        return self._blocks[0], self._ops.constant(x), patches.window_starts, patches.rotary
