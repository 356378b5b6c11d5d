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

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.media.waiting import move_to_documents, take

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


class _Worker:
    def __init__(self) -> None:
        self._line, theirs = socket.socketpair()
        self._line.settimeout(_POLL_SECONDS)
        # In a session of its own, it gets no Ctrl-C. It ends when its input does, or when it has long been idle.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT, str(_IDLE_SECONDS)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.holds: bytes | None = None
        self._used = time.monotonic()

    @property
    def usable(self) -> bool:
        return time.monotonic() - self._used < _IDLE_SECONDS / 2 and self._process.poll() is None

    def ask(self, question: dict[str, Any], data: bytes, seconds: float, go_on: Callable[[], None]) -> bytearray:
        """Raises `ConnectionError` if the process ends, and `TimeoutError` if it has not answered in `seconds`."""
        deadline = time.monotonic() + seconds

        def transfer(move: Callable[[memoryview], int], buffer: bytes | bytearray) -> None:
            rest = memoryview(buffer)
            while rest:
                try:
                    count = move(rest)
                except TimeoutError:
                    go_on()
                    if time.monotonic() > deadline:
                        raise
                    continue
                if not count:
                    raise ConnectionError
                rest = rest[count:]

        transfer(self._line.send, json.dumps(question | {"length": len(data)}).encode() + b"\n")
        transfer(self._line.send, data)
        length = bytearray(8)
        transfer(self._line.recv_into, length)
        answer = bytearray(int.from_bytes(length))
        transfer(self._line.recv_into, answer)
        self._used = time.monotonic()
        return answer

    def end(self) -> int:
        """Gives the exit status."""
        self._process.kill()
        self._line.close()
        return self._process.wait()


class _Workers:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)
        atexit.register(self.end_idle)  # one that is stopped would not notice that its input has ended

    def forget(self) -> None:
        self._idle: list[_Worker] = []
        self._lock, self._places = threading.Lock(), threading.Semaphore(WORKERS)

    def end_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().end()

    @contextlib.contextmanager
    def one(self, digest: bytes, go_on: Callable[[], None]) -> Iterator[_Worker]:
        """By preference one that has this file open. After any fault it is not used again."""
        move_to_documents(go_on)
        take(self._places, go_on)
        with contextlib.ExitStack() as always, contextlib.ExitStack() as on_fault:
            always.callback(self._places.release)
            worker = self._take(digest) or _Worker()
            on_fault.callback(worker.end)
            yield worker
            on_fault.pop_all()
            with self._lock:
                self._idle.append(worker)

    def _take(self, digest: bytes) -> _Worker | None:
        with self._lock:
            for stale in [worker for worker in self._idle if not worker.usable]:
                self._idle.remove(stale)
                stale.end()
            self._idle.sort(key=lambda worker: worker.holds != digest)
            return self._idle.pop(0) if self._idle else None


_workers = _Workers()


def ask_about(
    data: bytes, digest: bytes, question: dict[str, Any], limits: Limits, go_on: Callable[[], None]
) -> tuple[dict[str, Any], memoryview]:
    """The answer, and the pixels if a page was asked for."""
    width, height = question.get("size", (0, 0))
    allowed = {"seconds": limits.draw_seconds, "memory": limits.draw_bytes + len(data) + 4 * width * height}
    seconds = _START_SECONDS + _SLOWDOWN * limits.draw_seconds
    for _ in range(2):  # a worker that is stuck is not the file's fault, so a new one gets a try
        try:
            with _workers.one(digest, go_on) as worker:
                try:
                    reply = worker.ask(question | allowed, b"" if worker.holds == digest else data, seconds, go_on)
                except ConnectionError:
                    raise _ended(worker.end(), limits) from None
                worker.holds = digest
                end = reply.index(b"\n")
                answer = json.loads(reply[:end])
                if fault := answer.get("fault"):
                    raise RequestError(_FAULTS[fault])
                return answer, memoryview(reply)[end + 1 :]
        except TimeoutError:
            _workers.end_idle()  # whatever stopped this one may have stopped them
    raise RequestError(f"the process that draws the PDF did not answer within {seconds} s; try again")


def _ended(status: int, limits: Limits) -> RequestError:
    if status == -signal.SIGXCPU:
        problem, name = f"takes more than {limits.draw_seconds} s of processor time", "draw_seconds"
    else:
        problem, name = f"is damaged, or takes more than {limits.draw_bytes} bytes of memory", "draw_bytes"
    return RequestError(f"the PDF {problem} to draw (the setting media_limits.{name})")
