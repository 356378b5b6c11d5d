"""Threads for media that is downloaded. A job that waits leaves its place to the next, so it holds up no other."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

PLACES = 16  # for fetching and decoding, and as many for drawing PDFs. They bound the memory that this takes.
MOST_ASIDE = 256  # jobs that wait without a place. Each may hold two file descriptors.
MOST_BYTES_ASIDE = 1 << 30
STALL_SECONDS = 0.5
STALL_BYTES = 4096  # a download that brings less in that time has stalled

T = TypeVar("T")
GoOn = Callable[[], None]

ACCOUNT = contextvars.ContextVar[Callable[[int], None] | None]("account", default=None)
"""Set by a caller that bounds its requests and their bytes itself, as the server does.

It is told the size of each piece that arrives, and may raise to end the download. Such a download needs no place.
"""

_JOB = contextvars.ContextVar["_Job | None"]("job", default=None)


class WaitingPool(ThreadPoolExecutor):
    """Its own thread only starts the jobs, in order. Each gets a new thread once there is a place for it."""

    def __init__(self) -> None:
        super().__init__(1, "mirada-waiting")
        self.fetching = threading.Semaphore(PLACES)
        self.drawing = threading.Semaphore(PLACES)
        self.lock = threading.Lock()
        self.aside: set[_Job] = set()

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        job = _Job(self, ACCOUNT.get())
        super().submit(job.start, lambda: work(*arguments, **options), future)
        return future


class _Job:
    def __init__(self, pool: WaitingPool, account: Callable[[int], None] | None) -> None:
        self._pool = pool
        self._account = account
        self._place: threading.Semaphore | None = None
        self._downloaded = 0
        self._mark = time.monotonic(), 0  # when its download last made headway, and the bytes by then

    def start(self, work: Callable[[], T], future: Future[T]) -> None:
        self._pool.fetching.acquire()
        self._place = self._pool.fetching
        if not future.set_running_or_notify_cancel():
            self._end()
            return
        try:
            threading.Thread(target=self._run, args=(work, future), name="mirada-media-url", daemon=False).start()
        except RuntimeError as error:
            self._end()
            future.set_exception(error)

    def received(self, nbytes: int, go_on: GoOn) -> None:
        self._downloaded += nbytes
        since, bytes_then = self._mark
        if self._account:
            self._account(nbytes)
            self._step_aside()
        elif self._downloaded - bytes_then >= STALL_BYTES:
            self.resume(go_on)
        elif time.monotonic() - since >= STALL_SECONDS:
            self._step_aside()

    def resume(self, go_on: GoOn) -> None:
        """Waits for a place, unless it has one."""
        self._enter(self._pool.fetching, go_on)
        self._mark = time.monotonic(), self._downloaded

    def move_to_documents(self, go_on: GoOn) -> None:
        if self._place is not self._pool.drawing:
            self._step_aside()
            self._enter(self._pool.drawing, go_on)

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        _JOB.set(self)
        try:
            future.set_result(work())
        except BaseException as error:  # the caller gets it
            future.set_exception(error)
        finally:
            self._end()

    def _step_aside(self) -> None:
        """It keeps its place if too many wait without one already."""
        if self._place is None:
            return
        if not self._account:
            with self._pool.lock:
                held = self._downloaded + sum(job._downloaded for job in self._pool.aside)
                if len(self._pool.aside) >= MOST_ASIDE or held > MOST_BYTES_ASIDE:
                    return
                self._pool.aside.add(self)
        self._place.release()
        self._place = None

    def _enter(self, places: threading.Semaphore, go_on: GoOn) -> None:
        if self._place is None:
            take(places, go_on)
            self._place = places
            with self._pool.lock:
                self._pool.aside.discard(self)

    def _end(self) -> None:
        with self._pool.lock:
            self._pool.aside.discard(self)
        if self._place:
            self._place.release()


def poll_seconds() -> float:
    """How long a thread waits before it looks whether it is still wanted. Each look takes the GIL from the steps."""
    return max(0.1, threading.active_count() / 2000)


def take(places: threading.Semaphore, go_on: GoOn) -> None:
    """Waits for one, unless `go_on` raises."""
    while not places.acquire(timeout=poll_seconds()):
        go_on()


@contextlib.contextmanager
def downloading(go_on: GoOn) -> Iterator[Callable[[int], None]]:
    """Gives what to call with the size of each piece, and with 0 while none comes. That may wait for a place."""
    if not (job := _JOB.get()):
        yield lambda nbytes: None
        return
    job.resume(go_on)
    job.received(0, go_on)
    yield lambda nbytes: job.received(nbytes, go_on)
    job.resume(go_on)


def move_to_documents(go_on: GoOn) -> None:
    """If this thread is a pool's, its job leaves its place to the next download."""
    if job := _JOB.get():
        job.move_to_documents(go_on)
