"""Replicas that share experts take every step together. One that has no work takes part with an empty step."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from mirada.core.config.settings import Settings
from mirada.core.step import Chunk, Step
from mirada.distributed.group import WorkerGroup

Send = Callable[[Step], Future[Any]]


class Lockstep:
    """A round goes out once each replica that had work last time has brought its step, or has said that it has none."""

    def __init__(self, group: WorkerGroup, settings: Settings) -> None:
        self._group = group
        self._settings = settings
        self._changed = threading.Condition()
        self._members: list[Send] = []
        self._busy: set[int] = set()
        self._brought: dict[int, Step] = {}
        """The steps of the round that is being gathered, by member."""
        self._sent: dict[int, Future[Any]] = {}
        group.failure.add_done_callback(lambda _: threading.Thread(target=self._wake, daemon=True).start())

    def join(self, send: Send) -> int:
        """Adds a replica, and returns its number as a member."""
        self._members.append(send)
        return len(self._members) - 1

    def step(self, member: int, step: Step) -> Future[Any]:
        """Waits until the step has been sent to the workers, and returns their call."""
        with self._changed:
            self._busy.add(member)
            self._brought[member] = step
            self._send_if_complete()
            self._changed.wait_for(lambda: member in self._sent or self._group.failure.done())
            if member not in self._sent:
                raise self._group.failure.result()
            return self._sent.pop(member)

    def rest(self, member: int) -> None:
        """Says that this member has no step, so that the others do not wait for it."""
        with self._changed:
            self._busy.discard(member)
            self._send_if_complete()

    def _send_if_complete(self) -> None:
        if not self._brought or len(self._brought) < len(self._busy):
            return
        brought = self._brought
        self._brought = {}
        halved = self._settings.enable_dbo and any(self._is_large(step.chunks) for step in brought.values())
        for member, send in enumerate(self._members):
            step = brought.get(member, Step())
            step.halved = halved
            sent = send(step)
            if member in brought:
                self._sent[member] = sent
        self._changed.notify_all()

    def _is_large(self, chunks: Sequence[Chunk]) -> bool:
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        only_decodes = tokens == sum(len(chunk.samples) for chunk in chunks)
        if only_decodes:
            return tokens >= self._settings.dbo_decode_token_threshold
        return tokens >= self._settings.dbo_prefill_token_threshold

    def _wake(self) -> None:
        """This has its own thread, since the lock's holder may be writing to a worker that is yet to be killed."""
        with self._changed:
            self._changed.notify_all()
