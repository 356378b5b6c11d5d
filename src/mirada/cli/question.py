"""A question and its files from the command line, as chat messages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.cli.stdin import STDIN, as_text, is_piped, read_stdin
from mirada.cli.terminal import note
from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.media.fetch.urls import show_source


@dataclass(frozen=True)
class Question:
    messages: list[dict[str, Any]]
    files: list[tuple[str, Any]]
    """The name and the content of each media item's file. A document's come once for each page."""
    warnings: Sequence[str] = ()
    """About stdin. They are on stderr already."""

    def check(self, limits: Limits) -> None:
        """If a file is at fault, this names it."""
        for name, content in dict(self.files).items():
            read_file(name, limits, content=content)


def read_question(
    text: str, files: Sequence[str], system: str | None, limits: Limits, document: dict[str, Any], check: bool = True
) -> Question:
    """The files go first. With `check`, a bad one is refused here, before the wait for the model.

    `document` has the flags `pages` and `dpi`.
    """
    from mirada.media.document.item import chosen_pages, page_count
    from mirada.prompt.media.options import document_options

    document = document_options(document)
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        note(f"Warning: {warning}")

    text, files, piped = _with_stdin(text, files, limits, warn)
    parts: list[dict[str, Any]] = []
    items: list[tuple[str, Any]] = []
    for file in files:
        name = "stdin" if file == STDIN else file
        kind, content = read_file(name, limits, check, piped if file == STDIN else None)
        part = {"type": kind, kind: content}
        count = 1
        if kind == "file":
            part |= document
            with naming_file(name):
                count = len(chosen_pages(document.get("pages"), page_count(content, limits)))
        parts.append(part)
        items += [(name, content)] * count
    if document and not any(part["type"] == "file" for part in parts):
        raise RequestError(f"--{next(iter(document))} is for a PDF or a TIFF of several pages, and no file is one")
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": [*parts, {"type": "text", "text": text}]})
    return Question(messages, items, warnings)


def _with_stdin(
    text: str, files: Sequence[str], limits: Limits, warn: Callable[[str], None]
) -> tuple[str, Sequence[str], bytes]:
    """Returns the question, the files and stdin's bytes. Piped text joins the question, and piped media the files."""
    times_named = [text, *files].count(STDIN)
    if times_named > 1:
        raise RequestError("stdin can be read only once, but - is given more often")
    piped = read_stdin(limits) if times_named or is_piped(warn) else b""
    if times_named and not piped:
        raise RequestError("stdin is empty")
    piped_text = as_text(piped, limits)
    if text == STDIN:
        if piped_text is None:
            raise RequestError("the question on stdin is not text in UTF-8 or UTF-16")
        text = piped_text
    elif piped_text is not None:
        if piped_text and files and not times_named:
            warn("the text on stdin goes before the question. In a `while read` loop, add </dev/null.")
        if piped_text:
            text = f"{piped_text}\n\n{text}"
        files = [file for file in files if file != STDIN]
    elif not times_named:
        files = [*files, STDIN]
    return text, files, piped


def read_file(file: str, limits: Limits = DEFAULT_LIMITS, check: bool = True, content: Any = None) -> tuple[str, Any]:
    """Returns the file's kind and content. A refusal names the file."""
    from mirada.media.identify import identify

    with naming_file(file):
        return identify(content or file, limits, check)


@contextlib.contextmanager
def naming_file(file: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        name = show_source(file)
        raise RequestError(str(error) if name in str(error) else f"{name}: {error}") from None
