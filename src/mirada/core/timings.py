"""Where one request's time went. It belongs to that request, and one thread has it at a time."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, TypeVar, get_args

Preparing = Literal[
    "fetch_time", "media_decode_time", "hashing_time", "cache_lookup_time", "hf_processor_time", "prompt_update_time"
]

T = TypeVar("T")


def rounded(times: Mapping[str, float]) -> dict[str, float]:
    """Rounds to microseconds. Further digits are noise, and would double the size of a short reply."""
    return {name: round(seconds, 6) for name, seconds in times.items()}


class Timings:
    def __init__(self) -> None:
        self._arrival = time.perf_counter()
        self._since = self._arrival
        self._first_token: float | None = None
        self._preparing: dict[str, float] = dict.fromkeys(get_args(Preparing), 0.0)
        self._stage: Preparing | None = None
        self.encoder = 0.0
        self.prefill = 0.0
        self.encoder_calls = 0

    @contextlib.contextmanager
    def stage(self, name: Preparing) -> Iterator[None]:
        """A stage inside another stops the outer one's clock."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def each(self, name: Preparing, items: Iterable[T]) -> Iterator[T]:
        """Counts the time that it takes to make the items, not to use them."""
        iterator = iter(items)
        while True:
            with self.stage(name):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    @property
    def answering(self) -> bool:
        return self._first_token is not None

    def token(self) -> None:
        self._first_token = self._first_token or time.perf_counter()

    def report(self) -> dict[str, float]:
        """Time before the first token that was not spent on this request counts as queueing."""
        now = time.perf_counter()
        preparing = rounded(self._preparing)
        first = self._first_token or now
        prepared = sum(preparing.values())
        times = {
            **preparing,
            "preprocessor_total_time": prepared,
            "queue_time": max(0.0, first - self._arrival - prepared - self.encoder - self.prefill),
            "encoder_forward_time": self.encoder,
            "prefill_time": self.prefill,
            "decode_time": now - first,
            "num_encoder_calls": self.encoder_calls,
        }
        return rounded(times)

    def _switch(self, stage: Preparing | None) -> Preparing | None:
        """Charges the time so far to the stage that was running, and returns that stage."""
        now = time.perf_counter()
        previous = self._stage
        if previous:
            self._preparing[previous] += now - self._since
        self._stage = stage
        self._since = now
        return previous
