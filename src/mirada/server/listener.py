"""The socket, and the HTTP server on it."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from mirada.core.checks import show
from mirada.core.errors import SettingError

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
UNREAD_SECONDS = 60.0  # for a client that takes none of its reply
LAST_WORDS_SECONDS = 2.0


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


class _Connection(H11Protocol):
    """Drops a client that has stopped reading. To the application, it has left."""

    _watch: asyncio.TimerHandle | None = None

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
        )
        super().__init__(config)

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
