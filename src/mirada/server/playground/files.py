"""The playground's files. They are the same on every server, so they need no key."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With this, the browser refuses to turn any string into markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}

_STATIC = Path(__file__).with_name("static")

FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.relative_to(_STATIC).as_posix()}": file
    for file in sorted(_STATIC.rglob("*"))
    if file.suffix in _TYPES
}
"""The files are found by their whole paths, so nothing that a client writes is joined to a folder."""


def file_routes() -> list[Route]:
    return [_route(path, file.read_bytes(), _TYPES[file.suffix]) for path, file in FILES.items()]


def _route(path: str, content: bytes, kind: str) -> Route:
    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return Route(path, endpoint)
