"""Parquet, as blocks of Arrow columns."""

from __future__ import annotations

import os
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import numpy as np

from dataworkers.core.libraries import require
from dataworkers.formats.compression import COMPRESSED_START
from dataworkers.formats.files import open_stored
from dataworkers.formats.problems import File, damaged, name_of
from dataworkers.formats.records import Blocks, RecordBlock, Records

if TYPE_CHECKING:
    from pyarrow import RecordBatch
    from pyarrow.parquet import ParquetFile

_BUFFER_BYTES = 2**20  # for each column; without it, pyarrow reads a whole row group at once
_BLOCK_BYTES = 2**21
_FIRST_ROWS = 256  # Only decoded rows show their size, as a dictionary can hide any amount.


def parquet(file: File, columns: Sequence[str] | None = None) -> Records:
    """A dict of Python values for each row. Only the bytes of `columns` are read, if it is given.

    To choose columns in `Shards`, pass `functools.partial(parquet, columns=[...])`.
    """
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise ValueError(f"columns must be a list of one or more names, or None, not {columns!r}")
    return Records(partial(_read, file, None if columns is None else list(columns)))


def _read(file: File, columns: list[str] | None, start: int) -> Blocks:
    arrow = require("pyarrow", "formats", "Reading Parquet")
    reader_class = require("pyarrow.parquet", "formats", "Reading Parquet").ParquetFile
    name = name_of(file)
    with open_stored(file, streaming=False) as stored:
        if COMPRESSED_START.match(stored.read(10)):
            raise ValueError(f"{name} is compressed whole, and Parquet needs to seek. Unpack it")
        # pyarrow reads a file of its own without taking the interpreter's lock.
        source = stored if "://" in os.fspath(file) else arrow.OSFile(os.fsencode(stored.name))
        try:
            # All reads stay on this thread, which is where the loader's `retries` apply.
            with closing(source):
                reader = reader_class(
                    source,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
                yield from _blocks(name, reader, columns, start)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if failure := getattr(stored.raw, "failure", None):
                raise failure from None
            is_of_system = isinstance(error, OSError) and error.errno is not None
            if is_of_system or isinstance(error, (MemoryError, NotImplementedError)):
                error.add_note(f"while reading {name}")
                raise
            # pyarrow reports much damage as an OSError, which would be tried again.
            raise damaged(name, f"it is not valid Parquet ({str(error).strip()})") from None


def _blocks(name: str, reader: ParquetFile, columns: list[str] | None, start: int) -> Blocks:
    leaves = _leaves(name, reader, columns)
    groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
    footer = [(group.num_rows, group.total_byte_size) for group in groups]
    checksum = np.uint32(zlib.crc32(repr(footer).encode()))
    starts = list(accumulate((group.num_rows for group in groups), initial=0))
    stop, rows = bisect_right(starts, start) - 1, _FIRST_ROWS
    while (index := stop) < len(groups):
        # Small row groups are read together, as each call has a cost and ends a block.
        stop = max(index + 1, bisect_right(starts, starts[index] + rows) - 1)
        first, end = starts[index], starts[stop]
        chunks = (group.column(leaf) for group in groups[index:stop] for leaf in leaves)
        most = _fitting(end - first, sum(chunk.total_uncompressed_size for chunk in chunks))
        span = list(range(index, stop))
        for batch in reader.iter_batches(min(rows, most), span, columns, use_threads=False):
            _check_text(batch)
            rows = _fitting(len(batch), batch.get_total_buffer_size())
            reader.reader.set_batch_size(min(rows, most))
            checksums = cast("Sequence[int]", np.broadcast_to(checksum, len(batch)))
            yield RecordBlock(first, batch, checksums)
            first += len(batch)
        if first != end:
            raise damaged(
                name, f"it lacks {end - first} rows of the row groups {index} to {stop - 1}"
            )


def _fitting(rows: int, size: int) -> int:
    """Return how many rows make a block, if `rows` of them take `size` bytes."""
    return max(_BLOCK_BYTES * rows // max(size, rows, 1), 1)


def _leaves(name: str, reader: ParquetFile, columns: list[str] | None) -> set[int]:
    """Return the numbers of the stored columns that make up `columns`, or refuse a wrong name."""
    names = reader.schema_arrow.names
    # A dot may be part of a name, so the paths are taken in their parts.
    known: dict[str, list[int]] = {}
    for leaf, path in enumerate(reader.reader.column_paths):
        for prefix in accumulate(path, "{}.{}".format):
            known.setdefault(prefix, []).append(leaf)
    # pyarrow ignores an unknown column, and a dict would hide one that has another's name.
    for column in columns or names:
        if names.count(column) > 1:
            raise ValueError(f"{name} has several columns called {column!r}; rename them")
        if column not in known:
            raise ValueError(f"{name} has no column {column!r}; its columns are {names}")
    return {leaf for column in columns or names for leaf in known[column]}


def _check_text(batch: RecordBatch) -> None:
    """Raise `UnicodeDecodeError` for damaged text now, while the error can still name the file."""
    try:
        batch.validate(full=True)
    except ValueError:
        batch.to_pylist()  # Validation alone would also refuse odd values that Python can hold.
