"""The ASGI application: the routes inside their middleware."""

import functools
import importlib
import logging
import time
from collections.abc import Sequence

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.server.errors import error_response
from mirada.server.guards.access import check_key, check_origin
from mirada.server.guards.queue import NoRoomForDownloadError
from mirada.server.middleware import ABORT_PATH, Guard, RequestTracker
from mirada.server.openapi import with_description
from mirada.server.playground.files import file_routes
from mirada.server.routes import MODULES, realtime
from mirada.server.service import Service

logger = logging.getLogger("mirada.server")

ROUTES = with_description(
    [route for name in MODULES for route in importlib.import_module(f"mirada.server.routes.{name}").ROUTES]
)
_EXPOSED_HEADERS = ("x-request-id", "retry-after", "x-warnings")


class App:
    """A request passes the tracker, the check of its origin, CORS and the check of its key, in that order."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._is_draining = False
        routes: list[routing.Route | routing.WebSocketRoute] = [
            *(routing.Route(route.path, route.endpoint(service), methods=[route.method]) for route in ROUTES),
            *file_routes(),
            routing.WebSocketRoute(realtime.PATH, functools.partial(realtime.realtime, service)),
        ]
        app: ASGIApp = Guard(_router(routes), self._admit)
        if origins := service.server.allowed_origins:
            # This is outside the check of the key, since a preflight request carries none.
            app = CORSMiddleware(
                app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )
        app = Guard(app, functools.partial(check_origin, settings=service.server))
        self._tracker = RequestTracker(app, service, routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._tracker(scope, receive, send)

    def drain(self) -> None:
        """Refuses new requests, waits for the running ones, and then closes the engine, which fails any that are left.

        It blocks, so it is called from outside the event loop.
        """
        self._is_draining = True
        timeout = self._service.server.shutdown_timeout
        logger.info("Shutting down; running requests (%d) have %g seconds.", self._tracker.running, timeout)
        deadline = time.monotonic() + timeout
        while self._tracker.running and time.monotonic() < deadline:
            time.sleep(0.02)
        self._service.close()

    def _admit(self, request: HTTPConnection) -> None:
        check_key(request, self._service.server)
        if self._is_draining and request.scope["path"] not in ("/metrics", ABORT_PATH):
            raise EngineStoppedError("the server is shutting down")


def _router(routes: Sequence[routing.BaseRoute]) -> Starlette:
    router = Starlette(routes=routes)
    router.router.redirect_slashes = False
    for kind in (MiradaError, HTTPException, Exception):
        router.add_exception_handler(kind, error_response)
    router.add_exception_handler(NoRoomForDownloadError, _refuse_download)
    return router


async def _refuse_download(request: Request, error: Exception) -> Response:
    assert isinstance(error, NoRoomForDownloadError)
    return await error_response(request, error.refusal)
