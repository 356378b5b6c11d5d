"""A rank's experts of one pool, under expert parallelism."""

import itertools
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from mirada.ops.interface import Ops, Routing
from mirada.ops.place import HeldExperts, Ranks, StoredExperts, Travel
from mirada.parallel.exchange import Exchange
from mirada.parallel.group import Group
from mirada.parallel.placement import Move, Placement


class Directory:
    """Turns experts into slots, counted over all ranks. An expert's copies take its tokens in turn."""

    def __init__(self, experts: int, placement: Placement, rank: int, device: torch.device) -> None:
        self.tokens = torch.zeros(experts + 1, dtype=torch.int64, device=device)
        """That this rank has ever sent to each expert. The last entry is for none, and means nothing."""
        self._rank = rank
        self.place(placement)

    def place(self, placement: Placement) -> None:
        held = [*itertools.chain.from_iterable(placement), len(self.tokens) - 1]
        experts = torch.tensor(held, device=self.tokens.device)
        self.placement, self._has_copies = placement, len(held) > len(self.tokens)
        self._slots, self._copies = experts.argsort(stable=True).int(), experts.bincount()
        self._firsts = self._copies.cumsum(0) - self._copies

    def slots(self, chosen: Tensor) -> Tensor:
        chosen = chosen.long()
        if not self._has_copies or not len(chosen):
            self.tokens.index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
            return self._slots[chosen]
        so_far = self.tokens.new_zeros(len(chosen), len(self.tokens)).scatter_(1, chosen, 1).cumsum(0) + self.tokens
        self.tokens.copy_(so_far[-1])
        turns = so_far.gather(1, chosen) + self._rank  # so that the ranks do not all begin with the same copy
        return self._slots[self._firsts[chosen] + turns % self._copies[chosen]]


class SpreadExperts(HeldExperts):
    def __init__(
        self, ops: Ops, stored: StoredExperts, placement: Placement, group: Group, shards: Ranks, exchange: Exchange
    ) -> None:
        super().__init__(ops, stored, placement[group.index])
        self.directory = Directory(stored.total, placement, group.index, ops.device)
        self._group, self._shards, self._exchange = group, shards, exchange

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor) -> Travel:
        rows = self._shards.share(len(x))
        by_slot = Routing(self.directory.slots(routing.chosen[rows]), routing.weights[rows])
        arrived = yield from self._exchange.dispatch(x[rows], by_slot)
        y = torch.zeros_like(arrived.x)
        if len(y):
            self._ops.experts(arrived.x, self._experts, self._activation, arrived.routing, y)
        yield from self._exchange.combine(y, arrived.ticket, add_to[rows])

    def move(self, moves: list[Move], placement: Placement) -> None:
        """On all ranks, between steps. Each pair trades one parcel each way, and no slot changes before all are in."""
        leaving, arriving = defaultdict[int, list[Tensor]](list), defaultdict[int, list[Tensor]](list)
        for move in moves:
            if move.source == self._group.index:
                leaving[move.target] += self._bytes(move.source_slot)
            if move.target == self._group.index:
                arriving[move.source] += self._bytes(move.target_slot)
        parcels = {rank: parts[0].new_empty(sum(map(len, parts))) for rank, parts in arriving.items()}
        members, handle = self._group.members, self._group.handle
        calls = [dist.P2POp(dist.isend, torch.cat(parts), members[rank], handle) for rank, parts in leaving.items()]
        calls += [dist.P2POp(dist.irecv, parcel, members[rank], handle) for rank, parcel in parcels.items()]
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()
        for rank, parts in arriving.items():
            for part, new in zip(parts, parcels[rank].split(list(map(len, parts))), strict=True):
                part.copy_(new)
        self.directory.place(placement)

    def _bytes(self, slot: int) -> list[Tensor]:
        return [tensor.view(-1).view(torch.uint8) for tensor in self._ops.expert_tensors(self._experts, slot)]
