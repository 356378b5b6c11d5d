"""Workers as child processes on this machine. Calls travel over a pair of sockets that has no address."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from multiprocessing.connection import Pipe
from typing import Any

import torch

from mirada.core.config.scale import Sizes
from mirada.core.config.settings import Settings
from mirada.core.errors import EngineStoppedError, SettingError
from mirada.distributed.activity import ProcessActivity, activity_of
from mirada.distributed.handle import WorkerHandle, WorkerLocation
from mirada.distributed.rpc import encode_call, settle

LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def start(sizes: Sizes, settings: Settings) -> list[WorkerHandle]:
    handles: list[WorkerHandle] = []
    try:
        for gpu in _gpu_of_each(sizes.workers, settings.device):
            location = WorkerLocation(0, LOOPBACK_ADDRESS, LOOPBACK_INTERFACE, gpu, sizes.workers)
            handles.append(ProcessHandle(location))
    except BaseException:
        for handle in handles:
            handle.kill()
        raise
    return handles


def _gpu_of_each(workers: int, device: str) -> list[int | None]:
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return [None] * workers
    first = int(device.partition(":")[2] or 0)
    found = torch.cuda.device_count()
    if first + workers > found:
        raise SettingError(
            f"the parallel sizes need {workers} GPUs from number {first} on, but PyTorch finds {found}; "
            "lower them, or use distributed_executor_backend='ray' or device='cpu'"
        )
    return list(range(first, first + workers))


class ProcessHandle(WorkerHandle):
    def __init__(self, location: WorkerLocation) -> None:
        self.location = location
        self.ended = Future()
        self._sending = threading.Lock()
        self._gone = False
        self._calls: deque[Future[Any]] = deque()
        self._connection, theirs = Pipe()
        # multiprocessing's Process would run the user's script again. In a session of its own, the child misses a
        # terminal's Ctrl-C, so that a server can finish its requests.
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "mirada.distributed.child", str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ or subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._owner = os.getpid()
        threading.Thread(target=self._listen, name="mirada-worker", daemon=True).start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        message = encode_call(method, arguments)
        future = Future[Any]()
        with self._sending:
            if self._gone:
                future.set_exception(EngineStoppedError("the worker has gone"))
                return future
            self._calls.append(future)
            with contextlib.suppress(OSError):  # The worker has died, which `_listen` is about to hear.
                self._connection.send_bytes(message)
        return future

    def activity(self) -> ProcessActivity | None:
        return activity_of(self._child.pid)

    def kill(self) -> None:
        if os.getpid() == self._owner:  # A fork of this process leaves the workers alone when it exits.
            self._child.kill()

    def _listen(self) -> None:
        # A reply that cannot be read ends the worker too, or its caller would wait for ever.
        with contextlib.suppress(Exception):
            while True:
                value, error = self._connection.recv()
                settle(self._calls.popleft(), value, error)
        self._child.kill()
        status = self._child.wait()
        with self._sending:
            self._gone = True
            self._connection.close()
        self.ended.set_result(_describe_exit(status))
        for future in self._calls:
            future.set_exception(EngineStoppedError("the worker has gone"))


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it ended on signal {-status}" if status < 0 else f"it ended with status {status}"
