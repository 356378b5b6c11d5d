"""Fetches a URL in a thread of its own, so that the caller can give up at any moment, whatever the other side does."""

import contextlib
import functools
import io
import queue
import socket
import ssl
import threading
import time
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import httpx

from mirada.core.checks import show
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.fetch.addresses import CannotFetch, allowed_addresses
from mirada.media.fetch.urls import Downloads, show_source
from mirada.media.fetch.waiting import downloading, poll_seconds

MAX_REDIRECTS = 10

_GZIP_MARK = b"\x1f\x8b"
_HEADERS = {"accept-encoding": "identity", "user-agent": "mirada"}


def download(url: str, limits: Limits, downloads: Downloads) -> bytes:
    if limits.hosts is None:  # With no guard, the limits hold for each download alone.
        downloads = Downloads(downloads.check_cancelled)
    downloads.check_cancelled()
    start = time.monotonic()
    transfer = _Transfer(url, limits, downloads.nbytes)
    # The buffer is closed, since the traceback of a refusal would keep it.
    with io.BytesIO() as data, downloading(downloads.check_cancelled) as count, contextlib.closing(transfer):
        transfer.start()
        while (piece := transfer.next_piece()) is not None:
            downloads.check_cancelled()
            arrived = time.monotonic()
            if downloads.seconds + arrived - start > limits.fetch_seconds:
                what = "the request's downloads take" if downloads.seconds else "it takes"
                limit = f"{limits.fetch_seconds} s (the setting media_limits.fetch_seconds)"
                raise _failure(url, f"{what} longer than {limit}")
            count(len(piece))
            start += time.monotonic() - arrived  # A wait for a permit is not the site's fault.
            data.write(piece)
        downloads.nbytes += data.tell()
        downloads.seconds += time.monotonic() - start
        return data.getvalue()


class _Transfer(threading.Thread):
    """It reads no further ahead than one piece, so it takes no memory that its caller has not counted."""

    def __init__(self, url: str, limits: Limits, earlier_bytes: int) -> None:
        super().__init__(name="mirada-download", daemon=True)
        self._url = url
        self._limits = limits
        self._earlier_bytes = earlier_bytes
        self._pieces: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        self._wanted = threading.Semaphore()
        self._lock = threading.Lock()
        self._ended = False
        self._socket: socket.socket | None = None

    def run(self) -> None:
        try:
            with self._client() as client, contextlib.closing(self._last_reply(client)) as reply:
                self._read(reply)
        except Exception as error:  # `next_piece` raises it in the caller's thread.
            self._pieces.put(error)
        else:
            self._pieces.put(None)

    def next_piece(self) -> bytes | None:
        """Empty if none comes soon, and None at the end."""
        try:
            piece = self._pieces.get(timeout=poll_seconds())
        except queue.Empty:
            return b""
        if not isinstance(piece, Exception):
            self._wanted.release()
            return piece
        if isinstance(piece, RequestError):
            raise piece
        if isinstance(piece, httpx.InvalidURL | ValueError | OverflowError):  # These may quote a password.
            raise _failure(self._url, "it is not a valid URL, or redirects to one that is not")
        if isinstance(piece, httpx.HTTPError | CannotFetch | OSError | zlib.error):
            raise _failure(self._url, str(piece)[:400] or type(piece).__name__)
        raise piece

    def close(self) -> None:
        """Wakes the thread if it waits for the other side. A name lookup or a connect runs out by itself."""
        with self._lock:
            self._ended = True
            self._hang_up()
        self._wanted.release()

    def _hang_up(self) -> None:
        if self._socket:
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        """Keeps a handle on the present connection. It is a copy, since TLS takes the socket over."""
        with self._lock:
            if event.endswith("connect_tcp.complete"):
                self._socket = details["return_value"].get_extra_info("socket").dup()
            if self._ended or event.endswith("connect_tcp.started"):
                self._hang_up()
            if self._ended and event.endswith("connect_tcp.started"):
                raise CannotFetch("it is no longer wanted")

    def _client(self) -> httpx.Client:
        hosts = self._limits.hosts
        # This leaves time to try a host's other addresses.
        connect_seconds = min(self._limits.fetch_seconds / 3, 60)
        return httpx.Client(
            headers=_HEADERS,
            timeout=httpx.Timeout(None, connect=connect_seconds),
            verify=_ssl_context(),
            transport=None if hosts is None else _GuardedTransport(hosts),
            trust_env=hosts is None,  # A proxy would look the name up again.
        )

    def _last_reply(self, client: httpx.Client) -> httpx.Response:
        """Redirects are followed here, since httpx would read their bodies, however long."""
        request = client.build_request("GET", self._url, extensions={"trace": self._trace})
        for hop in range(MAX_REDIRECTS + 1):
            try:
                _check_url(request.url)
                reply = client.send(request, stream=True)
            except CannotFetch as error:
                where = f"it redirects to {show_source(str(request.url))}: " if hop else ""
                raise CannotFetch(f"{where}{error}") from None
            if reply.next_request is None:
                return reply
            reply.close()
            request = reply.next_request
        raise CannotFetch(f"it has more than {MAX_REDIRECTS} redirects")

    def _read(self, reply: httpx.Response) -> None:
        if not reply.is_success:
            raise CannotFetch(f"HTTP {reply.status_code}")
        stated = reply.headers.get("content-length", "")
        if stated.isdecimal():
            self._check_size(int(stated), "")
        size = 0
        for piece in _expanded(reply):
            size += len(piece)
            self._check_size(size, "at least ")
            self._wanted.acquire()
            if self._ended:
                return
            self._pieces.put(piece)

    def _check_size(self, size: int, qualifier: str) -> None:
        self._limits.check("bytes", size, f"{show_source(self._url)} has {qualifier}{size} bytes")
        if self._limits.hosts is not None:
            total = self._earlier_bytes + size
            self._limits.check("fetch_bytes", total, f"the request's downloads have at least {total} bytes")


class _GuardedTransport(httpx.HTTPTransport):
    """Connects to the very addresses that were checked. The Host header and TLS still go by the name."""

    def __init__(self, hosts: Collection[str]) -> None:
        # A kept connection would be found by its address, and so serve a name that its certificate does not cover.
        super().__init__(verify=_ssl_context(), limits=httpx.Limits(max_keepalive_connections=0))
        self._hosts = hosts

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        host = request.url.raw_host.decode().lower()
        extensions = {**request.extensions, "sni_hostname": host.removesuffix(".")}
        *others, last = (
            httpx.Request("GET", request.url.copy_with(host=address), headers=request.headers, extensions=extensions)
            for address in allowed_addresses(host, self._hosts)
        )
        for pinned in others:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return super().handle_request(pinned)
        return super().handle_request(last)


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _check_url(url: httpx.URL) -> None:
    if url.scheme not in ("http", "https"):
        raise CannotFetch("only http and https are fetched")
    if not url.raw_host or not (url.port is None or 0 < url.port < 2**16):
        raise httpx.InvalidURL("no host, or no such port")


def _expanded(reply: httpx.Response) -> Iterator[bytes]:
    """Some sites compress unasked. httpx would expand each piece whole, before its size could be checked."""
    encoding = reply.headers.get("content-encoding", "").strip().lower()
    if encoding in ("br", "zstd", "compress") or "," in encoding:
        raise CannotFetch(f"its content encoding {show(encoding)} is not supported")
    if encoding not in ("gzip", "x-gzip", "deflate"):
        yield from reply.iter_raw()
        return
    expander = zlib.decompressobj(zlib.MAX_WBITS | 32)  # This takes both gzip's header and zlib's.
    for piece in reply.iter_raw():
        while piece:
            if expander.eof:
                if not _GZIP_MARK.startswith(piece[:2]):  # What follows is padding, and not a further member.
                    return
                expander = zlib.decompressobj(zlib.MAX_WBITS | 32)
            yield expander.decompress(piece, 1 << 20)
            piece = expander.unused_data if expander.eof else expander.unconsumed_tail
    if not expander.eof:
        raise CannotFetch("its compressed content is cut off")


def _failure(url: str, cause: str) -> RequestError:
    return RequestError(f"cannot fetch {show_source(url)}: {cause}")
