"""What is piped into a command."""

import codecs
import os
import select
import stat
import sys
from collections.abc import Callable

from mirada.core.errors import RequestError
from mirada.core.limits import Limits

STDIN = "-"
WAIT_SECONDS = 2.0


def is_piped(warn: Callable[[str], None]) -> bool:
    """Programs often hand down a pipe that nobody ever writes to, so the wait for one has an end."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # it is closed, or stands for no file
        return False
    if stat.S_ISREG(mode) and os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR):  # as in `while read ...; done < list`
        warn("another program has begun to read stdin, so it is not read. Give - as a file to read the rest.")
        return False
    if not stat.S_ISFIFO(mode):
        return stat.S_ISREG(mode)
    if not (ready := bool(select.select([sys.stdin], [], [], WAIT_SECONDS)[0])):
        warn(f"nothing came on stdin in {WAIT_SECONDS:g} s, so it is not read. Give - as a file to wait.")
    return ready


def read_stdin(limits: Limits) -> bytes:
    pieces, size = [], 0
    try:
        while sys.stdin and (piece := sys.stdin.buffer.read(1 << 20)):
            pieces.append(piece)
            limits.check("bytes", size := size + len(piece), f"stdin has at least {size} bytes")
            if len(piece) < 1 << 20:  # on a terminal, another read would wait for a second Ctrl-D
                break
    except OSError as error:
        raise RequestError(f"cannot read stdin: {error.strerror or error}") from None
    return b"".join(pieces)


def as_text(data: bytes, limits: Limits) -> str | None:
    """None for anything else. Some pictures and PDFs are all ASCII."""
    from mirada.media.image_file import is_image

    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    picture = text[:2] in ("P1", "P2", "P3", "P5", "P6") and text[2:3] == "\n" and is_image(data, limits)
    return None if "\0" in text or text.startswith("%PDF-") or picture else text.replace("\r\n", "\n").strip("\n")
