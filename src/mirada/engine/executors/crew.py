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

BLAME_SECONDS = 0.5  # a peer of a dead worker may report its broken connection first


class Crew:
    def __init__(self, ranks: Sequence[Rank], handles: Sequence[Handle]) -> None:
        self.ranks, self.handles = ranks, handles
        self.failure: Future[MiradaError] = Future()
        self.order = threading.RLock()
        """Held over calls to several workers, which would wait for each other for ever if theirs came in two orders."""
        for index, handle in enumerate(handles):
            handle.ended.add_done_callback(functools.partial(self._ended, index))

    def call(self, index: int, method: str, *arguments: Any) -> Future[Any]:
        """If it fails, so does the crew, whether or not anybody waits for it."""
        future = self.handles[index].call(method, *arguments)
        future.add_done_callback(functools.partial(self._returned, index))
        return future

    def results(self, futures: Iterable[Future[Any]]) -> list[Any]:
        try:
            return [future.result() for future in futures]
        except Exception:
            raise self.failure.result() from None

    def end(self, error: MiradaError) -> None:
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(error)
        for handle in self.handles:
            handle.kill()

    def _ended(self, index: int, how: Future[str]) -> None:
        if not self.failure.done():
            self.end(EngineStoppedError(f"{self._name(index)} has gone: {how.result()}"))

    def _returned(self, index: int, future: Future[Any]) -> None:
        if (error := future.exception()) is None or self.failure.done():
            return
        if isinstance(error, EngineStoppedError) or not isinstance(error, MiradaError):
            ends = [handle.ended for handle in self.handles]
            for how in concurrent.futures.wait(ends, BLAME_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
                self._ended(ends.index(how), how)
            error = EngineStoppedError(
                f"{self._name(index)} failed: {type(error).__name__}: {error}".partition("\n")[0]
            )
        self.end(error)

    def _name(self, index: int) -> str:
        return "the worker of replica {}, stage {}, shard {}".format(*self.ranks[index])
