"""Keeps the step loop supplied from a long list, while the media of the next prompts is prepared in the pool."""

import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from mirada.core.errors import MiradaError
from mirada.core.outputs import RequestOutput
from mirada.engine.loop import StepLoop
from mirada.engine.request import Listener, Request

HELD_MEDIA_BYTES = 512 << 20  # media that one call keeps waiting, and again that it keeps running

Outcome = tuple[int, RequestOutput | MiradaError]
Prepared = TypeVar("Prepared")


@dataclass(frozen=True)
class Feed(Generic[Prepared]):
    loop: StepLoop
    in_pool: Callable[[Callable[[], Any]], Future[Any]]
    sizes: Sequence[int]
    """Of each prompt's media, in bytes."""
    most_open: int
    prepare: Callable[[int], Prepared]
    start: Callable[[int, Prepared, Listener], Request]

    def outcomes(self, order: Sequence[int]) -> Generator[Outcome, None, None]:
        """As they end. Requests start in `order`, so that their ranks and seeds do not depend on the pool."""
        upcoming, held = deque(order), 0
        preparing: deque[tuple[int, Future[Prepared] | None]] = deque()
        running: dict[int, Request] = {}
        events: queue.SimpleQueue[Outcome | None] = queue.SimpleQueue()

        def begin(index: int) -> Future[Prepared] | None:
            if not self.sizes[index]:  # text is quicker than handing it over
                return None
            future = self.in_pool(lambda: self.prepare(index))
            future.add_done_callback(lambda _: events.put(None))
            return future

        def request_for(index: int, future: Future[Prepared] | None) -> Request:
            prepared = future.result() if future else self.prepare(index)
            running[index] = self.start(index, prepared, lambda last: events.put((index, last)))
            return running[index]

        try:
            while upcoming or preparing or running:
                while upcoming and len(preparing) + len(running) < self.most_open and held < HELD_MEDIA_BYTES:
                    held += self.sizes[upcoming[0]]
                    preparing.append((upcoming[0], begin(upcoming.popleft())))
                ready = []
                while preparing and ((future := preparing[0][1]) is None or future.done()):
                    ready.append(request_for(*preparing.popleft()))
                self.loop.submit(ready)
                if outcome := events.get():
                    del running[outcome[0]]
                    held -= self.sizes[outcome[0]]
                    yield outcome
        finally:
            for _, future in preparing:
                if future:
                    future.cancel()
            for request in running.values():
                self.loop.abort(request)
