"""Collectives among some of the workers, on torch.distributed."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mirada.ops.place import Ranks

T = TypeVar("T")


class Group(Ranks):
    def __init__(self, members: Sequence[int], handle: Any) -> None:
        """`members` are ranks in the world, this process among them, and `handle` is their process group."""
        self.members = list(members)
        self.handle = handle
        self.index = self.members.index(dist.get_rank())
        self.count = len(members)

    def sum(self, x: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def join(self, x: Tensor, total: int) -> Tensor:
        if self.count == 1:
            return x
        widths = [share.stop - share.start for share in self.shares(total)]
        own = F.pad(x, (0, max(widths) - x.shape[1]))  # all_gather needs parts of one size.
        parts = [torch.empty_like(own) for _ in widths]
        dist.all_gather(parts, own, group=self.handle)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Fills x with that of the member whose index is `source`."""
        dist.broadcast(x, self.members[source], group=self.handle)
        return x

    def gather(self, value: T) -> list[T]:
        """Every member's small record."""
        values = [value] * self.count
        dist.all_gather_object(values, value, group=self.handle)
        return values

    def send(self, x: Tensor, to: int) -> None:
        dist.send(x.contiguous(), self.members[to], group=self.handle)

    def receive(self, into: Tensor, source: int) -> Tensor:
        dist.recv(into, self.members[source], group=self.handle)
        return into
