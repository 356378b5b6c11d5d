"""Threads for media that is downloaded. A job that waits leaves its permit to the next, so it holds up no other."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from mirada.media.cancelling import CheckCancelled

PERMITS = 16
"""The permits for jobs that fetch and decode, and as many for drawing PDFs. They bound the memory that this takes."""
MOST_ASIDE = 256
"""The jobs that may wait without a permit. Each may hold two file descriptors."""
MOST_BYTES_ASIDE = 1 << 30
STALL_SECONDS = 0.5
STALL_BYTES = 4096
"""A download that brings less than this in `STALL_SECONDS` has stalled."""

T = TypeVar("T")

ACCOUNT = contextvars.ContextVar[Callable[[int], None] | None]("account", default=None)
"""Set by a caller that bounds its requests and their bytes itself, as the server does.

It is told the size of each piece that arrives, and may raise to end the download. Such a download needs no permit.
"""

_JOB = contextvars.ContextVar["_PoolJob | None"]("job", default=None)


class WaitingPool(ThreadPoolExecutor):
    """Its own thread only starts the jobs, in order. Each gets a new thread once there is a permit for it."""

    def __init__(self) -> None:
        super().__init__(1, "mirada-waiting")
        self.fetching = threading.Semaphore(PERMITS)
        self.drawing = threading.Semaphore(PERMITS)
        self.lock = threading.Lock()
        self.aside: set[_PoolJob] = set()

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        job = _PoolJob(self, ACCOUNT.get())
        super().submit(job.start, lambda: work(*arguments, **options), future)
        return future


class _PoolJob:
    def __init__(self, pool: WaitingPool, account: Callable[[int], None] | None) -> None:
        self._pool = pool
        self._account = account
        self._permit: threading.Semaphore | None = None
        self._downloaded = 0
        self._progress_time = time.monotonic()
        """When its download last made headway."""
        self._progress_bytes = 0
        """What it had downloaded by then."""

    def start(self, work: Callable[[], T], future: Future[T]) -> None:
        self._pool.fetching.acquire()
        self._permit = self._pool.fetching
        if not future.set_running_or_notify_cancel():
            self._end()
            return
        try:
            threading.Thread(target=self._run, args=(work, future), name="mirada-media-url", daemon=False).start()
        except RuntimeError as error:
            self._end()
            future.set_exception(error)

    def received(self, nbytes: int, check_cancelled: CheckCancelled) -> None:
        self._downloaded += nbytes
        if self._account:
            self._account(nbytes)
            self._step_aside()
        elif self._downloaded - self._progress_bytes >= STALL_BYTES:
            self.resume(check_cancelled)
        elif time.monotonic() - self._progress_time >= STALL_SECONDS:
            self._step_aside()

    def resume(self, check_cancelled: CheckCancelled) -> None:
        """Waits for a permit, unless it has one."""
        self._enter(self._pool.fetching, check_cancelled)
        self._progress_time = time.monotonic()
        self._progress_bytes = self._downloaded

    def move_to_documents(self, check_cancelled: CheckCancelled) -> None:
        if self._permit is not self._pool.drawing:
            self._step_aside()
            self._enter(self._pool.drawing, check_cancelled)

    def _run(self, work: Callable[[], T], future: Future[T]) -> None:
        _JOB.set(self)
        try:
            future.set_result(work())
        except BaseException as error:  # The caller gets it from the future.
            future.set_exception(error)
        finally:
            self._end()

    def _step_aside(self) -> None:
        """It keeps its permit if too many wait without one already."""
        if self._permit is None:
            return
        if not self._account:
            with self._pool.lock:
                held = self._downloaded + sum(job._downloaded for job in self._pool.aside)
                if len(self._pool.aside) >= MOST_ASIDE or held > MOST_BYTES_ASIDE:
                    return
                self._pool.aside.add(self)
        self._permit.release()
        self._permit = None

    def _enter(self, permits: threading.Semaphore, check_cancelled: CheckCancelled) -> None:
        if self._permit is None:
            acquire_permit(permits, check_cancelled)
            self._permit = permits
            with self._pool.lock:
                self._pool.aside.discard(self)

    def _end(self) -> None:
        with self._pool.lock:
            self._pool.aside.discard(self)
        if self._permit:
            self._permit.release()


def poll_seconds() -> float:
    """How long a thread waits before it looks whether it is still wanted. Each look takes the GIL from the steps."""
    return max(0.1, threading.active_count() / 2000)


def acquire_permit(permits: threading.Semaphore, check_cancelled: CheckCancelled) -> None:
    """Waits for a permit, unless `check_cancelled` raises."""
    while not permits.acquire(timeout=poll_seconds()):
        check_cancelled()


@contextlib.contextmanager
def downloading(check_cancelled: CheckCancelled) -> Iterator[Callable[[int], None]]:
    """Gives what to call with the size of each piece, and with 0 while none comes. That may wait for a permit."""
    job = _JOB.get()
    if job is None:
        yield lambda nbytes: None
        return
    job.resume(check_cancelled)
    job.received(0, check_cancelled)
    yield lambda nbytes: job.received(nbytes, check_cancelled)
    job.resume(check_cancelled)


def move_to_documents(check_cancelled: CheckCancelled) -> None:
    """If this thread is a pool's, its job leaves its permit to the next download."""
    job = _JOB.get()
    if job is not None:
        job.move_to_documents(check_cancelled)
