"""Writes pages as one HTML file that needs no other, and in which nothing that a page shows is markup."""

import html
import itertools
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from mirada.tasks.documents.records import ConvertedPage, PageBlock, TableCell
from mirada.tasks.documents.to_markdown import CHECKBOXES, with_scripts
from mirada.tasks.documents.written_markdown import PARSER

_HEAD = """<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font-family: sans-serif; line-height: 1.5; max-width: 50em; margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; margin: 1em 0 }}
td, th {{ border: 1px solid #aaa; padding: 0.2em 0.6em }}
.page_header, .page_footer, .footnote, .caption {{ font-size: smaller }}
.incomplete {{ border-left: 4px solid #c00; padding-left: 1em }}
</style>
</head>
<body>
"""
# LaTeX can also set a link or a style, which a page's text must not.
_MATH_ATTRIBUTES = ("display", "mathvariant", "stretchy", "fence", "form", "accent", "linethickness", "columnalign")


def html_pieces(pages: Iterable[ConvertedPage], name: str) -> Iterator[str]:
    yield _HEAD.format(title=html.escape(name))
    for page in pages:
        parts: list[str] = []
        for is_list, group in itertools.groupby(page.blocks, lambda block: block.type == "list_item"):
            blocks = list(group)
            parts += _lists(blocks) if is_list else map(_block, blocks)
        if page.error:
            parts.append(f'<p class="incomplete">Page {page.page} is incomplete: {html.escape(page.error)}</p>')
        yield "\n".join([f'<section id="page-{page.page}">', *parts, "</section>\n"])
    yield "</body>\n</html>\n"


def _block(block: PageBlock) -> str:
    match block.type:
        case "markdown":
            return str(PARSER.render(block.text)).rstrip()
        case "heading":
            return f"<h{block.level}>{_escaped(block.text)}</h{block.level}>"
        case "table":
            return _table(block.cells)
        case "picture":
            return "<!-- image -->"
        case "formula":
            return _formula(block.text)
        case "code":
            return f"<pre><code>{html.escape(block.text)}</code></pre>"
        case "text":
            return f"<p>{_escaped(block.text)}</p>"
    return f'<p class="{html.escape(block.type)}">{CHECKBOXES.get(block.type, "")}{_escaped(block.text)}</p>'


def _lists(items: Iterable[PageBlock]) -> Iterator[str]:
    """An item stays open, since a list of the next level belongs inside it."""
    opened: list[str] = []
    for item in items:
        tag = "ul" if item.number is None else "ol"
        while len(opened) > item.level or (len(opened) == item.level and opened[-1] != tag):
            yield f"</li></{opened.pop()}>"
        if len(opened) == item.level:
            yield "</li>"
        else:
            opened.append(tag)
            yield f"<{tag}>"
        value = "" if item.number is None else f' value="{item.number}"'
        yield f"<li{value}>{_escaped(item.text)}"
    yield from (f"</li></{tag}>" for tag in reversed(opened))


def _table(cells: tuple[TableCell, ...]) -> str:
    rows = [""] * (max(cell.row for cell in cells) + 1)
    for cell in cells:
        tag = "th" if cell.header else "td"
        spans = {"rowspan": cell.row_span, "colspan": cell.column_span}
        attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
        rows[cell.row] += f"<{tag}{attributes}>{_escaped(cell.text)}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])


def _formula(latex: str) -> str:
    """As MathML, which browsers draw without a script. LaTeX that does not parse is shown as it is."""
    from latex2mathml.converter import convert_to_element

    try:
        math = convert_to_element(latex, display="block")
    except Exception:  # Its errors have no base class of their own.
        return f'<pre class="formula">{html.escape(latex)}</pre>'
    for element in math.iter():
        element.attrib = {name: value for name, value in element.attrib.items() if name in _MATH_ATTRIBUTES}
        element.text = html.unescape(element.text or "")  # It spells symbols as entities, which would be escaped again.
    math.set("alttext", latex)
    return ElementTree.tostring(math, encoding="unicode")


def _escaped(text: str) -> str:
    return with_scripts(html.escape(text, quote=False))
