"""Parquet, a row at a time."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dataworkers.core.libraries import require
from dataworkers.formats.compression import COMPRESSED_START
from dataworkers.formats.files import open_stored
from dataworkers.formats.problems import File, damaged, name_of

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

_BUFFER_BYTES = 2**20  # for each column; without it, pyarrow reads a whole row group at once
_BATCH_BYTES, _BATCH_ROWS = 2**20, 1024


def parquet(
    file: File, columns: Sequence[str] | None = None
) -> Generator[dict[str, Any], None, None]:
    """A dict of Python values for each row. Only the bytes of `columns` are read, if it is given.

    To choose columns in `Shards`, pass `functools.partial(parquet, columns=[...])`.
    """
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise ValueError(f"columns must be a list of one or more names, or None, not {columns!r}")
    arrow = require("pyarrow", "formats", "Reading Parquet")
    reader_class = require("pyarrow.parquet", "formats", "Reading Parquet").ParquetFile
    name = name_of(file)
    with open_stored(file, streaming=False) as stored:
        if COMPRESSED_START.match(stored.read(10)):
            raise ValueError(f"{name} is compressed whole, and Parquet needs to seek. Unpack it")
        try:
            # All reads stay on this thread, which is where the loader's `retries` apply.
            reader = reader_class(
                stored, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            _check_columns(name, reader, columns)
            yield from _rows(name, reader, None if columns is None else list(columns))
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if failure := getattr(stored.raw, "failure", None):
                raise failure from None
            is_of_system = isinstance(error, OSError) and error.errno is not None
            if is_of_system or isinstance(error, (MemoryError, NotImplementedError)):
                error.add_note(f"while reading {name}")
                raise
            # pyarrow reports much damage as an OSError, which would be tried again.
            raise damaged(name, f"it is not valid Parquet ({str(error).strip()})") from None


def _check_columns(name: str, reader: ParquetFile, columns: Sequence[str] | None) -> None:
    """pyarrow ignores an unknown column, and a dict would hide one that has another's name."""
    names = reader.schema_arrow.names
    # A dot may be part of a name, so the paths are taken in their parts.
    paths = reader.reader.column_paths
    known = {".".join(path[: end + 1]) for path in paths for end in range(len(path))}
    for column in names if columns is None else columns:
        if names.count(column) > 1:
            raise ValueError(f"{name} has several columns called {column!r}; rename them")
        if column not in known:
            raise ValueError(f"{name} has no column {column!r}; its columns are {names}")


def _rows(name: str, reader: ParquetFile, columns: list[str] | None) -> Iterator[dict[str, Any]]:
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        batch_rows, missing = min(max(fitting, 1), _BATCH_ROWS), group.num_rows
        for batch in reader.iter_batches(batch_rows, [index], columns, use_threads=False):
            missing -= batch.num_rows
            yield from batch.to_pylist()
        if missing:
            raise damaged(name, f"row group {index} lacks {missing} of its rows")
