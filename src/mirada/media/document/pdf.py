"""Puts questions about a PDF to worker processes.

PDFium is not thread-safe and cannot be interrupted, and a file of a kilobyte can cost it hours or all the memory.
"""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.cancelling import CheckCancelled
from mirada.media.fetch.waiting import acquire_permit, move_to_documents

WORKERS = 4
_SCRIPT = str(Path(__file__).with_name("pdf_worker.py"))
_IDLE_SECONDS = 30
_POLL_SECONDS = 0.1
# A worker that is stopped, or waits for a disk, never reaches its limit on processor time. So it also has a deadline:
# some seconds to start, and several times that limit, since a busy machine gives it only a share of a core.
_START_SECONDS = 5
_SLOWDOWN = 5
_FAULTS = {
    "password": "the PDF needs a password to open",
    "security": "the PDF is encrypted in a way that cannot be opened",
    "damage": "the PDF is damaged or cut off",
}


class _PdfWorker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        # In a session of its own, it gets no Ctrl-C. It ends when its input does, or when it has long been idle.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, str(_IDLE_SECONDS)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.open_digest: bytes | None = None
        """That of the file which the process has open."""
        self._last_used = time.monotonic()

    @property
    def usable(self) -> bool:
        return time.monotonic() - self._last_used < _IDLE_SECONDS / 2 and self._process.poll() is None

    def ask(self, question: dict[str, Any], data: bytes, seconds: float, check_cancelled: CheckCancelled) -> bytearray:
        """Raises `ConnectionError` if the process ends, and `TimeoutError` if it has not answered in `seconds`."""
        deadline = time.monotonic() + seconds

        def transfer(move: Callable[[memoryview], int], buffer: bytes | bytearray) -> None:
            rest = memoryview(buffer)
            while rest:
                try:
                    count = move(rest)
                except TimeoutError:
                    check_cancelled()
                    if time.monotonic() > deadline:
                        raise
                    continue
                if not count:
                    raise ConnectionError
                rest = rest[count:]

        transfer(self._socket.send, json.dumps(question | {"length": len(data)}).encode() + b"\n")
        transfer(self._socket.send, data)
        length = bytearray(8)
        transfer(self._socket.recv_into, length)
        answer = bytearray(int.from_bytes(length))
        transfer(self._socket.recv_into, answer)
        self._last_used = time.monotonic()
        return answer

    def end(self) -> int:
        """Gives the exit status."""
        self._process.kill()
        self._socket.close()
        return self._process.wait()


class _PdfWorkerPool:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.end_idle)  # One that is stopped would not notice that its input has ended.

    def forget(self) -> None:
        self._idle: list[_PdfWorker] = []
        self._lock = threading.Lock()
        self._permits = threading.Semaphore(WORKERS)

    def end_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().end()

    @contextlib.contextmanager
    def borrow(self, digest: bytes, check_cancelled: CheckCancelled) -> Iterator[_PdfWorker]:
        """A worker, by preference one that has this file open. After any fault it is not used again."""
        move_to_documents(check_cancelled)
        acquire_permit(self._permits, check_cancelled)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_fault:
            always.callback(self._permits.release)
            worker = self._take(digest) or _PdfWorker()
            on_fault.callback(worker.end)
            yield worker
            on_fault.pop_all()
            with self._lock:
                self._idle.append(worker)

    def _take(self, digest: bytes) -> _PdfWorker | None:
        with self._lock:
            for stale in [worker for worker in self._idle if not worker.usable]:
                self._idle.remove(stale)
                stale.end()
            self._idle.sort(key=lambda worker: worker.open_digest != digest)
            return self._idle.pop(0) if self._idle else None


_workers = _PdfWorkerPool()


def ask_about(
    data: bytes, digest: bytes, question: dict[str, Any], limits: Limits, check_cancelled: CheckCancelled
) -> tuple[dict[str, Any], memoryview]:
    """The answer, and the pixels if a page was asked for."""
    width, height = question.get("size", (0, 0))
    allowed = {"seconds": limits.draw_seconds, "memory": limits.draw_bytes + len(data) + 4 * width * height}
    seconds = _START_SECONDS + _SLOWDOWN * limits.draw_seconds
    for _ in range(2):  # A worker that is stuck is not the file's fault, so a new one gets a try.
        try:
            with _workers.borrow(digest, check_cancelled) as worker:
                new_file = b"" if worker.open_digest == digest else data
                try:
                    reply = worker.ask(question | allowed, new_file, seconds, check_cancelled)
                except ConnectionError:
                    raise _ended(worker.end(), limits) from None
                worker.open_digest = digest
                end = reply.index(b"\n")
                answer = json.loads(reply[:end])
                if "fault" in answer:
                    raise RequestError(_FAULTS[answer["fault"]])
                return answer, memoryview(reply)[end + 1 :]
        except TimeoutError:
            _workers.end_idle()  # Whatever stopped this one may have stopped them.
    raise RequestError(f"the process that draws the PDF did not answer within {seconds} s; try again")


def _ended(status: int, limits: Limits) -> RequestError:
    if status == -signal.SIGXCPU:
        problem = f"takes more than {limits.draw_seconds} s of processor time"
        name = "draw_seconds"
    else:
        problem = f"is damaged, or takes more than {limits.draw_bytes} bytes of memory"
        name = "draw_bytes"
    return RequestError(f"the PDF {problem} to draw (the setting media_limits.{name})")
