"""What the model is asked for an item, wherever the model runs."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Sequence
from typing import Any

from mirada.batch.file_cache import File, naming_file
from mirada.batch.records import Item, JobError, Json, Task
from mirada.core.answer_length import with_length
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.sampling import asks_for_sampling
from mirada.media.document.item import Document
from mirada.media.identify import identify
from mirada.tasks.transcription.records import TranscriptionOptions

DEFAULT_PROMPT = "Describe this in detail."


def messages_for(item: Item, task: Task, files: Sequence[File]) -> list[Json]:
    if item.prompt is None and not item.sources:
        raise RequestError("it has neither a file nor a prompt")
    parts: list[Json] = []
    for kind, content in files:
        options = {"pages": item.page or task.pages, "dpi": task.dpi} if kind == "file" else {}
        parts.append({"type": kind, kind: content, **without_none(options)})
    parts.append({"type": "text", "text": DEFAULT_PROMPT if item.prompt is None else item.prompt})
    messages: list[Json] = [{"role": "system", "content": task.system}] if task.system else []
    return [*messages, {"role": "user", "content": parts}]


def warnings_for(item: Item, media: list[Json]) -> list[str]:
    own = [f"there is no prompt, so the model was asked: {DEFAULT_PROMPT}"] if item.prompt is None else []
    return own + [warning for entry in media for warning in entry.get("warnings", ())]


def failure(finish_reason: str | None, stop_reason: object) -> str | None:
    return f"the answer was broken off: {stop_reason or finish_reason}" if finish_reason in ("error", "abort") else None


def check_files(item: Item, files: Sequence[File], limits: Limits) -> None:
    """Decodes its pictures, and opens the rest. A document is open already."""
    for name, (_, content) in zip(item.files, files, strict=True):
        if not isinstance(content, Document):
            with naming_file(name, len(files)):
                identify(content, limits)


@contextlib.asynccontextmanager
async def explaining(item: Item, files: Sequence[File], limits: Limits) -> AsyncIterator[None]:
    """A file of no known kind is sent as a video. If it is refused, this says what is really wrong with it."""
    try:
        yield
    except RequestError as error:
        if (error.field or "").startswith("messages["):
            await asyncio.to_thread(check_files, item, files, limits)
        raise


def sampling_for(task: Task) -> Json:
    """The likeliest tokens unless the user asked for sampling, so that a job does not depend on where it was cut."""
    own = task.sampling or {}
    greedy = {} if asks_for_sampling(own) else {"temperature": 0}
    return greedy | with_length(own)


def check_task(task: Task, transcribes: bool) -> None:
    if not transcribes:
        if task.language or task.translate:
            raise JobError(f"--{'language' if task.language else 'translate'} is for a speech-to-text model")
        return
    known = {field.name for field in dataclasses.fields(TranscriptionOptions)}
    names = [*(name for name in ("system", "schema") if getattr(task, name)), *(task.sampling or ())]
    if unused := [name for name in names if name not in known]:
        raise JobError(f"--{unused[0].replace('_', '-')} is not for a speech-to-text model")


def recording_of(item: Item) -> str:
    if len(item.sources) != 1:
        raise RequestError(f"a speech-to-text model takes one file, not {len(item.sources)}")
    return item.sources[0]


def transcription_options(item: Item, task: Task) -> Json:
    return without_none({"prompt": item.prompt, "language": task.language, **(task.sampling or {})})


def timed_segments(segments: Sequence[Json]) -> Json:
    """The `json` of a transcript's row."""
    return {"segments": [{name: segment[name] for name in ("start", "end", "text")} for segment in segments]}


def without_none(fields: dict[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
