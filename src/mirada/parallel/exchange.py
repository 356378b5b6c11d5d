"""How tokens reach the ranks that hold their experts, and how the results come back."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mirada.ops.interface import Routing
from mirada.parallel.group import Group

T = TypeVar("T")
Transit = Generator[None, None, T]
"""Yields once its tokens are on their way, so that other work can go on, and waits for them when it is resumed."""


class Arrived(NamedTuple):
    """What `Ops.experts` takes on this rank."""

    x: Tensor
    routing: Routing
    """Among this rank's slots. Their number, with a weight of 0, stands for none."""
    ticket: Any
    """For the way back."""


class Exchange(ABC):
    """All ranks make the same calls in the same order, even with no rows. Two halves of a batch may take turns."""

    def __init__(self, group: Group, slots: int) -> None:
        """Each rank holds `slots` experts of a pool: rank r those from r * slots on."""
        self._group, self._slots = group, slots

    @abstractmethod
    def dispatch(self, x: Tensor, routing: Routing) -> Transit[Arrived]:
        """`routing` chooses among the slots of all ranks. Their number stands for none."""

    @abstractmethod
    def combine(self, y: Tensor, ticket: Any, add_to: Tensor) -> Transit[None]:
        """`y` has the experts' result for each row that arrived. Adds to each row that was sent the sum of its own."""


class _Ticket(NamedTuple):
    rows: Tensor
    """Those that were sent, in the order of their ranks."""
    sent: list[int]
    received: list[int]


class AllToAll(Exchange):
    """On torch.distributed. A row goes to a rank once, however many of its experts are there."""

    def dispatch(self, x: Tensor, routing: Routing) -> Transit[Arrived]:
        group, slots, picks = self._group, self._slots, routing.chosen.shape[1]
        wanted = torch.zeros(group.count + 1, len(x), dtype=torch.bool, device=x.device)
        wanted.scatter_(0, (routing.chosen // slots).T.long(), True)
        ranks, rows = wanted[:-1].nonzero(as_tuple=True)
        counts = wanted[:-1].sum(dim=1)
        ones = [1] * group.count
        sent, received = counts.tolist(), (yield from self._swap(counts, ones, ones)).tolist()

        chosen = routing.chosen[rows] - (ranks * slots).int()[:, None]
        elsewhere = (chosen < 0) | (chosen >= slots)
        parts = chosen.masked_fill(elsewhere, slots), routing.weights[rows].masked_fill(elsewhere, 0), x[rows]
        parcel = yield from self._swap(torch.cat([_as_bytes(part) for part in parts], dim=1), sent, received)
        pieces = parcel.split([4 * picks, 4 * picks, parcel.shape[1] - 8 * picks], dim=1)
        chosen, weights, x = (_from_bytes(piece, like.dtype) for piece, like in zip(pieces, parts, strict=True))
        return Arrived(x, Routing(chosen, weights), _Ticket(rows, sent, received))

    def combine(self, y: Tensor, ticket: _Ticket, add_to: Tensor) -> Transit[None]:
        back = yield from self._swap(y, ticket.received, ticket.sent)
        total = torch.zeros_like(add_to, dtype=torch.float32)
        # Rank by rank, since a GPU would add a row's parts in any order.
        for rows, part in zip(ticket.rows.split(ticket.sent), back.float().split(ticket.sent), strict=True):
            total.index_add_(0, rows, part)
        add_to.add_(total)

    def _swap(self, values: Tensor, sent: list[int], received: list[int]) -> Transit[Tensor]:
        out = values.new_empty((sum(received), *values.shape[1:]))
        work = dist.all_to_all_single(out, values, received, sent, group=self._group.handle, async_op=True)
        assert work is not None
        yield
        work.wait()
        return out


def _as_bytes(rows: Tensor) -> Tensor:
    return rows.view(torch.uint8)


def _from_bytes(rows: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.clone(memory_format=torch.contiguous_format).view(dtype)
