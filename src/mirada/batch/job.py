"""Runs a job: finds what is left to do, asks for it, and writes the rows. It does not know who answers."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol

from mirada.batch.flow import for_each
from mirada.batch.output.captions import Captions
from mirada.batch.output.file import OutputFile
from mirada.batch.output.fingerprints import Fingerprints, sources_of
from mirada.batch.output.resume import ResumePlan
from mirada.batch.output.tables import StoredRow
from mirada.batch.records import KEPT, Input, Item, JobError, Json, Row, Task
from mirada.batch.schema import Schema
from mirada.core.answer_length import CUT_REASONS, find_cut, with_length
from mirada.core.errors import CheckpointError, EngineStoppedError, MiradaError, RequestError

MOST_PASSES = 4  # Without a limit, a program that keeps emptying the output would keep the job going for ever.


class Answerer(Protocol):
    max_in_flight: int
    """How many items at once keep it busy."""

    async def answer(self, item: Item) -> Row:
        """Raises JobError or EngineStoppedError if the fault is not the item's."""


@dataclasses.dataclass
class RowCounts:
    """Counts the input's items, over this run and earlier ones."""

    total: int = 0
    answered: int = 0
    failed: int = 0
    kept: int = 0
    cut: int = 0
    """These are also counted among the answered or the failed."""

    @property
    def left(self) -> int:
        return self.total - self.answered - self.failed - self.kept

    def count(self, done: StoredRow) -> None:
        if done.failed:
            self.failed += 1
        elif done.finish_reason == KEPT:
            self.kept += 1
        else:
            self.answered += 1
        if done.finish_reason in CUT_REASONS:
            self.cut += 1


class Job:
    def __init__(
        self,
        job_input: Input,
        output: OutputFile,
        task: Task,
        settings: Json,
        captions: Captions | None = None,
        *,
        retry_failed: bool = False,
        force: bool = False,
    ) -> None:
        """Reads the whole input and writes nothing, so that a refusal comes before the model loads."""
        self._input = job_input
        self._output = output
        self._settings = settings
        self._captions = captions
        self._sampling = task.sampling or {}
        self._schema = None if task.schema is None else Schema(task.schema)
        self._fingerprints = Fingerprints(job_input.file_cache.limits)
        self.resume = ResumePlan(output, self._fingerprints, captions, force)
        self.resume.check_settings(settings)
        if retry_failed:
            self.resume.retry(also_cut=not job_input.is_requests and with_length(self._sampling)["max_tokens"] is None)
        self.resume.check_items(job_input.items(), bool(task.per_page))

    @property
    def counts(self) -> RowCounts:
        """Counted from the output's rows, and not from what was sent there."""
        counts = RowCounts(len(self.resume.ids))
        for name in self.resume.ids:
            if name in self._output.done and name not in self.resume.again:
                counts.count(self._output.done[name])
        return counts

    def tidy(self) -> None:
        """Records the settings, and takes out the rows that will be made again and a row that was cut short."""
        if self._captions:
            # These go first, since a caption without its row would be kept as the user's own.
            for item, text_hash in self.resume.stale_captions:
                self._captions.withdraw(item, text_hash)
        self._output.begin(self._settings, self.resume.again)
        self.resume.again.clear()

    async def run(self, answerer: Answerer, on_row: Callable[[Row], None] = lambda row: None) -> None:
        """Goes through the input again if rows have vanished from the output meanwhile."""
        self.tidy()

        async def work(item: Item) -> None:
            row = await self._row(answerer, item)
            row.id = item.id
            row.files = item.files
            row.page = item.page
            row.input_hash = item.hash
            self._output.write(row)
            on_row(row)

        for _ in range(MOST_PASSES):
            await for_each(self._left(), work, answerer.max_in_flight)
            self._output.sync()
            self._output.reopen()
            if not self.counts.left:
                return

    def _left(self) -> Iterator[Item]:
        return (item for item in self._input.items() if item.id not in self._output.done)

    async def _row(self, answerer: Answerer, item: Item) -> Row:
        row = Row()
        try:
            if item.error:
                raise RequestError(item.error)
            kept = self._captions.kept(item) if self._captions else None
            if kept:
                return kept
            # This comes before the answer, so that a file that changes meanwhile is asked about again by the next run.
            if sources_of(item):
                item = dataclasses.replace(item, fingerprint=await asyncio.to_thread(self._fingerprints.take, item))
            row = await answerer.answer(item)
            row.fingerprint = item.fingerprint
            self._flag_cut(item, row)
            if self._schema and not row.error:
                self._schema.apply(row)
            if self._captions and not row.error:
                self._captions.write(item, row.text or "")
        except Exception as error:
            row.error = item_error(error)
        return row

    def _flag_cut(self, item: Item, row: Row) -> None:
        """A part of an answer fails its row, unless the user set the limit. A whole request sets its own limits."""
        cut = find_cut(row.finish_reason, (row.usage or {}).get("completion_tokens") or None, self._sampling)
        if cut and item.request:
            row.warnings.append(f"the answer was cut, with the finish_reason {row.finish_reason}")
        elif cut:
            row.warnings.append(cut.message)
            if not cut.is_wanted:
                row.error = cut.message


def item_error(error: Exception) -> str:
    """An item's error. One that nobody foresaw is the item's too, or that item would stop every run."""
    if isinstance(error, JobError | EngineStoppedError | CheckpointError):
        raise error
    return str(error) if isinstance(error, MiradaError) else f"{type(error).__name__}: {error}"
