"""Bounds on what is under way at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypeVar

HELD_BYTES = 512 << 20

T = TypeVar("T")


async def for_each(items: Iterator[T], work: Callable[[T], Awaitable[None]], max_in_flight: int) -> None:
    """Takes an item only when there is room for it. The first exception ends all the work, and is raised."""

    async def worker() -> None:
        for item in items:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(max_in_flight):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class MemoryBudget:
    """Lets many small files in at once, or a few large ones. There is always room for one."""

    def __init__(self) -> None:
        self._held = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._held >= HELD_BYTES

    @contextlib.asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        async with self._line:
            while self.is_full:
                self._freed.clear()
                await self._freed.wait()
            self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()
