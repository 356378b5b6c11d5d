"""Two ways to run the coroutines of a task that is made of many requests."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def in_order(
    work: Callable[[T], Awaitable[R]], items: Iterable[T], at_once: int
) -> AsyncGenerator[tuple[T, R], None]:
    """Yields each item with its result. A slow item holds back the results after it, but not the work on them."""
    upcoming = iter(items)
    started: deque[tuple[T, asyncio.Future[R]]] = deque()
    future: asyncio.Future[R]
    try:
        while True:
            running = [future for _, future in started if not future.done()]
            for item in itertools.islice(upcoming, at_once - len(running)):
                future = asyncio.ensure_future(work(item))
                running.append(future)
                started.append((item, future))
            if not started:
                return
            item, future = started[0]
            if future.done():
                started.popleft()
                yield item, future.result()
            else:
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for _, future in started:
            future.cancel()
        await asyncio.gather(*(future for _, future in started), return_exceptions=True)


def run_blocking(coroutine: Coroutine[Any, Any, R]) -> R:
    """Waits for the coroutine's result. Ctrl-C cancels it.

    It runs on a thread of its own, since the caller's may have an event loop already, as in a notebook.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    ended = threading.Event()

    def run() -> None:
        loop.run_until_complete(asyncio.wait([task]))
        ended.set()

    threading.Thread(target=run, name="mirada-task", daemon=True).start()
    try:
        ended.wait()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        loop.close()
    return task.result()
