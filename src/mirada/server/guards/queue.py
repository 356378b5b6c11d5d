"""Bounds on the work that the server has taken on."""

import threading

from mirada.core.errors import MiradaError
from mirada.server.errors import HttpError

RETRY_SECONDS = 1


class NoRoomForDownloadError(MiradaError):
    """Carries the queue's refusal out of the engine, which would turn a `RequestError` into a 400 about the item."""

    def __init__(self, refusal: HttpError) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal


class Quota:
    def __init__(self, limit: int, unit: str, setting: str, status_if_never: int) -> None:
        self.used = 0
        self._limit = limit
        self._status_if_never = status_if_never
        self._unit = unit
        self._setting = setting

    def grow(self, held: int, wanted: int) -> None:
        """Raises one request's share, or refuses it."""
        size = f"{self._limit} {self._unit} ({self._setting})"
        if wanted > self._limit:
            message = f"the request has {wanted} {self._unit}, but the whole queue holds {size}"
            raise HttpError(self._status_if_never, message)
        if self.used - held + wanted > self._limit:
            message = f"the queue of {size} is full; try again"
            headers = {"retry-after": str(RETRY_SECONDS)}
            raise HttpError(429, message, code="rate_limit_exceeded", headers=headers)
        self.used += wanted - held


class Queue:
    def __init__(self, sequences: int, size: int) -> None:
        self.sequences = Quota(sequences, "sequences", "max_num_queued_reqs", 400)
        self.bytes = Quota(size, "bytes", "max_queued_bytes", 413)
        self.lock = threading.Lock()
        """Held over changes to `bytes`, which downloads make from their own threads."""
