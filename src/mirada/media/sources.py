"""Gets the bytes of a media item: from a path, a URL or a data URL."""

import base64
import binascii
import os
import re
import time
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from mirada.core.checks import show
from mirada.core.errors import RequestError

MAX_BYTES = 1 << 30
FETCH_SECONDS = 60.0

Source = str | bytes | bytearray | memoryview | os.PathLike[str]
Content = Path | bytes


def is_source(item: object) -> bool:
    return isinstance(item, str | bytes | bytearray | memoryview | os.PathLike)


def read_source(source: Source) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and source[:5].lower() == "data:":
        data = _decode_data_url(source)
    elif isinstance(source, str) and re.match(r"https?://", source, re.IGNORECASE):
        data = _download(source)
    else:
        data = _read_file(os.fspath(source))
    if len(data) > MAX_BYTES:
        raise RequestError(f"the file is larger than the limit of {MAX_BYTES} bytes")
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
    return Path(url2pathname(urlsplit(name).path) if name.lower().startswith("file://") else name).expanduser()


def _read_file(name: str) -> bytes:
    try:
        with path_of(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= MAX_BYTES:
                return file.read(size or MAX_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError, RuntimeError) as error:
        raise RequestError(f"cannot read {show(name)}: {getattr(error, 'strerror', None) or error}") from None
    raise RequestError(f"{show(name)} has {size} bytes, more than the limit of {MAX_BYTES}")


def _download(url: str) -> bytes:
    import httpx  # slow to import

    deadline, data = time.monotonic() + FETCH_SECONDS, bytearray()
    headers = {"accept-encoding": "identity", "user-agent": "mirada"}
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=FETCH_SECONDS / 3) as reply:
            if not reply.is_success:
                raise RequestError(f"cannot fetch {show(url)}: HTTP {reply.status_code}")
            for piece in reply.iter_bytes():
                data += piece
                if len(data) > MAX_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise RequestError(f"cannot fetch {show(url)}: it takes longer than {FETCH_SECONDS:g} s")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(f"cannot fetch {show(url)}: {str(error) or type(error).__name__}") from None
    return bytes(data)
