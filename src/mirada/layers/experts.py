"""A mixture of experts, in place of a decoder layer's MLP."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mirada.layers.basic import Linear, Mlp
from mirada.layers.config import ExpertsConfig, MlpConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Expert, Matrix, Ops, Projection, Router


class Pool:
    """Experts, and the router that chooses among them."""

    def __init__(
        self, ops: Ops, config: ExpertsConfig, router: Projection, bias: Tensor | None, experts: Iterator[Expert]
    ) -> None:
        self._ops, self._activation = ops, config.activation
        self._logits = Linear(ops, [dataclasses.replace(router, role=None)])
        bias = None if bias is None else bias.float().contiguous().to(ops.device)
        self._router = Router(config.per_token, config.renormalise, config.sigmoid, bias, config.gain)
        self._experts = ops.pack_experts(_Counted(experts, config.count))

    def __call__(self, x: Tensor, add_to: Tensor, wanted: Tensor | None) -> None:
        routing = self._ops.route(self._logits(x), self._router, wanted)
        self._ops.experts(x, self._experts, self._activation, routing, add_to)


class MixtureOfExperts:
    def __init__(self, loader: Loader, config: ExpertsConfig, width: int) -> None:
        self._pools = self.load_pools(loader, config, width)
        shared = MlpConfig(hidden=config.shared_hidden, activation=config.activation, bias=False)
        self._shared = Mlp(loader.at("shared_experts"), shared, width) if config.shared_hidden else None

    def load_pools(self, loader: Loader, config: ExpertsConfig, width: int) -> list[Pool]:
        """A family with a `second_pool` gives two."""
        router = loader.projection("gate", config.count, width, bias=False)
        bias = loader.tensor(config.bias, config.count) if config.bias else None
        return [Pool(loader.ops, config, router, bias, read_experts(loader.at("experts"), config, width))]

    def __call__(self, x: Tensor, add_to: Tensor, pools: Tensor | None = None) -> Tensor:
        """`pools` is [rows, 2], with 0 where a row does not belong."""
        for index, pool in enumerate(self._pools):
            pool(x, add_to, None if pools is None else pools[:, index : index + 1])
        return self._shared(x, add_to) if self._shared else add_to


def pool_table(ops: Ops, config: ExpertsConfig, vocabulary: int) -> Matrix:
    """Embedding a step's tokens in it gives their `pools`."""
    second = torch.zeros(vocabulary)
    second[sorted(config.second_pool)] = 1
    return ops.pack([Projection(torch.stack([1 - second, second], dim=1))])


def read_experts(loader: Loader, config: ExpertsConfig, width: int, first: int = 0) -> Iterator[Expert]:
    """Where each has tensors of its own, they are numbered from `first`."""
    return _fused(loader, config, width) if loader.has("gate_up_proj") else _separate(loader, config, width, first)


@dataclass(frozen=True)
class _Counted:
    """Lets a back end make room for all experts before it has read them."""

    experts: Iterator[Expert]
    count: int

    def __iter__(self) -> Iterator[Expert]:
        return self.experts

    def __len__(self) -> int:
        return self.count


def _separate(loader: Loader, config: ExpertsConfig, width: int, first: int) -> Iterator[Expert]:
    for index in range(first, first + config.count):
        yield Expert(
            loader.projection(f"{index}.gate_proj", config.hidden, width, bias=False),
            loader.projection(f"{index}.up_proj", config.hidden, width, bias=False),
            loader.projection(f"{index}.down_proj", width, config.hidden, bias=False),
        )


def _fused(loader: Loader, config: ExpertsConfig, width: int) -> Iterator[Expert]:
    """All experts in two tensors. Published files have [experts, inputs, outputs], and files saved today the
    transposes under the same names. Either tensor can be square, but not both."""
    count, hidden = config.count, config.hidden
    shapes = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    transposed = all(loader.shape(name) == (count, *shape[::-1]) for name, shape in shapes.items())
    stacks = [loader.stack(name, count, *(shape[::-1] if transposed else shape)) for name, shape in shapes.items()]
    for gate_up, down in zip(*stacks, strict=True):
        gate_up, down = (gate_up.t(), down.t()) if transposed else (gate_up, down)
        yield Expert(Projection(gate_up[:hidden]), Projection(gate_up[hidden:]), Projection(down))
