"""Reads DocTags, the markup of granite-docling, with docling-core.

docling-core trusts its input: it drops the text of an element that is not closed or not known to it, and takes `<b`
in a sentence for a tag. So it is given one well-formed element at a time, and what it returns is checked for losses.
"""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from mirada.tasks.documents.records import Box, PageBlock, TableCell

PROMPT = "Convert this page to docling."
OPENING = "<doctag>"

_HEADINGS = {"title": 1, **{f"section_header_level_{level}": min(level + 1, 6) for level in range(1, 7)}}
_TEXTS = ("text", "caption", "footnote", "formula", "page_header", "page_footer", "list_item")
_CHECKBOXES = ("checkbox_selected", "checkbox_unselected")
_OTHER_TEXTS = ("paragraph", "references", "document_index", "smiles")
_PICTURES = ("picture", "chart")
_ELEMENTS = {*_HEADINGS, *_TEXTS, *_CHECKBOXES, *_OTHER_TEXTS, *_PICTURES, "code", "otsl", "key_value_region"}
_LISTS = ("ordered_list", "unordered_list")
_WRAPPERS = {*_LISTS, "doctag", "form", "group", "inline", "page_break"}
_FILLED_CELLS = ("<fcel>", "<ched>", "<rhed>", "<srow>")
_TABLE_TAGS = (*_FILLED_CELLS, "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<nl>")
_INNER_TAGS = {
    "code": re.compile(r"<_[^<>]+_>"),
    "key_value_region": re.compile(r"</?(key|value|link)_\d{1,9}>"),
    **dict.fromkeys(_PICTURES, re.compile(r"<[a-z_]+>")),
}
_TAG = re.compile(r"(</?[\w#+]+>)")
_LOCATION = re.compile(r"<loc_\d{1,9}>")
# A real element begins with its box. So between a box and its element's end, `<title>` is what the page shows.
_BOXED_CONTENT = re.compile(
    rf"(?P<opening><(?P<name>{'|'.join([*_HEADINGS, *_TEXTS, *_CHECKBOXES, *_OTHER_TEXTS, 'code', 'otsl'])})>"
    r"(?:<loc_\d+>){4}(?:<_[^<>]+_>)?)(?P<content>(?:(?!<loc_).)*?)(?=</(?P=name)>\s*(?:</?[a-z]|\Z)|<caption><loc_)",
    re.DOTALL,
)
_CUT_TAG = re.compile(r"<(loc(_\d*)?)?$")
_LIST_MARKER = re.compile(r"(?:(?P<number>[0-9]{1,9})[.)]\s|[-*\u2013]\s|[\u00b7\u2022\u25aa\u25cf\u25e6\u25a0])\s*")
_OWN_LABEL = re.compile(r"(?:[(\[]?\w{1,4}[.)\]]|\w{1,3}(?:\.\d{1,3})+\.?)\s")
# Unicode keeps these two code points for a program's internal use, so no page has them.
_HIDE_BRACKETS = str.maketrans("<>", "\ufdd0\ufdd1")
_SHOW_BRACKETS = str.maketrans("\ufdd0\ufdd1", "<>")


@dataclass
class _OpenList:
    is_numbered: bool
    items: int = 0


@dataclass
class _Element:
    name: str
    list_level: int = 0
    list_number: int | None = None
    pieces: list[str] = field(default_factory=list)
    """Tags, and texts whose brackets are hidden."""

    @property
    def texts(self) -> list[str]:
        return [_shown(piece) for piece in self.pieces if not piece.startswith("<") and piece.strip()]


def read_doctags(answer: str) -> tuple[list[PageBlock], list[str]]:
    """The blocks, and warnings. Every text of the answer is in some block."""
    blocks = []
    warnings = []
    for element in _elements(_BOXED_CONTENT.sub(_with_tags_hidden, _CUT_TAG.sub("", answer))):
        try:
            found = list(_blocks_of(element))
        except (ValueError, LookupError):
            found = []
        lost = _missing(element.texts, found)
        if lost:
            found.append(PageBlock("text", " ".join(lost)))
        if lost and element.name not in _PICTURES:
            warnings = ["the model's tags are malformed, so some text follows its table or form as a paragraph"]
        blocks += found
    return blocks, warnings


def _with_tags_hidden(element: re.Match[str]) -> str:
    """Only a table has tags of its own within it."""
    own_tags: tuple[str, ...] = _TABLE_TAGS if element["name"] == "otsl" else ()
    if own_tags and "<caption>" in element["content"].rpartition("<nl>")[2]:
        own_tags += ("<caption>", "</caption>")
    pieces = _TAG.split(element["content"])
    hidden = (piece if piece in own_tags else piece.translate(_HIDE_BRACKETS) for piece in pieces)
    return element["opening"] + "".join(hidden)


def _elements(answer: str) -> Iterator[_Element]:
    """An element ends where the next begins, so none is nested and none depends on its closing tag."""
    current = _Element("text")
    lists: list[_OpenList] = []
    for piece in filter(None, _TAG.split(answer)):
        name = piece.strip("</>") if _TAG.fullmatch(piece) else ""
        closes = piece.startswith("</")
        if name in _ELEMENTS or name in _WRAPPERS:
            yield current
            current = _Element("text" if closes or name in _WRAPPERS else name)
            if name in _LISTS:
                lists = lists[:-1] if closes else [*lists, _OpenList(name == "ordered_list")]
            elif current.name == "list_item":
                # At the top of a page, an inner list may have no item above it to hang from.
                current.list_level = 1 + sum(outer.items > 0 for outer in lists[:-1])
                if lists:
                    lists[-1].items += 1
                    current.list_number = lists[-1].items if lists[-1].is_numbered else None
        elif piece in _TABLE_TAGS:
            if current.name != "otsl":
                yield current
                current = _Element("otsl")
            current.pieces.append(piece)
        elif _LOCATION.fullmatch(piece) or (current.name in _INNER_TAGS and _INNER_TAGS[current.name].fullmatch(piece)):
            current.pieces.append(piece)
        elif current.pieces and not current.pieces[-1].startswith("<"):
            current.pieces[-1] += piece.translate(_HIDE_BRACKETS)
        else:
            current.pieces.append(piece.translate(_HIDE_BRACKETS))
    yield current


def _blocks_of(element: _Element) -> Iterator[PageBlock]:
    name = element.name
    if name in _PICTURES:
        yield from (PageBlock("picture", box=_box(item)) for item in _parse("picture", element.pieces).pictures)
    elif not element.texts:
        return
    elif name == "otsl":
        table = _table(element.pieces)
        if table.cells:
            yield table
    elif name == "key_value_region":
        [form] = _parse(name, element.pieces).key_value_items
        yield from (PageBlock(cell.label.value, _shown(cell.text)) for cell in form.graph.cells)
    elif name == "code":
        [code] = _parse(name, element.pieces).texts
        language = code.code_language.value.lower().replace("unknown", "")
        yield PageBlock("code", _shown(code.text), language=language, box=_box(code))
    else:
        [item] = _parse("text", element.pieces).texts
        block = PageBlock("text" if name in _OTHER_TEXTS else name, _shown(item.text), box=_box(item))
        if name in _HEADINGS:
            block = dataclasses.replace(block, type="heading", level=_HEADINGS[name])
        yield _list_item(block, element) if name == "list_item" else block


def _parse(name: str, pieces: list[str]) -> Any:
    from docling_core.types.doc.doctags import DocTagsDocument
    from docling_core.types.doc.document import DoclingDocument

    tags = f"<{name}>{''.join(pieces)}</{name}>"
    return DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([tags], None))


def _table(pieces: list[str]) -> PageBlock:
    # After a cell that should have a text and has none, docling-core would take the next tag for its text.
    pieces = [piece for piece in pieces if piece.strip()]
    for index, following in enumerate([*pieces[1:], "<nl>"]):
        if pieces[index] in _FILLED_CELLS and following in _TABLE_TAGS:
            pieces[index] = "<ecel>"
    [table] = _parse("otsl", pieces).tables
    kinds = [piece for piece in pieces if piece in (*_FILLED_CELLS, "<ecel>")]
    cells = tuple(
        TableCell(
            text=_shown(cell.text),
            row=cell.start_row_offset_idx,
            column=cell.start_col_offset_idx,
            row_span=cell.row_span,
            column_span=cell.col_span,
            header=kind in ("<ched>", "<rhed>"),
        )
        for cell, kind in zip(table.data.table_cells, kinds, strict=True)
    )
    return PageBlock("table", cells=cells, box=_box(table))


def _list_item(block: PageBlock, element: _Element) -> PageBlock:
    """The model often copies an item's bullet or number, which the format then writes in its own way."""
    text = block.text
    number = element.list_number
    if marker := _LIST_MARKER.match(text):
        text = text[marker.end() :]
        number = int(marker["number"]) if marker["number"] else None
    elif _OWN_LABEL.match(text):
        number = None
    return dataclasses.replace(block, text=text, level=element.list_level, number=number)


def _missing(texts: list[str], blocks: list[PageBlock]) -> list[str]:
    """Those of the texts that the blocks do not have in their turn."""
    kept = "\n".join(part.text for block in blocks for part in block.cells or [block])
    if texts and blocks and blocks[0].type == "list_item" and (marker := _LIST_MARKER.match(texts[0] + " ")):
        texts = [texts[0][marker.end() :], *texts[1:]]
    missing = []
    position = 0
    for text in texts:
        start = kept.find(text, position)
        if start < 0:
            missing.append(text)
        else:
            position = start + len(text)
    return missing


def _shown(text: str) -> str:
    return text.translate(_SHOW_BRACKETS).strip()


def _box(item: Any) -> Box | None:
    if not item.prov:
        return None
    box = item.prov[0].bbox
    return box.l, box.t, box.r, box.b
