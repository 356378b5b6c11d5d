"""Reads a request's JSON, within limits."""

import asyncio
import codecs
import json
import json.scanner
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from mirada.core.checks import check_request as check
from mirada.core.checks import depth_of
from mirada.core.errors import RequestError
from mirada.server.context import RequestContext
from mirada.server.errors import HttpError

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_SEPARATORS = 1_000_000  # Once parsed, a body of nothing but tiny values takes twenty times its size.
BODY_SECONDS = 30.0
BYTES_PER_EXTRA_SECOND = 256 << 10
SMALL_BODY = 256 << 10


async def read_object(request: Request) -> dict[str, Any]:
    decoder = codecs.getincrementaldecoder("utf-8-sig")()
    texts = []
    separators = 0
    try:
        async for piece in body_pieces(request):
            separators += sum(map(piece.count, (b",", b"[", b"{")))
            if separators > MAX_SEPARATORS:
                message = f"the body has more than the limit of {MAX_SEPARATORS} commas and opening brackets"
                raise HttpError(413, message)
            texts.append(decoder.decode(piece, final=not piece))
    except UnicodeDecodeError:
        raise RequestError("the body is not valid JSON: it is not UTF-8") from None
    text = "".join(texts)
    del texts
    if len(text) <= SMALL_BODY:
        return parse_object(text, interruptible=False)
    # Joining and parsing each hold the GIL for a copy, so other requests get a turn between them.
    await asyncio.sleep(0.005)
    return await asyncio.to_thread(parse_object, text, interruptible=True)


async def body_pieces(request: Request) -> AsyncGenerator[bytes, None]:
    """Yields the body as it arrives, within the limits on size and time. The last piece is empty."""
    context: RequestContext = request.scope["context"]

    def reserve(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
        context.reserve_bytes(size)

    reserve(int(request.headers.get("content-length", 0)))
    stream = request.stream()
    size = 0
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        while True:
            async with asyncio.timeout_at(deadline + size / BYTES_PER_EXTRA_SECOND):
                piece = await anext(stream)
            size += len(piece)
            reserve(size)
            yield piece
            if not piece:
                return
    except ClientDisconnect:
        raise RequestError("the body was cut off") from None
    except TimeoutError:
        allowed = f"{BODY_SECONDS:g} seconds, and one more for every {BYTES_PER_EXTRA_SECOND} bytes"
        raise HttpError(408, f"the body took longer than the limit of {allowed}") from None


def parse_object(text: str, interruptible: bool) -> dict[str, Any]:
    decoder: Any = json.JSONDecoder(parse_constant=_refuse_constant)
    if interruptible:
        # The scanner in C keeps the GIL to the end, which can be seconds away, and so does a call of `dict`.
        decoder.object_pairs_hook = lambda pairs: {key: value for key, value in pairs}  # noqa: C416
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    too_deep = RequestError(f"the body is nested deeper than the limit of {MAX_DEPTH}")
    try:
        body: dict[str, Any] = decoder.decode(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    check.that(isinstance(body, dict), "the body", "a JSON object", body)
    if depth_of(body) > MAX_DEPTH:
        raise too_deep
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
