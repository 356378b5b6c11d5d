"""Reads the answer of a model that writes Markdown itself. Its code, tables and formulas become blocks of their own."""

import dataclasses
import re
from collections.abc import Iterator
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.rules_block.table import escapedSplit
from markdown_it.token import Token

from mirada.tasks.documents.doctags import read_doctags
from mirada.tasks.documents.records import PageBlock, TableCell

MOST_SPAN = 100

PARSER = MarkdownIt().enable("table")
_WRAPPED = re.compile(r"\A\s*```(?:markdown|md)\n(.*?)(?:\n```\s*)?\Z", re.DOTALL)
_EMBEDDED = re.compile(
    r"(?P<html><table[\s>](?=.*?<t[dh][\s>]).*?(?:</table>|\Z))"
    r"|(?P<otsl><(?:fcel|ecel|ched)>.*?(?:<nl>(?!\s*<(?:[felux]cel|[cr]hed)>)|\Z))"
    r"|^\$\$(?P<formula>(?:(?!\$\$).)+)\$\$[ \t]*$",
    re.DOTALL | re.MULTILINE,
)
_TAG_START = re.compile(r"<(?!/?su[bp]>|br ?/?>)(?=\S)")
# In a table, anything else that looks like a tag is what the page shows, as `List<T>` or `a<b and c>d` is.
_NO_TABLE_TAG = re.compile(
    r"<(?!/?(?:table|t[rdh]|thead|tbody|tfoot|caption|col|colgroup|div|span)(?:\s[^<>]*)?/?>"
    r"|/?(?:p|su[bp]|br|[biu]|em|strong)\s*/?>)",
    re.IGNORECASE,
)
_SCRIPT_OPENINGS = {"sup": "$^{", "sub": "$_{"}
_LINK_TARGET = re.compile(r"(\\*)\](?=[(:])")


def read_markdown(answer: str) -> list[PageBlock]:
    text = _WRAPPED.sub(r"\1", re.sub(r"\r\n?", "\n", answer))
    lines = text.split("\n")
    blocks: list[PageBlock] = []
    done = 0
    for token in PARSER.parse(text):
        if token.type == "fence" and token.level == 0 and token.map:
            blocks += _outside_code("\n".join(lines[done : token.map[0]]))
            blocks.append(PageBlock("code", token.content.removesuffix("\n"), language=token.info.strip()))
            done = token.map[1]
    return [*blocks, *_outside_code("\n".join(lines[done:]))]


def _outside_code(text: str) -> Iterator[PageBlock]:
    done = 0
    for match in _EMBEDDED.finditer(text):
        yield from _prose(text[done : match.start()])
        if match["html"]:
            yield from _HtmlTable(match["html"]).blocks()
        elif match["otsl"]:
            yield from read_doctags(match["otsl"])[0]
        else:
            yield PageBlock("formula", match["formula"].strip())
        done = match.end()
    yield from _prose(text[done:])


def _prose(text: str) -> Iterator[PageBlock]:
    """The model copies whatever a page shows, so tags and links are made text. Code stays as it is."""
    text = text.strip()
    before = None
    while text != before:  # What was a block of HTML may turn out to hold more, once it is text.
        before = text
        lines = text.split("\n")
        code: set[int] = set()
        tagged: set[int] = set()
        for token in PARSER.parse(text):
            if not token.map:
                continue
            if token.type == "fence" and token.level == 0:  # It was none in the answer, and might never be closed.
                lines[token.map[0]] = "\\" + lines[token.map[0]].lstrip()
            elif token.type in ("fence", "code_block"):
                code.update(range(*token.map))
            elif token.type == "table_open" and token.level == 0:
                _widen_header(lines, *token.map)
            elif any(map(_is_tag, [token, *(token.children or ())])):
                tagged.update(range(*token.map))
        for number in set(range(len(lines))) - code:
            lines[number] = _LINK_TARGET.sub(_escaped_bracket, lines[number])
            if number in tagged:
                lines[number] = _TAG_START.sub("&lt;", lines[number])
        text = "\n".join(lines)
    if text:
        yield PageBlock("markdown", text)


def _widen_header(lines: list[str], start: int, end: int) -> None:
    """A renderer drops the cells that a row has beyond those of the header."""
    rows = [escapedSplit(line.strip().removeprefix("|")) for line in lines[start:end]]
    widths = [len(cells) - (not cells[-1]) for cells in rows]
    if extra := max(widths) - widths[0]:
        for row, filler in enumerate([" |", "---|"]):
            lines[start + row] = lines[start + row].rstrip() + ("|" if rows[row][-1] else "") + filler * extra


def _is_tag(token: Token) -> bool:
    return token.markup == "autolink" or (token.type.startswith("html") and bool(_TAG_START.search(token.content)))


def _escaped_bracket(match: re.Match[str]) -> str:
    return match[0] if len(match[1]) % 2 else f"{match[1]}\\]"


class _HtmlTable(HTMLParser):
    """Keeps a table's text and spans, and nothing else of its markup."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self._outside: list[str] = []
        self._cells: list[tuple[TableCell, list[str]]] = []
        self._texts = self._outside
        self._row = -1
        self._column = 0
        self._free_from: dict[int, int] = {}
        """For each column, the first row that no cell above reaches."""
        self.feed(_NO_TABLE_TAG.sub("&lt;", html))
        self.close()

    def blocks(self) -> Iterator[PageBlock]:
        if caption := "".join(self._outside).strip():
            yield PageBlock("caption", caption)
        cells = tuple(dataclasses.replace(cell, text="".join(texts).strip()) for cell, texts in self._cells)
        if cells:
            yield PageBlock("table", cells=cells)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._row += 1
            self._column = 0
        elif tag in ("td", "th"):
            self._start_cell(dict(attrs), header=tag == "th")
        elif tag not in ("b", "i", "u", "em", "strong", "span"):
            self._texts.append(_SCRIPT_OPENINGS.get(tag, " "))

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._texts = self._outside
        elif tag in _SCRIPT_OPENINGS:
            self._texts.append("}$")

    def handle_data(self, data: str) -> None:
        self._texts.append(data)

    def _start_cell(self, attributes: dict[str, str | None], header: bool) -> None:
        self._row = max(self._row, 0)
        while self._free_from.get(self._column, 0) > self._row:
            self._column += 1
        rows = _span(attributes.get("rowspan"))
        columns = _span(attributes.get("colspan"))
        self._texts = []
        self._cells.append((TableCell("", self._row, self._column, rows, columns, header), self._texts))
        self._free_from |= dict.fromkeys(range(self._column, self._column + columns), self._row + rows)


def _span(value: str | None) -> int:
    return min(int(value), MOST_SPAN) if value and re.fullmatch(r"[1-9][0-9]{0,8}", value) else 1
