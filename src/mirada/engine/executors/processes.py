"""Workers as child processes on this machine. Calls travel over a pair of sockets that has no address."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from multiprocessing.connection import Pipe
from typing import Any

import torch

from mirada.core.errors import EngineStoppedError, SettingError
from mirada.core.scale import Sizes
from mirada.core.settings import Settings
from mirada.engine.executors.activity import Activity, activity_of
from mirada.engine.executors.handle import Handle, Seat

LOOPBACK = "127.0.0.1", "lo0" if sys.platform == "darwin" else "lo"


def start(sizes: Sizes, settings: Settings) -> list[Handle]:
    handles: list[Handle] = []
    try:
        for gpu in _cards(sizes.workers, settings.device):
            handles.append(Process(Seat(0, *LOOPBACK, gpu, sizes.workers)))
    except BaseException:
        for handle in handles:
            handle.kill()
        raise
    return handles


def _cards(workers: int, device: str) -> list[int | None]:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return [None] * workers
    first, found = int(device.partition(":")[2] or 0), torch.cuda.device_count()
    if first + workers > found:
        raise SettingError(
            f"the parallel sizes need {workers} GPUs from number {first} on, but PyTorch finds {found}; "
            "lower them, or use distributed_executor_backend='ray' or device='cpu'"
        )
    return list(range(first, first + workers))


class Process(Handle):
    def __init__(self, seat: Seat) -> None:
        self.seat, self.ended = seat, Future()
        self._sending, self._gone = threading.Lock(), False
        self._calls: deque[Future[Any]] = deque()
        self._connection, theirs = Pipe()
        # Not multiprocessing's Process, which would run the user's script again. In a session of its own it misses a
        # terminal's Ctrl-C, so that a server can finish its requests.
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "mirada.engine.executors.child", str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ or subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._owner = os.getpid()
        threading.Thread(target=self._listen, name="mirada-worker", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message, future = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL), Future[Any]()
        with self._sending:
            if self._gone:
                future.set_exception(EngineStoppedError("the worker has gone"))
                return future
            self._calls.append(future)
            with contextlib.suppress(OSError):  # it has died, which the listener is about to hear
                self._connection.send_bytes(message)
        return future

    def activity(self) -> Activity | None:
        return activity_of(self._child.pid)

    def kill(self) -> None:
        if os.getpid() == self._owner:  # not at the exit of a fork
            self._child.kill()

    def _listen(self) -> None:
        with contextlib.suppress(Exception):  # a reply that cannot be read ends it too, or its caller would wait on
            while True:
                value, error = self._connection.recv()
                future = self._calls.popleft()
                future.set_result(value) if error is None else future.set_exception(error)
        self._child.kill()
        status = self._child.wait()
        with self._sending:
            self._gone = True
            self._connection.close()
        self.ended.set_result(_ending(status))
        for future in self._calls:
            future.set_exception(EngineStoppedError("the worker has gone"))


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it ended on signal {-status}" if status < 0 else f"it ended with status {status}"
