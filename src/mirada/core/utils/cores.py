"""Spreads a short piece of work over the idle cores. On a GPU, one core would take longer than the model does."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from mirada.core.utils.machine import usable_cores

MOST_THREADS = 8
HASHED_PART_BYTES = 512 << 10

T = TypeVar("T")
R = TypeVar("R")


@functools.cache
def thread_count() -> int:
    return min(MOST_THREADS, usable_cores())


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), "mirada-parts")


# A fork has none of the pool's threads, so its work would pile up there for ever, with the pixels that it holds.
os.register_at_fork(after_in_child=_pool.cache_clear)


def _offer(work: Callable[[], R]) -> Future[R]:
    """Hands the work to the pool. If the pool cannot take it, the future stays pending, and so the caller does it."""
    try:
        return _pool().submit(work)
    except RuntimeError:
        # Pools close when the main thread ends, although other threads may go on.
        return Future()


class BackgroundWork(Generic[R]):
    """Work that starts now on an idle core, while its caller goes on. It must give up the GIL to gain anything."""

    def __init__(self, work: Callable[[], R]) -> None:
        self._work = work
        self._future = _offer(work)

    def result(self) -> R:
        """If no thread has begun, the caller does the work, so it never waits behind that of another request."""
        return self._work() if self._future.cancel() else self._future.result()


def side_by_side(work: Callable[[T], R], parts: Sequence[T]) -> list[R]:
    """`work` on each part. It must give up the GIL to gain anything.

    The caller takes every part that no thread has begun, so it never waits behind the work of another request.
    """
    # The threads start from the last part, and the caller from the first.
    futures = {index: _offer(functools.partial(work, parts[index])) for index in reversed(range(1, len(parts)))}
    own = {}
    for index, part in enumerate(parts):
        if index == 0 or futures[index].cancel():
            own[index] = work(part)
    return [own[index] if index in own else futures[index].result() for index in range(len(parts))]


def content_digest(description: object, buffers: Iterable[bytes | memoryview], in_parts: bool) -> bytes:
    """SHA-256 of the description's `repr` and the buffers. The description must tell how the buffers divide.

    Hashing `in_parts` is quicker, but gives another digest, so it is not for keys that are stored on disk.
    """
    digest = hashlib.sha256(repr(description).encode())
    for buffer in buffers:
        data = memoryview(buffer)
        if in_parts and data.nbytes:
            data = data.cast("B")
            parts = [data[start : start + HASHED_PART_BYTES] for start in range(0, len(data), HASHED_PART_BYTES)]
            digest.update(b"".join(side_by_side(lambda part: hashlib.sha256(part).digest(), parts)))
        else:
            digest.update(buffer)
    return digest.digest()
