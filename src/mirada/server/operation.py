"""What stands around the routes: access, the queue, the log, and shutting down."""

import asyncio
import functools
import logging
import time
import traceback
from collections.abc import Callable
from http import HTTPMethod

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.core.errors import EngineStoppedError, MiradaError
from mirada.media.waiting import ACCOUNT
from mirada.server.access import check_key, check_origin
from mirada.server.body import MAX_BODY_BYTES
from mirada.server.call import Call
from mirada.server.errors import error_response
from mirada.server.exchange import Exchange
from mirada.server.exporter import Exporter
from mirada.server.queue import NoRoomForDownloadError, Queue
from mirada.server.service import Service

logger = logging.getLogger("mirada.server")

CLIENT_LEFT = 499  # nginx's number for it
ABORT_BYTES = 64 << 10

_PROBES = ("/health", "/ping", "/metrics")
_ABORT = "/abort_request"


class Operation:
    def __init__(self, app: Starlette, service: Service) -> None:
        self._service, self._settings = service, service.server
        self._routes = [route for route in app.routes if isinstance(route, Route)]
        self._queue = Queue(self._settings.queue_places(service.settings), self._settings.max_queued_bytes)
        self._exporter = Exporter(service, self._queue)
        self._running, self._draining = 0, False
        self._most_bytes = max(MAX_BODY_BYTES, (service.settings.media_limits or {}).get("fetch_bytes", 0))
        app.add_exception_handler(NoRoomForDownloadError, _refuse_download)
        inner = _guarded(app, self._admit)
        if origins := self._settings.allowed_origins:  # outside the key's check: a preflight carries none
            shown = ["x-request-id", "retry-after", "x-warnings"]
            inner = CORSMiddleware(inner, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown)
        self._app = _guarded(inner, lambda request: check_origin(request, self._settings))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        headers, began = Headers(scope=scope), time.perf_counter()
        # An abort makes room, so it has a small queue to itself.
        queue = Queue(0, ABORT_BYTES) if scope["path"] == _ABORT else self._queue
        call = Call(headers.get("x-request-id", ""), queue, self._exporter)
        exchange = Exchange(call, headers, receive, send)
        if self._service.queues_downloads:
            ACCOUNT.set(functools.partial(call.hold_download, self._most_bytes))
        self._running += 1
        try:
            await self._app({**scope, "call": call}, exchange.receive, exchange.send)
        except Exception as error:  # the client has its 500. The error's own words might quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("id=%s failed with %s at\n%s", call.id, type(error).__name__, frames.rstrip())
        finally:
            self._running -= 1
            call.release()
            self._record(scope, call, exchange, time.perf_counter() - began)
        await exchange.linger()

    def _admit(self, request: Request) -> None:
        check_key(request, self._settings)
        if self._draining and request.scope["path"] not in ("/metrics", _ABORT):
            raise EngineStoppedError("the server is shutting down")

    def _record(self, scope: Scope, call: Call, exchange: Exchange, seconds: float) -> None:
        """The client chooses the method and the path, so only known ones are named."""
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = next((route.path_format for route in self._routes if route.path_regex.match(scope["path"])), "other")
        status = CLIENT_LEFT if exchange.left else exchange.status or 500
        self._exporter.count(method, route, status, seconds)
        if status != 200 or route not in _PROBES:
            remark = " client left" if exchange.left else ""
            logger.info("%s %s %d %s seconds=%.3f%s", method, route, status, call.summary(), seconds, remark)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        self._draining, timeout = True, self._settings.shutdown_timeout
        logger.info("Shutting down; running requests (%d) have %g seconds.", self._running, timeout)
        deadline = time.monotonic() + timeout
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await asyncio.to_thread(self._service.close)  # which fails the requests that are left
        await send({"type": "lifespan.shutdown.complete"})


async def _refuse_download(request: Request, error: Exception) -> Response:
    assert isinstance(error, NoRoomForDownloadError)
    return await error_response(request, error.refusal)


def _guarded(app: ASGIApp, check: Callable[[Request], None]) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope), app
        try:
            check(request)
        except MiradaError as error:
            answer = await error_response(request, error)
        await answer(scope, receive, send)

    return guarded
