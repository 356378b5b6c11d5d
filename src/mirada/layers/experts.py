"""A mixture of experts, as the feed-forward of a decoder layer."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from mirada.layers.basic import Linear, Mlp
from mirada.layers.config import ExpertsConfig, MlpConfig
from mirada.layers.expert_weights import ExpertReader, read_experts
from mirada.layers.loader import Loader
from mirada.ops.interface import Matrix, Ops, Projection, Router, Routing
from mirada.ops.place import HeldExperts, Pausable, PoolId, StoredExperts


class StoredPool(NamedTuple):
    """Experts and the router that chooses among them, as a family finds them in its checkpoint."""

    config: ExpertsConfig
    router: Projection
    bias: Tensor | None
    """[experts]: added to the scores for the choice."""
    read_experts: ExpertReader


class RoutedExperts:
    """One pool of experts with its router."""

    def __init__(self, loader: Loader, pool: StoredPool, name: PoolId) -> None:
        ops = loader.ops
        config = pool.config
        self._ops = ops
        if config.float32_router:
            self._router_matrix = ops.pack_float32(pool.router.weight)
        else:
            self._router_matrix = ops.pack([dataclasses.replace(pool.router, role=None)])
        self._router_product = ops.linear_float32 if config.float32_router else ops.linear
        bias = None if pool.bias is None else pool.bias.float().contiguous().to(ops.device)
        self._router = Router(config.per_token, config.renormalise, config.sigmoid, bias, config.gain)

        stored = StoredExperts(config.count, config.activation, pool.read_experts)
        if loader.place.hold_experts:
            self._experts = loader.place.hold_experts(ops, name, stored)
        else:
            self._experts = HeldExperts(ops, stored, list(range(config.count)))

        self.counting = False
        """Whether passes add to `load`. Such a pass cannot be replayed."""
        self.load = torch.zeros(config.count + 1, dtype=torch.int64, device=ops.device)
        """How many tokens chose each expert. The last entry counts those that had none."""

    def route(self, x: Tensor, wanted: Tensor | None = None) -> Routing:
        """x is [rows, width]. A row whose entry in `wanted`, [rows, 1], is 0 gets no expert."""
        return self._ops.route(self._router_product(x, self._router_matrix), self._router, wanted)

    def __call__(
        self, x: Tensor, add_to: Tensor, wanted: Tensor | None, routed_by: Tensor | None = None
    ) -> Pausable[None]:
        """Adds the weighted outputs of each row's experts to `add_to`, which has the shape of x.

        So has `routed_by`, which the router reads in place of x.
        """
        routing = self.route(x if routed_by is None else routed_by, wanted)
        if self.counting:
            chosen = routing.chosen.flatten().long()
            self.load.index_add_(0, chosen, torch.ones_like(chosen))
        return self._experts(x, routing, add_to)

    def serve_others(self, width: int) -> Pausable[None]:
        """Takes part in an exchange without any rows of its own."""
        x = self._ops.constant(torch.zeros(0, width))
        weights = torch.zeros(0, self._router.picks, device=x.device)
        return self._experts(x, Routing(weights.int(), weights), x)


class SharedExpert:
    """The MLP that every token passes."""

    def __init__(self, loader: Loader, config: ExpertsConfig, width: int) -> None:
        self._ops = loader.ops
        sizes = MlpConfig(hidden=config.shared_hidden, activation=config.activation, bias=False)
        self._mlp = Mlp(loader.at(config.shared_name), sizes, width)
        self._gate = None
        if config.shared_gate:
            self._gate = Linear.load(loader.with_role(None), config.shared_gate, 1, width, bias=False)

    def __call__(self, x: Tensor, add_to: Tensor) -> None:
        """[rows, width] each."""
        hidden = self._mlp.up(x)
        if self._gate:
            # The last product is linear, so weighing its input weighs its output.
            hidden = self._ops.multiply_activated(hidden, self._gate(x), "sigmoid")
        self._mlp.down(hidden, add_to)


class MixtureOfExperts:
    """Under tensor parallelism it adds this device's part of a sum."""

    def __init__(self, loader: Loader, config: ExpertsConfig, width: int, layer: int) -> None:
        self.pools: dict[PoolId, RoutedExperts] = {}
        for number, pool in enumerate(self.load_pools(loader, config, width)):
            self.pools[layer, number] = RoutedExperts(loader, pool, (layer, number))
        self._shared = SharedExpert(loader, config, width) if config.shared_hidden else None

    def load_pools(self, loader: Loader, config: ExpertsConfig, width: int) -> list[StoredPool]:
        """A family with a `second_pool` overrides this, and gives two."""
        router = loader.projection("gate", config.count, width, bias=False)
        bias = loader.tensor(config.bias, config.count) if config.bias else None
        return [StoredPool(config, router, bias, read_experts(loader.at("experts"), config, width))]

    def __call__(self, x: Tensor, add_to: Tensor, pool_mask: Tensor | None) -> Pausable[None]:
        """x and `add_to` are [rows, width]. `pool_mask` is [rows, 2], with 0 where a row does not belong."""
        for (_, number), pool in self.pools.items():
            wanted = None if pool_mask is None else pool_mask[:, number : number + 1]
            yield from pool(x, add_to, wanted)
        if self._shared:
            self._shared(x, add_to)


def pool_table(ops: Ops, config: ExpertsConfig, vocabulary: int) -> Matrix:
    """Embedding a step's tokens in this table gives their `pool_mask`."""
    second = torch.zeros(vocabulary)
    second[sorted(config.second_pool)] = 1
    return ops.pack([Projection(torch.stack([1 - second, second], dim=1))])
