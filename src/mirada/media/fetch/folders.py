"""Finds the files of a kind in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_IMAGES = (
    "apng avif avifs bmp gif heic heics heif heifs hif ico j2k jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
)


class FileKinds(NamedTuple):
    """What a job takes from a folder."""

    name: str
    described: str
    endings: str

    def has(self, file: str) -> bool:
        _, dot, ending = file.lower().rpartition(".")
        return bool(dot) and ending in self.endings.split()


DOCUMENTS = FileKinds("documents", "PDFs or pictures", f"{_IMAGES} pdf")


def files_in(top: Path) -> Iterator[str]:
    """A folder that cannot be read is given too, so that it fails and is named."""
    for folder, files in walk_folders(str(top), set()):
        yield from (folder + os.sep + name for name in ([""] if files is None else files))


def walk_folders(top: str, seen: set[str]) -> Iterator[tuple[str, list[str] | None]]:
    """Yields each folder once, with its files, or with None if it cannot be read. Nothing hidden is given.

    Links are followed last, so that a new one does not rename the files that it leads to.
    """
    starts = [top]
    unread = list[OSError]()
    for start in starts:
        for folder, inside, files in os.walk(start, onerror=unread.append):
            real = os.path.realpath(folder)
            if real in seen:
                inside.clear()
                continue
            seen.add(real)
            inside[:] = sorted(name for name in inside if not name.startswith("."))
            starts += filter(os.path.islink, (folder + os.sep + name for name in inside))
            yield folder, [name for name in files if not name.startswith(".")]
    yield from ((error.filename, None) for error in unread)
