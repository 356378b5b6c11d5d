"""Keeps the step loop supplied from a long list, while the media of the next prompts is prepared in the pool."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from mirada.core.errors import MiradaError, RequestError
from mirada.core.outputs import RequestOutput
from mirada.core.prompt import Prompt
from mirada.engine.loop import StepLoop
from mirada.engine.pools import Waits
from mirada.engine.replicas import Replicas
from mirada.engine.request import Listener, Request
from mirada.prompt.builder import PromptBuilder
from mirada.prompt.draft import Draft
from mirada.prompt.inputs import Parsed

HELD_MEDIA_BYTES = 512 << 20  # media that one call keeps waiting, and again that it keeps running
CHECKED_AHEAD = 8

T = TypeVar("T")


@contextlib.contextmanager
def naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"prompt {index}: " * (count > 1) + str(error), error.field) from None


class Feed:
    def __init__(
        self,
        loop: StepLoop[Any] | Replicas,
        in_pool: Callable[[Callable[[], Any], bool, bool], Future[Any]],
        builder: PromptBuilder,
        prompts: Sequence[Parsed],
        most_open: int,
    ) -> None:
        self._loop, self._in_pool, self._builder, self._prompts = loop, in_pool, builder, prompts
        self._most_open = most_open
        self._drafts: dict[int, Draft] = {}
        self._sizes: list[int] = []
        self._running: dict[int, Request] = {}
        self._closed = False

    def check_all(self) -> None:
        """Raises for the first bad prompt. Files that would not fit in memory are fetched again in their turn."""
        ahead: deque[Future[Draft]] = deque()
        held = 0
        for index in range(len(self._prompts)):
            for later in range(index + len(ahead), min(index + CHECKED_AHEAD, len(self._prompts))):
                ahead.append(self._begin(later, self._check))
            draft = self._drafts[index] = ahead.popleft().result()
            self._sizes.append(draft.media_bytes)
            held += draft.media_bytes
            if index and held > HELD_MEDIA_BYTES:
                draft.shed()

    def outputs(
        self, order: Sequence[int], start: Callable[[int, Prompt, Listener], Request]
    ) -> Iterator[tuple[int, RequestOutput]]:
        """As they end. Requests start in `order`, so that their ranks and seeds do not depend on the pool."""
        upcoming, held = deque(order), 0
        preparing: deque[tuple[int, Future[Prompt]]] = deque()
        events: queue.SimpleQueue[tuple[int, RequestOutput | MiradaError] | None] = queue.SimpleQueue()

        def request_for(index: int, prepared: Future[Prompt]) -> Request:
            self._running[index] = start(index, prepared.result(), lambda last: events.put((index, last)))
            return self._running[index]

        while upcoming or preparing or self._running:
            while upcoming and len(preparing) + len(self._running) < self._most_open and held < HELD_MEDIA_BYTES:
                index = upcoming.popleft()
                held += self._sizes[index]
                preparing.append((index, self._begin(index, lambda index: self._drafts.pop(index).finish())))
                preparing[-1][1].add_done_callback(lambda _: events.put(None))
            ready = []
            while preparing and preparing[0][1].done():
                ready.append(request_for(*preparing.popleft()))
            if ready:
                self._loop.submit(ready)
            if event := events.get():
                index, outcome = event
                del self._running[index]
                held -= self._sizes[index]
                with naming(index, len(self._prompts)):
                    if isinstance(outcome, MiradaError):
                        raise outcome
                yield index, outcome

    def close(self) -> None:
        self._closed = True
        for request in self._running.values():
            self._loop.abort(request)

    def _check(self, index: int) -> Draft:
        draft = self._builder.draft(self._prompts[index], self._go_on)
        if len(self._prompts) > 1:
            draft.check()
        return draft

    def _begin(self, index: int, work: Callable[[int], T]) -> Future[T]:
        def named() -> T:
            self._go_on()
            with naming(index, len(self._prompts)):
                return work(index)

        if media := self._prompts[index].media:
            return self._in_pool(named, *Waits.of(media))
        done: Future[T] = Future()  # text is quicker than handing it over
        try:
            done.set_result(named())
        except RequestError as error:  # it must not overtake the error of an earlier prompt
            done.set_exception(error)
        return done

    def _go_on(self) -> None:
        self._loop.check_health()
        if self._closed:
            raise CancelledError
