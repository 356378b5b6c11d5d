"""Talks to an OpenAI-compatible server, and tells a failure of one request from a failure of the server."""

import asyncio
from typing import Any

import httpx

from mirada.batch.records import JobError, Json
from mirada.core.checks import show
from mirada.media.fetch.urls import is_web_url, show_source

PAUSES = (0.5, 1, 2, 4, 8, 16, 30)  # These are the seconds before each new try.
TIMEOUT = httpx.Timeout(3600, connect=10)
_BUSY = (429, 502, 503, 504)
_NOT_ALLOWED = (401, 403)


class ApiClient:
    def __init__(self, base_url: str, api_key: str | None, transport: httpx.AsyncBaseTransport | None = None) -> None:
        self.name = show_source(base_url)
        key = (api_key or "").strip()
        headers = {"authorization": f"Bearer {key}"} if key else {}
        try:
            if not (key.isascii() and key.isprintable()):  # httpx would refuse it later, and quote it.
                raise ValueError("the key must be printable ASCII")
            if not is_web_url(base_url):
                raise ValueError("it must begin with http:// or https://")
            root = base_url.rstrip("/").removesuffix("/v1")
            limits = httpx.Limits(max_connections=None)
            self._http = httpx.AsyncClient(
                base_url=root, headers=headers, timeout=TIMEOUT, limits=limits, transport=transport
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise JobError(f"--base-url {self.name} or its key cannot be used: {error}") from None

    async def aclose(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[str]:
        try:
            response = await self._http.get("/v1/models", timeout=TIMEOUT.connect)
        except httpx.HTTPError as error:
            raise JobError(f"no answer from {self.name}: {str(error) or type(error).__name__}") from None
        try:
            first, *others = (str(model["id"]) for model in response.json()["data"])
        except (ValueError, LookupError, TypeError):
            raise JobError(f"{self.name} lists no model: {refusal(response)}") from None
        return [first, *others]

    async def post(self, route: str, **request: Any) -> httpx.Response:
        """Waits for a server that is busy or starting again. If it stays so, the job stops and the item is not done."""
        for pause in (*PAUSES, None):
            try:
                response = await self._http.post(route, **request)
            except httpx.TransportError as error:
                problem = f"no answer from {self.name}: {str(error) or type(error).__name__}"
                if pause is None:
                    await self.models()  # If the server answers this, the fault is the request's.
                    raise
            else:
                if response.status_code not in (*_BUSY, *_NOT_ALLOWED):
                    return response
                problem = f"{self.name} answered with HTTP {response.status_code}: {refusal(response)}"
                if response.status_code in _NOT_ALLOWED:
                    break
            await asyncio.sleep(pause or 0)
        raise JobError(f"{problem}; the same command goes on from the rows so far")


def body_of(response: httpx.Response) -> Json:
    try:
        body = response.json()
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


def refusal(response: httpx.Response) -> str:
    error = body_of(response).get("error") or body_of(response)
    message = error.get("message") if isinstance(error, dict) else error
    return str(message)[:1000] if message else f"HTTP {response.status_code}: {show(response.text[:200])}"
