"""Writes pages as CommonMark with pipe tables, so that a renderer shows each text as the page did."""

import re
from collections.abc import Iterable, Iterator

from mirada.tasks.documents.records import ConvertedPage, PageBlock

CHECKBOXES = {"checkbox_selected": "\u2612 ", "checkbox_unselected": "\u2610 "}

# Only what could be taken for markup is escaped, so `snake_case`, `[1]` and `a < b` stay readable.
_MARKUP = re.compile(r"[\\`*|~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:])|&(?=#?\w+;)|(?<![^ ])#(?=#*$)")
_TAG_START = re.compile(r"<(?=\S)")
_BLOCK_START = re.compile(r"^[0-9]{1,9}(?=[.)](?: |$))|^(?=[#>]|[-+](?:[- ]|$))")
_SCRIPT = re.compile(r"\$(?:(?P<up>\^)|\\?_)\{(?P<text>[^{}$]*)\}\$")


def markdown_pieces(pages: Iterable[ConvertedPage], name: str) -> Iterator[str]:
    """A piece for each page that is not blank."""
    separator = ""
    for page in pages:
        parts = list(_paragraphs(page.blocks))
        if page.error:
            parts.append(f"> **Page {page.page} is incomplete:** {_escaped(page.error)}")
        if parts:
            yield separator + "\n\n".join(parts) + "\n"
            separator = "\n"


def with_scripts(escaped: str) -> str:
    """DocTags spell a subscript as `$_{2}$`, and a superscript likewise."""
    return _SCRIPT.sub(lambda match: "<{0}>{1}</{0}>".format("sup" if match["up"] else "sub", match["text"]), escaped)


def _paragraphs(blocks: list[PageBlock]) -> Iterator[str]:
    items: list[str] = []
    indents: list[int] = []  # The text of the last item at each level begins in that column.
    for block in blocks:
        if block.type == "list_item":
            del indents[block.level - 1 :]
            start = " " * max(indents, default=0) + ("- " if block.number is None else f"{block.number}. ")
            indents.append(len(start))
            items.append(start + _line(block.text))
            continue
        if items:
            yield "\n".join(items)
        items.clear()
        indents.clear()
        yield _block(block)
    if items:
        yield "\n".join(items)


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
