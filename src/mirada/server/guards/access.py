"""Who may use the server: keys, and the origins of web pages."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from mirada.core.checks import show
from mirada.server.errors import HttpError
from mirada.server.http.listener import is_loopback
from mirada.server.playground.files import FILES
from mirada.server.settings import ServerSettings


def check_key(request: HTTPConnection, settings: ServerSettings) -> None:
    path = request.scope["path"]
    if not settings.api_key or path == "/health" or (path in FILES and request.scope.get("method") in ("GET", "HEAD")):
        return
    if key_number(request, settings) is None:
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise HttpError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def key_number(request: HTTPConnection, settings: ServerSettings) -> int | None:
    """Which of the server's keys the request has, if any."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # Digests all have one length, so the time of a comparison tells nothing of a key's.
    sent = _digest(token.strip(" "))
    matches = [hmac.compare_digest(sent, _digest(key)) for key in settings.api_key or ()]
    return matches.index(True) if any(matches) and scheme.lower() == "bearer" else None


def check_origin(request: HTTPConnection, settings: ServerSettings) -> None:
    """Withholding CORS headers is not enough: a browser sends a GET or a simple POST without asking first."""
    headers = request.headers
    from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    follows_link = headers.get("sec-fetch-mode") == "navigate"
    if "origin" in headers or (from_elsewhere and not follows_link):
        _check_page(request, settings)


def check_changing_get(request: HTTPConnection, settings: ServerSettings) -> None:
    """Guards a GET that changes the server's state, which a page can cause with no more than a link or an image.

    Over plain HTTP to any host but loopback, a browser sends no Sec-Fetch headers, and a page can withhold its
    Referer. Then only the User-Agent tells the browser from a script.
    """
    headers = request.headers
    has_browser_agent = headers.get("user-agent", "").startswith("Mozilla/")
    from_browser = has_browser_agent or "sec-fetch-site" in headers or "referer" in headers
    typed_by_user = headers.get("sec-fetch-site") == "none" and "sec-purpose" not in headers
    if from_browser and not typed_by_user and not settings.api_key:  # A link cannot carry a key.
        _check_page(request, settings)


def _origin_of(request: HTTPConnection) -> str:
    """The origin of the page that sent the request, or "null" where the browser does not say."""
    headers = request.headers
    if "origin" in headers:
        return headers["origin"]
    if "referer" in headers:
        return "/".join(headers["referer"].split("/", 3)[:3])
    if headers.get("sec-fetch-site") == "same-origin":
        return f"{request.scope['scheme']}://{headers.get('host', '')}"
    return "null"


def _check_page(request: HTTPConnection, settings: ServerSettings) -> None:
    origin = _origin_of(request)
    allowed = settings.allowed_origins or ()
    if origin in allowed or "*" in allowed:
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
