"""The small layers that towers and decoders are made of."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.layers.config import MlpConfig, RotaryConfig
from mirada.layers.loader import Loader
from mirada.ops.activation import Activation
from mirada.ops.interface import NormWeights, Ops, Projection


class Linear:
    def __init__(
        self,
        ops: Ops,
        projections: Sequence[Projection],
        activation: Activation | None = None,
        gate: Projection | None = None,
    ) -> None:
        self._ops, self.activation = ops, activation
        self.matrix = ops.pack(projections, gate)

    @classmethod
    def load(cls, loader: Loader, name: str, outputs: int, *inputs: int, bias: bool) -> "Linear":
        return cls(loader.ops, [loader.projection(name, outputs, *inputs, bias=bias)])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self._ops.linear(x, self.matrix, self.activation, add_to)


class Norm:
    """A layer norm if `centred`, else an RMS norm."""

    def __init__(self, loader: Loader, width: int, eps: float, centred: bool = False) -> None:
        self._ops = loader.ops
        self.weights = NormWeights(
            loader.constant("weight", width), loader.constant("bias", width) if centred else None, eps
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._ops.norm(x, *self.weights)


class Mlp:
    """Under tensor parallelism it gives this device's part of a sum."""

    def __init__(self, loader: Loader, config: MlpConfig, inputs: int, outputs: int | None = None) -> None:
        hidden, own = config.hidden, loader.share(config.hidden)
        gate: Projection | None
        if config.gate == config.up and loader.place.shards.count == 1:
            both = loader.projection(config.up, 2 * hidden, inputs, bias=config.bias)
            gate, up = map(both.rows, torch.arange(2 * hidden).chunk(2))
        else:
            before = hidden * (config.gate == config.up)
            shape, after = (before + hidden, inputs), slice(before + own.start, before + own.stop)
            gate = loader.projection(config.gate, *shape, bias=config.bias, rows=own) if config.gate else None
            up = loader.projection(config.up, *shape, bias=config.bias, rows=after)
        self.up = Linear(loader.ops, [up], config.activation, gate)
        loader = loader.with_role("decoder_down") if loader.role == "decoder" else loader
        down = loader.projection(config.down, outputs or inputs, hidden, bias=config.bias, columns=own)
        self.down = Linear(loader.ops, [down])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self.down(self.up(x), add_to)


class Rotary:
    def __init__(self, ops: Ops, config: RotaryConfig) -> None:
        self._ops = ops
        self._frequencies = torch.tensor(config.frequencies, dtype=torch.float32, device=ops.device)
        self._axes = torch.tensor(config.axes, dtype=torch.int32, device=ops.device)

    def table(self, positions: Tensor) -> Tensor:
        """[axes, rows] -> what `Ops.rotate` takes. It is made once and serves every layer."""
        return self._ops.rotary_table(positions, self._frequencies, self._axes)
