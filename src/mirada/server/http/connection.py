"""The guards on a connection that neither uvicorn's options nor ASGI middleware can give.

An ASGI application hears of a request only once its headers have been parsed, and it has no way to drop a connection.
So these three are added to uvicorn's protocols, and nothing else in Mirada relies on uvicorn's internals:

- a deadline for a request's headers, since `timeout_keep_alive` begins only after a reply and any byte cancels it;
- a deadline for a client that has stopped reading, for which uvicorn has no option;
- an error in the usual JSON for what is not HTTP.
"""

import asyncio
import json

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from mirada.core.errors import RequestError
from mirada.server.errors import error_body

KEEP_ALIVE_SECONDS = 75
"""This is longer than clients keep an idle connection, so that they close it first."""
UNREAD_SECONDS = 60.0
MAX_UNREAD_BYTES = 4 << 20
MAX_FRAGMENTS = 1 << 14
MAX_HEAD_BYTES = 64 << 10

_NOT_HTTP = RequestError(f"the request is not valid HTTP/1, or its headers have more than {MAX_HEAD_BYTES} bytes")
_NOT_HTTP_REPLY = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    + json.dumps(error_body(_NOT_HTTP)).encode()
)


class _DropsUnread(asyncio.Protocol):
    transport: asyncio.Transport
    loop: asyncio.AbstractEventLoop
    _unread_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_if_unread(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def _drop_if_unread(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent:
            return
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self._drop_if_unread, unsent)


class GuardedConnection(_DropsUnread, H11Protocol):
    """To the application, a client that is dropped here has left."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._header_timer:
            self._header_timer.cancel()

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        super().handle_websocket_upgrade(event)

    def on_response_complete(self) -> None:
        self._expect_headers()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """uvicorn's own is plain text, and raises if a reply has begun."""
        if not (self._has_open_request and self.cycle.response_started):
            self.transport.write(_NOT_HTTP_REPLY)
        if self._has_open_request:
            self.cycle.disconnected = True
        self.transport.close()

    @property
    def _has_open_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _expect_headers(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._has_open_request:
            self.transport.close()


class GuardedSocket(_DropsUnread, WebSocketsSansIOProtocol):
    _fragments = 0

    def handle_cont(self, event: Frame) -> None:
        """uvicorn keeps every fragment of a message, and empty ones never reach the limit on its size."""
        self._fragments += 1
        if self._fragments >= MAX_FRAGMENTS:
            self.transport.abort()
            return
        if event.fin:
            self._fragments = 0
        super().handle_cont(event)

    def handle_ping(self) -> None:
        """uvicorn queues a pong for every ping, whether or not the client reads them."""
        super().handle_ping()
        if self.transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self.transport.abort()
