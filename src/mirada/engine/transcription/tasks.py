"""Two ways to run coroutines."""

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
    """A slow item holds back the results after it, but not the work on them."""
    upcoming, waiting = iter(items), deque[tuple[T, asyncio.Future[R]]]()
    try:
        while True:
            running = [task for _, task in waiting if not task.done()]
            for item in itertools.islice(upcoming, at_once - len(running)):
                running.append(asyncio.ensure_future(work(item)))
                waiting.append((item, running[-1]))
            if not waiting:
                return
            if waiting[0][1].done():
                item, task = waiting.popleft()
                yield item, task.result()
            else:
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for _, task in waiting:
            task.cancel()
        await asyncio.gather(*(task for _, task in waiting), return_exceptions=True)


def wait_for(coroutine: Coroutine[Any, Any, R]) -> R:
    """On a thread of its own, since the caller's may have an event loop already, as in a notebook. Ctrl-C cancels."""
    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(coroutine)

    def run() -> None:
        loop.run_until_complete(asyncio.wait([task]))
        ended.set()

    threading.Thread(target=run, name="mirada-transcription", daemon=True).start()
    try:
        ended.wait()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        loop.close()
    return task.result()
