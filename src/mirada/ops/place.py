"""Which part of a model a device holds. These classes describe a device that holds it all; `parallel/` extends them."""

import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

from mirada.ops.activation import Activation
from mirada.ops.interface import Expert, Ops, Routing

T = TypeVar("T")
Pausable = Generator[None, None, T]
"""Work that yields whenever its tokens are on their way to or from other devices, so that other work can go on."""
PoolId = tuple[int, int]
"""A decoder layer, and the number of a pool of experts in it."""


class Ranks:
    """The devices that divide some work, as one of them sees them. All of them make the same calls in order."""

    index = 0
    count = 1

    def share(self, total: int, step: int = 1) -> slice:
        """This device's run of `total` things, cut at multiples of `step`."""
        return self.shares(total, step)[self.index]

    def shares(self, total: int, step: int = 1) -> list[slice]:
        """Every device's run. The last takes what is left over."""
        starts = [total // step * index // self.count * step for index in range(self.count)]
        return [slice(start, end) for start, end in itertools.pairwise([*starts, total])]

    def sum(self, x: Tensor) -> Tensor:
        """Replaces x with the sum of every device's x."""
        return x

    def join(self, x: Tensor, total: int) -> Tensor:
        """[rows, this device's share] -> [rows, total]"""
        return x


class StoredExperts(NamedTuple):
    """A pool's experts, not yet read."""

    total: int
    activation: Activation
    read: Callable[[list[int]], Iterator[Expert]]


class HeldExperts:
    """The experts that a device has, and the way to the others."""

    def __init__(self, ops: Ops, stored: StoredExperts, held: list[int]) -> None:
        self._ops = ops
        self._activation = stored.activation
        self._experts = ops.pack_experts(_Counted(stored.read(held), len(held)))

    def __call__(self, x: Tensor, routing: Routing, add_to: Tensor) -> Pausable[None]:
        """As `Ops.experts`. Under tensor parallelism, it adds this device's part of the result."""
        self._ops.experts(x, self._experts, self._activation, routing, add_to)
        yield from ()


@dataclass(frozen=True)
class Place:
    shards: Ranks = Ranks()  # noqa: RUF009
    """The devices that divide each layer: tensor parallelism."""
    stages: Ranks = Ranks()  # noqa: RUF009
    """The devices that take the layers in turn: pipeline parallelism."""
    hold_experts: Callable[[Ops, PoolId, StoredExperts], HeldExperts] | None = None
    """Given under expert parallelism, where each expert lives whole on some devices."""
    drafts: bool = False
    """Whether the last stage has a draft head, which needs the embedding."""

    @property
    def is_first(self) -> bool:
        return self.stages.index == 0

    @property
    def is_last(self) -> bool:
        return self.stages.index == self.stages.count - 1


WHOLE = Place()


@dataclass(frozen=True)
class _Counted:
    """Lets a back end make room for all experts before it has read them."""

    experts: Iterator[Expert]
    count: int

    def __iter__(self) -> Iterator[Expert]:
        return self.experts

    def __len__(self) -> int:
        return self.count
