"""A mixture of experts, in place of a decoder layer's MLP."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.checkpoint.codes import FourBit
from mirada.layers.basic import Linear, Mlp
from mirada.layers.config import ExpertsConfig, MlpConfig
from mirada.layers.loader import Loader
from mirada.ops.interface import Expert, Matrix, Ops, Projection, Router, Routing
from mirada.ops.place import HeldExperts, Place, PoolId, StoredExperts, Travel

ExpertReader = Callable[[list[int]], Iterator[Expert]]


class Pool(NamedTuple):
    """Experts and the router that chooses among them, as a family finds them in its checkpoint."""

    ops: Ops
    config: ExpertsConfig
    router: Projection
    bias: Tensor | None
    experts: ExpertReader


class RoutedExperts:
    def __init__(self, pool: Pool, name: PoolId, place: Place) -> None:
        ops, config, router, bias, read = pool
        self._ops, self._logits = ops, Linear(ops, [dataclasses.replace(router, role=None)])
        bias = None if bias is None else bias.float().contiguous().to(ops.device)
        self._router = Router(config.per_token, config.renormalise, config.sigmoid, bias, config.gain)
        stored, spread = StoredExperts(config.count, config.activation, read), place.spread
        self._experts = spread(ops, name, stored) if spread else HeldExperts(ops, stored, list(range(config.count)))
        self.load = torch.zeros(config.count + 1, dtype=torch.int64, device=ops.device)
        """The tokens that chose each expert while it was `counting`, and last those that had none."""
        self.counting = False
        """No such pass can be replayed."""

    def __call__(self, x: Tensor, add_to: Tensor, wanted: Tensor | None) -> Travel:
        routing = self._ops.route(self._logits(x), self._router, wanted)
        if self.counting:
            chosen = routing.chosen.flatten().long()
            self.load.index_add_(0, chosen, torch.ones_like(chosen))
        return self._experts(x, routing, add_to)

    def serve_others(self, width: int) -> Travel:
        x = self._ops.constant(torch.zeros(0, width))
        weights = torch.zeros(0, self._router.picks, device=x.device)
        return self._experts(x, Routing(weights.int(), weights), x)


class MixtureOfExperts:
    """Under tensor parallelism it adds this device's part of a sum."""

    def __init__(self, loader: Loader, config: ExpertsConfig, width: int, layer: int) -> None:
        pools = {(layer, number): pool for number, pool in enumerate(self.load_pools(loader, config, width))}
        self.pools = {name: RoutedExperts(pool, name, loader.place) for name, pool in pools.items()}
        shared = MlpConfig(hidden=config.shared_hidden, activation=config.activation, bias=False)
        self._shared = Mlp(loader.at("shared_experts"), shared, width) if config.shared_hidden else None

    def load_pools(self, loader: Loader, config: ExpertsConfig, width: int) -> list[Pool]:
        """A family with a `second_pool` gives two."""
        router = loader.projection("gate", config.count, width, bias=False)
        bias = loader.tensor(config.bias, config.count) if config.bias else None
        return [Pool(loader.ops, config, router, bias, read_experts(loader.at("experts"), config, width))]

    def __call__(self, x: Tensor, add_to: Tensor, pools: Tensor | None) -> Travel:
        """`pools` is [rows, 2], with 0 where a row does not belong."""
        for (_, number), pool in self.pools.items():
            yield from pool(x, add_to, None if pools is None else pools[:, number : number + 1])
        if self._shared:
            self._shared(x, add_to)


def pool_table(ops: Ops, config: ExpertsConfig, vocabulary: int) -> Matrix:
    """Embedding a step's tokens in it gives their `pools`."""
    second = torch.zeros(vocabulary)
    second[sorted(config.second_pool)] = 1
    return ops.pack([Projection(torch.stack([1 - second, second], dim=1))])


def read_experts(loader: Loader, config: ExpertsConfig, width: int, first: int = 0) -> ExpertReader:
    """Where each has tensors of its own, they are numbered from `first`."""
    own = slice(0, config.hidden) if loader.place.spread else loader.share(config.hidden)
    if loader.has("gate_up_proj"):
        return functools.partial(_fused, loader, config, width, own)
    return functools.partial(_separate, loader, config, width, own, first)


def _separate(
    loader: Loader, config: ExpertsConfig, width: int, own: slice, first: int, wanted: list[int]
) -> Iterator[Expert]:
    if others := set(range(config.count)).difference(wanted):
        loader.skip(*(str(first + index) for index in others))
    for index in wanted:
        yield Expert(
            loader.projection(f"{first + index}.gate_proj", config.hidden, width, bias=False, rows=own),
            loader.projection(f"{first + index}.up_proj", config.hidden, width, bias=False, rows=own),
            loader.projection(f"{first + index}.down_proj", width, config.hidden, bias=False, columns=own),
        )


def _fused(loader: Loader, config: ExpertsConfig, width: int, own: slice, wanted: list[int]) -> Iterator[Expert]:
    """All experts in two tensors. Published files have [experts, inputs, outputs], and files saved today the
    transposes under the same names. Either tensor can be square, but not both."""
    count, hidden, whole = config.count, config.hidden, slice(0, width)
    shapes = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
    transposed = all(loader.shape(name) == (count, *shape[::-1]) for name, shape in shapes.items())

    def read(name: str, index: int, rows: slice, columns: slice) -> Projection:
        shape, part = (shapes[name][::-1], (columns, rows)) if transposed else (shapes[name], (rows, columns))
        matrix = loader.part(name, (count, *shape), *part, index)
        assert not isinstance(matrix, FourBit)
        return Projection(matrix.t() if transposed else matrix)

    for index in wanted:
        gate, up = (read("gate_up_proj", index, slice(at + own.start, at + own.stop), whole) for at in (0, hidden))
        yield Expert(gate, up, read("down_proj", index, whole, own))
