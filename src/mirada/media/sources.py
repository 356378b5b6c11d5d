"""Gets the bytes of a media item: from a path, a URL or a data URL."""

import base64
import binascii
import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits

FETCH_SECONDS = 60.0

Source = str | bytes | bytearray | memoryview | os.PathLike[str]
Content = Path | bytes


def is_source(item: object) -> bool:
    return isinstance(item, str | bytes | bytearray | memoryview | os.PathLike)


def content_of(source: Source, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None) -> Content:
    """A regular file stays where it is, so that its size does not matter."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    if name is not None and not re.match(r"data:|https?://", name, re.IGNORECASE):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # read_source says what is wrong
            path = path_of(name)
            if path.is_file() and path.stat().st_size:
                return path.absolute()
    return read_source(source, limits, go_on)


def read_source(source: Source, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None) -> bytes:
    """`go_on` is called as a download proceeds, and may raise to end it."""
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        data = _decode_data_url(source)
    elif isinstance(source, str) and re.match(r"https?://", source, re.IGNORECASE):
        data = _download(source, limits, go_on)
    else:
        data = _read_file(os.fspath(source), limits)
    limits.check("bytes", len(data), f"the file has {len(data)} bytes")
    if not data:
        raise RequestError("the file is empty")
    return data


def _decode_data_url(url: str) -> bytes:
    """The stated type is ignored: the content says what it is."""
    header, comma, body = url.partition(",")
    if not comma:
        raise RequestError("a data URL needs a comma before its content, as in data:image/png;base64,...")
    try:
        data = unquote_to_bytes(body)
        if "base64" not in [word.strip() for word in header.lower().split(";")]:
            return data
        data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        raise RequestError("the data URL is not valid base64") from None


def path_of(name: str) -> Path:
    return Path(unquote(urlsplit(name).path) if name.lower().startswith("file://") else name).expanduser()


def _read_file(name: str, limits: Limits) -> bytes:
    try:
        with path_of(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size or limits.bytes + 1) if size <= limits.bytes else b""  # a pipe has no size
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"cannot read {show(name)}: {getattr(error, 'strerror', None) or error}") from None
    limits.check("bytes", size, f"{show(name)} has {size} bytes")
    return data


def _download(url: str, limits: Limits, go_on: Callable[[], None]) -> bytes:
    import httpx  # slow to import

    deadline, data = time.monotonic() + FETCH_SECONDS, bytearray()
    headers = {"accept-encoding": "identity", "user-agent": "mirada"}
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=FETCH_SECONDS / 3) as reply:
            if not reply.is_success:
                raise RequestError(f"cannot fetch {show(url)}: HTTP {reply.status_code}")
            if (stated := reply.headers.get("content-length", "")).isdecimal():
                limits.check("bytes", int(stated), f"{show(url)} has {stated} bytes")
            for piece in reply.iter_bytes():
                go_on()
                data += piece
                limits.check("bytes", len(data), f"{show(url)} has at least {len(data)} bytes")
                if time.monotonic() > deadline:
                    raise RequestError(f"cannot fetch {show(url)}: it takes longer than {FETCH_SECONDS:g} s")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(f"cannot fetch {show(url)}: {str(error) or type(error).__name__}") from None
    return bytes(data)
