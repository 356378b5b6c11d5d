"""Tells whether a file that is too large to hash is still the same."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mirada.core.checks import show
from mirada.core.errors import RequestError

SETTLED_SECONDS = 2.0


@dataclass(frozen=True)
class Stamp:
    """What the file system says of a file. Its `repr` is part of the disk cache's keys, so the names must stay."""

    path: Path
    size: int
    inode: int
    times: tuple[int, int]
    settled: bool = field(compare=False, repr=False)
    """A file that was only just written may change again without its times showing it."""

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            status = path.stat()
        except OSError as error:
            raise RequestError(f"cannot read {show(str(path))}: {error.strerror}") from None
        settled = time.time() - status.st_ctime >= SETTLED_SECONDS
        return cls(path, status.st_size, status.st_ino, (status.st_mtime_ns, status.st_ctime_ns), settled)

    def holds(self) -> bool:
        """Whether the file is still as it was."""
        return self.path.exists() and Stamp.of(self.path) == self
