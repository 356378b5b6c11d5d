"""What stands around the routes."""

from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.server.call import Call
from mirada.server.service import Service


def operated(app: ASGIApp, service: Service) -> ASGIApp:
    async def with_call(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "call": Call()}, receive, send)

    return with_call
