"""A route, declared once: the app serves it and the OpenAPI description is made from it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.server.context import RequestContext
from mirada.server.field_names import naming_body_fields
from mirada.server.guards.access import check_changing_get, key_number
from mirada.server.http.body import SMALL_BODY, read_object
from mirada.server.http.form import read_form
from mirada.server.http.transport import json_response, while_connected
from mirada.server.service import Service
from mirada.server.wire.base import Body
from mirada.tasks.clients import CLIENT


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    """Takes the service, the request's context, the body if there is one, and the path's parameters by name.
    Gives a `Response`, or a value to send as JSON. The first line of its docstring describes the route."""
    body: type[Body] | None = None
    reply: Any = None
    """The type of the JSON reply; `str` for plain text; None for an empty one."""
    event: Any = None
    """The type of each event, where the reply can be a stream."""
    or_text: bool = False
    """Whether the request may ask for plain text instead of JSON."""
    changes_state: bool = False
    """Set on a GET that does more than read, as some of SGLang's do."""

    def endpoint(self, service: Service) -> Callable[[Request], Awaitable[ASGIApp]]:
        async def endpoint(http: Request) -> ASGIApp:
            if self.changes_state:
                check_changing_get(http, service.server)
            CLIENT.set(key_number(http, service.server))
            context: RequestContext = http.scope["context"]
            bodies = [await _read(self.body, http, context)] if self.body else []

            async def respond(scope: Scope, receive: Receive, send: Send) -> None:
                # This covers the sending too, since a stream raises only as it is sent.
                with naming_body_fields(bodies[0]) if bodies else contextlib.nullcontext():
                    reply = await self.handler(service, context, *bodies, **http.path_params)
                    response = reply if isinstance(reply, Response) else json_response(reply)
                    await response(scope, receive, send)

            return while_connected(respond) if bodies else respond

        return endpoint


async def _read(kind: type[Body], http: Request, context: RequestContext) -> Body:
    fields = await read_form(http) if kind.is_form else await read_object(http)
    # Checking a large body would hold up the event loop.
    return kind.read(fields) if context.bytes <= SMALL_BODY else await asyncio.to_thread(kind.read, fields)
