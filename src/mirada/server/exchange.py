"""Follows the ASGI messages of one request and its reply."""

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Send

from mirada.server.call import Call

LINGER_SECONDS = 30.0


class Exchange:
    def __init__(self, call: Call, headers: Headers, receive: Receive, send: Send) -> None:
        self._call, self._receive, self._send = call, receive, send
        self._unread = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
        self._complete = False
        self.status: int | None = None
        self.left = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        self.left |= message["type"] == "http.disconnect" and not self._complete
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = None if self.left else message["status"]
            headers = [*message["headers"], (b"x-request-id", self._call.id.encode())]
            await self._send({**message, "headers": headers + [(b"connection", b"close")] * self._unread})
        elif message.get("more_body"):
            await self._send(message)
        else:
            await self._send({**message, "more_body": self._unread})
            self._complete = True
            self._call.release()  # now, or the client's next request could find its own place still taken

    async def linger(self) -> None:
        """Discards the rest of a refused body. Closing over it would reset the connection, and lose the reply."""
        if self._complete and self._unread:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while self._unread:
                        await self.receive()
            await self._send({"type": "http.response.body"})
