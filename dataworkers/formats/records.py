"""What every reader returns: an iterator of records, which a loader can also read in blocks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from pyarrow import RecordBatch, Schema

_ROWS_AT_ONCE = 1024  # Python values take many times the memory of their columns.


Span = tuple[int, int]  # a range of a file, in the units of its `FileExtent`


class RecordBlock(NamedTuple):
    """One or more consecutive records of a file, which belong to whoever receives them.

    `first` is the number of the first one, counting the good records of the file or span from 0.
    `checksums` has a number for each record. They do not depend on where blocks are cut, and they
    change if that record changes or moves. Parquet and Arrow have one value for a file.
    """

    first: int
    records: list[Any] | RecordBatch
    checksums: Sequence[int] | NDArray[np.integer[Any]]
    place: int | None = None  # It tells the first record from all others, whatever the span.
    kept: NDArray[np.bool_] | None = None  # which of the records count, if not all do


Blocks = Generator[RecordBlock, None, None]


class Query(NamedTuple):
    """What is asked of a file. A reader may begin earlier, and may give more columns."""

    start: int = 0
    checksum: int | None = None  # that the record `start` had, which may tell where it lies
    span: Span | None = None
    columns: Sequence[str] | None = None
    is_held: bool = False  # If the file is to be held whole, all of it may decide on the types.


class FileExtent(NamedTuple):
    """How a file can be divided."""

    length: int = 0  # in rows if it has a schema, and otherwise in sections
    nbytes: int = 0
    pieces: int = 1  # that can each be read without the others
    schema: Schema | None = None


class Records(Iterator[Any]):
    """The records of one file, which is open only from the first read until the last."""

    def __init__(
        self,
        read: Callable[[Query], Blocks],
        measure: Callable[[], FileExtent] = FileExtent,
        *,
        is_columnar: bool = False,
    ) -> None:
        """Take the functions that read and measure the file.

        `is_columnar` says that the extent which `measure` gives may have a schema.
        """
        self.measure, self.is_columnar = measure, is_columnar
        self._read = read
        self._passes: list[Blocks] = []
        self._records = _records_in(self.blocks(0))

    def blocks(
        self,
        start: int,
        checksum: int | None = None,
        span: Span | None = None,
        columns: Sequence[str] | None = None,
        is_held: bool = False,
    ) -> Blocks:
        """Read the file in consecutive blocks, the first of which may begin before `start`.

        A bad record ends the block before it, and goes to `skip_or_raise` when the next block is
        asked for. Each call reads the file anew, whatever has been iterated.
        """
        self._passes.append(self._read(Query(start, checksum, span, columns, is_held)))
        return self._passes[-1]

    def __next__(self) -> Any:
        return next(self._records)

    def close(self) -> None:
        """Close the file, and end the iteration and every reading of blocks."""
        for reading in (self._records, *self._passes):
            reading.close()


def _records_in(blocks: Blocks) -> Generator[Any, None, None]:
    with closing(blocks):
        for _, records, *_ in blocks:
            if isinstance(records, list):
                yield from records
            else:
                for row in range(0, len(records), _ROWS_AT_ONCE):
                    yield from records.slice(row, _ROWS_AT_ONCE).to_pylist()
