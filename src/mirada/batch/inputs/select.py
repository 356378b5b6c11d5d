"""Chooses the reader for what the user named."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mirada.batch.file_cache import FileCache
from mirada.batch.inputs.columns import Columns, Record
from mirada.batch.inputs.csv_manifest import csv_records, notes_on
from mirada.batch.inputs.folders import is_media, read_files
from mirada.batch.inputs.jsonl_manifest import is_request, jsonl_records, request_items
from mirada.batch.inputs.lines import Manifest
from mirada.batch.inputs.pages import by_page
from mirada.batch.records import Input, Item, JobError, Task
from mirada.core.checks import show
from mirada.core.config.limits import Limits
from mirada.media.fetch.folders import DOCUMENTS

_TABLES = (".csv", ".tsv", ".txt")
_LINES = (".jsonl", ".ndjson", ".json")


def open_input(
    names: Sequence[str], task: Task, file_columns: Sequence[str], encoding: str | None, limits: Limits
) -> Input:
    job_input = dataclasses.replace(_read(names, task, file_columns, encoding), file_cache=FileCache(limits))
    return by_page(job_input, task.pages) if task.per_page else job_input


def for_model(job_input: Input, transcribes: Callable[[], bool]) -> Input:
    """Leaves out the cover art and booklets in a folder of recordings, if the model can only hear."""

    def is_heard(item: Item) -> bool:
        return item.id in job_input.named or not DOCUMENTS.has(item.files[0])

    if job_input.manifest:
        return job_input
    counts = Counter(map(is_heard, job_input.items()))
    if not (counts[True] and counts[False] and transcribes()):
        return job_input
    notes = (*job_input.notes, f"Left out {counts[False]} pictures and PDFs, since the model transcribes.")
    return dataclasses.replace(job_input, items=lambda: filter(is_heard, job_input.items()), notes=notes)


def _read(names: Sequence[str], task: Task, file_columns: Sequence[str], encoding: str | None) -> Input:
    path = Path(os.path.expanduser(names[0]))  # noqa: PTH111 (it never raises)
    if len(names) > 1 or not os.path.isfile(path) or is_media(path.name):  # noqa: PTH113
        if file_columns or encoding:
            raise JobError("--file-column and --encoding are for a manifest")
        return read_files(names, task.prompt)
    path = path.absolute()
    columns = Columns(path, task.prompt, file_columns)
    if path.suffix.lower() not in (*_TABLES, *_LINES):
        raise JobError(f"{columns.name} is neither media nor a manifest; save a table as .csv, or write .jsonl")
    manifest = Manifest(path, encoding)
    is_table = path.suffix.lower() in _TABLES

    def records() -> Iterator[Record]:
        return csv_records(manifest.lines(), columns) if is_table else jsonl_records(manifest.lines(), columns.name)

    job_input = Input(path.parent, lambda: columns.items(records()), manifest=manifest.stamp)
    if is_table:
        return dataclasses.replace(job_input, notes=notes_on(manifest.lines(), columns))
    first = next((record for record in records() if record[1] or not record[2]), None)
    if first is None:
        raise JobError(f"{columns.name} has no line that is a JSON object")
    if is_request(first):
        options = {**vars(task), **(task.sampling or {}), "sampling": None, "file_column": file_columns or None}
        if flags := ["--" + name.replace("_", "-") for name, value in options.items() if value is not None]:
            raise JobError(f"each line of OpenAI's batch format is a whole request, so it takes no {flags[0]}")
        model = dict(first[1])["body"].get("model")
        name = model and str(model)
        return Input(path.parent, lambda: request_items(records(), columns.name), True, name, manifest=manifest.stamp)
    for column in columns.missing(name for name, _ in first[1]):
        if all(column in columns.missing(name for name, _ in cells) for _, cells, _ in records()):
            raise JobError(f"no line of {columns.name} has the key {show(column)}")
    return job_input
