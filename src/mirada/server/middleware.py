"""The ASGI middleware around the routes."""

import functools
import logging
import time
import traceback
from collections.abc import Callable, Sequence
from http import HTTPMethod

from starlette import routing
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from mirada.core.errors import MiradaError
from mirada.media.fetch.waiting import ACCOUNT
from mirada.server.context import RequestContext
from mirada.server.errors import error_response
from mirada.server.exporter import Exporter
from mirada.server.guards.queue import Queue
from mirada.server.http.body import MAX_BODY_BYTES
from mirada.server.http.channel import Channel, SocketChannel
from mirada.server.service import Service

logger = logging.getLogger("mirada.server")

CLIENT_LEFT = 499  # This is nginx's status for it.
ABORT_PATH = "/abort_request"
MAX_ABORT_BYTES = 64 << 10

_PROBE_PATHS = ("/health", "/ping", "/metrics")


class Guard:
    """Lets a request through unless `check` raises, in which case the error is the reply."""

    def __init__(self, app: ASGIApp, check: Callable[[HTTPConnection], None]) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        responder = self._app
        try:
            self._check(request)
        except MiradaError as error:
            responder = await error_response(request, error)
        await responder(scope, receive, send)


class RequestTracker:
    """Gives each request its `RequestContext`, and when it ends frees its place in the queue, logs it and counts it."""

    def __init__(
        self, app: ASGIApp, service: Service, routes: Sequence[routing.Route | routing.WebSocketRoute]
    ) -> None:
        self._app = app
        self._service = service
        self._routes = routes
        self._queue = Queue(service.server.queue_places(service.engine.settings), service.server.max_queued_bytes)
        self._exporter = Exporter(service, self._queue)
        self._max_request_bytes = max(
            MAX_BODY_BYTES, (service.engine.settings.media_limits or {}).get("fetch_bytes", 0)
        )
        self.running = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        headers = Headers(scope=scope)
        # An abort makes room, so it has a small queue to itself.
        queue = Queue(0, MAX_ABORT_BYTES) if scope["path"] == ABORT_PATH else self._queue
        context = RequestContext(headers.get("x-request-id", ""), queue, self._exporter)
        kind = SocketChannel if scope["type"] == "websocket" else Channel
        channel = kind(context, headers, receive, send)
        if self._service.queues_downloads:
            ACCOUNT.set(functools.partial(context.reserve_download, self._max_request_bytes))
        self.running += 1
        try:
            await self._app({**scope, "context": context}, channel.receive, channel.send)
        except Exception as error:
            # The client has had its 500. The error's message stays out of the log, since it might quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("id=%s failed with %s at\n%s", context.id, type(error).__name__, frames.rstrip())
        finally:
            self.running -= 1
            context.release()
            self._record(scope, context, channel, time.perf_counter() - began)
        await channel.discard_unread_body()

    def _record(self, scope: Scope, context: RequestContext, channel: Channel, seconds: float) -> None:
        """The client chooses the method and the path, so only known ones are named."""
        asked = scope.get("method", "GET")  # A WebSocket has none in its scope.
        method = asked if asked in HTTPMethod.__members__ else "other"
        path = next((route.path_format for route in self._routes if route.path_regex.match(scope["path"])), "other")
        status = CLIENT_LEFT if channel.client_left else channel.status or 500
        self._exporter.count(method, path, status, seconds)
        if status != 200 or path not in _PROBE_PATHS:
            remark = " client left" if channel.client_left else ""
            logger.info("%s %s %d %s seconds=%.3f%s", method, path, status, context.summary(), seconds, remark)
