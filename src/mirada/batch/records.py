"""What a job is made of: a task, the items that it is done for, and a row for each."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mirada.batch.file_cache import FileCache
from mirada.core.errors import MiradaError
from mirada.media.fetch.stamp import Stamp

VERSION = 1
"""The version of rows and of the job file. Later releases must open earlier ones: see docs/reference/formats.md."""
KEPT = "kept"
"""The finish reason of a row whose caption was there already."""

Json = dict[str, Any]


class JobError(MiradaError):
    """Stops the whole job. No item is to blame, so none gets a row for it."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """What is asked of every item. None is for what the user did not give."""

    prompt: str | None = None
    system: str | None = None
    schema: Json | None = None
    sampling: Json | None = None
    language: str | None = None
    translate: bool | None = None
    per_page: bool | None = None
    pages: str | None = None
    dpi: int | None = None
    lora: str | None = None


@dataclass(frozen=True)
class Item:
    id: str
    files: tuple[str, ...] = ()
    """Its files, as the input names them."""
    sources: tuple[str, ...] = ()
    """The same, as paths or URLs that can be opened."""
    prompt: str | None = None
    values: tuple[str, ...] = ()
    """The cells that went into the prompt."""
    page: int | None = None
    request: Json | None = None
    """The `url` and `body` of a line in OpenAI's batch format."""
    error: str | None = None
    """Why it cannot be asked at all."""
    fingerprint: str = ""
    """The fingerprint of its files just before it is asked."""

    def at_page(self, page: int | None) -> "Item":
        """The same question about another page of its document, or about the whole."""
        whole = self.id if self.page is None else split_id(self.id)[0]
        other = replace(self, id=whole if page is None else f"{whole}#page={page}", page=page)
        vars(other)["hash"] = self.hash  # The hash covers data URLs, so each page would hash the whole document again.
        return other

    @functools.cached_property
    def hash(self) -> str:
        """Part of the format: another formula would make every earlier row look changed."""
        text = json.dumps([self.files, self.values, self.request], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Input:
    root: Path
    """The folder that the items' files are named from."""
    items: Callable[[], Iterator[Item]]
    """Reads them anew, one at a time. Their ids differ."""
    is_requests: bool = False
    model: str | None = None
    """The one that the first request names."""
    notes: tuple[str, ...] = ()
    manifest: Stamp | None = None
    """The manifest's stamp when it was read."""
    file_cache: FileCache = field(default_factory=FileCache)
    named: frozenset[str] = frozenset()
    """The ids of the files that the user named one by one, rather than by a folder or a glob."""

    def is_read_from(self, path: Path) -> bool:
        try:
            return self.manifest is not None and self.manifest.path.samefile(path)
        except OSError:
            return False


@dataclass(kw_only=True)
class Row:
    """The fields are the output's, in its order."""

    version: int = VERSION
    id: str = ""
    text: str | None = None
    json: Any = None
    reasoning: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    files: tuple[str, ...] = ()
    page: int | None = None
    usage: Json | None = None
    timings: Json | None = None
    input_hash: str = ""
    fingerprint: str = ""
    response: Json | None = None
    """It is written only for OpenAI's batch format."""


def as_id(name: str) -> str:
    """A file's name need not be valid text, but an id must read back as it was written."""
    return name.encode(errors="backslashreplace").decode()


def split_id(name: str) -> tuple[str, int | None]:
    """The id of the whole document, and the page."""
    match = re.fullmatch(r"(.*)#page=([1-9][0-9]{0,8})", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, None)


def usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
