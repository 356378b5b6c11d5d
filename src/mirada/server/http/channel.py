"""The ASGI `receive` and `send` of one request, watched as its messages pass."""

import asyncio
import contextlib
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Send

from mirada.server.context import RequestContext

DISCARD_SECONDS = 30.0


class Channel:
    def __init__(self, context: RequestContext, headers: Headers, receive: Receive, send: Send) -> None:
        self._context = context
        self._receive = receive
        self._send = send
        self._has_unread_body = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
        self._is_answered = False
        self.status: int | None = None
        self.client_left = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_unread_body = message.get("more_body", False)
        if message["type"] == "http.disconnect" and not self._is_answered:
            self.client_left = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = [*message["headers"], (b"x-request-id", self._context.id.encode())]
            if self._has_unread_body:
                headers.append((b"connection", b"close"))
            await self._send({**message, "headers": headers})
        elif message.get("more_body"):
            await self._send(message)
        else:
            # While a body is unread, the reply is left open for `discard_unread_body` to end.
            await self._send({**message, "more_body": self._has_unread_body})
            self._is_answered = True
            # Any later, and the client's next request could find its own place in the queue still taken.
            self._context.release()

    async def discard_unread_body(self) -> None:
        """Closing over the rest of a refused body would reset the connection, and the client would lose the reply."""
        if not (self._is_answered and self._has_unread_body):
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DISCARD_SECONDS):
                while self._has_unread_body:
                    await self.receive()
        await self._send({"type": "http.response.body"})


class SocketChannel(Channel):
    """A WebSocket's status is that of its handshake."""

    async def send(self, message: Message) -> None:
        if message["type"] in ("websocket.accept", "websocket.http.response.start"):
            self.status = message.get("status", HTTPStatus.SWITCHING_PROTOCOLS.value)
            headers = [*message.get("headers", ()), (b"x-request-id", self._context.id.encode())]
            message = {**message, "headers": headers}
        elif message["type"] == "websocket.close":
            self.status = self.status or HTTPStatus.FORBIDDEN.value
        await self._send(message)
