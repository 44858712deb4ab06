"""Chooses a file's reader by its extension, and reads a whole file as one table."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dataworkers.core.libraries import require
from dataworkers.formats.arrow_rows import arrow
from dataworkers.formats.csv_rows import LateTypeError, csv
from dataworkers.formats.files import extension_of
from dataworkers.formats.json_array import json
from dataworkers.formats.json_lines import jsonl
from dataworkers.formats.parquet_rows import parquet
from dataworkers.formats.problems import File, check_columns, checked_names, name_of
from dataworkers.formats.records import Records
from dataworkers.formats.tar_samples import tar
from dataworkers.formats.text_lines import text

if TYPE_CHECKING:
    from pyarrow import Table

Read = Callable[[File], Records]

READERS: dict[str, Read] = {
    **dict.fromkeys(["csv", "tsv"], csv),
    **dict.fromkeys(["parquet", "pq"], parquet),
    **dict.fromkeys(["arrow", "arrows", "feather", "ipc"], arrow),
    **dict.fromkeys(["jsonl", "ndjson"], jsonl),
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz", "tzst"], tar),
    "json": json,
    "txt": text,
}


def reader_of(file: File) -> Read:
    if (read := READERS.get(extension_of(file))) is None:
        raise ValueError(
            f"{name_of(file)} has none of the extensions {', '.join(READERS)}; leave it out by a "
            "glob, or name its reader, as in dw.Shards(files, dw.formats.csv)"
        )
    return read


def by_extension(file: File) -> Records:
    return reader_of(file)(file)


def check_extensions(files: Iterable[object]) -> None:
    """Refuse any file whose extension picks no reader."""
    usual = tuple(f".{name}{end}" for name in READERS for end in ("", ".gz", ".zst"))
    for file in files:
        if not isinstance(file, (str, os.PathLike)):
            raise TypeError(f"{file!r:.200} is no path or URL, so Shards needs a read function")
        if not os.fspath(file).endswith(usual):
            reader_of(file)


def is_format(read: object) -> bool:
    """Whether it is one of our readers, whose call has no effect until it is read."""
    function = read.func if type(read) is partial else read
    return any(function is own for own in (by_extension, *READERS.values()))


def read_table(file: File, columns: Sequence[str] | None = None) -> Table:
    """Return all rows of a file, whose extension picks the reader."""
    read, columns = reader_of(file), checked_names("columns", columns)
    records = read(file, columns) if read in (csv, parquet, arrow) else read(file)
    return table_of(name_of(file), records, columns)


def table_of(name: str, records: Iterable[Any], columns: Sequence[str] | None = None) -> Table:
    """Return all the records of the file `name`."""
    pyarrow = require("pyarrow", "formats", "Reading tables")
    if not isinstance(records, Records):
        parts = [list(records)]
    else:
        try:
            parts = [block.records for block in records.blocks(0)]
        except LateTypeError:
            parts = [block.records for block in records.blocks(0, is_held=True)]
    if not parts:
        return pyarrow.table({column: [] for column in columns or ()})
    if type(parts[0]) is not list:
        return pyarrow.Table.from_batches(parts)
    rows = [row for part in parts for row in part]
    if any(type(row) is not dict for row in rows):
        raise ValueError(f"{name} is no table, as its records have no named fields")
    names = list({key: None for row in rows for key in row})
    check_columns(name, names, columns or ())
    try:
        return pyarrow.table({key: [row.get(key) for row in rows] for key in columns or names})
    except (pyarrow.ArrowException, OverflowError) as error:
        raise ValueError(f"{name} has a field whose values differ in type ({error})") from None
