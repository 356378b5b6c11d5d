"""Sends JSON and server-sent events, for as long as the client is there to read them."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.core.utils.lazy import Mapped

Events = AsyncGenerator[Sequence[Any], None]
"""Gives the values that are ready, to be sent in one write."""

_DONE = b"data: [DONE]\n\n"
_GAP = secrets.token_hex(16)  # This stands for a `Mapped` in JSON text. It is never sent, so no client can write it.
_ITEMS_AT_ONCE = 8
_WRITE_SIZE = 16 << 10  # Spelling so many bytes holds the event loop for a millisecond or two.


def _json_pieces(value: Any) -> list[str | Mapped[Any]]:
    """The text is ASCII, so a lone surrogate in a message is harmless. A `Mapped` is left to be spelt as it is sent."""
    gaps: list[Mapped[Any]] = []

    def leave_gap(items: object) -> Any:
        if not isinstance(items, Mapped):
            raise TypeError(f"JSON has no {type(items).__name__}")
        if not items:
            return []
        gaps.append(items)
        return _GAP

    first, *texts = json.dumps(value, separators=(",", ":"), default=leave_gap).split(f'"{_GAP}"')
    return [first, *(piece for pair in zip(gaps, texts, strict=True) for piece in pair)]


def _texts(pieces: Iterable[str | Mapped[Any]]) -> Iterator[str]:
    for piece in pieces:
        if isinstance(piece, str):
            yield piece
            continue
        for start in range(0, len(piece), _ITEMS_AT_ONCE):
            yield "," if start else "["
            yield json.dumps(list(piece[start : start + _ITEMS_AT_ONCE]), separators=(",", ":"))[1:-1]
        yield "]"


async def _write(send: Send, pieces: Iterable[str | Mapped[Any]]) -> None:
    """Spells no more than the client takes, since the logprobs of one reply can come to gigabytes of JSON."""
    waiting = bytearray()
    for text in _texts(pieces):
        if len(waiting) >= _WRITE_SIZE:
            await send({"type": "http.response.body", "body": bytes(waiting), "more_body": True})
            await asyncio.sleep(0)  # Sending waits only if the client is slow, and other requests need a turn.
            waiting.clear()
        waiting += text.encode()
    if waiting:
        await send({"type": "http.response.body", "body": bytes(waiting), "more_body": True})


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    pieces = _json_pieces(value)
    if len(pieces) == 1:
        return Response(pieces[0], status, headers, "application/json")
    return _ChunkedJson(pieces, status, headers)


class _ChunkedJson(Response):
    def __init__(self, pieces: list[str | Mapped[Any]], status: int, headers: Mapping[str, str] | None) -> None:
        super().__init__(None, status, headers, "application/json")
        del self.headers["content-length"]
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _write(send, self._pieces)
        await send({"type": "http.response.body"})


class EventStream(Response):
    """Sends no header before the first event, so that an error until then still gets its status."""

    def __init__(self, events: Events, named: bool = False) -> None:
        """If `named`, each event is named by its value's "type", and no [DONE] ends the stream."""
        super().__init__()
        self._events = events
        self._named = named

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _write(send, self._spelled(first))
            async for values in events:
                await _write(send, self._spelled(values))
        await send({"type": "http.response.body", "body": b"" if self._named else _DONE})

    def _spelled(self, values: Sequence[Any]) -> Iterator[str | Mapped[Any]]:
        for value in values:
            yield f"event: {value['type']}\ndata: " if self._named else "data: "
            yield from _json_pieces(value)
            yield "\n\n"


def while_connected(respond: ASGIApp) -> ASGIApp:
    """Cancels `respond` when the client leaves. The body must have been read."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = asyncio.ensure_future(respond(scope, receive, send))
        watching = asyncio.create_task(watch())
        try:
            await asyncio.wait((answering, watching), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watching.cancel()
            answering.cancel()
        await asyncio.wait((answering,))
        if not answering.cancelled():
            answering.result()

    return watched
