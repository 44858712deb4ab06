"""`TableRows`: rows of a table on their way to a batch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pyarrow import Array, ChunkedArray, RecordBatch, Schema, Table

    AnyColumn: TypeAlias = NDArray[Any] | Array | ChunkedArray


@dataclass(slots=True, eq=False)
class TableRows:
    """Some rows of an Arrow table, held by column.

    Numbers with no nulls are held as NumPy arrays, which are quicker to cut than Arrow's.
    """

    schema: Schema
    columns: list[AnyColumn]
    rows: int

    @classmethod
    def of(cls, batch: RecordBatch) -> TableRows:
        arrow = sys.modules["pyarrow"]
        numbers = (arrow.IntegerArray, arrow.FloatingPointArray)
        columns = [
            own.to_numpy() if isinstance(own, numbers) and not own.null_count else own
            for own in batch.columns
        ]
        return cls(batch.schema, columns, len(batch))

    @classmethod
    def joined(cls, parts: Sequence[TableRows]) -> TableRows:
        """Put parts that have one schema end to end."""
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(parts[0].schema, list(map(_joined, columns)), sum(map(len, parts)))

    @classmethod
    def interleaved(cls, parts: Sequence[TableRows]) -> TableRows:
        """Take a row of each part in turn. The parts must have one schema and one length."""
        columns = zip(*(part.columns for part in parts), strict=True)
        return cls(parts[0].schema, list(map(interleaved, columns)), sum(map(len, parts)))

    def __len__(self) -> int:
        return self.rows

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns)

    def slice(self, start: int, stop: int) -> TableRows:
        return TableRows(self.schema, [column[start:stop] for column in self.columns], stop - start)

    def take(self, rows: NDArray[np.int64]) -> TableRows:
        return TableRows(self.schema, [column.take(rows) for column in self.columns], len(rows))

    def as_table(self) -> Table:
        return sys.modules["pyarrow"].Table.from_arrays(self.columns, schema=self.schema)


def interleaved(parts: Sequence[AnyColumn]) -> AnyColumn:
    if set(map(type, parts)) != {np.ndarray}:
        return _joined(parts).take(turn_order(len(parts), len(parts[0])))
    grid = np.empty((len(parts[0]), len(parts)), parts[0].dtype)
    for number, part in enumerate(parts):
        grid[:, number] = part
    return grid.ravel()


def turn_order(parts: int, length: int) -> NDArray[np.int64]:
    """Return the indices that take a row of each part in turn, from parts that lie end to end."""
    return np.arange(parts * length).reshape(parts, length).T.ravel()


def _joined(parts: Sequence[AnyColumn]) -> AnyColumn:
    if set(map(type, parts)) == {np.ndarray}:
        return np.concatenate(parts)
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    return sys.modules["pyarrow"].chunked_array(chunks)
