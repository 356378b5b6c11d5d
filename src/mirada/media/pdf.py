"""Puts questions about a PDF to worker processes.

PDFium is not thread-safe and cannot be interrupted, and a file of a kilobyte can cost it hours or all the memory.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.media import pdf_worker
from mirada.media.waiting import move_to_documents, take

WORKERS = 4
_POLL_SECONDS = 0.1
_FAULTS = {
    "password": "the PDF needs a password to open",
    "security": "the PDF is encrypted in a way that cannot be opened",
    "damage": "the PDF is damaged or cut off",
}


class _Worker:
    def __init__(self) -> None:
        # In a session of its own, it gets no Ctrl-C. It ends when its input does, or when it has long been idle.
        self._process = subprocess.Popen(
            [sys.executable, "-P", pdf_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.holds: bytes | None = None
        self._used = time.monotonic()

    @property
    def usable(self) -> bool:
        return time.monotonic() - self._used < pdf_worker.IDLE_SECONDS / 2 and self._process.poll() is None

    def ask(self, question: dict[str, Any], data: bytes, go_on: Callable[[], None]) -> bytearray:
        """Raises `EOFError` or `BrokenPipeError` if the process ends."""
        assert self._process.stdin
        self._process.stdin.write(json.dumps(question | {"length": len(data)}).encode() + b"\n")
        self._process.stdin.write(data)
        self._process.stdin.flush()
        answer = self._read(int.from_bytes(self._read(8, go_on)), go_on)
        self._used = time.monotonic()
        return answer

    def end(self) -> int:
        """Gives the exit status."""
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass
        return self._process.wait()

    def _read(self, length: int, go_on: Callable[[], None]) -> bytearray:
        assert self._process.stdout
        data, descriptor, waiting = bytearray(length), self._process.stdout.fileno(), select.poll()
        waiting.register(descriptor, select.POLLIN)
        rest = memoryview(data)
        while rest:
            while not waiting.poll(1000 * _POLL_SECONDS):
                go_on()
            if not (count := os.readv(descriptor, [rest])):
                raise EOFError
            rest = rest[count:]
        return data


class _Workers:
    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._idle: list[_Worker] = []
        self._lock, self._places = threading.Lock(), threading.Semaphore(WORKERS)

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
    with _workers.one(digest, go_on) as worker:
        try:
            reply = worker.ask(question | allowed, b"" if worker.holds == digest else data, go_on)
        except (EOFError, BrokenPipeError):
            raise _ended(worker.end(), limits) from None
        worker.holds, end = digest, reply.index(b"\n")
        if fault := (answer := json.loads(reply[:end])).get("fault"):
            raise RequestError(_FAULTS[fault])
    return answer, memoryview(reply)[end + 1 :]


def _ended(status: int, limits: Limits) -> RequestError:
    if status == -signal.SIGXCPU:
        problem, name = f"takes more than {limits.draw_seconds} s of processor time", "draw_seconds"
    else:
        problem, name = f"is damaged, or takes more than {limits.draw_bytes} bytes of memory", "draw_bytes"
    return RequestError(f"the PDF {problem} to draw (the setting media_limits.{name})")
