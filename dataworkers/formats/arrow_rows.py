"""Arrow's own files and streams, which include Feather and the files of Hugging Face's datasets."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from dataworkers.formats.columnar import Columnar, blocks_of, first_row, open_columnar
from dataworkers.formats.problems import File, check_columns, checked_names, damaged
from dataworkers.formats.records import Blocks, FileExtent, Query, Records

if TYPE_CHECKING:
    from pyarrow import RecordBatch

_FILE_START, _STREAM_END = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"


def arrow(file: File, columns: Sequence[str] | None = None) -> Records:
    """A dict of Python values for each row of an Arrow IPC file or stream."""
    read = partial(_read, file, checked_names("columns", columns))
    return Records(read, partial(_measure, file), is_columnar=True)


def _measure(file: File) -> FileExtent:
    with open_columnar(file, "Arrow") as opened:
        if not opened.head.startswith(_FILE_START):
            return FileExtent()
        lengths = _lengths(opened)
        schema = sys.modules["pyarrow"].ipc.open_file(opened.source).schema
        return FileExtent(sum(lengths), opened.nbytes, len(lengths), schema)


def _lengths(opened: Columnar) -> list[int]:
    """Count the rows of each batch. The file's index does not say, so one column is read."""
    ipc = sys.modules["pyarrow"].ipc
    options = ipc.IpcReadOptions(included_fields=[0], use_threads=False)
    reader = ipc.open_file(opened.source, options=options)
    return [len(reader.get_batch(number)) for number in range(reader.num_record_batches)]


def _read(file: File, columns: list[str] | None, query: Query) -> Blocks:
    with open_columnar(file, "Arrow") as opened:
        yield from blocks_of(_batches(opened, columns, query), query, opened.tail)


def _batches(
    opened: Columnar, columns: list[str] | None, query: Query
) -> Iterator[tuple[int, RecordBatch]]:
    ipc, first, skipped = sys.modules["pyarrow"].ipc, 0, 0
    options = ipc.IpcReadOptions(use_threads=False)
    if opened.head.startswith(_FILE_START):
        for length in _lengths(opened) if first_row(query) else ():
            if first + length > first_row(query):
                break
            first, skipped = first + length, skipped + 1
        reader = ipc.open_file(opened.source, options=options)
        batches = map(reader.get_batch, range(skipped, reader.num_record_batches))
    elif opened.tail.endswith(_STREAM_END):
        batches = reader = ipc.open_stream(opened.source, options=options)
    else:
        raise damaged(opened.name, "it has neither Arrow's index nor its end marker")
    check_columns(opened.name, reader.schema.names, columns or reader.schema.names)
    for batch in batches:
        batch.validate(full=True)  # Nothing else keeps damaged offsets from being followed.
        yield first, batch.select(columns) if columns else batch
        first += len(batch)
