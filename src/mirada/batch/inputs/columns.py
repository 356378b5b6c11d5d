"""What a manifest's columns mean: which is the id, which name files, and which fill the prompt."""

import functools
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mirada.batch.inputs.folders import is_media
from mirada.batch.records import Item, JobError, as_id
from mirada.core.checks import show
from mirada.core.errors import RequestError

Cells = Sequence[tuple[str, Any]]
Record = tuple[int, Cells, str | None]
"""A row's line number, its cells by column, and what is wrong with it."""

_PLACE = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")  # Other braces, such as JSON's, are text.
_FILE = re.compile(
    r"(image|video|audio|document|pdf)s?(?:file|filename|path|url)?s?|(?:file|filename|filepath|path|url)s?"
)
_PROMPTS = ("prompt", "question")
_LONGEST_NAME = 1000
_URL = re.compile(r"[a-z][a-z\d+.-]+://|data:", re.IGNORECASE)


def plain(column: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one column."""
    # A cell may be a whole file in base64, which is not worth caching.
    return column if len(column) > _LONGEST_NAME else _plain(column)


@functools.lru_cache(4096)
def _plain(column: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", column).casefold())


class Columns:
    def __init__(self, manifest: Path, prompt: str | None, file_columns: Sequence[str]) -> None:
        self._root = manifest.parent
        self._prompt = prompt
        self._files = [plain(name) for name in file_columns]
        self.name = show(manifest.name)
        self._places = [place[2] for place in _PLACE.finditer(prompt or "") if place[2]]
        self.needed = list(dict.fromkeys([*self._places, *file_columns]))

    def missing(self, header: Iterable[str]) -> list[str]:
        present = set(map(plain, header))
        return [name for name in self.needed if plain(name) not in present]

    def known(self, header: Iterable[str]) -> int:
        """How many of these names mean something here."""
        meant = {"id", *_PROMPTS, *map(plain, self.needed)}
        return sum(name in meant or bool(_FILE.fullmatch(name)) for name in set(map(plain, header)))

    def reads(self, column: str) -> bool:
        """Whether its cells make a difference to an item."""
        meant = {"id", *map(plain, self._places)}
        return plain(column) in meant or self._names_files(column) or self.has_prompts([column])

    def has_prompts(self, header: Iterable[str]) -> bool:
        return self._prompt is None and any(plain(name) in _PROMPTS for name in header)

    def items(self, records: Iterable[Record]) -> Iterator[Item]:
        line_of_id: dict[str, int] = {}
        repeats: Counter[str] = Counter()
        for number, (line, cells, fault) in enumerate(records, 1):
            own_id = _text(self._cell(cells, "id")).strip()
            names = (_text(name).strip() for name in self._named_files(line, cells))
            files = tuple(name for name in names if name)
            default_id = files[0] if files and not _is_inline(files[0]) else f"row {number}"
            first_choice = as_id(own_id or default_id)
            if own_id and first_choice in line_of_id:
                lines = f"lines {line_of_id[first_choice]} and {line}"
                raise JobError(f"{self.name} has the id {show(own_id)} on {lines}; ids must differ")
            item_id = first_choice
            while item_id in line_of_id:
                repeats[first_choice] += 1
                item_id = f"{first_choice}#{repeats[first_choice] + 1}"
            line_of_id[item_id] = line
            shown = tuple("data:" if _is_inline(file) else as_id(file) for file in files)
            try:
                if fault:
                    raise RequestError(fault)
                if not files and any(self._names_files(column) and value != [] for column, value in cells):
                    raise RequestError("it names no file")
                prompt, values = self._filled(cells)
                # A data URL is not shown in the row, so it goes among the values for the item's hash to cover it.
                values += filter(_is_inline, files)
                yield Item(item_id, shown, tuple(map(self._source, files)), prompt, tuple(values))
            except RequestError as error:
                yield Item(item_id, shown, error=f"line {line}: {error}")

    def _cell(self, cells: Cells, column: str) -> Any:
        wanted = plain(column)
        found = [value for name, value in cells if plain(name) == wanted]
        if len(found) > 1:
            raise JobError(f"{self.name} has {len(found)} columns named {show(column)}")
        return next(iter(found), None)

    def _names_files(self, column: str) -> bool:
        return plain(column) in self._files if self._files else bool(_FILE.fullmatch(plain(column)))

    def _named_files(self, line: int, cells: Cells) -> Iterator[Any]:
        columns = [name for name, _ in cells if self._names_files(name)]
        matches = (_FILE.fullmatch(plain(name)) for name in columns)
        kinds = [match[1] for match in matches if match]
        # Several columns are read together only if each names another kind of media, as image and audio do.
        if not self._files and len(kinds) > 1 and (None in kinds or len(set(kinds)) < len(kinds)):
            raise JobError(f"{self.name} has the columns {show(columns)}: say which to read with --file-column")
        if not columns and not self._files:
            used = {"id", *_PROMPTS, *map(plain, self._places)}
            for name, value in cells:
                if plain(name) not in used and is_media(_text(value).strip('"] ')):
                    raise JobError(f"{self.name}, line {line}: to read {show(value)}, give --file-column {show(name)}")
        for column in self._files or columns:
            value = self._cell(cells, column)
            yield from value if isinstance(value, list) else [value]

    def _filled(self, cells: Cells) -> tuple[str | None, list[str]]:
        """The row's prompt, and the cells that went into it."""
        if self._prompt is None:
            given = [_text(self._cell(cells, name)) for name in _PROMPTS if self._has(cells, name)]
            prompt = next(iter(given), None)
            values = given[:1]
        else:
            if absent := [name for name in self.needed if not self._has(cells, name)]:
                raise RequestError(f"it has no {show(absent[0])}")
            values = [_text(self._cell(cells, name)) for name in self._places]
            rest = iter(values)
            prompt = _PLACE.sub(lambda place: place[1] or next(rest), self._prompt)
        if values and not (prompt or "").strip():
            raise RequestError("its prompt is empty")
        return prompt, values

    def _has(self, cells: Cells, column: str) -> bool:
        return plain(column) in (plain(name) for name, _ in cells)

    def _source(self, file: str) -> str:
        if _URL.match(file):
            return file
        for spelling in (file, file.replace("\\", "/")):
            try:
                path = os.path.join(self._root, os.path.expanduser(spelling))  # noqa: PTH111, PTH118 (~a.png is a file)
            except ValueError:
                raise RequestError(f"{show(file)} cannot be a file's name") from None
            if os.path.lexists(path):
                return path
        if re.match(r"[A-Za-z]:[\\/]|\\\\", file):
            raise RequestError(f"{show(file)} is a place on a Windows machine; name it from the manifest's folder")
        return path


def _is_inline(file: str) -> bool:
    return file[:5].lower() == "data:"


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
