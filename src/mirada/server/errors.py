"""Errors in OpenAI's shape."""

import contextlib
from collections.abc import Iterator, Mapping

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response
from typing_extensions import TypedDict

from mirada.core.errors import EngineStoppedError, MiradaError, RequestError
from mirada.server.http.transport import Events, json_response


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: Error


class HttpError(RequestError):
    """A refusal whose status is not 400."""

    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message, field)
        self.status = status
        self.code = code
        self.headers = headers


@contextlib.contextmanager
def respelling(names: Mapping[str, str]) -> Iterator[None]:
    """Makes a refusal name its field as the client did. `names` go from the engine's spelling to the client's."""
    try:
        yield
    except RequestError as error:
        if error.field is None or error.field not in names:
            raise
        raise RequestError(str(error).replace(error.field, names[error.field], 1), names[error.field]) from None


def error_body(error: Exception) -> ErrorReply:
    refused = isinstance(error, RequestError)
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if refused else "server_error",
            "param": error.field if isinstance(error, RequestError) else None,
            "code": error.code if isinstance(error, HttpError) else None,
        }
    }


async def error_response(request: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # It comes from the router.
        refusal = RequestError(f"{error.detail}: {request.scope['method']} {request.url.path[:200]}")
        return json_response(error_body(refusal), error.status_code, error.headers)
    if isinstance(error, HttpError):
        return json_response(error_body(error), error.status, error.headers)
    if isinstance(error, RequestError):
        return json_response(error_body(error), 400)
    if isinstance(error, EngineStoppedError):
        return json_response(error_body(error), 503)
    return json_response(error_body(RuntimeError("the server failed; its log has the cause")), 500)


async def with_error_event(events: Events) -> Events:
    """Once a stream has begun, its status is gone, so an error becomes its last event."""
    async with contextlib.aclosing(events):
        yield await anext(events)
        try:
            async for values in events:
                yield values
        except MiradaError as error:
            yield [error_body(error)]
