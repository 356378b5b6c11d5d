"""Workers that exchange tensors, and so fail together."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from mirada.core.config.scale import Rank
from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.distributed.handle import WorkerHandle
from mirada.ops.memory import is_shortage

DEATH_NOTICE_SECONDS = 0.5
"""A peer may report its broken connection before a worker's death is known. The death is the better explanation."""


class WorkerOutOfMemoryError(EngineStoppedError):
    """A group has failed because one of its workers ran out of memory."""


class WorkerGroup:
    def __init__(self, ranks: Sequence[Rank], handles: Sequence[WorkerHandle]) -> None:
        self.ranks = ranks
        self.handles = handles
        self.failure: Future[MiradaError] = Future()
        self.call_lock = threading.RLock()
        """Held over calls to several workers, which would wait for each other for ever if theirs came in two orders."""
        self.open_calls: list[set[Future[Any]]] = [set() for _ in handles]
        self.answered = 0
        """Counts the calls that have returned."""
        for index, handle in enumerate(handles):
            handle.ended.add_done_callback(functools.partial(self._on_worker_ended, index))

    def call(self, index: int, method: str, *arguments: Any) -> Future[Any]:
        """Starts a method of one worker. If that fails, so does the group, whether or not anybody waits for it."""
        future = self.handles[index].call(method, *arguments)
        self.open_calls[index].add(future)
        future.add_done_callback(functools.partial(self._on_call_returned, index))
        return future

    def results(self, futures: Iterable[Future[Any]]) -> list[Any]:
        """It does not wait for the workers of a failed group to end: one that hangs in a driver may never do so."""
        values = []
        for future in futures:
            concurrent.futures.wait([future, self.failure], return_when=concurrent.futures.FIRST_COMPLETED)
            if not future.done() or future.exception():
                raise self.failure.result()
            values.append(future.result())
        return values

    def end(self, error: MiradaError) -> None:
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(error)
        for handle in self.handles:
            handle.kill()

    def name(self, index: int) -> str:
        return "the worker of replica {}, stage {}, shard {}".format(*self.ranks[index])

    def _on_worker_ended(self, index: int, reason: Future[str]) -> None:
        if not self.failure.done():
            self.end(EngineStoppedError(f"{self.name(index)} has gone: {reason.result()}"))

    def _on_call_returned(self, index: int, future: Future[Any]) -> None:
        self.open_calls[index].discard(future)
        self.answered += 1
        error = future.exception()
        if error is None or self.failure.done():
            return
        if isinstance(error, MiradaError) and not isinstance(error, EngineStoppedError):
            self.end(error)
            return
        endings = [handle.ended for handle in self.handles]
        ended, _ = concurrent.futures.wait(endings, DEATH_NOTICE_SECONDS, concurrent.futures.FIRST_COMPLETED)
        for reason in ended:
            self._on_worker_ended(endings.index(reason), reason)
        kind = WorkerOutOfMemoryError if is_shortage(error) else EngineStoppedError
        message = f"{self.name(index)} failed: {type(error).__name__}: {error}"
        self.end(kind(message.partition("\n")[0]))
