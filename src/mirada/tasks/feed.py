"""Keeps the engine supplied from a long list of prompts, while the media of the next ones is prepared."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from mirada.core.errors import MiradaError, RequestError
from mirada.engine.engine import Engine
from mirada.engine.pools import pool_for
from mirada.engine.request import EngineTask, OutputT, Request
from mirada.prompt.inputs import Parsed
from mirada.prompt.planned import PlannedPrompt

HELD_MEDIA_BYTES = 512 << 20
"""One call keeps this much media waiting, and as much again running."""
CHECKED_AHEAD = 8
"""So many prompts are checked at once."""

T = TypeVar("T")


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Makes an error say which of `count` prompts it is about, if there are several."""
    try:
        yield
    except RequestError as error:
        message = f"prompt {index}: {error}" if count > 1 else str(error)
        raise RequestError(message, error.field) from None


@dataclass(frozen=True)
class FeedEntry(Generic[OutputT]):
    parsed: Parsed
    task: EngineTask[OutputT]
    priority: int


class Feed(Generic[OutputT]):
    """Call `check_all`, then read `outputs`, and `close` it in the end. Prompts are known by their indices."""

    def __init__(self, engine: Engine, entries: Sequence[FeedEntry[OutputT]], request_ids: Iterator[int]) -> None:
        self._engine = engine
        self._entries = entries
        self._request_ids = request_ids
        self._closed = False
        self._media_bytes: list[int] = []
        # A prompt goes through these three in turn.
        self._planned: dict[int, PlannedPrompt] = {}
        self._preparing: deque[tuple[int, Future[Request[OutputT]]]] = deque()
        self._running: dict[int, Request[OutputT]] = {}
        self._open_bytes = 0
        """Of the media of the prompts that are being prepared or run."""
        self._events: queue.SimpleQueue[tuple[int, OutputT | MiradaError] | None] = queue.SimpleQueue()
        """A prompt's index and outcome when it has ended, and None when one has been prepared."""

    def check_all(self) -> None:
        """Raises for the first bad prompt. Files that would not fit in memory are fetched again in their turn."""
        count = len(self._entries)
        checking: deque[Future[PlannedPrompt]] = deque()
        held_bytes = 0
        for index in range(count):
            for later in range(index + len(checking), min(index + CHECKED_AHEAD, count)):
                checking.append(self._start_work(later, self._check))
            planned = checking.popleft().result()
            self._planned[index] = planned
            self._media_bytes.append(planned.media_bytes)
            held_bytes += planned.media_bytes
            if index > 0 and held_bytes > HELD_MEDIA_BYTES:
                planned.release_files()

    def outputs(self) -> Iterator[tuple[int, OutputT]]:
        """Yields each prompt's index and output, as they end."""
        upcoming = deque(sorted(range(len(self._entries)), key=lambda index: self._entries[index].priority))
        while upcoming or self._preparing or self._running:
            while upcoming and self._has_room():
                self._start_preparing(upcoming.popleft())
            self._submit_prepared()
            event = self._events.get()
            if event is None:
                continue
            index, outcome = event
            del self._running[index]
            self._open_bytes -= self._media_bytes[index]
            if isinstance(outcome, MiradaError):
                with naming_prompt(index, len(self._entries)):
                    raise outcome
            yield index, outcome

    def close(self) -> None:
        self._closed = True
        for request in self._running.values():
            self._engine.abort(request)

    def _check(self, index: int) -> PlannedPrompt:
        planned = self._engine.prompts.plan_prompt(self._entries[index].parsed, self._check_cancelled)
        # A prompt that is alone can as well fail when it is prepared, which saves decoding its media twice.
        if len(self._entries) > 1:
            planned.check()
        return planned

    def _has_room(self) -> bool:
        """Twice as many prompts as can run are kept open, so that the scheduler always has the next ones."""
        open_prompts = len(self._preparing) + len(self._running)
        return open_prompts < 2 * self._engine.max_running and self._open_bytes < HELD_MEDIA_BYTES

    def _start_preparing(self, index: int) -> None:
        entry = self._entries[index]
        request_id = str(next(self._request_ids))
        events = self._events

        def listener(outcome: OutputT | MiradaError) -> None:
            events.put((index, outcome))

        def prepare(index: int) -> Request[OutputT]:
            planned = self._planned.pop(index)
            return self._engine.prepare(planned, entry.task, listener, request_id, priority=entry.priority)

        self._open_bytes += self._media_bytes[index]
        prepared = self._start_work(index, prepare)
        prepared.add_done_callback(lambda _: events.put(None))
        self._preparing.append((index, prepared))

    def _submit_prepared(self) -> None:
        """None overtakes another, so that ranks and seeds do not depend on the timing of the pool's threads."""
        requests = []
        while self._preparing and self._preparing[0][1].done():
            index, prepared = self._preparing.popleft()
            self._running[index] = prepared.result()
            requests.append(self._running[index])
        if requests:
            self._engine.submit(requests)

    def _start_work(self, index: int, work: Callable[[int], T]) -> Future[T]:
        """Runs `work` for a prompt, in a pool if the prompt has media. Text takes less time than handing it over."""

        def run() -> T:
            self._check_cancelled()
            with naming_prompt(index, len(self._entries)):
                return work(index)

        media = self._entries[index].parsed.media
        if media:
            return self._engine.run_in_pool(run, pool_for(media))
        done: Future[T] = Future()
        try:
            done.set_result(run())
        except RequestError as error:
            # Raised now, it would overtake the error of an earlier prompt.
            done.set_exception(error)
        return done

    def _check_cancelled(self) -> None:
        self._engine.check_health()
        if self._closed:
            raise CancelledError
