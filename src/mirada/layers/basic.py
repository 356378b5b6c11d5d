"""The small layers that towers and decoders are made of."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.core.adapters import AdapterTarget
from mirada.layers.adapters.linear import AdaptedProduct
from mirada.layers.adapters.slots import Updates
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
        parts = [gate, *projections] if gate else projections
        origins = [part.origin for part in parts if part.origin]
        self._adapted = AdaptedProduct(ops, origins) if len(origins) == len(parts) else None
        # An update comes before the activation, so where adapters are enabled a gate is no part of the product.
        self._has_gate_apart = bool(gate and self._adapted)
        self.matrix = ops.pack(parts) if self._has_gate_apart else ops.pack(projections, gate)
        """It knows nothing of adapters."""

    @classmethod
    def load(cls, loader: Loader, name: str, outputs: int, *inputs: int, bias: bool) -> "Linear":
        return cls(loader.ops, [loader.projection(name, outputs, *inputs, bias=bias)])

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs], which is added to `add_to` in place if that is given."""
        ops = self._ops
        if not (self._adapted and (self._has_gate_apart or self.is_adapted)):
            return ops.linear(x, self.matrix, self.activation, add_to)
        y = self._adapted(x, self.matrix)
        if self._has_gate_apart:
            gate, up = y.chunk(2, dim=1)
            y = ops.multiply_activated(up, gate, self.activation) if self.activation else ops.multiply(up, gate)
        elif self.activation:
            y = ops.activate(y, self.activation)
        return y if add_to is None else ops.add(y, to=add_to)

    @property
    def is_adaptable(self) -> bool:
        return self._adapted is not None

    @property
    def is_adapted(self) -> bool:
        """Whether some row of the pass under way has an adapter."""
        return self._adapted is not None and self._adapted.is_active

    def add_and_norm(self, x: Tensor, add_to: Tensor, norm: NormWeights) -> Tensor:
        """As `Ops.add_and_norm`."""
        if self.is_adapted:
            return self._ops.norm(self(x, add_to), *norm)
        return self._ops.add_and_norm(x, self.matrix, add_to, norm)


class FixedProduct:
    """An encoder's product of inputs that never change. It is computed once, and again only for an adapter."""

    def __init__(self, linear: Linear, x: Tensor) -> None:
        self._x = x
        self._plain = linear(x)
        self._linear = linear if linear.is_adaptable else None

    def __call__(self) -> Tensor:
        """[rows, outputs], which must stay as it is."""
        return self._linear(self._x) if self._linear and self._linear.is_adapted else self._plain


class Norm:
    """A layer norm if `centred`, else an RMS norm."""

    def __init__(self, loader: Loader, width: int, eps: float, centred: bool = False) -> None:
        self._ops = loader.ops
        self._offset = loader.norm_offset
        self._eps = eps
        self._own = self._on_device(loader.tensor("weight", width), loader.tensor("bias", width) if centred else None)
        # An adapter may bring its own weights, but only in an encoder do all the rows of a pass have one adapter.
        self._adapters = loader.adapters if loader.adapters and loader.adapters.in_encoder else None
        self._name = f"{loader.prefix}weight"
        self._by_slot: dict[int, NormWeights] = {}
        if self._adapters:
            self._adapters.register({self._name: AdapterTarget("norm", True, (width,), centred)}, self._receive)

    @property
    def weights(self) -> NormWeights:
        """Those for the pass under way."""
        if self._adapters and self._adapters.rows:
            return self._by_slot.get(self._adapters.rows.on_host[0], self._own)
        return self._own

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] or [rows, heads, width] -> the same."""
        return self._ops.norm(x, *self.weights)

    def _on_device(self, weight: Tensor, bias: Tensor | None) -> NormWeights:
        if self._offset:
            # In 16 bits, the sum would lose the last digits of a small weight.
            weight = weight.to(self._ops.device, torch.float32) + self._offset
        else:
            weight = self._ops.constant(weight)
        return NormWeights(weight, None if bias is None else self._ops.constant(bias), self._eps)

    def _receive(self, slot: int, updates: Updates) -> None:
        self._by_slot.pop(slot, None)
        if update := updates.get(self._name):
            bias = None if update.bias is None else torch.tensor(update.bias)
            self._by_slot[slot] = self._on_device(torch.tensor(update.weight), bias)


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
