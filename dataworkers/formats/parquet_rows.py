"""Parquet, a row at a time."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from dataworkers.core.libraries import require
from dataworkers.formats.compression import MAGIC_BYTES, compression_of, decompress
from dataworkers.formats.files import ByteSource, open_bytes, read_fully, read_on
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
    with ExitStack() as stack:
        seekable = _open_seekable(file, stack)
        try:
            # All reads stay on this thread, which is where the loader's `retries` apply.
            reader = reader_class(
                seekable,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            _check_columns(name, reader, columns)
            yield from _rows(name, reader, None if columns is None else list(columns))
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            if isinstance(seekable, _SeekableFile) and seekable.failure is not None:
                raise seekable.failure from None
            if isinstance(error, (MemoryError, NotImplementedError)):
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


def _open_seekable(file: File, stack: ExitStack) -> object:
    """Parquet's index is at its end, so a file that cannot seek is first copied to the disk."""
    source = stack.enter_context(closing(open_bytes(file, streaming=False)))
    name, head = name_of(file), read_fully(source, 0, MAGIC_BYTES)
    # A name such as "a.parquet.gz" often means only that the pages inside are compressed.
    compression = None if head.startswith(b"PAR1") else compression_of(name, head)
    if compression is None and (size := source.size()) is not None:
        return _SeekableFile(source, size)
    chunks = read_on(source, head)
    import tempfile  # it is slow to import, and seldom needed

    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    copy.writelines(decompress(name, compression, chunks) if compression else chunks)
    source.close()
    return copy


class _SeekableFile(io.RawIOBase):
    def __init__(self, source: ByteSource, size: int) -> None:
        self._source, self._size, self._position = source, size, 0
        self.failure: BaseException | None = None  # kept, as pyarrow may change its type

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = read_fully(self._source, self._position, self._size if size < 0 else size)
        except BaseException as error:
            self.failure = error
            raise
        self._position += len(data)
        return data
