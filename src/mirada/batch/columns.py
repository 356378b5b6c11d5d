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

from mirada.batch.folders import is_media
from mirada.batch.records import Item, JobError, as_id
from mirada.core.checks import show
from mirada.core.errors import RequestError

Cells = Sequence[tuple[str, Any]]
Record = tuple[int, Cells, str | None]
"""Its line, its cells by column, and what is wrong with it."""

_PLACE = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")  # other braces, such as JSON's, are text
_FILE = re.compile(
    r"(image|video|audio|document|pdf)s?(?:file|filename|path|url)?s?|(?:file|filename|filepath|path|url)s?"
)
_PROMPTS = ("prompt", "question")
_LONGEST_NAME = 1000
_URL = re.compile(r"[a-z][a-z\d+.-]+://|data:", re.IGNORECASE)


def plain(column: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one column."""
    return column if len(column) > _LONGEST_NAME else _plain(column)  # a cell may be a whole file in base64


@functools.lru_cache(4096)
def _plain(column: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", column).casefold())


class Columns:
    def __init__(self, manifest: Path, prompt: str | None, file_columns: Sequence[str]) -> None:
        self._root, self._prompt, self._files = manifest.parent, prompt, [plain(name) for name in file_columns]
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
        lines: dict[str, int] = {}
        repeats: Counter[str] = Counter()
        for number, (line, cells, fault) in enumerate(records, 1):
            own = _text(self._cell(cells, "id")).strip()
            files = tuple(filter(None, (_text(name).strip() for name in self._named_files(line, cells))))
            name = base = as_id(own or (files[0] if files and files[0][:5].lower() != "data:" else f"row {number}"))
            if own and name in lines:
                raise JobError(f"{self.name} has the id {show(own)} on lines {lines[name]} and {line}; ids must differ")
            while name in lines:
                repeats[base] += 1
                name = f"{base}#{repeats[base] + 1}"
            lines[name] = line
            shown = tuple("data:" if file[:5].lower() == "data:" else as_id(file) for file in files)
            try:
                if fault:
                    raise RequestError(fault)
                if not files and any(self._names_files(column) and value != [] for column, value in cells):
                    raise RequestError("it names no file")
                prompt, values = self._filled(cells)
                inline = (file for file, short in zip(files, shown, strict=True) if short == "data:")
                yield Item(name, shown, tuple(map(self._source, files)), prompt, (*values, *inline))
            except RequestError as error:
                yield Item(name, shown, error=f"line {line}: {error}")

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
        kinds = [match[1] for name in columns if (match := _FILE.fullmatch(plain(name)))]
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
        if self._prompt is None:
            given = [_text(self._cell(cells, name)) for name in _PROMPTS if self._has(cells, name)]
            prompt, values = next(iter(given), None), given[:1]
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


def _text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
