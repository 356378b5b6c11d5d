"""A manifest's lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from mirada.batch.records import JobError
from mirada.core.checks import show

MAX_LINE = 1 << 28  # characters; a request may hold a video in base64
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """A byte-order mark says the encoding, or else the user does. None is guessed."""
    name = show(path.name)
    try:
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next((known for mark, known in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
        with path.open(encoding=encoding) as text:
            while line := text.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE and not line.endswith("\n"):
                    raise JobError(f"{name} has a line of more than {MAX_LINE} characters")
                if "\0" in line:
                    raise JobError(f"{name} has a NUL character: remove it, or give --encoding utf-16-le if it is that")
                yield line.lstrip("\ufeff").removesuffix("\x1a")  # files that were joined have a mark each
    except UnicodeError:
        fix = "save it as UTF-8, or give its --encoding, such as cp1252"
        raise JobError(f"{name} is not {encoding} text: {fix}") from None
    except LookupError:
        raise JobError(f"--encoding {show(encoding)} is unknown") from None
    except OSError as error:
        raise JobError(f"cannot read {name}: {error.strerror}") from None
