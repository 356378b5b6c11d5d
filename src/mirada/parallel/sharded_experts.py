"""A rank's experts of one pool, under expert parallelism."""

import itertools
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from mirada.ops.interface import Ops, Routing
from mirada.ops.place import HeldExperts, Pausable, Ranks, StoredExperts
from mirada.parallel.exchange import Exchange
from mirada.parallel.group import Group
from mirada.parallel.placement import ExpertPlacement, Move


class SlotMap:
    """Turns experts into slots, counted over all ranks. An expert's copies take its tokens in turn."""

    def __init__(self, experts: int, placement: ExpertPlacement, rank: int, device: torch.device) -> None:
        self.tokens = torch.zeros(experts + 1, dtype=torch.int64, device=device)
        """How many this rank has ever sent to each expert. The last entry is for no expert, and means nothing."""
        self._rank = rank
        self.place(placement)

    def place(self, placement: ExpertPlacement) -> None:
        self.placement = placement
        no_expert = len(self.tokens) - 1
        expert_by_slot = torch.tensor([*itertools.chain.from_iterable(placement), no_expert], device=self.tokens.device)
        self._has_copies = len(expert_by_slot) > len(self.tokens)
        # The slots are sorted by expert, so those of an expert's copies are a run that begins at its first index.
        self._slots = expert_by_slot.argsort(stable=True).int()
        self._copies = expert_by_slot.bincount()
        self._first_indices = self._copies.cumsum(0) - self._copies

    def slots(self, chosen: Tensor) -> Tensor:
        """[rows, experts per row] -> the slot for each of those choices. It counts them in `tokens`."""
        chosen = chosen.long()
        if not self._has_copies or not len(chosen):
            self.tokens.index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
            return self._slots[chosen]
        choices = self.tokens.new_zeros(len(chosen), len(self.tokens)).scatter_(1, chosen, 1)
        so_far = choices.cumsum(0) + self.tokens
        self.tokens.copy_(so_far[-1])
        turns = so_far.gather(1, chosen) + self._rank  # The ranks must not all begin with the same copy.
        return self._slots[self._first_indices[chosen] + turns % self._copies[chosen]]


class ShardedExperts(HeldExperts):
    def __init__(
        self,
        ops: Ops,
        stored: StoredExperts,
        placement: ExpertPlacement,
        group: Group,
        shards: Ranks,
        exchange: Exchange,
    ) -> None:
        super().__init__(ops, stored, placement[group.index])
        self.slot_map = SlotMap(stored.total, placement, group.index, ops.device)
        self._group = group
        self._shards = shards
        self._exchange = exchange

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor) -> Pausable[None]:
        rows = self._shards.share(len(x))  # The shards of a layer all have the same rows, so each sends only some.
        by_slot = Routing(self.slot_map.slots(routing.chosen[rows]), routing.weights[rows])
        arrived = yield from self._exchange.dispatch(x[rows], by_slot)
        y = torch.zeros_like(arrived.x)
        if len(y):
            self._ops.experts(arrived.x, self._experts, self._activation, arrived.routing, y)
        yield from self._exchange.combine(y, arrived.handle, add_to[rows])

    def move(self, moves: list[Move], placement: ExpertPlacement) -> None:
        """All ranks call it, between steps. Each pair trades one message each way, and slots change once all are in."""
        leaving = defaultdict[int, list[Tensor]](list)
        arriving = defaultdict[int, list[Tensor]](list)
        for move in moves:
            if move.source == self._group.index:
                leaving[move.target] += self._bytes(move.source_slot)
            if move.target == self._group.index:
                arriving[move.source] += self._bytes(move.target_slot)
        messages = {rank: parts[0].new_empty(sum(map(len, parts))) for rank, parts in arriving.items()}
        members = self._group.members
        handle = self._group.handle
        calls = [dist.P2POp(dist.isend, torch.cat(parts), members[rank], handle) for rank, parts in leaving.items()]
        calls += [dist.P2POp(dist.irecv, message, members[rank], handle) for rank, message in messages.items()]
        if calls:
            for work in dist.batch_isend_irecv(calls):
                work.wait()
        for rank, parts in arriving.items():
            received = messages[rank].split([len(part) for part in parts])
            for part, new in zip(parts, received, strict=True):
                part.copy_(new)
        self.slot_map.place(placement)

    def _bytes(self, slot: int) -> list[Tensor]:
        return [tensor.view(-1).view(torch.uint8) for tensor in self._ops.expert_tensors(self._experts, slot)]
