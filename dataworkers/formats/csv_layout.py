"""Finds a CSV file's delimiter and its header, and refuses to guess where they are in doubt."""

from __future__ import annotations

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_DELIMITERS = (b",", b";", b"\t", b"|")
_SAMPLED_ROWS = 200
_FEWEST_BELOW = 5  # So many rows of numbers show that text above them is no data.
_is_number = re.compile(rb"\s*[+-]?\d*[.,]?\d+([eE][+-]?\d+)?\s*").fullmatch
_is_missing = re.compile(rb"\s*(|#?N/?A|NaN|NULL|-?inf)\s*", re.IGNORECASE).fullmatch
_is_date = re.compile(rb"\s*\d+[-/.:]\d+[-/.:]\d").match
_is_year = re.compile(rb"(19|20)\d\d").fullmatch
ONE_COLUMN = '. For one column with decimal commas, give delimiter=";" and decimal=","'


class CsvRow(NamedTuple):
    start: int
    end: int
    cells: list[bytes]

    @property
    def filled(self) -> list[int]:
        return [number for number, cell in enumerate(self.cells) if cell.strip()]


class CsvLayout(NamedTuple):
    delimiter: bytes
    names: list[str]
    start: int  # the offset of the first row of data


def is_number_or_gap(cell: bytes) -> bool:
    return bool(_is_number(cell) or _is_missing(cell))


def rows_in(data: bytes, delimiter: bytes, start: int = 0) -> Iterator[CsvRow]:
    """Split `data` as pyarrow does, which is quicker but does not say where a row was."""
    own = re.escape(delimiter)
    field = re.compile(rb'(?:"((?:[^"]++|"")*+)"?)?([^%b\r\n]*+)(%b|\r\n?|\n|\Z)' % (own, own))
    cells = []
    for found in field.finditer(data, start):
        cells.append((found[1] or b"").replace(b'""', b'"') + found[2])
        if found[3] != delimiter:
            yield CsvRow(start, found.end(), cells)
            start, cells = found.end(), []


def find_layout(
    name: str, head: bytes, delimiter: str | None, header: int | None, names: Sequence[str] | None
) -> CsvLayout:
    """Find the delimiter, the names of the columns and the start of the data.

    `head` is the start of the file `name`. The other arguments are the options of `formats.csv`.
    """
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    if header is not None:
        start = max(start, sum(map(len, head.splitlines(keepends=True)[: header - 1])))
    own = delimiter.encode() if delimiter else _find_delimiter(name, head, start)
    rows = _sample(head, own, start)
    if not rows or (names is not None and header is None):
        return CsvLayout(own, list(names or ()), start)
    row = rows[0] if header is not None else _find_header(name, head, rows)
    return CsvLayout(own, list(names or (cell.decode().strip() for cell in row.cells)), row.end)


def _sample(head: bytes, delimiter: bytes, start: int) -> list[CsvRow]:
    rows = (row for row in rows_in(head, delimiter, start) if any(map(bytes.strip, row.cells)))
    return list(itertools.islice(rows, _SAMPLED_ROWS))


def _usual_width(rows: list[CsvRow]) -> tuple[float, int]:
    """Return the share of rows that have the most common number of cells, and that number."""
    widths = Counter(len(row.cells) for row in rows)
    return max(((count / len(rows), width) for width, count in widths.items()), default=(0, 0))


def _find_delimiter(name: str, head: bytes, start: int) -> bytes:
    """Return the delimiter that gives the largest share of rows the same number of cells."""
    usual = {own: _usual_width(_sample(head, own, start)) for own in _DELIMITERS if own in head}
    counts = {own: count for own, (count, width) in usual.items() if width > 1}
    best = [own for own, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and b"\t" not in best:
        raise ValueError(
            f"both {best[0].decode()!r} and {best[1].decode()!r} could divide the columns of "
            f"{name}; say which with formats.csv's option delimiter="
        )
    return b"\t" if b"\t" in best else best[0] if best else b","


def _find_header(name: str, head: bytes, rows: list[CsvRow]) -> CsvRow:
    """Return the first row that is as wide as the table, and is no title with empty cells."""
    width = _usual_width(rows)[1]
    wide = [row for row in rows if len(row.cells) == width]
    used = len({number for row in wide for number in row.filled})
    header = next((r for r in wide if r.filled[0] or len(r.filled) > used // 2), wide[0])
    below = [row.cells for row in wide if row.start > header.start]
    numbers = [cell for cell in header.cells if _is_number(cell)]
    if (at := rows.index(header)) == 0:
        is_doubtful = _may_be_data(header, numbers, below)
    else:
        is_set_apart = rows[at - 1].end < header.start
        has_numbers = any(_is_number(cell) for cells in below for cell in cells)
        is_doubtful = bool(numbers) or not (is_set_apart or has_numbers)
    if is_doubtful or _has_second_header(below):
        hint = ONE_COLUMN if len(rows[0].cells) == 1 and width == 2 else ""
        raise ValueError(
            f"it is not clear that line {len(head[: header.start].splitlines()) + 1} of {name} is "
            "its header, with only data below. Give formats.csv the line above the data as "
            f"header=, and names=[...] if no such line names the columns; or check delimiter={hint}"
        )
    return header


def _may_be_data(first: CsvRow, numbers: list[bytes], below: list[list[bytes]]) -> bool:
    """Whether a first row has a number, a date or a text that recurs, and no word above numbers.

    Numbers that count up are names: pandas' own, or years. Beside text, a few may do so by chance.
    """
    columns = [(top, rest) for top, *rest in zip(first.cells, *below, strict=True) if top.strip()]
    for top, rest in columns:
        is_word = top.strip()[:1].isalpha() and not _is_missing(top)
        if is_word and all(map(is_number_or_gap, rest)) and any(map(_is_number, rest)):
            return False
    if numbers:
        start = int(numbers[0]) if len(numbers) > 1 and _is_year(numbers[0]) else 0
        is_counting = numbers == [b"%d" % (start + number) for number in range(len(numbers))]
        return not (is_counting and (start or len(numbers) >= min(len(columns), 3)))
    return any(
        top in rest or (_is_date(top) and not any(map(_is_number, rest))) for top, rest in columns
    )


def _has_second_header(below: list[list[bytes]]) -> bool:
    """Whether text heads every column of numbers, as in a row of units."""
    columns = zip(*below, strict=True) if len(below) > _FEWEST_BELOW else ()
    tops = [top for top, *rest in columns if all(map(_is_number, rest))]
    return not any(map(_is_number, tops)) and not all(map(_is_missing, tops))
