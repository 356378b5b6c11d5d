"""The output, which is also the record of what is done, and the job file beside it, which says how."""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from mirada.batch.records import VERSION, JobError, Json, Row
from mirada.batch.tables import Csv, Done, JsonLines, Table, as_done, json_line
from mirada.core.checks import show

SYNC_SECONDS = 1.0

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_output(path: Path, is_requests: bool) -> Iterator["Output"]:
    """Holds a lock until it is left, or until the process ends in any way."""
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise JobError(f"--output must end in .jsonl or .csv, and {show(str(path))} does not")
    table = Csv() if path.suffix.lower() == ".csv" else JsonLines(is_requests)
    path = Path(os.path.realpath(path))
    job = path.with_name(path.name + ".job")
    with contextlib.ExitStack() as stack:
        with stopping(path):
            if path.exists() and not (path.is_file() and (job.exists() or not path.stat().st_size)):
                raise JobError(f"{show(str(path))} exists, and has no job file beside it; choose another --output")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(job.open("a+b", buffering=0))
            _lock(file, show(str(path)))
            output = Output(path, table, file, stack)
        yield output


def _lock(job: BinaryIO, name: str) -> None:
    try:
        fcntl.flock(job, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JobError(f"another job is writing {name}") from None
    except OSError as error:  # Lustre, and NFS without its lock daemon
        logger.warning("Warning: %s cannot be locked (%s); do not start this job twice at once.", name, error.strerror)


@contextlib.contextmanager
def stopping(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kept = "the rows so far are kept, and the same command goes on from them"
        raise JobError(f"cannot write {show(str(path))}: {error.strerror}; {kept}") from None


class Output:
    def __init__(self, path: Path, table: Table, job: BinaryIO, closing: contextlib.ExitStack) -> None:
        self.path, self._table, self._job, self._closing = path, table, job, closing
        self._name, self._synced = show(str(path)), 0.0
        self.settings: Json = {}
        """Those of the last run."""
        self.done: dict[str, Done] = {}
        self._size = self._job_size = 0
        self._failure: OSError | None = None
        if path.exists() and path.stat().st_size:
            self._read_job()
            for record, name, done in self._records():
                self._size += len(record)
                if done:
                    self.done[name] = done
            if not self._size:
                self._check_start()

    def begin(self, settings: Json, drop: Collection[str]) -> None:
        """Nothing is changed before this. `drop` are the rows that will be made again."""
        with stopping(self.path):
            if drop:
                self._rewrite_without(drop)
            if settings != self.settings:
                self._job.truncate(self._job_size)
                _append(self._job, json_line({"version": VERSION, "settings": settings}))
                os.fsync(self._job.fileno())
            self._file = self._closing.enter_context(self.path.open("ab", buffering=0))
            self._file.truncate(self._size)
            if not self._size:
                _append(self._file, self._table.header())

    def write(self, row: Row) -> None:
        """After one failure nothing more is written: a part of that row may be left, and must stay the last."""
        with stopping(self.path):
            if self._failure:
                raise self._failure
            try:
                _append(self._file, self._table.encode(row))
            except OSError as error:
                self._failure = error
                raise
        if time.monotonic() > self._synced + SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with stopping(self.path):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _read_job(self) -> None:
        self._job.seek(0)
        whole = b"".join(self._job.read().rpartition(b"\n")[:2])
        try:
            last = json.loads(whole.splitlines()[-1])
            version, self.settings, self._job_size = last["version"], dict(last.get("settings", {})), len(whole)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise JobError(f"the job file of {self._name} is damaged; choose another --output") from None
        if version != VERSION:
            raise JobError(f"the job of {self._name} has version {show(version)}; this release reads up to {VERSION}")

    def _check_start(self) -> None:
        """With no whole record it will be emptied, so it must be one that a kill or a power cut left so."""
        expected = self._table.header() or b'{"version": '
        with self.path.open("rb") as file:
            if not expected.startswith(file.read(len(expected)).rstrip(b"\0")):
                raise JobError(f"cannot resume {self._name}: line 1 is not as it was written")

    def _records(self) -> Iterator[tuple[bytes, str, Done | None]]:
        line = 1
        with self.path.open("rb") as file:
            try:
                for record, fields in self._table.read(file):
                    name, done = ("", None) if fields is None else as_done(fields)
                    yield record, name, done
                    line += record.count(b"\n")
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise JobError(f"cannot resume {self._name}: line {line} is not as it was written: {cause}") from None

    def _rewrite_without(self, drop: Collection[str]) -> None:
        with replacing(self.path) as file:
            file.writelines(record for record, name, done in self._records() if not (done and name in drop))
            self._size = file.tell()
        self.done = {name: done for name, done in self.done.items() if name not in drop}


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


def _append(file: BinaryIO, data: bytes) -> None:
    """All of it or, on a full disk, none. A disk that copies on write may be too full even to take a part back."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        with contextlib.suppress(OSError):
            file.truncate(file.seek(0, os.SEEK_END) - written)
        raise
