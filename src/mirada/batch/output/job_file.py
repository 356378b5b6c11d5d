"""The file beside the output, which says how its rows were made. Its lock keeps a second job away."""

import fcntl
import json
import logging
import os
from pathlib import Path
from typing import BinaryIO

from mirada.batch.output.tables import json_line
from mirada.batch.output.writing import append
from mirada.batch.records import VERSION, JobError, Json
from mirada.core.checks import show

logger = logging.getLogger(__name__)


def job_path(output: Path) -> Path:
    return output.with_name(output.name + ".job")


class JobFile:
    def __init__(self, output: Path) -> None:
        self._path = job_path(output)
        self._name = show(str(output))
        self._file = self._open()
        self._size = 0
        self.settings: Json = {}
        """The settings of the last run."""
        self.fingerprints: dict[str, str] = {}
        """The fingerprints, by id, of the rows that have no field for theirs."""
        self._unsaved: dict[str, str] = {}

    def close(self) -> None:
        self._file.close()

    def read(self) -> None:
        self._file.seek(0)
        whole = b"".join(self._file.read().rpartition(b"\n")[:2])
        try:
            lines = [json.loads(line) for line in whole.splitlines() if line.strip()]
            version = lines[-1]["version"]
            self.settings = dict(lines[-1].get("settings", {}))
            for line in lines:
                self.fingerprints |= {name: str(value) for name, value in line.get("fingerprints", {}).items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise JobError(f"the job file of {self._name} is damaged; choose another --output") from None
        if version != VERSION:
            raise JobError(f"the job of {self._name} has version {show(version)}; this release reads up to {VERSION}")
        self._size = len(whole)

    def adopt(self, name: str, fingerprint: str) -> None:
        self.fingerprints[name] = fingerprint
        self._unsaved[name] = fingerprint

    def save(self, settings: Json) -> None:
        """A line has only the fingerprints that are new, so that the file grows no faster than the output."""
        if self._size and settings == self.settings and not self._unsaved:
            return
        fields = {"version": VERSION, "settings": settings}
        line = json_line(fields | {"fingerprints": self._unsaved} if self._unsaved else fields)
        self._file.truncate(self._size)
        append(self._file, line)
        os.fsync(self._file.fileno())
        self._size += len(line)
        self.settings = settings
        self._unsaved = {}

    def follow(self) -> None:
        """Locks the file that has the name now, if the one that was locked has been deleted or replaced."""
        if self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
            return
        own = self.settings
        self._file.close()
        self._file = self._open()
        self._size = 0
        self._unsaved = dict(self.fingerprints)
        if self._path.stat().st_size:
            self.read()
            if self.settings != own:
                raise JobError(f"another job has taken the place of {self._name}; choose another --output")
        self.fingerprints |= self._unsaved  # Those in an older copy of the file may be out of date.

    def _open(self) -> BinaryIO:
        file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise JobError(f"another job is writing {self._name}") from None
        except OSError as error:  # Lustre, and NFS without its lock daemon
            advice = "do not start this job twice at once"
            logger.warning("Warning: %s cannot be locked (%s); %s.", self._name, error.strerror, advice)
        return file
