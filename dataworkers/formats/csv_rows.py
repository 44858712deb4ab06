"""CSV and TSV, as blocks of Arrow columns whose types come from the start of the file."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from zlib import crc32

import numpy as np

from dataworkers.core.checks import check_choice, whole_number
from dataworkers.core.libraries import require
from dataworkers.formats.csv_layout import ONE_COLUMN, find_layout, rows_in
from dataworkers.formats.lines import LineFile, Parsed, quoting
from dataworkers.formats.problems import File, check_columns, checked_names, name_of
from dataworkers.formats.records import Blocks, Query, Records

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, DataType, Table

_HEAD_BYTES = 2**20
_SCANNED_BYTES = 2**16  # So few stay in the processor's cache.
_GROUPED = r"\d{1,3}(([,' \x{a0}\x{202f}]\d{3})+([.,]\d+)?|(\.\d{3})+,\d+)"
_NUMBER = rf"^\s*[+-]?({_GROUPED}|\d*[.,]?\d+([eE][+-]?\d+)?)\s*$"
# These marks stand where no separator of thousands can, as one does in "1,234".
_DECIMAL_COMMA, _DECIMAL_POINT = (
    rf"^\s*[+-]?(0?{mark}\d|\d{{4,}}{mark}|\d+{mark}(\d\d?|\d{{4,}})(\D|$))"
    for mark in (",", r"\.")
)
_PADDED, _TOO_LONG = r"^\s*0\d+\s*$", r"^\s*-?\d{19,}\s*$"
_NOT_UTF8 = 'is not UTF-8; give formats.csv its encoding, such as encoding="cp1252" or "utf-16"'


class LateTypeError(ValueError):
    """A value does not fit the type that the start of its file gave to its column."""


class CsvOptions(NamedTuple):
    columns: list[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    names: list[str] | None = None
    types: Mapping[str, Any] = {}


def csv(
    file: File,
    columns: Sequence[str] | None = None,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | None = None,
    names: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    compression: str | None = None,
) -> Records:
    """A dict for each row that is not blank. What is not stated is found in the first MiB.

    Args:
        delimiter: The character between cells.
        decimal: "." or ",".
        header: The number of the line that names the columns, counted from 1.
        names: The columns' names. Without `header`, the file has none of its own.
        types: Arrow types or their names, such as "float32" or "string", for some columns.
        encoding: The name of a codec, for a file that is not UTF-8.
        compression: A suffix such as "gz", for a file whose name lacks it.
    """
    if delimiter is not None and len(delimiter.encode()) != 1:
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}")
    check_choice("decimal", decimal or ".", ".", ",")
    options = CsvOptions(
        checked_names("columns", columns),
        delimiter,
        decimal,
        None if header is None else whole_number("header", header, 1),
        checked_names("names", names),
        types or {},
    )
    lines = LineFile(file, compression, encoding)
    return Records(partial(_read, lines, options), lines.measure)


def _read(lines: LineFile, options: CsvOptions, query: Query) -> Blocks:
    parser = _CsvParser(lines, options, query)
    if parser.layout.names:
        lines = replace(lines, delimiter=parser.layout.delimiter)
        with lines.open() as content:
            yield from lines.blocks(content, query, parser.parse)


class _CsvParser:
    """Parses any part of a CSV file alike, by what it has learnt from the file's start."""

    def __init__(self, lines: LineFile, options: CsvOptions, query: Query) -> None:
        self._arrow = require("pyarrow", "formats", "Reading CSV")
        self._csv = require("pyarrow.csv", "formats", "Reading CSV")
        self._compute = require("pyarrow.compute", "formats", "Reading CSV")
        self._lines, self._name = lines, name_of(lines.file)
        needed, head_bytes = query.columns, -1 if query.is_held else _HEAD_BYTES
        with lines.open() as content:
            head = content.file.read(head_bytes)
        if is_cut := len(head) == head_bytes:
            head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
        if b"\0" in head[:4] or head.decode(errors="ignore").encode() != head:
            raise ValueError(f"{self._name} {_NOT_UTF8}")
        if is_cut and not head:
            raise ValueError(f"{self._name} has no line break in its first MiB, so it is not CSV")
        self.layout = find_layout(
            self._name, head, options.delimiter, options.header, options.names
        )
        delimiter, names, start = self.layout
        while quoting(head[start:], delimiter)[0]:
            head = head[: head.rfind(b"\n", 0, head.replace(b'""', b"..").rfind(b'"')) + 1]
        # A delimiter at the end of each line makes columns that have no name.
        named = [name for number, name in enumerate(names) if name or not number]
        check_columns(self._name, named, [*(options.columns or named), *options.types])
        self._names = [name or "\0" * number for number, name in enumerate(names)]
        self._columns = [n for n in options.columns or named if needed is None or n in needed]
        self._columns = self._columns or named[:1]
        self._decimal, self._given = options.decimal or ".", options.types
        self._blank_row = re.compile(rb"\n[ \t%b]++(?![^\r\n])" % re.escape(delimiter))
        if names:
            self._types = self._find_types(self._without_blank_rows(head[start:]), options.decimal)

    def _find_types(self, head: bytes, decimal: str | None) -> dict[str, DataType]:
        string, start = self._arrow.string(), self.layout.start
        texts = self._table(start, head, dict.fromkeys(self._names, string), self._names)
        table = self._table(start, head, {}, self._names)
        unread = self._unread_numbers(table) if self.layout.delimiter != b"," else []
        if decimal is None and any(self._find(texts[n], _DECIMAL_COMMA) >= 0 for n in unread):
            self._decimal = ","
            table = self._table(start, head, {}, self._names)
        dotted = self._may_be_thousands(table, texts) if decimal is None else []
        table = table.select([name for name in self._columns if name not in self._given])
        for name in [*self._unread_numbers(table), *set(dotted) & set(table.column_names)]:
            row = max(self._find(texts[name], "[.,]"), 0)
            fault = (
                f"has {texts[name][row].as_py()!r} in the column {name!r}, whose separators are in "
                f'doubt. Give formats.csv decimal="{"." if name in dotted else ","}", or '
                f"types={{{name!r}: 'string'}} for text"
            )
            self._refuse(start, head, row, fault)
        types = dict(zip(table.column_names, table.schema.types, strict=True))
        for name, kind in types.items():
            # As numbers, these ids would lose their zeros or their last digits.
            pattern = {"int64": _PADDED, "double": _TOO_LONG}.get(str(kind))
            if pattern and self._find(texts[name], pattern) >= 0:
                types[name] = string
        return types | dict(self._given)

    def _unread_numbers(self, table: Table) -> list[str]:
        """The columns that became text, though they hold only numbers with some separator."""
        compute, found = self._compute, []
        missing = self._arrow.array(self._csv.ConvertOptions().null_values)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.type == "string":
                values = column.filter(compute.invert(compute.is_in(column, missing)))
                if compute.all(compute.match_substring_regex(values, _NUMBER)).as_py():
                    found += [name] * (self._find(values, "[.,]") >= 0)
        return found

    def _may_be_thousands(self, table: Table, texts: Table) -> list[str]:
        """The columns with numbers such as 1.234, if nothing shows that those are fractions.

        Spreadsheets put semicolons between cells where the point separates thousands.
        """
        floats = [name for name in table.column_names if table[name].type == "double"]
        dotted = [name for name in floats if self._find(texts[name], r"\.") >= 0]
        is_shown = any(self._find(texts[name], _DECIMAL_POINT) >= 0 for name in dotted)
        return [] if is_shown or self.layout.delimiter != b";" else dotted

    def _find(self, texts: ChunkedArray, pattern: str) -> int:
        """Return the first row that matches, or -1."""
        matches = self._compute.match_substring_regex(texts, pattern)
        return int(self._compute.index(matches, True).as_py())

    def parse(self, offset: int, data: bytes, crc: int) -> Parsed:
        crc = crc32(data, crc)
        above = min(max(self.layout.start - offset, 0), len(data))
        offset, data = offset + above, self._without_blank_rows(data[above:])
        self._check_quotes(offset, data)
        table = self._table(offset, data, self._types, self._columns)
        whole = [n for n in self._columns if n not in self._given and self._types[n] == "int64"]
        if whole and _may_be_padded(data, self.layout.delimiter):
            texts = self._table(offset, data, dict.fromkeys(whole, "string"), whole)
            for name in whole:
                if (row := self._find(texts[name], _PADDED)) >= 0:
                    self._refuse_type(offset, data, row, name, repr(texts[name][row].as_py()))
        for batch in table.to_batches():
            yield batch, [crc]

    def _check_quotes(self, offset: int, data: bytes) -> None:
        """Refuse Spark's way to write a quote, which would end its cell's quotes too early."""
        own = re.escape(self.layout.delimiter)
        if b"\\" in data and re.search(rb'\\"[^"%b\r\n]' % own, data):
            for cell in re.finditer(rb'(?:"((?:[^"]++|"")*+)")?([^%b\r\n]*+)' % own, data):
                if cell[2] and (cell[1] or b"").endswith(b"\\"):
                    raise ValueError(
                        f"{self._lines.where(offset + cell.start())}, escapes a quote by a "
                        "backslash. Write quotes doubled, as Spark does with escape='\"'"
                    )

    def _without_blank_rows(self, data: bytes) -> bytes:
        """Turn rows of empty cells into empty lines, which keeps the offsets of all others."""
        if data[:1] not in b" \t" + self.layout.delimiter and not self._blank_row.search(data):
            return data
        rows = rows_in(data, self.layout.delimiter)
        own = (data[row.start : row.end] for row in rows)
        blank = b" \t\r\n" + self.layout.delimiter
        return b"".join(row if row.strip(blank) else b"\n" * len(row) for row in own)

    def _table(self, offset: int, data: bytes, types: Mapping[str, Any], names: list[str]) -> Table:
        module, data = self._csv, data or b"\n"
        reading = module.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        parsing = module.ParseOptions(delimiter=self.layout.delimiter.decode())
        converting = module.ConvertOptions(
            column_types=types, include_columns=names, decimal_point=self._decimal
        )
        try:
            return module.read_csv(self._arrow.BufferReader(data), reading, parsing, converting)
        except self._arrow.ArrowInvalid as error:
            self._explain(offset, data, str(error))

    def _explain(self, offset: int, data: bytes, message: str) -> NoReturn:
        found = re.search(r"(?:column #(\d+): )?Row #(\d+): (.*)", message, re.DOTALL)
        column, row, cause = found.groups() if found else (None, "1", message)
        if "invalid UTF8" in cause:
            self._refuse(offset, data, int(row) - 1, _NOT_UTF8)
        if column is not None:
            value = cause.rpartition("invalid value")[2].strip() if "'" in cause else "a value"
            self._refuse_type(offset, data, int(row) - 1, self._names[int(column)], value)
        advice = "Mend or remove it, or give formats.csv the right delimiter= and header="
        advice += ONE_COLUMN * (len(self._names) == 1 and self.layout.delimiter == b",")
        self._refuse(offset, data, int(row) - 1, f"does not fit the header ({cause}). {advice}")

    def _refuse_type(self, offset: int, data: bytes, row: int, name: str, value: str) -> NoReturn:
        origin = "types= says" if name in self._given else "the first MiB shows"
        fault = (
            f"has {value} in the column {name!r}, whose type is {self._types[name]} as {origin}. "
            f"Give formats.csv one that fits all of it, as in types={{{name!r}: 'float64'}} or "
            "'string'"
        )
        self._refuse(offset, data, row, fault, LateTypeError)

    def _refuse(
        self, offset: int, data: bytes, row: int, fault: str, kind: type[Exception] = ValueError
    ) -> NoReturn:
        """Raise an error that names the line of `row`, which counts from the start of `data`."""
        rows = rows_in(data, self.layout.delimiter)
        starts = (start for start, end, _ in rows if data[start:end].strip(b"\r\n"))
        start = next(itertools.islice(starts, row, None), 0)
        raise kind(f"{self._lines.where(offset + start)}, {fault}") from None


def _may_be_padded(data: bytes, delimiter: bytes) -> bool:
    """Whether some cell may begin with a zero and a digit, which is far quicker than parsing."""
    whole = np.frombuffer(data, np.uint8)
    for start in range(0, len(whole), _SCANNED_BYTES):
        codes = whole[start : start + _SCANNED_BYTES + 2]
        # Line breaks, spaces and quotes all sort before the comma.
        begins = (codes[:-2] < ord(",")) | (codes[:-2] == delimiter[0])
        if (begins & (codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10)).any():
            return True
    return data[:1] == b"0"
