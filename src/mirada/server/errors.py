"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from mirada.core.errors import EngineStoppedError, RequestError
from mirada.server.transport import json_response


class HttpError(RequestError):
    """A refusal whose status is not 400."""

    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message, field)
        self.status, self.code = status, code


def error_body(error: Exception) -> dict[str, Any]:
    refused = isinstance(error, RequestError)
    return {
        "error": {
            "message": str(error),
            "type": "invalid_request_error" if refused else "server_error",
            "param": error.field if isinstance(error, RequestError) else None,
            "code": error.code if isinstance(error, HttpError) else None,
        }
    }


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from the router
        refusal = RequestError(f"{error.detail}: {request.method} {request.url.path[:200]}")
        return json_response(error_body(refusal), error.status_code, error.headers)
    if isinstance(error, RequestError):
        return json_response(error_body(error), error.status if isinstance(error, HttpError) else 400)
    if isinstance(error, EngineStoppedError):
        return json_response(error_body(error), 503)
    return json_response(error_body(RuntimeError("the server failed; its log has the cause")), 500)
