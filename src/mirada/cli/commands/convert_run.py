"""What `mirada convert` does once its flags are checked, and what it shows meanwhile."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mirada.batch.file_cache import FileCache
from mirada.batch.inputs.folders import read_files
from mirada.batch.inputs.pages import by_page
from mirada.batch.models.pages import PageAnswerer
from mirada.batch.models.select import ModelChoice
from mirada.batch.output.results import ResultTarget
from mirada.batch.records import Input, JobError, Json, Task
from mirada.cli.commands.batch_run import item_progress
from mirada.cli.commands.file_job import FileJob
from mirada.cli.question import naming_file
from mirada.cli.terminal import note, print_file
from mirada.core.checks import show
from mirada.core.config.limits import Limits
from mirada.engine.engine import Engine
from mirada.media.document.item import chosen_pages
from mirada.media.fetch.folders import DOCUMENTS
from mirada.tasks.documents.converter import ConversionOptions, PageConverter
from mirada.tasks.documents.formats import PageWriter
from mirada.tasks.documents.records import ConvertedPage, PageBlock
from mirada.tasks.documents.whole import PageOf, name_of, open_document, pages_in_order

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
        self._document = ""

    def show(self, name: str, page: ConvertedPage) -> None:
        """The pages of a document come together."""
        notices = page.notices
        if page.document_warnings and name != self._document:
            self._document = name
            notices = page.document_warnings + notices
        for notice in notices:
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
    with order.converter() as converter, asyncio.Runner() as runner, item_progress(len(numbers), 0) as advance:
        started = time.perf_counter()
        results = pages_in_order(converter, (PageOf(0, document, number) for number in numbers), advance)

        async def next_page() -> ConvertedPage:
            _, page = await anext(results)
            notices.show(name, page)
            return page

        for piece in order.writer.pieces((runner.run(next_page()) for _ in numbers), name):
            print_file(piece)
        seconds = time.perf_counter() - started
    note(f"{len(numbers)} pages in {seconds:.1f} s, {len(numbers) / seconds:.2f} a second.")
    if notices.problems():
        raise JobError(notices.problems()[0])


class DocumentsJob(FileJob):
    """It has a row for each page."""

    command = "convert"
    inputs = "documents"
    items = "pages"
    task = Task(per_page=True)

    def __init__(self, order: ConversionOrder) -> None:
        self._order = order
        self._notices = _Notices()
        self.suffix = order.writer.suffixes[0]
        self.selection = order.pages
        given = {name: value for name, value in vars(order.options).items() if value is not None}
        self.settings = order.choice.recorded() | given

    def open_input(self, names: Sequence[str]) -> Input:
        files = dataclasses.replace(read_files(names, None, DOCUMENTS), file_cache=FileCache(self._order.limits))
        return by_page(files, self._order.pages)

    @contextlib.asynccontextmanager
    async def answerer(self, job_input: Input) -> AsyncIterator[PageAnswerer]:
        with self._order.converter() as converter:
            yield PageAnswerer(converter, job_input.file_cache)

    def review(self, target: ResultTarget, rows: Iterator[Json]) -> str | None:
        for page in map(_page_of, rows):
            if target.row_ids == [target.name] and page.error and not page.blocks:  # The file did not even open.
                problem = f"{show(target.name)} was not converted"
                note(f"Warning: {problem}: {page.error}")
                return problem
            self._notices.show(target.name, page)
        return None

    def pieces(self, target: ResultTarget, rows: Iterator[Json]) -> Iterator[str]:
        return self._order.writer.pieces(map(_page_of, rows), Path(target.name).name)

    def problems(self) -> list[str]:
        return self._notices.problems()


def _page_of(row: Json) -> ConvertedPage:
    fields = row["json"] or {}
    blocks = [PageBlock.from_json(block) for block in fields.get("blocks", ())]
    page = ConvertedPage(row["page"] or 1, blocks, fields.get("rotation", 0), row["warnings"], row["error"])
    page.document_warnings = fields.get("document_warnings", [])
    return page
