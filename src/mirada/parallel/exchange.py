"""How tokens reach the ranks that hold their experts, and how the results come back."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mirada.ops.interface import Routing
from mirada.ops.place import Pausable
from mirada.parallel.group import Group


class Arrived(NamedTuple):
    """What `Ops.experts` takes on this rank."""

    x: Tensor
    """[rows, width]"""
    routing: Routing
    """Among this rank's slots. Their number, with a weight of 0, stands for none."""
    handle: Any
    """What `combine` needs for the way back."""


class Exchange(ABC):
    """All ranks make the same calls in the same order, even with no rows. Two halves of a batch may take turns."""

    def __init__(self, group: Group, slots: int) -> None:
        """Each rank holds `slots` experts of a pool: rank r those from r * slots on."""
        self._group = group
        self._slots = slots

    @abstractmethod
    def dispatch(self, x: Tensor, routing: Routing) -> Pausable[Arrived]:
        """x is [rows, width]. `routing` chooses among the slots of all ranks. Their number stands for none."""

    @abstractmethod
    def combine(self, y: Tensor, handle: Any, add_to: Tensor) -> Pausable[None]:
        """y has the experts' result for each row that arrived. Each row of `add_to` gains the sum of its own."""


class _AllToAllHandle(NamedTuple):
    rows: Tensor
    """The indices of the rows that were sent, in the order of their ranks."""
    sent: list[int]
    received: list[int]
    """The number of rows for each rank, and from each."""


class AllToAll(Exchange):
    """On torch.distributed. A row goes to a rank once, however many of its experts are there."""

    def dispatch(self, x: Tensor, routing: Routing) -> Pausable[Arrived]:
        rank_count = self._group.count
        slots = self._slots
        # The last line of this table takes the choices that stand for no expert.
        goes_to = torch.zeros(rank_count + 1, len(x), dtype=torch.bool, device=x.device)
        goes_to.scatter_(0, (routing.chosen // slots).T.long(), True)
        ranks, rows = goes_to[:-1].nonzero(as_tuple=True)
        counts = goes_to[:-1].sum(dim=1)
        sent = counts.tolist()
        received_counts = yield from self._all_to_all(counts, [1] * rank_count, [1] * rank_count)
        received = received_counts.tolist()

        # Choices, weights and rows travel together, as the bytes of one tensor.
        chosen = routing.chosen[rows] - (ranks * slots).int()[:, None]
        elsewhere = (chosen < 0) | (chosen >= slots)
        parts = [chosen.masked_fill(elsewhere, slots), routing.weights[rows].masked_fill(elsewhere, 0), x[rows]]
        outgoing = [_as_bytes(part) for part in parts]
        incoming = yield from self._all_to_all(torch.cat(outgoing, dim=1), sent, received)
        pieces = incoming.split([part.shape[1] for part in outgoing], dim=1)
        chosen, weights, x = (_from_bytes(piece, like.dtype) for piece, like in zip(pieces, parts, strict=True))
        return Arrived(x, Routing(chosen, weights), _AllToAllHandle(rows, sent, received))

    def combine(self, y: Tensor, handle: _AllToAllHandle, add_to: Tensor) -> Pausable[None]:
        results = yield from self._all_to_all(y, handle.received, handle.sent)
        total = torch.zeros_like(add_to, dtype=torch.float32)
        # This goes rank by rank, since a GPU would add a row's parts in any order.
        for rows, part in zip(handle.rows.split(handle.sent), results.float().split(handle.sent), strict=True):
            total.index_add_(0, rows, part)
        add_to.add_(total)

    def _all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Pausable[Tensor]:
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
