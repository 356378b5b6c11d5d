"""The body of an encoder, for pictures and for sound: a stack of blocks that attend within a unit or a window."""

from collections.abc import Callable, Generator, Iterator, Mapping

from torch import Tensor

from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.config import TowerConfig
from mirada.layers.loader import Loader
from mirada.layers.towers.patches import Patches
from mirada.layers.towers.replay import TowerReplays

Head = Callable[[Tensor], Tensor]
"""Makes new tokens of a state."""
AnyBlock = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""It is called as a `Block` is."""
BlockMaker = Callable[[Loader, TowerConfig], AnyBlock]


class Block:
    def __init__(self, loader: Loader, config: TowerConfig) -> None:
        self._ops = loader.ops
        self._heads = config.heads
        width = config.width
        norms = (Norm(loader.at(name), width, config.eps, config.centred) for name in config.norms)
        self._attention_norm, self._mlp_norm = norms
        rows = 3 * width // len(config.qkv)
        qkv = [loader.projection(name, rows, width, bias=name not in config.unbiased) for name in config.qkv]
        self._qkv = Linear(loader.ops, qkv)
        biased = config.output not in config.unbiased
        self._out = Linear.load(loader.with_role("tower_out"), config.output, width, width, bias=biased)
        self._mlp = Mlp(loader.at(config.mlp_prefix) if config.mlp_prefix else loader, config.mlp, width)

    def __call__(self, x: Tensor, starts: Tensor, rotary: Tensor | None) -> Tensor:
        """[patches, width] -> the same, in place."""
        heads = self.heads(x)
        scale = heads[0].shape[2] ** -0.5
        return self.finish(x, self._ops.rotary_attention(heads, rotary, starts, scale))

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        """[patches, width] -> queries, keys and values, each [patches, heads, dim]."""
        qkv = self._qkv(self._attention_norm(x))
        return qkv.view(x.shape[0], 3, self._heads, -1).unbind(1)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """All that follows attention, where rows no longer see each other. `attended` is [patches, heads, dim]."""
        normed = self._out.add_and_norm(attended.flatten(1), x, self._mlp_norm.weights)
        return self._mlp(normed, add_to=x)


class Tower:
    def __init__(self, loader: Loader, config: TowerConfig, block: BlockMaker = Block) -> None:
        self._ops = loader.ops
        self._config = config
        self._blocks = [block(loader.with_role("tower").at(str(index)), config) for index in range(config.layers)]
        self._adapters = loader.adapters
        self._replays = TowerReplays(loader.ops.tower_replays())

    def states(self, x: Tensor, patches: Patches) -> Iterator[Tensor]:
        """The state after each block, [patches, width], valid until the next one is asked for. It overwrites x."""
        for index, block in enumerate(self._blocks):
            starts = patches.unit_starts if index in self._config.full_layers else patches.window_starts
            x = block(x, starts, patches.rotary)
            yield x

    def run(
        self, x: Tensor, patches: Patches, last: Head, inner: Mapping[int, Head] | None = None
    ) -> Generator[None, None, list[Tensor]]:
        """What `last` makes of the last state, then what `inner` make of the states after those blocks."""
        inner_heads = [(layer, head) for layer, head in sorted((inner or {}).items()) if layer < len(self._blocks)]
        heads = [(len(self._blocks) - 1, last), *inner_heads]
        taps = frozenset(layer for layer, _ in heads)
        is_adapted = self._adapters and self._adapters.rows  # The replays were recorded without adapters.
        if not is_adapted and (states := self._replays(self.states, x, patches, taps)):
            return [head(states[layer]) for layer, head in heads]
        outputs: dict[int, Tensor] = {}
        for layer, state in enumerate(self.states(x, patches)):
            outputs |= {place: head(state) for place, (tapped, head) in enumerate(heads) if tapped == layer}
            yield
        return [outputs[place] for place in range(len(heads))]
