"""The output, which is also the record of what is done. Another program may change it at any time."""

import contextlib
import logging
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from mirada.batch.output.job_file import JobFile, job_path
from mirada.batch.output.tables import Csv, JsonLines, StoredRow, Table, as_stored_row
from mirada.batch.output.writing import append, replacing, stopping_job_on_error
from mirada.batch.records import JobError, Json, Row
from mirada.core.checks import show

SYNC_SECONDS = 1.0
QUIET_SECONDS = 0.5  # After so long without a change, another program is taken to have finished saving.
MOST_WAITS = 60

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def open_output(path: Path, is_requests: bool) -> Iterator["OutputFile"]:
    """Holds a lock until it is left, or until the process ends in any way."""
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise JobError(f"--output must end in .jsonl or .csv, and {show(str(path))} does not")
    table = Csv() if path.suffix.lower() == ".csv" else JsonLines(is_requests)
    path = Path(os.path.realpath(path))
    with contextlib.ExitStack() as stack:
        with stopping_job_on_error(path):
            if path.exists() and not (path.is_file() and (job_path(path).exists() or not path.stat().st_size)):
                raise JobError(f"{show(str(path))} exists, and has no job file beside it; choose another --output")
            path.parent.mkdir(parents=True, exist_ok=True)
            job = stack.enter_context(contextlib.closing(JobFile(path)))
            output = stack.enter_context(contextlib.closing(OutputFile(path, table, job)))
        yield output


class OutputFile:
    def __init__(self, path: Path, table: Table, job: JobFile) -> None:
        self.path = path
        self._table = table
        self._job = job
        self._name = show(str(path))
        self._file: BinaryIO | None = None
        self._closing = contextlib.ExitStack()
        self._failure: OSError | None = None
        self._synced = 0.0
        self._dropped: Collection[str] = ()
        self._state = _state_of(path)
        """The file's inode and size, as this job last saw or left them."""
        if self._state[1]:
            job.read()
        self.settings = job.settings
        """The settings of the last run, until this one begins."""
        self.done: dict[str, StoredRow] = {}
        self._read()

    def close(self) -> None:
        self._closing.close()

    def adopt(self, name: str, fingerprint: str) -> None:
        """Gives a row that has no fingerprint one. The job file keeps it, so that the row stays as it is."""
        self._job.adopt(name, fingerprint)

    def adopted(self, name: str) -> str:
        """The fingerprint that the job file keeps under this name, if any."""
        return self._job.fingerprints.get(name, "")

    def begin(self, settings: Json, drop: Collection[str]) -> None:
        """Nothing is changed before this. `drop` are the rows that will be made again."""
        self.settings = settings
        self._dropped = set(drop)
        for name in drop:
            del self.done[name]
        self.reopen()

    def write(self, row: Row) -> None:
        """After one failure nothing more is written: a part of that row may be left, and must stay the last."""
        with stopping_job_on_error(self.path):
            if self._failure:
                raise self._failure
            if _state_of(self.path) != self._state:
                self.reopen()
            if row.id in self.done:  # The other program has brought it back.
                return
            self._append(self._table.encode(row))
        self.done[row.id] = as_stored_row(vars(row))[1]
        if row.fingerprint and "fingerprint" not in self._table.columns:
            self.adopt(row.id, row.fingerprint)
        if time.monotonic() > self._synced + SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        assert self._file
        with stopping_job_on_error(self.path):
            os.fsync(self._file.fileno())
            self._job.save(self.settings)
        self._synced = time.monotonic()

    def reopen(self) -> None:
        """Goes on from the file that has the output's name now, so that `done` is what the user will find there."""
        with stopping_job_on_error(self.path):
            expected = self.done
            size = self._read_at_rest()
            self._job.follow()
            # An editor that opened the file before a row was dropped saves that row again.
            stale = {
                name for name in self._dropped if name in self.done and not self.done[name].matches(expected.get(name))
            }
            if stale:
                size = self._rewrite_without(stale)
            self._job.save(self.settings)
            self.close()
            self._file = self._closing.enter_context(self.path.open("ab", buffering=0))
            self._file.truncate(size)
            self._state = os.fstat(self._file.fileno()).st_ino, size
            if not size:
                self._append(self._table.header())

    def _append(self, data: bytes) -> None:
        assert self._file
        try:
            append(self._file, data)
        except OSError as error:
            self._failure = error
            raise
        inode, size = self._state
        self._state = inode, size + len(data)

    def _read_at_rest(self) -> int:
        """Like `_read`, but once nobody is in the middle of saving the file."""
        if _state_of(self.path) != self._state:
            logger.warning("Warning: another program has changed %s. Rows that it lacks are asked again.", self._name)
        for _ in range(MOST_WAITS):
            if _state_of(self.path) == self._state:
                size = self._read()
                if _state_of(self.path) == self._state:
                    return size
            self._state = _state_of(self.path)
            time.sleep(QUIET_SECONDS)
        raise JobError(f"another program keeps writing {self._name}; once it has stopped, the same command goes on")

    def _read(self) -> int:
        """Sets `done`, and gives the size of the whole records."""
        self.done = {}
        if not self._state[1]:
            return 0
        size = 0
        for record, name, done in self._records():
            size += len(record)
            if done:
                self.done[name] = done._replace(fingerprint=done.fingerprint or self._job.fingerprints.get(name, ""))
        if not size:
            self._check_start()
        return size

    def _check_start(self) -> None:
        """With no whole record it will be emptied, so it must be one that a kill or a power cut left so."""
        expected = self._table.header() or b'{"version": '
        with self.path.open("rb") as file:
            if not expected.startswith(file.read(len(expected)).rstrip(b"\0")):
                raise JobError(f"cannot resume {self._name}: line 1 is not as it was written")

    def _records(self) -> Iterator[tuple[bytes, str, StoredRow | None]]:
        line = 1
        with self.path.open("rb") as file:
            try:
                for record, fields in self._table.read(file):
                    name, done = ("", None) if fields is None else as_stored_row(fields)
                    yield record, name, done
                    line += record.count(b"\n")
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise JobError(f"cannot resume {self._name}: line {line} is not as it was written: {cause}") from None

    def _rewrite_without(self, drop: Collection[str]) -> int:
        """Gives the new size."""
        with replacing(self.path) as file:
            file.writelines(record for record, name, done in self._records() if not (done and name in drop))
            size = file.tell()
        self.done = {name: done for name, done in self.done.items() if name not in drop}
        return size


def _state_of(path: Path) -> tuple[int, int]:
    """The inode and size. An edit that changes neither disturbs no appending, and shows at the next reading."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return 0, 0
    return status.st_ino, status.st_size
