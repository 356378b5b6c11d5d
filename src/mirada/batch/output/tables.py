"""The two forms of the output. Each writes a row as bytes, and reads back what a resumed job must know of it."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from mirada.batch.inputs.lines import MAX_LINE
from mirada.batch.records import VERSION, Json, Row

FIELDS = [field.name for field in dataclasses.fields(Row) if field.name != "response"]
# Some readers end a line at these characters, or cannot decode them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FORMULA = re.compile(r"['\t\r\n]|[\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]")


class StoredRow(NamedTuple):
    input_hash: str
    failed: bool
    finish_reason: str | None
    fingerprint: str
    text_hash: int
    """Tells whether a caption is still the one that was written with this row."""

    def matches(self, other: "StoredRow | None") -> bool:
        """Apart from the text, which the user may have corrected."""
        return other is not None and self == other._replace(text_hash=self.text_hash)


class Table(Protocol):
    columns: list[str]
    """The fields that it writes."""

    def header(self) -> bytes: ...

    def encode(self, row: Row) -> bytes: ...

    def read(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Json | None]]:
        """Each whole record, with its fields if it is a row. One that a kill cut short is left out.
        Raises ValueError for anything else."""


def as_stored_row(fields: Json) -> tuple[str, StoredRow]:
    if str(fields["version"]) != str(VERSION):
        raise ValueError(f"it has version {fields['version']}, and this release reads up to {VERSION}")
    return str(fields["id"]), StoredRow(
        input_hash=fields["input_hash"],
        failed=bool(fields["error"]),
        finish_reason=fields["finish_reason"] or None,
        fingerprint=str(fields.get("fingerprint") or ""),
        text_hash=hash_text(str(fields.get("text") or "")),
    )


def hash_text(text: str) -> int:
    """It holds within one process only."""
    return hash(text.strip())


def json_line(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n"


class JsonLines:
    def __init__(self, as_openai: bool = False) -> None:
        self._as_openai = as_openai
        self.columns = FIELDS

    def header(self) -> bytes:
        return b""

    def encode(self, row: Row) -> bytes:
        fields = {name: getattr(row, name) for name in FIELDS}
        if self._as_openai:
            error = row.error and {"code": "request_failed", "message": row.error}
            fields |= {"error": error, "custom_id": row.id, "response": row.response}
        return json_line(fields)

    def read(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Json | None]]:
        for line in lines:
            if line.endswith(b"\n"):
                yield line, json.loads(line) if line.strip() else None


class Csv:
    def __init__(self) -> None:
        self.columns = FIELDS

    def header(self) -> bytes:
        return "\ufeff".encode() + _record(self.columns)  # Without the mark, Excel does not read UTF-8.

    def encode(self, row: Row) -> bytes:
        fields = {name: getattr(row, name) for name in FIELDS}
        fields["json"] = None if row.json is None else json.dumps(row.json, ensure_ascii=False)
        return _record(_cell(fields.get(name)) for name in self.columns)

    def read(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Json | None]]:
        """New rows will follow the header that is read here."""
        csv.field_size_limit(MAX_LINE)
        taken: list[bytes] = []
        ended = False

        def text() -> Iterator[str]:
            nonlocal ended
            for number, line in enumerate(lines):
                if line.endswith(b"\n"):
                    taken.append(line)
                    yield line.decode("utf-8" if number else "utf-8-sig")
            ended = True

        try:
            for number, cells in enumerate(csv.reader(text(), strict=True)):
                if number == 0:
                    self.columns = cells
                    if not {"version", "id", "error", "finish_reason", "input_hash"} <= set(cells):
                        raise ValueError("its header was changed")
                fields = {name: cell.removeprefix("'") for name, cell in zip(self.columns, cells, strict=False)}
                yield b"".join(taken), fields if number and any(cells) else None
                taken.clear()
        except csv.Error as error:
            if not ended:
                raise ValueError(str(error)) from None


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running the text. Text that has one gets another, so it can be undone."""
    if value is None or value in ([], ()):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "'" + text if _FORMULA.match(text) else text


def _record(cells: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")
