"""What a converted document is made of: pages, which are lists of blocks in reading order."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

DocumentFormat = Literal["markdown", "html", "json"]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the upright page's width and height."""


@dataclass(frozen=True)
class TableCell:
    text: str
    row: int
    column: int
    row_span: int = 1
    column_span: int = 1
    header: bool = False


@dataclass(frozen=True)
class PageBlock:
    type: str
    """Such as heading, text, list_item, table, formula or code. See docs/reference/conversion.md."""
    text: str = ""
    level: int = 0
    """Of a heading or a list item, from 1."""
    number: int | None = None
    """Of an item in a numbered list."""
    language: str = ""
    """Of code."""
    cells: tuple[TableCell, ...] = ()
    box: Box | None = None

    def to_json(self) -> dict[str, Any]:
        """Without the fields that do not apply to it."""
        fields = vars(self) | {"cells": [dict(vars(cell)) for cell in self.cells]}
        return {name: value for name, value in fields.items() if value or (name == "number" and value == 0)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        cells = tuple(TableCell(**cell) for cell in fields.get("cells", ()))
        box = tuple(fields["box"]) if "box" in fields else None
        typed: dict[str, Any] = fields | {"cells": cells, "box": box}
        return cls(**typed)


@dataclass
class ConvertedPage:
    page: int
    """Its number in the document, from 1."""
    blocks: list[PageBlock] = field(default_factory=list)
    rotation: int = 0
    """The degrees by which it was turned anticlockwise, to be read."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    """Why some or all of the page is missing. The blocks have what was read before that."""
    answer: str = ""
    """What the model wrote, such as DocTags."""
    document_warnings: list[str] = field(default_factory=list)
    """About the whole file. Each page has them, so that any choice of pages does, and they are shown once."""

    def to_json(self) -> dict[str, Any]:
        blocks = [block.to_json() for block in self.blocks]
        left_out = ("answer", "document_warnings")
        return {name: value for name, value in vars(self).items() if name not in left_out} | {"blocks": blocks}

    @property
    def notices(self) -> list[str]:
        """Its error and warnings, each with its number."""
        notices = [f"page {self.page} is incomplete: {self.error}"] if self.error else []
        return notices + [f"page {self.page}: {warning}" for warning in self.warnings]


@dataclass
class ConvertedDocument:
    text: str
    """The whole document, in the format that was asked for."""
    pages: list[ConvertedPage]
    path: Path | None = None
    """Of its file, if it was given by a path or found in a folder."""

    @property
    def complete(self) -> bool:
        """False if a page looped, was cut or failed."""
        return not any(page.error for page in self.pages)

    @property
    def warnings(self) -> list[str]:
        notices = (notice for page in self.pages for notice in [*page.document_warnings, *page.notices])
        return list(dict.fromkeys(notices))
