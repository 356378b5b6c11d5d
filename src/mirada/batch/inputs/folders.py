"""Items from a folder, a glob or a list of files."""

# A Path interns every name, and its questions about a strange name raise.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH118, PTH207

import glob
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mirada.batch.records import Input, Item, JobError, as_id
from mirada.core.checks import show

_IMAGES = (
    "apng avif avifs bmp gif heic heics heif heifs hif ico j2k jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
)
_VIDEOS = "3g2 3gp asf avi dv flv ivf m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
_RECORDINGS = "aac aif aiff amr caf flac m4a m4b mka mp3 mpga oga ogg opus wav weba wma"


class FileKinds(NamedTuple):
    """What a job takes from a folder."""

    name: str
    described: str
    endings: str

    def has(self, file: str) -> bool:
        _, dot, ending = file.lower().rpartition(".")
        return bool(dot) and ending in self.endings.split()


MEDIA = FileKinds("media", "pictures, videos, recordings or PDFs", f"{_IMAGES} {_VIDEOS} {_RECORDINGS} pdf")
DOCUMENTS = FileKinds("documents", "PDFs or pictures", f"{_IMAGES} pdf")
RECORDINGS = FileKinds("recordings or videos", "recordings or videos", f"{_VIDEOS} {_RECORDINGS}")


def is_media(name: str) -> bool:
    """It goes by the name, so that a broken picture gets a row and a stray note does not."""
    return MEDIA.has(name)


def read_files(names: Sequence[str], prompt: str | None, wanted: FileKinds = MEDIA) -> Input:
    """The names are listed once: what appears later belongs to the next run."""
    left_out: Counter[str] = Counter()

    def media(paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if wanted.has(path) or path.endswith(os.sep):
                yield path
            elif not os.path.isdir(path):
                left_out[Path(path).suffix.lower() or "no ending"] += 1

    roots = []
    found = set[str]()
    named = []
    for name in names:
        path = Path(os.path.expanduser(name))
        if os.path.isdir(path):
            root = path
            paths = media(_files_in(path))
        elif os.path.exists(path):
            root = path.parent
            paths = iter([str(path)])
            named.append(path)
        elif glob.has_magic(name):
            root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
            paths = media(_matches(path, {}))
        else:
            raise JobError(f"there is no file or folder {show(name)}")
        roots.append(os.path.abspath(root))  # Links stay as they are named.
        found.update(map(os.path.abspath, paths))
    kinds = ", ".join(f"{count} {ending}" for ending, count in left_out.most_common(5))
    notes = (f"Left out {left_out.total()} files that are not named as {wanted.name}: {kinds}.",) if left_out else ()
    if not found:
        raise JobError(" ".join([f"{show(' '.join(names))} has no {wanted.described}.", *notes]))
    common = os.path.commonpath(roots)
    listed = sorted(os.path.relpath(path, common) for path in found)

    def items() -> Iterator[Item]:
        for name in listed:
            yield Item(as_id(name), (as_id(name),), (os.path.join(common, name),), prompt)

    return Input(
        Path(common), items, notes=notes, named=frozenset(as_id(os.path.relpath(one, common)) for one in named)
    )


def _matches(pattern: Path, seen: dict[tuple[str, ...], set[str]]) -> Iterator[str]:
    """Like glob, which leaves hidden files out too, but whose `**` would go round every loop of links.

    `seen` has the folders that were searched for each rest of the pattern.
    """
    if "**" not in pattern.parts:
        yield from glob.iglob(str(pattern))
        return
    at = pattern.parts.index("**")
    above = Path(*pattern.parts[:at])
    below = pattern.parts[at + 1 :] or ("*",)
    for top in filter(os.path.isdir, glob.iglob(str(above))):
        for folder, files in _walk(top, seen.setdefault(below, set())):
            yield from [folder + os.sep] if files is None else _matches(Path(glob.escape(folder), *below), seen)


def _files_in(top: Path) -> Iterator[str]:
    """A folder that cannot be read is given too, so that it fails a row."""
    for folder, files in _walk(str(top), set()):
        yield from (folder + os.sep + name for name in ([""] if files is None else files))


def _walk(top: str, seen: set[str]) -> Iterator[tuple[str, list[str] | None]]:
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
