"""What `mirada convert` does once its flags are checked, and what it shows meanwhile."""

import asyncio
import contextlib
import dataclasses
import io
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mirada.batch.file_cache import FileCache
from mirada.batch.inputs.folders import DOCUMENTS, read_files
from mirada.batch.inputs.pages import by_page
from mirada.batch.job import Job
from mirada.batch.models.pages import PageAnswerer
from mirada.batch.models.select import ModelChoice
from mirada.batch.output.documents import DocumentFiles, DocumentTarget, find_targets
from mirada.batch.output.file import open_output
from mirada.batch.output.job_file import job_path
from mirada.batch.records import JobError, Row, Task
from mirada.cli.commands.batch_run import item_progress, run_job
from mirada.cli.question import naming_file
from mirada.cli.terminal import harmless, note
from mirada.core.checks import show
from mirada.core.config.limits import Limits
from mirada.engine.engine import Engine
from mirada.media.document.item import chosen_pages
from mirada.tasks.documents.converter import ConversionOptions, PageConverter
from mirada.tasks.documents.formats import PageWriter
from mirada.tasks.documents.records import ConvertedPage
from mirada.tasks.documents.whole import PageOf, name_of, open_document, pages_in_order

FOLDER_ROWS = ".mirada-convert.jsonl"
NAMED_PAGES = 20
# No page is seen twice, and no two begin alike, so these caches would only fill the memory.
ENGINE_DEFAULTS = {"mm_processor_cache_gb": 0, "enable_prefix_caching": False}


class ConversionOrder(NamedTuple):
    choice: ModelChoice
    options: ConversionOptions
    limits: Limits
    writer: PageWriter
    pages: str | None

    @contextlib.contextmanager
    def converter(self) -> Iterator[PageConverter]:
        with Engine(self.choice.model, **ENGINE_DEFAULTS | self.choice.settings) as engine:
            yield PageConverter(engine, self.options)


class _Notices:
    """Shows what went wrong as it comes, and names the incomplete pages again at the end."""

    def __init__(self) -> None:
        self._incomplete: list[str] = []

    def show(self, name: str, page: ConvertedPage) -> None:
        for notice in page.notices:
            note(f"Warning: {show(name)}: {notice}")
        if page.error:
            self._incomplete.append(f"{show(name)} page {page.page}")

    def problems(self) -> list[str]:
        if not self._incomplete:
            return []
        more = len(self._incomplete) - NAMED_PAGES
        return [f"incomplete: {', '.join(self._incomplete[:NAMED_PAGES])}{f' and {more} more' if more > 0 else ''}"]


def to_stdout(source: str, order: ConversionOrder) -> None:
    """Each page is printed as soon as those before it have been."""
    with naming_file(source):
        document = open_document(source, order.limits)
        numbers = chosen_pages(order.pages, len(document.probe().pages))
    name = name_of(source)
    notices = _Notices()
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # The locale's may lack the document's letters.
    with order.converter() as converter, asyncio.Runner() as runner, item_progress(len(numbers), 0) as advance:
        started = time.perf_counter()
        results = pages_in_order(converter, (PageOf(0, document, number) for number in numbers), advance)

        async def next_page() -> ConvertedPage:
            _, page = await anext(results)
            notices.show(name, page)
            return page

        for piece in order.writer.pieces((runner.run(next_page()) for _ in numbers), name):
            print(harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        seconds = time.perf_counter() - started
    note(f"{len(numbers)} pages in {seconds:.1f} s, {len(numbers) / seconds:.2f} a second.")
    if notices.problems():
        raise JobError(notices.problems()[0])


async def to_files(
    names: Sequence[str], path: Path, is_file: bool, order: ConversionOrder, overwrite: bool, force: bool
) -> None:
    """It is a batch job with a row for each page. `path` is the folder, or if `is_file` the one document's file."""
    job_input = dataclasses.replace(read_files(names, None, DOCUMENTS), file_cache=FileCache(order.limits))
    for text in job_input.notes:
        note(text)
    job_input = by_page(job_input, order.pages)
    targets = find_targets(job_input.items(), path, order.writer.suffixes[0])
    rows_path = path / FOLDER_ROWS
    if is_file:
        if len(targets) > 1:
            raise JobError(f"{len(targets)} documents need a folder for --output, and {show(str(path))} names a file")
        next(iter(targets.values())).path = path
        rows_path = path.with_name(f".{path.name}.jsonl")

    @contextlib.asynccontextmanager
    async def answerer() -> AsyncIterator[PageAnswerer]:
        with order.converter() as converter:
            yield PageAnswerer(converter, job_input.file_cache)

    with open_output(rows_path, is_requests=False) as output:
        try:
            files = DocumentFiles(output, order.writer, order.pages, overwrite)
            for target in targets.values():
                files.check(target)
            given = {name: value for name, value in vars(order.options).items() if value is not None}
            # A failed page is always tried again, since its row does not tell whether the file has changed.
            job = Job(
                job_input, output, Task(per_page=True), order.choice.recorded() | given, retry_failed=True, force=force
            )
            writing = _Writing(files, targets, set(output.done) - job.resume.again)
            await run_job(job, answerer, writing.on_row, "pages")
            problems = writing.finish()
        except BaseException:
            if not output.done and not (output.path.exists() and output.path.stat().st_size):
                _remove_rows(output.path)
            raise
        if is_file and not problems:
            _remove_rows(output.path)
    note(f"Wrote {writing.written} of {len(targets)} documents to {show(str(path))}.")
    if problems:
        raise JobError("; ".join(problems))


def _remove_rows(path: Path) -> None:
    path.unlink(missing_ok=True)
    job_path(path).unlink(missing_ok=True)


class _Writing:
    """Writes each document as soon as its last page is done."""

    def __init__(self, files: DocumentFiles, targets: dict[str, DocumentTarget], done: set[str]) -> None:
        self._files = files
        self._waiting = {name: (target, set(target.row_ids) - done) for name, target in targets.items()}
        self._notices = _Notices()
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
        """Writes those whose pages an earlier run did, and gives the reasons for a failing exit status."""
        for name in list(self._waiting):
            self._write(name)
        more = [f"and {len(self._problems) - NAMED_PAGES} more files"] if len(self._problems) > NAMED_PAGES else []
        return self._notices.problems() + self._problems[:NAMED_PAGES] + more

    def _write(self, name: str) -> None:
        target, _ = self._waiting.pop(name)
        first = next(self._files.pages(target))
        if target.row_ids == [name] and first.error and not first.blocks:  # The file did not even open.
            problem = f"{show(name)} was not converted"
            note(f"Warning: {problem}: {first.error}")
            self._problems.append(problem)
            return
        for page in self._files.pages(target):
            self._notices.show(name, page)
        if self._files.write(target):
            self.written += 1
        else:
            problem = f"{show(str(target.path))} was edited, and is kept"
            note(f"Warning: {problem}; --overwrite replaces it with the new text")
            self._problems.append(problem)
