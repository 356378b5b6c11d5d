"""Sends JSON and server-sent events, for as long as the client is there to read them."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

Events = AsyncGenerator[Sequence[Any], None]
"""Gives the values that are ready, to be sent in one write."""

_DONE = b"data: [DONE]\n\n"

_encode = json.JSONEncoder(separators=(",", ":")).encode  # ASCII, so a lone surrogate in a message is harmless


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


class EventStream(Response):
    """Sends no header before the first event, so that an error until then still gets its status."""

    def __init__(self, events: Events, named: bool = False) -> None:
        """If `named`, each event is named by its value's "type", and no [DONE] ends the stream."""
        super().__init__()
        self._events, self._named = events, named

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": self._spelled(first), "more_body": True})
            async for values in events:
                if values:
                    await send({"type": "http.response.body", "body": self._spelled(values), "more_body": True})
        await send({"type": "http.response.body", "body": b"" if self._named else _DONE})

    def _spelled(self, values: Sequence[Any]) -> bytes:
        lines = (f"event: {value['type']}\n" if self._named else "" for value in values)
        return "".join(f"{line}data: {_encode(value)}\n\n" for line, value in zip(lines, values, strict=True)).encode()


def while_connected(respond: ASGIApp) -> ASGIApp:
    """Cancels `respond` when the client leaves. The body must have been read."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering, watching = asyncio.ensure_future(respond(scope, receive, send)), asyncio.create_task(watch())
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            answering.cancel()
        await asyncio.wait((answering,))
        if not answering.cancelled():
            answering.result()

    return watched
