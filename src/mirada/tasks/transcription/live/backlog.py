"""The sound that has arrived and that the model has not heard yet."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

import numpy as np

from mirada.core.media import Samples
from mirada.tasks.transcription.stretch import RATE

if TYPE_CHECKING:
    from mirada.tasks.transcription.live.listener import Listener

MOST_SAMPLES = 15 * RATE


class Backlog:
    """All of it is heard in one go, so a slow model takes fewer and longer steps, and does not fall further behind."""

    def __init__(self) -> None:
        self._samples = np.empty(MOST_SAMPLES, np.float32)
        self._count = 0
        self._has_ended = False
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()

    async def add(self, samples: Samples) -> None:
        """Waits while it is full, which slows the sender."""
        while len(samples):
            if self._count == MOST_SAMPLES:
                self._has_room.clear()
                await self._has_room.wait()
            count = min(len(samples), MOST_SAMPLES - self._count)
            self._samples[self._count : self._count + count] = samples[:count]
            self._count += count
            samples = samples[count:]
            self._has_news.set()

    def end(self) -> None:
        self._has_ended = True
        self._has_news.set()

    async def texts(self, listener: "Listener") -> AsyncGenerator[str, None]:
        """The transcript in pieces, until all that came before `end` is heard."""
        is_last = False
        while not is_last:
            await self._has_news.wait()
            self._has_news.clear()
            samples = self._samples[: self._count].copy()
            is_last = self._has_ended
            self._count = 0
            self._has_room.set()
            async with contextlib.aclosing(listener.hear(samples, is_last)) as texts:
                async for text in texts:
                    yield text
