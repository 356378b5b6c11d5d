"""The small layers that towers and decoders are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.layers.config import MlpConfig, RotaryConfig
from mirada.layers.loader import Loader
from mirada.ops.activation import Activation
from mirada.ops.interface import NormWeights, Ops, Projection


class Linear:
    """One product, whose outputs are those of all the `projections` side by side."""

    def __init__(
        self,
        ops: Ops,
        projections: Sequence[Projection],
        activation: Activation | None = None,
        gate: Projection | None = None,
    ) -> None:
        self._ops = ops
        self.activation = activation
        self.matrix = ops.pack(projections, gate)

    @classmethod
    def load(cls, loader: Loader, name: str, outputs: int, *inputs: int, bias: bool) -> "Linear":
        return cls(loader.ops, [loader.projection(name, outputs, *inputs, bias=bias)])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs], which is added to `add_to` in place if that is given."""
        return self._ops.linear(x, self.matrix, self.activation, add_to)


class Norm:
    """A layer norm if `centred`, else an RMS norm."""

    def __init__(self, loader: Loader, width: int, eps: float, centred: bool = False) -> None:
        self._ops = loader.ops
        weight = loader.tensor("weight", width)
        if loader.norm_offset:
            # In 16 bits, the sum would lose the last digits of a small weight.
            weight = weight.to(loader.ops.device, torch.float32) + loader.norm_offset
        else:
            weight = loader.ops.constant(weight)
        bias = loader.constant("bias", width) if centred else None
        self.weights = NormWeights(weight, bias, eps)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] or [rows, heads, width] -> the same."""
        return self._ops.norm(x, *self.weights)


class MlpWeights(NamedTuple):
    gate: Projection | None
    up: Projection
    down: Projection


def read_mlp(loader: Loader, config: MlpConfig, inputs: int, outputs: int) -> MlpWeights:
    """Under tensor parallelism, only this device's share of the hidden channels is read."""
    hidden = config.hidden
    own = loader.share(hidden)
    gate: Projection | None = None
    if config.gate != config.up:
        if config.gate:
            gate = loader.projection(config.gate, hidden, inputs, bias=config.bias, rows=own)
        up = loader.projection(config.up, hidden, inputs, bias=config.bias, rows=own)
    elif loader.place.shards.count == 1:
        both = loader.projection(config.up, 2 * hidden, inputs, bias=config.bias)
        gate = both.rows(torch.arange(hidden))
        up = both.rows(torch.arange(hidden, 2 * hidden))
    else:
        after_gate = slice(hidden + own.start, hidden + own.stop)
        gate = loader.projection(config.up, 2 * hidden, inputs, bias=config.bias, rows=own)
        up = loader.projection(config.up, 2 * hidden, inputs, bias=config.bias, rows=after_gate)
    if loader.role == "decoder":
        loader = loader.with_role("decoder_down")
    down = loader.projection(config.down, outputs, hidden, bias=config.bias, columns=own)
    return MlpWeights(gate, up, down)


class Mlp:
    """Under tensor parallelism it gives this device's part of a sum."""

    def __init__(self, loader: Loader, config: MlpConfig, inputs: int, outputs: int | None = None) -> None:
        weights = read_mlp(loader, config, inputs, outputs or inputs)
        self.up = Linear(loader.ops, [weights.up], config.activation, weights.gate)
        self.down = Linear(loader.ops, [weights.down])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""
        return self.down(self.up(x), add_to)


class Rotary:
    def __init__(self, ops: Ops, config: RotaryConfig) -> None:
        self._ops = ops
        self._frequencies = torch.tensor(config.frequencies, dtype=torch.float32, device=ops.device)
        self._axes = torch.tensor(config.axes, dtype=torch.int32, device=ops.device)

    def table(self, positions: Tensor) -> Tensor:
        """[axes, rows] -> what `Ops.rotate` takes. It is made once and serves every layer."""
        return self._ops.rotary_table(positions, self._frequencies, self._axes)
