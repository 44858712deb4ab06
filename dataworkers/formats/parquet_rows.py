"""Parquet, as blocks of Arrow columns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from dataworkers.core.libraries import require
from dataworkers.formats.columnar import Columnar, blocks_of, first_row, open_columnar
from dataworkers.formats.problems import File, check_columns, checked_names, damaged
from dataworkers.formats.records import Blocks, FileExtent, Query, Records

if TYPE_CHECKING:
    from pyarrow import Array, RecordBatch
    from pyarrow.parquet import ParquetFile

_BUFFER_BYTES = 2**20  # for each column; without it, pyarrow reads a whole row group at once
_BLOCK_BYTES = 2**21
_FIRST_ROWS = 256  # Only decoded rows show their size, as a dictionary can hide any amount.


def parquet(file: File, columns: Sequence[str] | None = None) -> Records:
    """A dict of Python values for each row. Only the bytes of `columns` are read, if given."""
    read = partial(_read, file, checked_names("columns", columns))
    return Records(read, partial(_measure, file), is_columnar=True)


def _reader(opened: Columnar) -> ParquetFile:
    # All reads stay on this thread, which is where the loader's `retries` apply.
    return require("pyarrow.parquet", "formats", "Reading Parquet").ParquetFile(
        opened.source,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # Spark's dates, such as 9999-12-31, overflow as "ns".
    )


def _sizes(reader: ParquetFile) -> list[tuple[int, int]]:
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _measure(file: File) -> FileExtent:
    with open_columnar(file, "Parquet") as opened:
        reader = _reader(opened)
        rows = sum(rows for rows, _ in _sizes(reader))
        return FileExtent(rows, opened.nbytes, reader.num_row_groups, reader.schema_arrow)


def _read(file: File, columns: list[str] | None, query: Query) -> Blocks:
    with open_columnar(file, "Parquet") as opened:
        reader = _reader(opened)
        if columns is None and query.columns is not None:
            names = reader.schema_arrow.names
            columns = [name for name in names if name in query.columns] or names[:1]
        batches = _batches(opened.name, reader, columns, first_row(query))
        yield from blocks_of(batches, query, repr(_sizes(reader)).encode() + opened.tail)


def _batches(
    name: str, reader: ParquetFile, columns: list[str] | None, start: int
) -> Iterator[tuple[int, RecordBatch]]:
    leaves = _leaves(name, reader, columns)
    groups = [reader.metadata.row_group(index) for index in range(reader.num_row_groups)]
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
            rows = _fitting(len(batch), sum(map(_decoded_size, batch.columns)))
            reader.reader.set_batch_size(min(rows, most))
            yield first, batch
            first += len(batch)
        if first != end:
            raise damaged(
                name, f"it lacks {end - first} rows of the row groups {index} to {stop - 1}"
            )


def _decoded_size(column: Array) -> int:
    """Count categories by their mean size, as a batch has them all, however few rows it has."""
    values = getattr(column, "dictionary", column)
    return int(values.get_total_buffer_size() * len(column) // max(len(values), 1))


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
    nested = known.keys() - names
    check_columns(name, names, [column for column in columns or names if column not in nested])
    return {leaf for column in columns or names for leaf in known[column]}
