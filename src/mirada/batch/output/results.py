"""The files of a job that leaves one for each input. Each is put together from its rows, once they are all there."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mirada.batch.output.file import OutputFile
from mirada.batch.output.writing import replacing, stopping_job_on_error
from mirada.batch.records import Item, JobError, Json
from mirada.core.checks import show


@dataclass
class ResultTarget:
    name: str
    """The file that it is made from, as the input names it."""
    source: str
    path: Path
    row_ids: list[str] = field(default_factory=list)
    """In order."""


TextWriter = Callable[[ResultTarget, Iterator[Json]], Iterator[str]]
"""Makes a file's text from its rows."""


def find_targets(items: Iterable[Item], folder: Path, suffix: str) -> dict[str, ResultTarget]:
    """By name. `a.pdf` gives `a.md`, but beside `a.png` or `A.pdf` it gives `a.pdf.md`. No two get the same file."""
    targets: dict[str, ResultTarget] = {}
    for item in items:
        name = item.files[0]
        if name not in targets:
            targets[name] = ResultTarget(name, item.sources[0], folder)
        targets[name].row_ids.append(item.id)
    stems = {name: os.path.splitext(name)[0] for name in targets}  # noqa: PTH122 (a Path may raise for a strange name)
    uses = Counter(name.casefold() for name in [*targets, *stems.values()])
    copies: Counter[str] = Counter()
    for name, target in targets.items():
        stem = stems[name] if uses[stems[name].casefold()] == 1 else name
        copies[stem.casefold()] += 1
        while (count := copies[stem.casefold()]) > 1:  # The names differ only in case, which some disks ignore.
            stem = f"{stem}.{count}"
            copies[stem.casefold()] += 1
        target.path = folder / (stem + suffix)
    return targets


class ResultFiles:
    """The job file keeps a hash of what was written, so that only a file of this job's, unedited, is replaced."""

    def __init__(self, output: OutputFile, writer: TextWriter, selection: str | None, overwrite: bool) -> None:
        self._output = output
        self._writer = writer
        self._selection = selection
        self._overwrite = overwrite
        self._rows = _RowIndex(output.path)

    def check(self, target: ResultTarget) -> None:
        """Refuses, before any work is done, to take the place of a file that this job has never written."""
        if not os.path.lexists(target.path):
            return
        if not target.path.is_file() or (os.path.exists(target.source) and target.path.samefile(target.source)):  # noqa: PTH110
            raise JobError(f"{show(str(target.path))} is a folder or the input; choose another --output")
        if not (self._overwrite or self._output.adopted(self._key(target))):
            raise JobError(f"{show(str(target.path))} exists; choose another --output, or --overwrite replaces it")

    def rows(self, target: ResultTarget) -> Iterator[Json]:
        return map(self._rows.read, target.row_ids)

    def write(self, target: ResultTarget) -> bool:
        """False if there is something new to write, and the file was left alone since somebody has changed it."""
        key = self._key(target)
        written = self._output.adopted(key).split()
        digest = hashlib.sha256()
        for piece in self._pieces(target):
            digest.update(piece)
        new = digest.hexdigest()
        with stopping_job_on_error(target.path):
            present = _digest_of(target.path)
            if present == new and new in written:
                return True
            if present and present not in written and not self._overwrite:
                return written[:1] == [new]
            # Both hashes are kept before the file is replaced, so it is known for this job's whenever the process ends.
            self._output.adopt(key, f"{new} {present}")
            self._output.sync()
            target.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target.path) as file:
                file.writelines(self._pieces(target))
        return True

    def _pieces(self, target: ResultTarget) -> Iterator[bytes]:
        pieces = self._writer(target, self.rows(target))
        return (piece.encode(errors="replace") for piece in pieces)

    def _key(self, target: ResultTarget) -> str:
        """Another input, or another part of this one, must not pass for a new version of the file."""
        folder = self._output.path.parent
        paths = [os.path.relpath(os.path.realpath(path), folder) for path in (target.path, target.source)]
        return json.dumps([*paths, self._selection])


def _digest_of(path: Path) -> str:
    """It is empty if there is no such file."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _RowIndex:
    """Finds rows by their ids in a file that grows. It keeps only where each begins."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._starts: dict[str, int] = {}
        self._scanned = 0

    def read(self, name: str) -> Json:
        row = self._find(name)
        if row is None:  # The file may have been rewritten.
            self._starts.clear()
            self._scanned = 0
            row = self._find(name)
        if row is None:
            raise JobError(f"another program has changed {show(str(self._path))}; the same command goes on")
        return row

    def _find(self, name: str) -> Json | None:
        try:
            with self._path.open("rb") as file:
                file.seek(self._scanned)
                for line in () if name in self._starts else file:
                    if line.strip():
                        self._starts[json.loads(line)["id"]] = self._scanned
                    self._scanned += len(line)
                file.seek(self._starts[name])
                row: Json = json.loads(file.readline())
            return row if row["id"] == name else None
        except (OSError, ValueError, LookupError, TypeError):
            return None
