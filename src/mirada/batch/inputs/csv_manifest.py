"""Reads a table as people and spreadsheets save it."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from mirada.batch.inputs.columns import Columns, Record, plain
from mirada.batch.inputs.folders import is_media
from mirada.batch.inputs.lines import MAX_LINE
from mirada.batch.records import JobError
from mirada.core.checks import show

HEADER_LINES = 50
HEADER_LENGTH = 1 << 18  # Only so many characters of a line are searched for names.
_DELIMITERS = ",;\t|"


class _SplitLine(NamedTuple):
    """A line near the top of the table, as it reads with one of the delimiters."""

    number: int
    delimiter: str
    cells: list[str]


def csv_records(lines: Iterator[str], columns: Columns) -> Iterator[Record]:
    top = list(itertools.islice(lines, HEADER_LINES))
    above, delimiter = _find_header(top, columns)
    rest = itertools.chain(top[above:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        while not header[-1]:
            header.pop()
        line = above + reader.line_num + 1
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not _repeats(header, cells):
                fault = None
                if any(cells[len(header) :]):
                    fault = f"it has more cells than the header's {len(header)}; quote text that has {show(delimiter)}"
                elif lacking := next(filter(columns.reads, header[len(cells) :]), None):
                    fault = f"it has {len(cells)} of the header's {len(header)} cells, and none for {show(lacking)}"
                yield line, list(zip(header, cells, strict=False)), fault
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise JobError(f"{columns.name}, line {line}: a quote is not closed, or not doubled ({error})") from None


def notes_on(lines: Iterator[str], columns: Columns) -> tuple[str, ...]:
    """The header is found by a guess, and a wrong one would lose the rows above it."""
    top = list(itertools.islice(lines, HEADER_LINES))
    above, _ = _find_header(top, columns)
    if not any(map(str.strip, top[:above])):
        return ()
    return (f"Line {above + 1} of {columns.name} is taken for the header, and what is above it is left out.",)


def _repeats(header: list[str], cells: list[str]) -> bool:
    pairs = zip(header, cells, strict=False)
    return len(cells) >= len(header) and all(plain(name) == plain(cell) for name, cell in pairs)


def _find_header(top: list[str], columns: Columns) -> tuple[int, str]:
    """The lines above it, and its delimiter. It is the line with the most names that mean something."""
    csv.field_size_limit(MAX_LINE)
    filled = [(number, line[:HEADER_LENGTH]) for number, line in enumerate(top) if line.strip()]
    splits = [
        _SplitLine(number, delimiter, _cells(line, delimiter)) for number, line in filled for delimiter in _DELIMITERS
    ]
    if not splits:
        raise JobError(f"{columns.name} is empty")
    first_file = next((split.number for split in splits if any(map(is_media, split.cells))), len(top))
    candidates = [split for split in splits if split.number < first_file] or splits[: len(_DELIMITERS)]
    if first_file == len(top):
        # In a table of text, a row such as "An image, video, or audio?" is no header.
        candidates = [split for split in candidates if columns.has_prompts(split.cells)] or candidates

    def likeness_to_a_header(split: _SplitLine) -> tuple[int, int]:
        return columns.known(split.cells), sum(1 for cell in split.cells if cell)

    above, delimiter, header = max(candidates, key=likeness_to_a_header)
    if missing := columns.missing(header):
        raise JobError(f"{columns.name} has no column {show(missing[0])}; line {above + 1} has {show(header)}")
    if not columns.known(header):
        wanted = "a header with a column such as file or prompt, or --file-column"
        raise JobError(f"{columns.name} needs {wanted}; line {above + 1} has {show(header)}")
    return above, delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
