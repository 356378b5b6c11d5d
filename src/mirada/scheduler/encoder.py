"""Which units the encoder works on, and which of their outputs are kept."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from mirada.core.media import Unit
from mirada.core.step import Step, StepResult

MOST_UNITS = 4096  # No more are kept for later, because tiny outputs cost more than their size says.


class EncoderCacheManager:
    """Output that a running sequence is about to read is always kept. Other output is kept while it fits `capacity`."""

    def __init__(self, step_tokens: int, capacity: int) -> None:
        self._step_tokens = step_tokens
        self._capacity = capacity
        self._sizes: OrderedDict[bytes, int] = OrderedDict()
        """The bytes of each output that is kept, the least recently wanted first."""
        self._in_flight: list[Unit] = []
        self._forgotten: list[bytes] = []
        self.bytes = 0
        self.units_encoded = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def has(self, units: Iterable[Unit]) -> bool:
        return all(unit.encoded or unit.key in self._sizes for unit in units)

    def plan(self, step: Step, needed: Mapping[int, list[Unit]]) -> None:
        """Fills in the step's work for the encoder, given the units that each sequence needs soon, in order of rank."""
        wanted: dict[bytes, Unit] = {}
        for units in needed.values():
            for unit in units:
                # One request may bring an output that another lacks, and then the unit must still be encoded.
                if unit.key not in wanted or not unit.encoded:
                    wanted[unit.key] = unit
        if not any(unit.key in wanted for unit in self._in_flight):
            self._in_flight = self._next_batch(wanted.values())
        step.encode = self._in_flight
        step.evict = self._evict(wanted)
        if step.encode:
            for sequence_id, units in needed.items():
                for key in {unit.key for unit in units if not unit.encoded}:
                    step.waiting.setdefault(key, []).append(sequence_id)

    def update(self, result: StepResult) -> None:
        if result.encoded or result.failed:
            self._in_flight = []
        self._sizes.update(result.encoded)
        self.bytes += sum(result.encoded.values())
        self.units_encoded += len(result.encoded)

    def forget_all(self) -> None:
        """It takes effect at once, so that no later request finds anything. What is still needed is encoded again."""
        self._forgotten += self._sizes
        self._sizes.clear()
        self.bytes = 0

    def _next_batch(self, wanted: Iterable[Unit]) -> list[Unit]:
        """A unit that is over the budget by itself goes alone. All have the same adapter, or none."""
        batch: list[Unit] = []
        tokens = 0
        for unit in wanted:
            if self.has([unit]) or (batch and unit.adapter_key != batch[0].adapter_key):
                continue
            tokens += unit.tokens
            if batch and tokens > self._step_tokens:
                break
            batch.append(unit)
        return batch

    def _evict(self, wanted: Mapping[bytes, Unit]) -> list[bytes]:
        """The keys of the outputs to free."""
        for key in wanted:
            if key in self._sizes:
                self._sizes.move_to_end(key)
        evicted = self._forgotten
        self._forgotten = []
        while self.bytes > self._capacity or len(self._sizes) > MOST_UNITS:
            oldest = next(iter(self._sizes))
            if oldest in wanted:
                break
            self.bytes -= self._sizes.pop(oldest)
            evicted.append(oldest)
        return evicted
