"""Runs a job: finds what is left to do, asks for it, and writes the rows. It does not know who answers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Protocol

from mirada.batch.captions import Captions
from mirada.batch.flow import for_each
from mirada.batch.output import Output
from mirada.batch.records import KEPT, Input, Item, JobError, Json, Row, Task
from mirada.batch.schema import Schema
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, EngineStoppedError, MiradaError, RequestError


class Answerer(Protocol):
    width: int
    """How many items at once keep it busy."""

    async def answer(self, item: Item) -> Row:
        """Raises JobError or EngineStoppedError if the fault is not the item's."""


@dataclasses.dataclass
class Tally:
    """Of the input's items, in this run and earlier ones."""

    total: int = 0
    answered: int = 0
    failed: int = 0
    kept: int = 0

    @property
    def left(self) -> int:
        return self.total - self.answered - self.failed - self.kept

    def count(self, failed: bool, finish_reason: str | None) -> None:
        self.failed += failed
        self.kept += not failed and finish_reason == KEPT
        self.answered += not failed and finish_reason != KEPT


class Job:
    def __init__(
        self,
        given: Input,
        output: Output,
        task: Task,
        settings: Json,
        captions: Captions | None = None,
        *,
        retry_failed: bool = False,
        force: bool = False,
    ) -> None:
        """Reads the whole input and writes nothing, so that a refusal comes before the model loads."""
        self._input, self._output, self._settings = given, output, settings
        self._captions, self._force, self.tally = captions, force, Tally()
        self._schema = None if task.schema is None else Schema(task.schema)
        names = [name for name in settings | output.settings if settings.get(name) != output.settings.get(name)]
        if names and all(done.failed for done in output.done.values()):
            retry_failed = True  # there is no answer that the new ones could be mixed up with
        elif names:
            was, now = (show(source.get(names[0])) for source in (output.settings, settings))
            self._changed(f"was made with the {names[0]} {was}, not {now}", "keeps its rows and goes on")
        self._again = {name for name, done in output.done.items() if done.failed and retry_failed}
        for item in given.items():
            self.tally.total += 1
            if (done := output.done.get(item.id)) and item.id not in self._again:
                if self._is_stale(item):
                    self._again.add(item.id)
                else:
                    self.tally.count(done.failed, done.finish_reason)
        if not self.tally.total:
            raise JobError("the manifest has no rows")

    def tidy(self) -> None:
        """Records the settings, and takes out the rows that will be made again and a row that was cut short."""
        self._output.begin(self._settings, self._again)

    async def run(self, answerer: Answerer, on_row: Callable[[Row], None] = lambda row: None) -> None:
        self.tidy()

        async def work(item: Item) -> None:
            row = await self._row(answerer, item)
            row.id, row.files, row.page, row.input_hash = item.id, item.files, item.page, item.hash
            self._output.write(row)
            self.tally.count(bool(row.error), row.finish_reason)
            on_row(row)

        await for_each(self._left(), work, answerer.width)
        self._output.sync()

    def _left(self) -> Iterator[Item]:
        return (item for item in self._input.items() if item.id not in self._output.done)

    def _is_stale(self, item: Item) -> bool:
        done = self._output.done[item.id]
        if done.input_hash != item.hash:
            if not done.failed:
                self._changed(f"has an answer to another prompt or file for {show(item.id)}", "asks such items again")
            return True
        if self._captions is None or done.failed:
            return False
        return not self._captions.exists(item) or (self._captions.overwrite and done.finish_reason == KEPT)

    def _changed(self, what: str, effect: str) -> None:
        if not self._force:
            raise JobError(f"{show(self._output.path.name)} {what}; choose another --output, or --force {effect}")

    async def _row(self, answerer: Answerer, item: Item) -> Row:
        row = Row()
        try:
            if item.error:
                raise RequestError(item.error)
            row = (self._captions and self._captions.kept(item)) or await answerer.answer(item)
            if not row.error and row.finish_reason != KEPT:
                if self._schema:
                    self._schema.apply(row)
                if self._captions and not row.error:
                    self._captions.write(item, row.text or "")
        except Exception as error:
            row.error = blame(error)
        return row


def blame(error: Exception) -> str:
    """An item's error. One that nobody foresaw is the item's too, or that item would stop every run."""
    if isinstance(error, JobError | EngineStoppedError | CheckpointError):
        raise error
    return str(error) if isinstance(error, MiradaError) else f"{type(error).__name__}: {error}"
