"""The formats of a converted document. Each is written a page at a time, so its length costs no memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mirada.tasks.documents.records import ConvertedPage
from mirada.tasks.documents.to_html import html_pieces
from mirada.tasks.documents.to_markdown import markdown_pieces

JSON_VERSION = 1


class PageWriter(NamedTuple):
    suffixes: tuple[str, ...]
    """The first is the one that new files get."""
    pieces: Callable[[Iterable[ConvertedPage], str], Iterator[str]]
    """From the pages and the document's name."""


def _json_pieces(pages: Iterable[ConvertedPage], name: str) -> Iterator[str]:
    yield f'{{"version": {JSON_VERSION}, "name": {json.dumps(name)}, "pages": ['
    separator = "\n"
    warnings: dict[str, None] = {}
    for page in pages:
        warnings |= dict.fromkeys(page.document_warnings)
        yield separator + json.dumps(page.to_json(), ensure_ascii=False)
        separator = ",\n"
    yield f'\n], "warnings": {json.dumps(list(warnings))}}}\n'


WRITERS = {
    "markdown": PageWriter((".md", ".markdown", ".txt"), markdown_pieces),
    "html": PageWriter((".html", ".htm"), html_pieces),
    "json": PageWriter((".json",), _json_pieces),
}
