"""The socket, and the HTTP server on it."""

import asyncio
import contextlib
import ipaddress
import json
import resource
import socket
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from mirada.core.checks import show
from mirada.core.errors import RequestError, SettingError
from mirada.core.machine import return_freed_memory
from mirada.server.errors import error_body

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
UNREAD_SECONDS = 60.0  # for a client that takes none of its reply
LAST_WORDS_SECONDS = 2.0
MAX_HEAD_BYTES = 64 << 10
TRIM_TICKS = 300  # of uvicorn's, a tenth of a second each
OPEN_FILES = 1 << 16

_NOT_HTTP = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    + json.dumps(
        error_body(
            RequestError(f"the request is not valid HTTP/1, or its headers have more than {MAX_HEAD_BYTES} bytes")
        )
    ).encode()
)


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one. Clients that connect before the server runs wait for it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as on_failure:
            # asyncio turns Nagle's delay off only for a socket that names its protocol.
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"cannot listen on {show(host)}, port {port}: {cause}; change --host or --port") from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _allow_more_files() -> None:
    """Each connection is an open file, and the usual soft limit of 1024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class _Connection(H11Protocol):
    """Drops a client that never finishes its headers, or has stopped reading. To the application, it has left."""

    _watch: asyncio.TimerHandle | None = None
    _idle: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._idle:
            self._idle.cancel()

    def _expect_request(self) -> None:
        """uvicorn's own timer begins only after a reply, and any byte stops it."""
        if self._idle:
            self._idle.cancel()
        self._idle = self.loop.call_later(KEEP_ALIVE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's is plain text, and raises if a reply has begun."""
        under_way = self.cycle is not None and not self.cycle.response_complete
        if not (under_way and self.cycle.response_started):
            self.transport.write(_NOT_HTTP)
        if under_way:
            self.cycle.disconnected = True
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_progress(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._watch:
            self._watch.cancel()

    def _check_progress(self, before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent and unsent == before:
            self.transport.abort()
        elif unsent:
            self._watch = self.loop.call_later(UNREAD_SECONDS, self._check_progress, unsent)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="error",  # its warnings are about what clients send
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            workers=1,  # or it reads WEB_CONCURRENCY
        )
        super().__init__(config)
        _allow_more_files()

    async def on_tick(self, counter: int) -> bool:
        if counter % TRIM_TICKS == TRIM_TICKS - 1:
            asyncio.get_running_loop().run_in_executor(None, return_freed_memory)
        return await super().on_tick(counter)

    def stop(self) -> None:
        """Safe in a signal handler, and from any thread."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The application drains while the socket is still open, so that latecomers get a 503."""
        await self.lifespan.shutdown()
        asyncio.get_running_loop().call_later(LAST_WORDS_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Signals stay with the program: uvicorn would answer Ctrl-C by waiting for every request."""
        yield
