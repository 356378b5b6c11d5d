"""A manifest's lines."""

import codecs
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from mirada.batch.records import JobError
from mirada.core.checks import show
from mirada.media.fetch.stamp import Stamp

MAX_LINE = 1 << 28  # This is in characters. A request may hold a video in base64.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class Manifest:
    """A copy that no other program can reach, since a job reads it bit by bit for hours."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._name = show(path.name)
        self.stamp = Stamp.of(path)
        try:
            with path.open("rb") as original:
                self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
                weakref.finalize(self, self._copy.close)
                shutil.copyfileobj(original, self._copy)
                self._copy.flush()
        except OSError as error:
            where = f"into a copy in {show(tempfile.gettempdir())} (TMPDIR)"
            raise JobError(f"cannot read {self._name} {where}: {error.strerror}") from None
        if not self.stamp.holds():
            raise JobError(f"{self._name} is being written; start the job once it is complete")
        # A byte-order mark says the encoding, or else the user does. None is guessed.
        start = os.pread(self._copy.fileno(), 4, 0)
        self._encoding = next((known for mark, known in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")

    def lines(self) -> Iterator[str]:
        """Reads from the start. An earlier reading cannot go on after this one has begun."""
        name = self._name
        os.lseek(self._copy.fileno(), 0, os.SEEK_SET)
        try:
            with open(self._copy.fileno(), encoding=self._encoding, closefd=False) as text:
                while line := text.readline(MAX_LINE + 1):
                    if len(line) > MAX_LINE and not line.endswith("\n"):
                        raise JobError(f"{name} has a line of more than {MAX_LINE} characters")
                    if "\0" in line:
                        raise JobError(
                            f"{name} has a NUL character: remove it, or give --encoding utf-16-le if it is that"
                        )
                    # Files that were joined have a byte-order mark each.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
        except UnicodeError:
            fix = "save it as UTF-8, or give its --encoding, such as cp1252"
            raise JobError(f"{name} is not {self._encoding} text: {fix}") from None
        except LookupError:
            raise JobError(f"--encoding {show(self._encoding)} is unknown") from None
        except OSError as error:
            raise JobError(f"cannot read {name}: {error.strerror}") from None
