"""The main module of a worker process. It ends at once when the engine's process does, whatever it is doing."""

import contextlib
import os
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection

from mirada.distributed.rpc import WorkerWrapper


def main(descriptor: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, calls), daemon=True).start()
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    worker = WorkerWrapper()
    while True:
        connection.send_bytes(worker.run(calls.get()))


def _listen(connection: Connection, calls: "queue.SimpleQueue[bytes]") -> None:
    """Takes calls in while the worker is busy, so that the engine never waits to send one."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.put(connection.recv_bytes())
    os._exit(0)


def _watch(parent: int) -> None:
    """The end of the connection is not enough to go by, since a fork of the engine's process may hold it open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
