"""stdout and stderr that are closed, full, or without a reader."""

import io
import os
import select
import sys
from typing import Any, TextIO

from mirada.core.errors import MiradaError


class OutputLost(MiradaError):
    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write to stdout: {cause.strerror}")
        self.reader_left = isinstance(cause, BrokenPipeError)


def guard_streams() -> None:
    """From here on, a failure of stdout raises OutputLost once. One of stderr loses the message, and stops no work."""
    # Closed streams are filled, or the next file to be opened would take the place of one.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout = _text(_Stream(1, "w", closefd=False), sys.stdout, "replace")
    sys.stderr = _text(_Stream(2, "w", closefd=False), sys.stderr, "backslashreplace")


class _Stream(io.FileIO):
    _lost = False

    def write(self, data: Any, /) -> int:
        if not self._lost:
            try:
                while (written := super().write(data)) is None:  # The parent has made its pipe non-blocking.
                    select.select([], [self], [])
                return written
            except OSError as error:
                if self.fileno() == 1:
                    self._lost = True
                    raise OutputLost(error) from None
        return len(data)


def _text(stream: _Stream, before: TextIO | None, errors: str) -> TextIO:
    encoding = before.encoding if before else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(stream), encoding, errors, line_buffering=True)
