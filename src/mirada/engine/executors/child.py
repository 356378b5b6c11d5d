"""The main module of a worker process. It ends at once when the engine's process does, whatever it is doing."""

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from mirada.core.errors import MiradaError


def main(descriptor: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, calls), daemon=True).start()
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()

    from mirada.engine.executors.worker import Worker  # only now, since it takes seconds

    worker = Worker()
    while True:
        method, arguments = pickle.loads(calls.get())
        reply: tuple[Any, Exception | None]
        try:
            reply = getattr(worker, method)(*arguments), None
        except MiradaError as error:
            reply = None, error
        except Exception as error:  # which may not survive pickling
            reply = None, RuntimeError("".join(traceback.format_exception_only(error)))
        connection.send(reply)


def _listen(connection: Connection, calls: "queue.SimpleQueue[bytes]") -> None:
    """So that the engine never waits to send a call."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.put(connection.recv_bytes())
    os._exit(0)


def _watch(parent: int) -> None:
    """A fork of the engine's process may hold the connection open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
