"""Gets the bytes of a media item: from a path, a URL or a data URL."""

import base64
import io
import os
import re
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote_to_bytes

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.media.fetch.local_files import find_in_place, open_local, read_file
from mirada.media.fetch.urls import Downloads, is_data_url, is_web_url, show_source

Source = str | bytes | bytearray | memoryview | os.PathLike[str]
"""A file as a user may give it: a path, a URL, a data URL, or its bytes."""
Content = Path | bytes
"""A file that is ready to open."""

_PIECE = 1 << 12
_FOREIGN_SCHEME = re.compile(r"(?!file:)[a-z][a-z\d+.-]{1,30}://", re.IGNORECASE)


def is_source(item: object) -> bool:
    return isinstance(item, str | bytes | bytearray | memoryview | os.PathLike)


def content_of(source: Source, limits: Limits = DEFAULT_LIMITS, downloads: Downloads | None = None) -> Content:
    """A regular file stays where it is, so that its size does not matter."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if not is_data_url(name) and not is_web_url(name):
            path = find_in_place(name, limits)
            if path is not None:
                return path
    return read_source(source, limits, downloads)


def open_file(content: Content, limits: Limits) -> BinaryIO:
    """A path is checked each time, since it may lead elsewhere by now."""
    return io.BytesIO(content) if isinstance(content, bytes) else open_local(str(content), limits)


def read_source(source: Source, limits: Limits = DEFAULT_LIMITS, downloads: Downloads | None = None) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str) and is_data_url(source):
        data = _decode_data_url(source)
    elif isinstance(source, str) and is_web_url(source):
        from mirada.media.fetch.download import download  # This imports httpx, which is slow.

        data = download(source, limits, downloads or Downloads())
    elif isinstance(source, str) and _FOREIGN_SCHEME.match(source):
        raise RequestError(f"cannot read {show_source(source)}: only http and https are fetched")
    else:
        data = read_file(os.fspath(source), limits)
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
        data = _unquoted(body)
        return from_base64(data) if is_base64(header) else data
    except ValueError:
        raise RequestError("the data URL is not valid base64") from None


def is_base64(header: str) -> bool:
    return bool(re.search(r";\s*+base64\s*+(;|$)", header, re.IGNORECASE))


def from_base64(data: bytes) -> bytes:
    """In either alphabet, with or without padding and line breaks. Raises `ValueError` for anything else."""
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)


def _unquoted(text: str) -> bytes:
    """It is decoded in pieces, since the library takes some 200 bytes of memory for each percent sign."""
    if "%" not in text:
        return text.encode()
    pieces = []
    start = 0
    while start < len(text):
        end = start + _PIECE
        escape = text.rfind("%", end - 2, end)
        if escape > 0:
            end = escape  # A piece must not end within an escape.
        pieces.append(unquote_to_bytes(text[start:end]))
        start = end
    return b"".join(pieces)
