"""Items from a folder, a glob or a list of files."""

# A Path interns every name, and its questions about a strange name raise.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH118, PTH207

import glob
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mirada.batch.records import Input, Item, JobError, as_id
from mirada.core.checks import show
from mirada.media.fetch.folders import DOCUMENTS, FileKinds, files_in, walk_folders

_VIDEOS = "3g2 3gp asf avi dv flv ivf m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
_RECORDINGS = "aac aif aiff amr caf flac m4a m4b mka mp3 mpga oga ogg opus wav weba wma"

MEDIA = FileKinds("media", "pictures, videos, recordings or PDFs", f"{DOCUMENTS.endings} {_VIDEOS} {_RECORDINGS}")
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
            paths = media(files_in(path))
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
        for folder, files in walk_folders(top, seen.setdefault(below, set())):
            yield from [folder + os.sep] if files is None else _matches(Path(glob.escape(folder), *below), seen)
