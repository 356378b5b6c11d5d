"""Writes files so that a kill or a full disk leaves them whole."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mirada.batch.records import JobError
from mirada.core.checks import show


@contextlib.contextmanager
def stopping_job_on_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kept = "the rows so far are kept, and the same command goes on from them"
        raise JobError(f"cannot write {show(str(path))}: {error.strerror}; {kept}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The file is either as it was or whole, whenever the process ends."""
    draft = path.with_name(f".{path.name}.part")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def append(file: BinaryIO, data: bytes) -> None:
    """All of it or, on a full disk, none. A disk that copies on write may be too full even to take a part back."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        with contextlib.suppress(OSError):
            file.truncate(file.seek(0, os.SEEK_END) - written)
        raise
