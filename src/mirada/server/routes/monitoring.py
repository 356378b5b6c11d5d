"""The routes that probes and dashboards read."""

from starlette.responses import Response

from mirada.server.call import Call
from mirada.server.route import Route
from mirada.server.service import Service


async def health(service: Service, call: Call) -> Response:
    """Answers 200 for as long as requests are taken."""
    await service.check_health()
    return Response()


ROUTES = [Route("GET", "/health", health)]
