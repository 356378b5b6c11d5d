"""Which units the encoder works on, and which of their outputs are kept."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from mirada.core.media import Unit
from mirada.core.step import StepResult

MOST_UNITS = 4096  # kept for later: tiny ones cost more than their size says


class EncoderAccounts:
    """Output that a running sequence is about to read is always kept; other output, while it fits `capacity`."""

    def __init__(self, step_tokens: int, capacity: int) -> None:
        self._step_tokens = step_tokens
        self._capacity = capacity
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently wanted first
        self._in_flight: list[Unit] = []
        self._forgotten: list[bytes] = []
        self.bytes = 0
        self.units_encoded = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def has(self, units: Iterable[Unit]) -> bool:
        return all(unit.encoded or unit.key in self._sizes for unit in units)

    def plan(self, wanted: Mapping[bytes, Unit]) -> tuple[list[Unit], list[bytes]]:
        """Given the units that are needed soon, most urgent first: those to encode now, and the keys to free."""
        if not any(unit.key in wanted for unit in self._in_flight):
            self._in_flight = self._next_batch(unit for key, unit in wanted.items() if not self.has([unit]))
        for key in wanted:
            if key in self._sizes:
                self._sizes.move_to_end(key)
        evicted, self._forgotten = self._forgotten, []
        while (self.bytes > self._capacity or len(self._sizes) > MOST_UNITS) and (
            oldest := next(iter(self._sizes))
        ) not in wanted:
            self.bytes -= self._sizes.pop(oldest)
            evicted.append(oldest)
        return self._in_flight, evicted

    def update(self, result: StepResult) -> None:
        if result.encoded or result.failed:
            self._in_flight = []
        self._sizes.update(result.encoded)
        self.bytes += sum(result.encoded.values())
        self.units_encoded += len(result.encoded)

    def forget_all(self) -> None:
        """At once, so that no later request finds anything. What is still needed is encoded again."""
        self._forgotten += self._sizes
        self._sizes.clear()
        self.bytes = 0

    def _next_batch(self, missing: Iterable[Unit]) -> list[Unit]:
        """A unit that is over the budget by itself goes alone."""
        batch: list[Unit] = []
        room = self._step_tokens
        for unit in missing:
            room -= unit.tokens
            if batch and room < 0:
                break
            batch.append(unit)
        return batch
