"""A batch job that leaves a file for each of its inputs, as `mirada convert` and `mirada transcribe` do."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mirada.batch.job import Answerer, Job
from mirada.batch.output.file import OutputFile, open_output
from mirada.batch.output.job_file import job_path
from mirada.batch.output.results import ResultFiles, ResultTarget, find_targets
from mirada.batch.records import Input, JobError, Json, Row, Task
from mirada.cli.commands.batch_run import run_job
from mirada.cli.terminal import note
from mirada.core.checks import show
from mirada.core.errors import SettingError

NAMED_PROBLEMS = 20


class Destination(NamedTuple):
    """What `--output` names."""

    path: Path
    format: str | None
    """The format that its ending stands for. It is None for a folder."""

    @classmethod
    def of(cls, output: str, format: str | None, formats_by_suffix: dict[str, str]) -> "Destination":
        path = Path(os.path.expanduser(output))  # noqa: PTH111 (it never raises)
        is_folder = output.endswith(os.sep) or os.path.isdir(path)  # noqa: PTH112
        implied = None if is_folder else formats_by_suffix.get(path.suffix.lower())
        if format and implied and format != implied:
            raise SettingError(f"--output {show(output)} is named as {implied}, and --format is {format}")
        return cls(path, implied)


class FileJob(ABC):
    command: str
    inputs: str
    items: str
    """What the files that it reads are called, and what their rows stand for."""
    task: Task
    suffix: str
    settings: Json
    """All that changes a row. A job does not resume with other ones."""
    selection: str | None = None
    """The part of each input that goes into its file."""

    @abstractmethod
    def answerer(self, job_input: Input) -> contextlib.AbstractAsyncContextManager[Answerer]: ...

    @abstractmethod
    def review(self, target: ResultTarget, rows: Iterator[Json]) -> str | None:
        """Shows the rows' warnings. Gives a problem if nothing can be written of them."""

    @abstractmethod
    def pieces(self, target: ResultTarget, rows: Iterator[Json]) -> Iterator[str]:
        """The text of the file."""

    def problems(self) -> list[str]:
        """Further reasons for a failing exit status, once all is written."""
        return []

    async def run(self, job_input: Input, destination: Destination, overwrite: bool, force: bool) -> None:
        for text in job_input.notes:
            note(text)
        path = destination.path
        targets = find_targets(job_input.items(), path, self.suffix)
        rows_path = path / f".mirada-{self.command}.jsonl"
        if destination.format:
            if len(targets) > 1:
                many = f"{len(targets)} {self.inputs}"
                raise JobError(f"{many} need a folder for --output, and {show(str(path))} names a file")
            next(iter(targets.values())).path = path
            rows_path = path.with_name(f".{path.name}.jsonl")

        with open_output(rows_path, is_requests=False) as output:
            try:
                files = ResultFiles(output, self.pieces, self.selection, overwrite)
                for target in targets.values():
                    files.check(target)
                job = self._resumed(job_input, output, overwrite, force)
                writing = _Writing(self, files, targets, set(output.done) - job.resume.again)
                await run_job(job, lambda: self.answerer(job_input), writing.on_row, self.items)
                problems = writing.finish()
            except BaseException:
                if not output.done and not (output.path.exists() and output.path.stat().st_size):
                    _remove_rows(output.path)
                raise
            if destination.format and not problems:
                _remove_rows(output.path)
        note(f"Wrote {writing.written} of {len(targets)} {self.inputs} to {show(str(path))}.")
        if problems:
            raise JobError("; ".join(problems))

    def _resumed(self, job_input: Input, output: OutputFile, overwrite: bool, force: bool) -> Job:
        """Rows that were made with other settings are kept with `force`, and else made anew with `overwrite`."""
        differs = output.settings != self.settings and not all(row.failed for row in output.done.values())
        renews = differs and overwrite and not force
        try:
            # A failed item is always tried again, since its row does not tell whether the file has changed.
            job = Job(job_input, output, self.task, self.settings, retry_failed=True, force=force or renews)
        except JobError as error:
            if differs and not (force or overwrite):
                raise JobError(f"{error}, or --overwrite makes them anew") from None
            raise
        if renews:
            job.resume.again.update(output.done)
        elif differs and (kept := job.counts.answered):
            note(f"Warning: {kept} {self.items} stay as the earlier model and settings made them.")
        return job


def _remove_rows(path: Path) -> None:
    path.unlink(missing_ok=True)
    job_path(path).unlink(missing_ok=True)


class _Writing:
    """Writes each file as soon as its last row is done."""

    def __init__(self, job: FileJob, files: ResultFiles, targets: dict[str, ResultTarget], done: set[str]) -> None:
        self._job = job
        self._files = files
        self._waiting = {name: (target, set(target.row_ids) - done) for name, target in targets.items()}
        self._problems: list[str] = []
        self.written = 0

    def on_row(self, row: Row) -> None:
        name = row.files[0]
        if name in self._waiting:
            _, missing = self._waiting[name]
            missing.discard(row.id)
            if not missing:
                self._write(name)

    def finish(self) -> list[str]:
        """Writes those whose rows an earlier run made, and gives the reasons for a failing exit status."""
        for name in list(self._waiting):
            self._write(name)
        unnamed = len(self._problems) - NAMED_PROBLEMS
        more = [f"and {unnamed} more files"] if unnamed > 0 else []
        return self._job.problems() + self._problems[:NAMED_PROBLEMS] + more

    def _write(self, name: str) -> None:
        target, _ = self._waiting.pop(name)
        if problem := self._job.review(target, self._files.rows(target)):
            self._problems.append(problem)
        elif self._files.write(target):
            self.written += 1
        else:
            problem = f"{show(str(target.path))} was edited, and is kept"
            note(f"Warning: {problem}; --overwrite replaces it with the new text")
            self._problems.append(problem)
