"""What is piped into a command."""

import codecs
import os
import select
import stat
import sys
from collections.abc import Callable

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError

STDIN = "-"
WAIT_SECONDS = 2.0


def is_piped(warn: Callable[[str], None]) -> bool:
    """Programs often hand down a pipe that nobody ever writes to, so the wait for one has an end."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # It is closed, or stands for no file.
        return False
    # This happens in `while read ...; done < list`.
    if stat.S_ISREG(mode) and os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR):
        warn("another program has begun to read stdin, so it is not read. Give - as a file to read the rest.")
        return False
    if not stat.S_ISFIFO(mode):
        return stat.S_ISREG(mode)
    readable, _, _ = select.select([sys.stdin], [], [], WAIT_SECONDS)
    if not readable:
        warn(f"nothing came on stdin in {WAIT_SECONDS:g} s, so it is not read. Give - as a file to wait.")
    return bool(readable)


def read_stdin(limits: Limits) -> bytes:
    pieces = []
    size = 0
    try:
        while sys.stdin and (piece := sys.stdin.buffer.read(1 << 20)):
            pieces.append(piece)
            size += len(piece)
            limits.check("bytes", size, f"stdin has at least {size} bytes")
            if len(piece) < 1 << 20:  # On a terminal, another read would wait for a second Ctrl-D.
                break
    except OSError as error:
        raise RequestError(f"cannot read stdin: {error.strerror or error}") from None
    return b"".join(pieces)


def as_text(data: bytes, limits: Limits) -> str | None:
    """Returns None if the data is not text. Some pictures and PDFs are all ASCII."""
    from mirada.media.image.file import is_image

    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    is_ascii_picture = text[:2] in ("P1", "P2", "P3", "P5", "P6") and text[2:3] == "\n" and is_image(data, limits)
    if is_ascii_picture or "\0" in text or text.startswith("%PDF-"):
        return None
    return text.replace("\r\n", "\n").strip("\n")
