"""Carries a request's outputs from the step loop's thread to an event loop."""

import asyncio
import contextlib
import weakref
from collections import deque

from mirada.core.errors import MiradaError
from mirada.core.outputs import RequestOutput
from mirada.engine.request import Request


class _Round:
    """Wakes an event loop once for all the streams of a step. Each wake-up costs the step loop the GIL."""

    def __init__(self) -> None:
        self.events: deque[asyncio.Event] = deque()
        self.called = False

    def deliver(self) -> None:
        self.called = False  # first, so that an event added from here on calls again
        while self.events:
            self.events.popleft().set()


_rounds: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Round] = weakref.WeakKeyDictionary()


class Mailbox:
    """Holds the latest word from the step loop."""

    def __init__(self) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        self._round = _rounds.setdefault(self._loop, _Round())
        self._latest: RequestOutput | MiradaError | None = None
        self._taken: RequestOutput | None = None
        self.request: Request | None = None
        self.aborted = False

    def put(self, outcome: RequestOutput | MiradaError) -> None:
        self._latest = outcome
        self._round.events.append(self._changed)
        if not self._round.called:
            self._round.called = True
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                self._loop.call_soon_threadsafe(self._round.deliver)

    async def take(self) -> RequestOutput:
        latest: RequestOutput | MiradaError | None = None
        while latest is None or latest is self._taken:
            await self._changed.wait()
            self._changed.clear()
            latest = self._latest
        if isinstance(latest, MiradaError):
            raise latest
        self._taken = latest
        return latest
