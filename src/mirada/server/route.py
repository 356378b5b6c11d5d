"""A route, declared once: the app serves it and the OpenAPI description is made from it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mirada.server.body import read_object
from mirada.server.call import Call
from mirada.server.form import read_form
from mirada.server.service import Service
from mirada.server.transport import WhileConnected, json_response
from mirada.server.wire.base import Body


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    """Takes the service, the call, the body if there is one, and the path's parameters by name.
    Gives a `Response`, or a value to send as JSON. The first line of its docstring describes the route."""
    body: type[Body] | None = None
    reply: Any = None
    """The type of the JSON reply; `str` for plain text; None for an empty one."""
    event: Any = None
    """The type of each event, where the reply can be a stream."""
    or_text: bool = False
    """Whether the request may ask for plain text instead of JSON."""

    def endpoint(self, service: Service) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(http: Request) -> Response:
            call: Call = http.scope["call"]
            read = read_form if self.body and self.body.is_form else read_object
            bodies = [self.body.read(await read(http))] if self.body else []

            async def respond() -> Response:
                reply = await self.handler(service, call, *bodies, **http.path_params)
                return reply if isinstance(reply, Response) else json_response(reply)

            return WhileConnected(respond) if bodies else await respond()

        return endpoint
