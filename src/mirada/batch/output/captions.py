"""A text file beside each input."""

import contextlib
import errno
import os
from collections import Counter
from pathlib import Path

from mirada.batch.inputs.folders import is_media
from mirada.batch.output.tables import hash_text
from mirada.batch.output.writing import replacing, stopping_job_on_error
from mirada.batch.records import KEPT, Input, Item, Row
from mirada.core.checks import show
from mirada.core.errors import RequestError

MAX_KEPT_BYTES = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Captions:
    def __init__(self, job_input: Input, overwrite: bool) -> None:
        self._input = job_input
        self.overwrite = overwrite
        self._names: dict[Path, Counter[str]] = {}
        self._owners: dict[str, str] = {}

    def exists(self, item: Item) -> bool:
        try:
            return any(map(os.path.lexists, self._places(item)))
        except RequestError:
            return False

    def kept(self, item: Item) -> Row | None:
        """The row for a caption that is there and stays, so that the model is not asked."""
        path = self._places(item)[0]
        if self.overwrite or not os.path.lexists(path):
            return None
        warning = f"{show(path.name)} exists, and was left as it is"
        return Row(text=_text_of(path), finish_reason=KEPT, warnings=[warning])

    def withdraw(self, item: Item, text_hash: int) -> None:
        """Deletes the caption of an answer that no longer holds, unless somebody has edited it."""
        with contextlib.suppress(RequestError):
            for path in self._places(item):
                with stopping_job_on_error(path):
                    text = _text_of(path)
                    if text is not None and hash_text(text) == text_hash:
                        path.unlink()

    def write(self, item: Item, text: str) -> None:
        path = self._places(item)[0]
        if os.path.lexists(path) and not self.overwrite:
            raise RequestError(f"{show(path.name)} appeared while the model answered, and was left as it is")
        with stopping_job_on_error(path):
            try:
                with replacing(path) as file:
                    file.write(text.strip().encode(errors="replace") + b"\n")
            except OSError as error:
                if error.errno in _FULL:
                    raise
                raise RequestError(f"cannot write {show(str(path))}: {error.strerror}") from None

    def _places(self, item: Item) -> list[Path]:
        """Where its caption goes, and then where it went before a file of the same stem appeared."""
        if len(item.sources) != 1 or not os.path.isfile(item.sources[0]):  # noqa: PTH113 (it never raises)
            raise RequestError(f"a caption goes beside one file on this machine, and {show(item.files)} is not that")
        file = Path(item.sources[0])
        file = file.parent.resolve() / file.name
        long = file.with_name(f"{file.name}.txt" if item.page is None else f"{file.name}.{item.page}.txt")
        owner = self._owners.setdefault(str(long), item.id)
        if owner != item.id:
            raise RequestError(f"{show(owner)} is about the same file, which has one caption")
        if self._input.is_read_from(long):
            raise RequestError(f"its caption would replace the manifest {show(long.name)}")
        if item.page is not None:
            return [long]
        # The file itself is among those that were counted only if it is named as media.
        alone = self._taken(file.parent)[file.stem.casefold()] == (1 if is_media(file.name) else 0)
        short = file.with_suffix(".txt")
        if self._input.is_read_from(short):
            return [long]
        return [short] if alone else [long, short]

    def _taken(self, folder: Path) -> Counter[str]:
        """The stems and names of all media there, in this job or not, and as a disk that ignores case sees them."""
        if folder not in self._names:
            try:
                names = [name.casefold() for name in os.listdir(folder) if is_media(name)]  # noqa: PTH208
            except OSError as error:
                raise RequestError(f"cannot list {show(str(folder))}: {error.strerror}") from None
            self._names[folder] = Counter(names) + Counter(name.rpartition(".")[0] for name in names)
        return self._names[folder]


def _text_of(caption: Path) -> str | None:
    if not caption.is_file() or caption.stat().st_size > MAX_KEPT_BYTES:
        return None
    return caption.read_bytes().decode("utf-8-sig", "replace").strip()
