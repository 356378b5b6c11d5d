"""The routes that probes and dashboards read."""

from starlette.responses import Response
from typing_extensions import TypedDict

import mirada
from mirada.server.context import RequestContext
from mirada.server.exporter import CONTENT_TYPE
from mirada.server.route import Route
from mirada.server.service import Service


class Version(TypedDict):
    version: str


async def health(service: Service, context: RequestContext) -> Response:
    """Answers 200 for as long as requests are taken."""
    service.engine.check_health()
    return Response()


async def metrics(service: Service, context: RequestContext) -> Response:
    """Metrics in Prometheus's text format."""
    return Response(context.exporter.text(), media_type=CONTENT_TYPE)


async def version(service: Service, context: RequestContext) -> Version:
    """Mirada's version."""
    return {"version": mirada.__version__}


ROUTES = [
    Route("GET", "/health", health),
    Route("GET", "/ping", health),
    Route("POST", "/ping", health),
    Route("GET", "/metrics", metrics, reply=str),
    Route("GET", "/version", version, reply=Version),
]
