"""Reads a request's JSON, within limits."""

import json
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.server.errors import HttpError

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_SEPARATORS = 1_000_000  # parsed, a body of nothing but tiny values takes twenty times its size


async def read_object(request: Request) -> dict[str, Any]:
    data = await _read_bytes(request)
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_SEPARATORS:
        raise HttpError(413, f"the body has more than the limit of {MAX_SEPARATORS} commas and opening brackets")
    too_deep = RequestError(f"the body is nested deeper than the limit of {MAX_DEPTH}")
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    check.that(isinstance(body, dict), "the body", "a JSON object", body)
    if _depth(body) > MAX_DEPTH:
        raise too_deep
    return dict(body)


async def _read_bytes(request: Request) -> bytearray:
    too_large = HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the body was cut off") from None
    return data


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _depth(body: dict[str, Any]) -> int:
    depth = 0
    level: list[Any] = [body]
    while level:
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        depth, level = depth + 1, [child for child in children if isinstance(child, dict | list)]
    return depth
