"""Runs the application under uvicorn, until it is told to stop."""

import asyncio
import contextlib
import logging
import resource
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor

import uvicorn

from mirada.core.utils.machine import return_freed_memory
from mirada.server.app import App
from mirada.server.http.connection import KEEP_ALIVE_SECONDS, MAX_HEAD_BYTES, GuardedConnection, GuardedSocket
from mirada.server.routes.realtime import MAX_MESSAGE_BYTES

POLL_SECONDS = 0.1
TRIM_SECONDS = 30
LAST_REPLY_SECONDS = 2
"""How long clients have to take their replies once the engine is closed."""
OPEN_FILES = 1 << 16


class HttpServer:
    def __init__(self, app: App) -> None:
        self._app = app
        self._is_stopping = False
        config = uvicorn.Config(
            app,
            http=GuardedConnection,
            ws=GuardedSocket,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # A small packet could unpack into many large messages at once.
            ws_ping_timeout=None,  # The pong of a client that is being slowed waits behind its sound.
            lifespan="off",
            log_config=None,
            log_level="error",  # Its warnings are about what clients send.
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LAST_REPLY_SECONDS,
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            workers=1,  # Otherwise it reads WEB_CONCURRENCY.
        )
        self._uvicorn = uvicorn.Server(config)
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)
        _allow_more_files()

    def run(self, sockets: list[socket.socket]) -> None:
        """Serves until `stop` is called, and then shuts down."""
        # On the main thread uvicorn would take over the signals, and answer Ctrl-C by waiting for every request.
        with ThreadPoolExecutor(1, "http") as thread:
            serving = thread.submit(self._uvicorn.run, sockets)
            try:
                self._wait_for_stop(serving)
                # uvicorn's shutdown closes the socket first. Draining before it gives latecomers a 503 instead.
                self._app.drain()
            finally:
                self._uvicorn.should_exit = True
        serving.result()

    def stop(self) -> None:
        """This is safe in a signal handler, and from any thread."""
        self._is_stopping = True

    def _wait_for_stop(self, serving: Future[None]) -> None:
        last_trim = time.monotonic()
        while not (self._is_stopping or serving.done()):
            time.sleep(POLL_SECONDS)
            if time.monotonic() > last_trim + TRIM_SECONDS:
                return_freed_memory()
                last_trim = time.monotonic()


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn says in one line how many requests it cancels at the end, and then adds a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _allow_more_files() -> None:
    """Each connection is an open file, and the usual soft limit of 1024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
