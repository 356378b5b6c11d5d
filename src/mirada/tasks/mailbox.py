"""Carries a request's outputs from the step loop's thread to an event loop."""

import asyncio
import contextlib
import weakref
from collections import deque
from typing import Any, Generic

from mirada.core.errors import MiradaError
from mirada.engine.request import OutputT


class Mailbox(Generic[OutputT]):
    """Holds only the latest output, since each one holds all that the earlier ones did."""

    def __init__(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(self._event_loop, _Waker())
        self._latest: OutputT | MiradaError | None = None
        self._taken: OutputT | None = None
        self._reader: asyncio.Future[None] | None = None

    def put(self, outcome: OutputT | MiradaError) -> None:
        """Any thread may call it."""
        self._latest = outcome
        self._waker.wake_soon(self, self._event_loop)

    async def take(self) -> OutputT:
        """Waits for an output that has not been taken yet, or raises the request's error."""
        while True:
            latest = self._latest
            if isinstance(latest, MiradaError):
                raise latest
            if latest is not None and latest is not self._taken:
                self._taken = latest
                return latest
            self._reader = self._event_loop.create_future()
            await self._reader

    def wake_reader(self) -> None:
        """Only the event loop's thread may call it."""
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)


class _Waker:
    """Wakes an event loop once for all the streams of a step, since each wake-up costs the step loop the GIL."""

    def __init__(self) -> None:
        self._mailboxes: deque[weakref.ref[Mailbox[Any]]] = deque()
        """They are weak because a mailbox holds its event loop, which may close before it wakes them."""
        self._scheduled = False

    def wake_soon(self, mailbox: Mailbox[Any], event_loop: asyncio.AbstractEventLoop) -> None:
        self._mailboxes.append(weakref.ref(mailbox))
        if not self._scheduled:
            self._scheduled = True
            # The reader's event loop may have closed.
            with contextlib.suppress(RuntimeError):
                event_loop.call_soon_threadsafe(self._wake_all)

    def _wake_all(self) -> None:
        # This comes first, so that a mailbox that is added from here on schedules another call.
        self._scheduled = False
        while self._mailboxes:
            mailbox = self._mailboxes.popleft()()
            if mailbox is not None:
                mailbox.wake_reader()


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()
