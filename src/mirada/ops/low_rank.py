"""The low-rank updates that adapters make to one product, and their plain implementation."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mirada.core.adapters import NO_SLOT, AdapterTarget, ModuleUpdate

if TYPE_CHECKING:
    from mirada.ops.interface import Matrix, Ops


class Origin(NamedTuple):
    """Which part of which module a projection is, so that the same part of an adapter's update can be cut for it."""

    adapters: Any
    """The `AdapterSlots` of its half of the model."""
    name: str
    target: AdapterTarget
    rows: Tensor
    """[outputs] int64, in main memory."""
    columns: slice


class LowRankSizes(NamedTuple):
    inputs: int
    parts: Sequence[int]
    """The outputs of each projection in the product, such as the queries, the keys and the values."""
    slots: int
    rank: int
    """The most that an update has."""

    @property
    def bounds(self) -> list[int]:
        """The first output of each part, and then the number of outputs."""
        return [0, *itertools.accumulate(self.parts)]


class LowRanks(ABC):
    """Each slot holds the updates of one adapter. Their memory never moves, so a replay sees what was put last."""

    @abstractmethod
    def put(self, slot: int, updates: Sequence[ModuleUpdate]) -> None:
        """There is one for each part. Only `down`, `up`, `gains` and `offsets` are read."""

    @abstractmethod
    def apply(self, x: Tensor, y: Tensor, slots: Tensor) -> None:
        """Updates y, [rows, outputs], which is the product of x, [rows, inputs], in place.

        `slots` is int32, and [rows], or [1] for all the rows. A row with `NO_SLOT` stays as it is.
        """

    def linear(self, ops: "Ops", x: Tensor, matrix: "Matrix", slots: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: the product with a matrix that has no gate, and then `apply`."""
        y = ops.linear(x, matrix)
        self.apply(x, y, slots)
        return y


class PlainLowRanks(LowRanks):
    """It reads the slots on the host, so it cannot be replayed."""

    def __init__(self, sizes: LowRankSizes, device: torch.device) -> None:
        self._parts = list(sizes.parts)
        self._device = device
        self._updates: dict[int, list[list[Tensor | None]]] = {}

    def put(self, slot: int, updates: Sequence[ModuleUpdate]) -> None:
        arrays = [(update.down, update.up, update.gains, update.offsets) for update in updates]
        self._updates[slot] = [
            [None if array is None else torch.tensor(array, device=self._device) for array in own] for own in arrays
        ]

    def apply(self, x: Tensor, y: Tensor, slots: Tensor) -> None:
        for slot in set(slots.tolist()) - {NO_SLOT}:
            rows = (slots == slot).expand(len(x))
            for part, (down, up, gains, offsets) in zip(y.split(self._parts, dim=1), self._updates[slot], strict=True):
                values = part[rows].float()
                if gains is not None and offsets is not None:
                    values = values * gains + offsets
                if down is not None and up is not None:
                    values = values + x[rows].float() @ down.T @ up.T
                part[rows] = values.to(y.dtype)
