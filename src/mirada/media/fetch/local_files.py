"""Opens local files, and under the setting allowed_local_media_path only those that it allows."""

import contextlib
import os
import stat
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.fetch.urls import show_source

MAX_PATH_LENGTH = 4096

_PATH_ERRORS = (OSError, ValueError, RuntimeError)


def find_in_place(name: str, limits: Limits) -> Path | None:
    """The path of a regular file with something in it. Otherwise `read_file` says what is wrong."""
    with contextlib.suppress(*_PATH_ERRORS):
        path = _path_of(name) if limits.folder is None else _resolved(name, limits.folder)
        if path.is_file() and path.stat().st_size:
            return path.absolute()
    return None


def open_local(name: str, limits: Limits) -> BinaryIO:
    """Under a guard, a missing file and a forbidden one are refused in the same words."""
    try:
        if limits.folder is None:
            return _path_of(name).open("rb", buffering=0)
        return _open_without_links(_resolved(name, limits.folder))
    except _PATH_ERRORS as error:
        if limits.folder is None:
            raise _unreadable(name, error) from None
        if limits.folder:
            raise _unreadable(name, "it is not a readable file under allowed_local_media_path") from None
        raise _unreadable(name, "it is no http(s) or data URL, and local files need allowed_local_media_path") from None


def read_file(name: str, limits: Limits) -> bytes:
    with open_local(name, limits) as file:
        size = os.fstat(file.fileno()).st_size
        limits.check("bytes", size, f"{show_source(name)} has {size} bytes")
        piece_size = max(size, 1 << 16)  # A pipe has no size.
        remaining = limits.bytes + 1  # One byte more shows the caller that the file is over the limit.
        pieces = []
        try:
            while piece := file.read(min(remaining, piece_size)):
                pieces.append(piece)
                remaining -= len(piece)
        except OSError as error:
            raise _unreadable(name, error) from None
    return b"".join(pieces)


def _unreadable(name: str, cause: object) -> RequestError:
    return RequestError(f"cannot read {show_source(name)}: {getattr(cause, 'strerror', None) or cause}")


def _path_of(name: str) -> Path:
    if name[:7].lower() == "file://":
        name = unquote(urlsplit(name).path)
    return Path(name).expanduser()


def _resolved(name: str, folder: str) -> Path:
    if not folder or len(name) > MAX_PATH_LENGTH:
        raise PermissionError
    path = _path_of(name).resolve()
    if not path.is_relative_to(folder) or not path.is_file():
        raise PermissionError
    return path


def _open_without_links(path: Path) -> BinaryIO:
    """Opens the path part by part, so that a link or a pipe that was put there since the check leads nowhere."""
    as_folder = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.ExitStack() as stack:
        parent = None
        for part in path.parent.parts:
            parent = os.open(part, as_folder, dir_fd=parent)
            stack.callback(os.close, parent)
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise PermissionError
    return os.fdopen(descriptor, "rb", buffering=0)
