"""Threads for media that has to wait: for a download, or for a PDF worker. Neither kind takes the other's places."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

PLACES = 16  # for each kind. They bound the memory of what is fetched and decoded at once.
THREADS = 256
QUEUED_BYTES = 1 << 30  # downloaded by jobs that are between the two kinds of place

T = TypeVar("T")


@dataclass
class _Job:
    pool: "WaitingPool"
    place: threading.Semaphore
    downloaded: int = 0


class _Current(threading.local):
    job: _Job | None = None


_current = _Current()


class WaitingPool(ThreadPoolExecutor):
    """A job starts in a place for downloads, since a URL shows only afterwards whether it is a PDF."""

    def __init__(self) -> None:
        super().__init__(THREADS, "mirada-waiting")
        self._downloads, self._documents = threading.Semaphore(PLACES), threading.Semaphore(PLACES)
        self._lock, self._queued = threading.Lock(), 0

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        def in_a_place() -> T:
            self._downloads.acquire()
            job = _current.job = _Job(self, self._downloads)
            try:
                return work(*arguments, **options)
            finally:
                _current.job = None
                job.place.release()

        return super().submit(in_a_place)

    def move(self, job: _Job, go_on: Callable[[], None]) -> None:
        with self._lock:
            if job.place is self._documents or self._queued + job.downloaded > QUEUED_BYTES:
                return
            self._queued += job.downloaded
        job.place.release()
        job.place = threading.Semaphore(0)  # none, should it be aborted here
        try:
            take(self._documents, go_on)
            job.place = self._documents
        finally:
            with self._lock:
                self._queued -= job.downloaded


def take(places: threading.Semaphore, go_on: Callable[[], None]) -> None:
    """Waits for one, unless `go_on` raises."""
    while not places.acquire(timeout=0.1):
        go_on()


def count_download(nbytes: int) -> None:
    if job := _current.job:
        job.downloaded += nbytes


def move_to_documents(go_on: Callable[[], None]) -> None:
    """If this thread is a pool's, its job leaves its place to the next download."""
    if job := _current.job:
        job.pool.move(job, go_on)
