"""The adapters that one half of a model holds, and which of them the rows of the pass under way have."""

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from mirada.core.adapters import NO_SLOT, AdapterHalf, AdapterTarget, ModuleUpdate
from mirada.ops.interface import Ops

T = TypeVar("T")

Updates = Mapping[str, ModuleUpdate]
"""By the name of their target."""
Targets = Mapping[str, AdapterTarget]


class RowSlots(NamedTuple):
    """The slot of each row of a pass, or one slot for all its rows."""

    on_host: Sequence[int]
    on_device: Tensor
    """[rows] or [1] int32"""


class AdapterSlots:
    """The layers that adapters can change register here as they load.

    The rows' slots are kept here and not handed from layer to layer, so that a family's code knows nothing of them.
    """

    def __init__(self, ops: Ops, count: int = 0, most_rank: int = 0, in_encoder: bool = False) -> None:
        self.count = count
        self.most_rank = most_rank
        self.in_encoder = in_encoder
        self.rows: RowSlots | None = None
        """It is None unless a pass with some adapter is under way."""
        self._ops = ops
        self._receivers: list[tuple[Targets, weakref.WeakMethod[Callable[[int, Updates], None]]]] = []
        """The layers refer to this object, and a cycle would keep the device's memory until a collection."""
        self._with_vocabulary: set[int] = set()
        self._keys: list[bytes | None] = [None] * count
        self._next_slot = 0

    def register(self, targets: Targets, receive: Callable[[int, Updates], None]) -> None:
        """The method `receive` is called with a slot and the updates of each adapter that is loaded."""
        self._receivers.append((targets, weakref.WeakMethod(receive)))

    @property
    def targets(self) -> dict[str, AdapterTarget]:
        """A layer that was used up while the model loaded has none, so an adapter that changes it is refused."""
        return {name: target for own, reference in self._receivers if reference() for name, target in own.items()}

    def load(self, slot: int, half: AdapterHalf) -> None:
        self._keys[slot] = None  # Loading may run out of memory halfway.
        for _, reference in self._receivers:
            if receive := reference():
                receive(slot, half.updates)
        self._keys[slot] = half.key
        self._with_vocabulary.discard(slot)
        if any(target.kind in ("embedding", "head") and name in half.updates for name, target in self.targets.items()):
            self._with_vocabulary.add(slot)

    def change_vocabulary(self, slots: Iterable[int]) -> bool:
        """Whether any of these adapters changes the embedding or the head, which then cannot be replayed."""
        return not self._with_vocabulary.isdisjoint(slots)

    def hold(self, half: AdapterHalf | None) -> RowSlots | None:
        """For a pass whose rows all have this adapter. If it is in no slot, it replaces the one that came first."""
        if half is None:
            return None
        if half.key not in self._keys:
            self.load(self._next_slot, half)
            self._next_slot = (self._next_slot + 1) % self.count
        return self._row_slots([self._keys.index(half.key)])

    def serving_slots(self, slots: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """`serving`, for a pass that is not replayed."""
        return self.serving(self._row_slots(slots))

    def _row_slots(self, slots: Sequence[int]) -> RowSlots | None:
        if max(slots, default=NO_SLOT) == NO_SLOT:
            return None
        return RowSlots(slots, self._ops.upload(torch.tensor(slots, dtype=torch.int32)))

    @contextlib.contextmanager
    def serving(self, rows: RowSlots | None) -> Iterator[None]:
        before = self.rows
        self.rows = rows
        try:
            yield
        finally:
            self.rows = before

    def serving_in_turns(self, rows: RowSlots | None, work: Generator[None, None, T]) -> Generator[None, None, T]:
        """For a pass that pauses, while passes of other rows go on."""
        while True:
            try:
                with self.serving(rows):
                    next(work)
            except StopIteration as finished:
                result: T = finished.value
                return result
            yield
