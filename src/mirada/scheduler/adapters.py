"""Which sequences may run together, given the decoder's slots for adapters, and which adapter each slot holds."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping

from mirada.core.adapters import AdapterHalf
from mirada.core.step import Step
from mirada.scheduler.sequence import Sequence


def _needs(sequence: Sequence) -> AdapterHalf | None:
    adapter = sequence.prompt.adapter
    return adapter.decoder if adapter else None


class AdapterQueue:
    """A sequence whose adapter finds no slot waits until the users of another adapter have all ended.

    Sequences without an adapter go past it. So do those of the adapters in use, or a list of prompts that alternate
    would run one at a time. But later arrivals among those do not, so the wait has an end.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()
        """By the adapter's key, the least recently used first."""
        self._blocked_id = -1
        self._last_to_pass = -1
        """The first sequence that waits for a slot, and the latest that had arrived when it became that."""

    def candidates(self, waiting: list[Sequence], running: list[Sequence]) -> Iterator[Sequence]:
        """The waiting sequences that may be admitted, in order. The caller admits each one, or stops.

        It includes one that finds no slot, if pre-empting sequences of a lower priority would free one.
        """
        index = 0
        blocked: Sequence | None = None
        in_use: Mapping[bytes, Sequence] = {}
        while index < len(waiting):
            sequence = waiting[index]
            if blocked:
                may_go = self._may_pass(sequence, blocked, in_use)
            else:
                obstacle = self.obstacle(sequence, running)
                may_go = obstacle is None or obstacle.priority > sequence.priority
            if may_go:
                yield sequence  # Those that are pre-empted for it come after it in `waiting`.
            else:
                index += 1
                blocked = blocked or self._block(sequence, waiting)
            if blocked and (may_go or blocked is sequence):
                in_use = _in_use(running)

    def obstacle(self, sequence: Sequence, running: list[Sequence]) -> Sequence | None:
        """If the sequence finds no slot: the one to pre-empt next, a user of the adapter that is last in rank."""
        half = _needs(sequence)
        if half is None:
            return None
        in_use = _in_use(running)
        return None if half.key in in_use or len(in_use) < self._slots else next(reversed(in_use.values()))

    def assign(self, step: Step, sequences: Mapping[int, Sequence], running: list[Sequence]) -> None:
        """Gives the step's chunks their slots, and has the step load the adapters that are in none."""
        for chunk in step.chunks if self._slots else ():
            half = _needs(sequences[chunk.sequence])
            if half is None:
                continue
            if half.key not in self._slot_of:
                self._slot_of[half.key] = self._free_slot(running)
                step.adapter_loads.append((self._slot_of[half.key], half))
            self._slot_of.move_to_end(half.key)
            chunk.adapter_slot = self._slot_of[half.key]

    def forget(self) -> None:
        """A step was lost, perhaps before it had loaded its adapters."""
        self._slot_of.clear()

    def _block(self, sequence: Sequence, waiting: list[Sequence]) -> Sequence:
        if sequence.id != self._blocked_id:
            self._blocked_id = sequence.id
            self._last_to_pass = max(other.id for other in waiting)
        return sequence

    def _may_pass(self, sequence: Sequence, blocked: Sequence, in_use: Mapping[bytes, Sequence]) -> bool:
        half = _needs(sequence)
        if half is None:
            return True
        return half.key in in_use and sequence.id <= self._last_to_pass and sequence.priority == blocked.priority

    def _free_slot(self, running: list[Sequence]) -> int:
        """Steps run in order, so a slot is free as soon as no running sequence needs it."""
        if len(self._slot_of) < self._slots:
            return len(self._slot_of)
        in_use = _in_use(running)
        return self._slot_of.pop(next(key for key in self._slot_of if key not in in_use))


def _in_use(running: list[Sequence]) -> dict[bytes, Sequence]:
    """By each adapter's key, the first in rank of its users. They are in order of rank too."""
    first_users: dict[bytes, Sequence] = {}
    for sequence in running:
        if half := _needs(sequence):
            first_users.setdefault(half.key, sequence)
    return first_users
