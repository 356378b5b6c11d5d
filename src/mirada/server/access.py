"""Who may use the server: keys, and the origins of web pages."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request

from mirada.core.checks import show
from mirada.server.errors import HttpError
from mirada.server.listener import is_loopback
from mirada.server.playground.files import FILES
from mirada.server.settings import ServerSettings


def check_key(request: Request, settings: ServerSettings) -> None:
    path = request.scope["path"]
    if not settings.api_key or path == "/health" or (path in FILES and request.method in ("GET", "HEAD")):
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    sent = _digest(token.strip(" "))  # digests have one length, so the time tells nothing of a key's
    if not sum(hmac.compare_digest(sent, _digest(key)) for key in settings.api_key) or scheme.lower() != "bearer":
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise HttpError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def check_origin(request: Request, settings: ServerSettings) -> None:
    """Withholding CORS headers is not enough: a browser sends a simple POST without asking first."""
    origin, allowed = request.headers.get("origin"), settings.allowed_origins or ()
    if origin is None or origin in allowed or "*" in allowed:
        return
    scheme, _, site = origin.partition("://")
    # A proxy may rewrite Host. A page cannot forge Sec-Fetch-Site.
    own = site == request.headers.get("host", "").lower() or request.headers.get("sec-fetch-site") == "same-origin"
    # Any site can point its name at 127.0.0.1, and so become this origin. It cannot serve HTTPS from here.
    exposed = not settings.api_key and scheme != "https" and is_loopback(request.scope["server"][0])
    if not site or not own or (exposed and not _cannot_be_rebound(origin)):
        raise HttpError(403, f"the origin {show(origin)} is not in allowed_origins (--allowed-origins)")


def _cannot_be_rebound(origin: str) -> bool:
    try:
        host = urlsplit(origin).hostname or ""
        return host.rpartition(".")[2] == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
