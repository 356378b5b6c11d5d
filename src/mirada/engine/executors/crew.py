"""Workers that exchange tensors, and so fail together."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.core.scale import Rank
from mirada.engine.executors.handle import Handle
from mirada.ops.memory import is_shortage

BLAME_SECONDS = 0.5  # a peer of a dead worker may report its broken connection first


class WorkerOutOfMemoryError(EngineStoppedError):
    """A crew's failure, if that is its cause."""


class Crew:
    def __init__(self, ranks: Sequence[Rank], handles: Sequence[Handle]) -> None:
        self.ranks, self.handles = ranks, handles
        self.failure: Future[MiradaError] = Future()
        self.order = threading.RLock()
        """Held over calls to several workers, which would wait for each other for ever if theirs came in two orders."""
        self.open_calls: list[set[Future[Any]]] = [set() for _ in handles]
        self.answered = 0
        """Changes whenever a call returns."""
        for index, handle in enumerate(handles):
            handle.ended.add_done_callback(functools.partial(self._ended, index))

    def call(self, index: int, method: str, *arguments: Any) -> Future[Any]:
        """If it fails, so does the crew, whether or not anybody waits for it."""
        future = self.handles[index].call(method, *arguments)
        self.open_calls[index].add(future)
        future.add_done_callback(functools.partial(self._returned, index))
        return future

    def results(self, futures: Iterable[Future[Any]]) -> list[Any]:
        """It does not wait for the workers of a failed crew to end: one that hangs in a driver may never do so."""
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

    def _ended(self, index: int, how: Future[str]) -> None:
        if not self.failure.done():
            self.end(EngineStoppedError(f"{self.name(index)} has gone: {how.result()}"))

    def _returned(self, index: int, future: Future[Any]) -> None:
        self.open_calls[index].discard(future)
        self.answered += 1
        if (error := future.exception()) is None or self.failure.done():
            return
        if isinstance(error, EngineStoppedError) or not isinstance(error, MiradaError):
            ends = [handle.ended for handle in self.handles]
            for how in concurrent.futures.wait(ends, BLAME_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
                self._ended(ends.index(how), how)
            kind = WorkerOutOfMemoryError if is_shortage(error) else EngineStoppedError
            error = kind(f"{self.name(index)} failed: {type(error).__name__}: {error}".partition("\n")[0])
        self.end(error)
