"""Writes pages as CommonMark with pipe tables, so that a renderer shows each text as the page did."""

import itertools
import re
from collections.abc import Iterable, Iterator

from mirada.tasks.documents.records import ConvertedPage, PageBlock

CHECKBOXES = {"checkbox_selected": "\u2612 ", "checkbox_unselected": "\u2610 "}
LIST_BREAK = "<!-- -->"
"""A renderer counts on from a list's first number, so a list must end where the page's numbers jump."""

# Only what could be taken for markup is escaped, so `snake_case`, `[1]` and `a < b` stay readable.
_MARKUP = re.compile(r"[\\`*|~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:])|&(?=#?\w+;)|(?<![^ ])#(?=#*$)")
_TAG_START = re.compile(r"<(?=\S)")
_BLOCK_START = re.compile(r"^[0-9]{1,9}(?=[.)](?: |$))|^(?=[#>]|[-+](?:[- ]|$))")
_SCRIPT = re.compile(r"\$(?:(?P<up>\^)|\\?_)\{(?P<text>[^{}$]*)\}\$")


def markdown_pieces(pages: Iterable[ConvertedPage], name: str) -> Iterator[str]:
    """A piece for each page that is not blank."""
    separator = ""
    lists = _OpenLists()
    for page in pages:
        parts = list(_paragraphs(page.blocks, lists))
        if page.error:
            parts.append(f"> **Page {page.page} is incomplete:** {_escaped(page.error)}")
            lists.close()
        if parts:
            yield separator + "\n\n".join(parts) + "\n"
            separator = "\n"


def with_scripts(escaped: str) -> str:
    """DocTags spell a subscript as `$_{2}$`, and a superscript likewise."""
    return _SCRIPT.sub(lambda match: "<{0}>{1}</{0}>".format("sup" if match["up"] else "sub", match["text"]), escaped)


class _OpenLists:
    """The lists that a renderer has open, which go on from one page to the next."""

    def __init__(self) -> None:
        self._latest: list[tuple[int, int | None]] = []
        """For each level, the column in which the text of its last item begins, and that item's number."""

    def close(self) -> None:
        self._latest.clear()

    def lines(self, item: PageBlock) -> Iterator[str]:
        outer = self._latest[: item.level - 1]
        indent = " " * (outer[-1][0] if outer else 0)
        has_sibling = len(self._latest) > len(outer)
        previous = self._latest[len(outer)][1] if has_sibling else None
        if previous is not None and item.number not in (None, previous + 1):
            yield indent + LIST_BREAK
        elif outer and not has_sibling and (item.number not in (None, 1) or not item.text):
            yield ""  # Such an item would be taken for a part of the line above it.
        start = indent + ("- " if item.number is None else f"{item.number}. ")
        self._latest = [*outer, (len(start), item.number)]
        yield start + _line(item.text)


def _paragraphs(blocks: list[PageBlock], lists: _OpenLists) -> Iterator[str]:
    for is_list, group in itertools.groupby(blocks, lambda block: block.type == "list_item"):
        if is_list:
            yield "\n".join(line for item in group for line in lists.lines(item))
        else:
            lists.close()
            yield from map(_block, group)


def _block(block: PageBlock) -> str:
    match block.type:
        case "markdown":
            return block.text
        case "heading":
            return f"{'#' * block.level} {_escaped(block.text)}"
        case "table":
            return _table(block)
        case "picture":
            return "<!-- image -->"
        case "formula":
            # LaTeX ignores these spaces, and a renderer that knows no formulas then sees neither a tag nor a link.
            latex = re.sub(r"(<|\](?=[(:]))(?=\S)", r"\1 ", " ".join(block.text.split()))
            return f"$${latex}$$"
        case "code":
            fence = "`" + max(["``", *re.findall("`+", block.text)], key=len)
            return f"{fence}{block.language.replace('`', '')}\n{block.text}\n{fence}"
    return CHECKBOXES.get(block.type, "") + _line(block.text)


def _table(block: PageBlock) -> str:
    """Markdown has no spans, so a cell that covers several places stands in the first."""
    width = max(cell.column + cell.column_span for cell in block.cells)
    rows = [[""] * width for _ in range(max(cell.row for cell in block.cells) + 1)]
    for cell in block.cells:
        rows[cell.row][cell.column] = _escaped(cell.text)
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _line(text: str) -> str:
    """For a text at the start of a line, where it could also begin a heading, a quotation or a list."""
    return _BLOCK_START.sub(r"\g<0>\\", _escaped(text))


def _escaped(text: str) -> str:
    return with_scripts(_TAG_START.sub("&lt;", _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))))
