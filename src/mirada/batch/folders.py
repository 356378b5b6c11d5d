"""Items from a folder, a glob or a list of files."""

import glob
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mirada.batch.records import Input, Item, JobError, as_id
from mirada.core.checks import show

_IMAGES = "apng avif bmp gif heic heif ico j2k jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
_VIDEOS = "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv"
_RECORDINGS = "aac aif aiff amr caf flac m4a m4b mka mp3 mpga oga ogg opus wav weba wma"
_ENDINGS = tuple(f".{ending}" for ending in f"{_IMAGES} {_VIDEOS} {_RECORDINGS} pdf".split())


def is_media(name: str) -> bool:
    """By its name, so that a broken picture gets a row and a stray note does not."""
    return name.lower().endswith(_ENDINGS)


def read_files(names: Sequence[str], prompt: str | None) -> Input:
    """The names are listed once: what appears later belongs to the next run."""
    left_out: Counter[str] = Counter()

    def media(paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            if is_media(path) or path.endswith(os.sep):
                yield path
            elif not os.path.isdir(path):  # noqa: PTH112 (a Path would intern every name)
                left_out[Path(path).suffix.lower() or "no ending"] += 1

    roots, found = [], set[str]()
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            root, paths = path, media(_walk(path))
        elif path.exists():
            root, paths = path.parent, iter([str(path)])
        elif glob.has_magic(name):
            root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
            paths = media(glob.iglob(str(path), recursive=True))  # noqa: PTH207 (it leaves hidden files out)
        else:
            raise JobError(f"there is no file or folder {show(name)}")
        roots.append(os.path.abspath(root))  # noqa: PTH100 (links stay as they are named)
        found.update(map(os.path.abspath, paths))
    kinds = ", ".join(f"{count} {ending}" for ending, count in left_out.most_common(5))
    notes = (f"Left out {left_out.total()} files that are not named as media: {kinds}.",) if left_out else ()
    if not found:
        raise JobError(" ".join([f"{show(' '.join(names))} has no pictures, videos, recordings or PDFs.", *notes]))
    common = os.path.commonpath(roots)
    listed = sorted(os.path.relpath(path, common) for path in found)

    def items() -> Iterator[Item]:
        for name in listed:
            yield Item(as_id(name), (as_id(name),), (os.path.join(common, name),), prompt)  # noqa: PTH118

    return Input(Path(common), items, notes=notes)


def _walk(folder: Path) -> Iterator[str]:
    """Links are followed, to each folder once. A folder that cannot be read is given too, so that it fails a row."""
    seen, unread = {os.path.realpath(folder)}, list[OSError]()
    for parent, folders, files in os.walk(folder, onerror=unread.append, followlinks=True):
        inside, folders[:] = sorted(name for name in folders if not name.startswith(".")), []
        for name in inside:
            if (real := os.path.realpath(Path(parent, name))) not in seen:
                seen.add(real)
                folders.append(name)
        yield from (parent + os.sep + name for name in files if not name.startswith("."))
    yield from (f"{error.filename}{os.sep}" for error in unread)
