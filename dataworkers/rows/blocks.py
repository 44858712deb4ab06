"""`Block`: some rows, as a list of samples or as columns, and where each came from."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.chunk import Chunk, join_chunks
from dataworkers.assembly.table_rows import TableRows, interleaved, turn_order
from dataworkers.core.position import BEFORE, Key
from dataworkers.core.results import Skip
from dataworkers.core.scope import Scope, Stage

Values = Any  # a list of samples, a `Chunk` or `TableRows`
Numbers = Sequence[int] | NDArray[np.int64]
_ROW_BITS = 32
_serials = itertools.count()


class Visit(NamedTuple):
    """One reading of one shard. Data that has no shards counts as a single one."""

    epoch: int
    source: int = 0
    round: int = 0  # how often the source has been repeated in this epoch
    turn: int = 0  # among the shards that a split reads in a round
    shard: int = 0
    name: str | None = None  # of the source, in a Mix
    noun: str = "item"  # for its records, in errors
    key: int = 0  # of their draws
    span: tuple[int, int] | None = None  # of the shard, unless all of it is read
    first: int = 0  # the index of the span's first record, if that is known

    def begin(self, scope: Scope, records: Numbers, indices: Numbers) -> None:
        scope.begin(self.epoch, Stage.FETCH, records, indices, self.noun, self.key)
        scope.source = self.name


@dataclass(eq=False)
class Provenance:
    """Where the rows that were fetched together came from. It holds none of their values."""

    visit: Visit
    records: Numbers  # Their numbers in the order of reading, which never fall.
    indices: Numbers  # as the user knows them
    checksums: Numbers | None = None  # of each record, with all before it if it is in a shard
    outputs: Numbers | None = None  # which of its record's rows each is, if there may be several
    serial: int = field(default=0, init=False)

    @cached_property
    def listed_indices(self) -> list[int]:
        return np.asarray(self.indices).tolist()  # type: ignore[no-any-return]

    def key(self, row: int) -> Key:
        output = 0 if self.outputs is None else int(self.outputs[row])
        return self.visit.turn, int(self.records[row]), output

    def key_after(self, row: int) -> Key:
        turn, record, output = self.key(row)
        has_more = row + 1 < len(self.records) and self.records[row + 1] == record
        return (turn, record, output + 1) if has_more else (turn, record + 1, BEFORE)

    def checksum(self, row: int) -> int | None:
        """Return the checksum of a row's record. A bad record has none."""
        is_bad = self.outputs is not None and self.outputs[row] < 0
        return None if self.checksums is None or is_bad else int(self.checksums[row])

    def rows_of(self, record: int) -> range:
        records: Any = self.records
        return range(bisect.bisect_left(records, record), bisect.bisect_right(records, record))


class Sample(NamedTuple):
    """A row of a stage that goes by length, or its steps from `start` to `stop`."""

    value: Any
    length: int
    start: int
    stop: int
    provenance: Provenance
    row: int

    def steps(self, start: int, stop: int) -> Sample:
        return Sample(self.value, self.length, start, stop, self.provenance, self.row)

    @property
    def id(self) -> int:
        return self.provenance.serial << _ROW_BITS | self.row

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.provenance.listed_indices[self.row]


class Notice(NamedTuple):
    """Stands among the samples for one that failed, or with None for one that is left out."""

    skip: Skip | None


class TableRow(NamedTuple):
    """One row of a table, among rows that have other columns."""

    table: TableRows
    row: int


@dataclass(slots=True, eq=False)
class Block:
    values: Values
    ids: NDArray[np.int64]  # for each row, the serial of its provenance and its row there
    provenances: dict[int, Provenance]

    @classmethod
    def fetched(cls, values: Values, provenance: Provenance) -> Block:
        provenance.serial = serial = next(_serials) % 2**30
        first = serial << _ROW_BITS
        return cls(values, np.arange(first, first + len(values)), {serial: provenance})

    @classmethod
    def of_samples(cls, samples: list[Sample]) -> Block:
        provenances = {sample.provenance.serial: sample.provenance for sample in samples}
        return cls(samples, np.array([sample.id for sample in samples], np.int64), provenances)

    def __len__(self) -> int:
        return len(self.ids)

    def slice(self, start: int, stop: int) -> Block:
        if stop - start == len(self.ids):
            return self
        return Block(slice_of(self.values, start, stop), self.ids[start:stop], self.provenances)

    def take(self, rows: NDArray[np.int64]) -> Block:
        return Block(rows_of(self.values, rows), self.ids[rows], self.provenances)

    def indices(self) -> list[int]:
        """Return the indices of its rows, as the user knows them."""
        serials, rows = (self.ids >> _ROW_BITS).tolist(), row_numbers(self.ids).tolist()
        known = {serial: self.provenances[serial].listed_indices for serial in set(serials)}
        return list(map(operator.getitem, map(known.__getitem__, serials), rows))

    def sources(self) -> Iterator[tuple[Provenance, int]]:
        """The provenance of each row, and its row there."""
        return sources_of(self.ids, self.provenances)


def row_numbers(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    return ids & ((1 << _ROW_BITS) - 1)


def sources_of(
    ids: NDArray[np.int64], provenances: dict[int, Provenance]
) -> Iterator[tuple[Provenance, int]]:
    serials = (ids >> _ROW_BITS).tolist()
    return zip(map(provenances.__getitem__, serials), row_numbers(ids).tolist(), strict=True)


def slice_of(values: Values, start: int, stop: int) -> Values:
    return values[start:stop] if type(values) is list else values.slice(start, stop)


def rows_of(values: Values, rows: NDArray[np.int64]) -> Values:
    if type(values) is list:
        return list(map(values.__getitem__, rows.tolist()))
    return values.take(rows)


def join_values(parts: Sequence[Values]) -> Values:
    first = parts[0]
    if len(parts) == 1:
        return first
    if type(first) is Chunk:
        return join_chunks(parts)
    if _are_one_table(parts):
        return TableRows.joined(parts)
    # Tables with other columns stay apart, so that only a batch's own rows decide on its dtypes.
    return list(itertools.chain.from_iterable(map(_as_list, parts)))


def _are_one_table(parts: Sequence[Values]) -> bool:
    return all(type(part) is TableRows and part.schema.equals(parts[0].schema) for part in parts)


def _as_list(values: Values) -> list[Any]:
    return values if type(values) is list else [TableRow(values, n) for n in range(len(values))]


def join_blocks(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    provenances: dict[int, Provenance] = {}
    for block in blocks:
        provenances |= block.provenances
    ids = np.concatenate([block.ids for block in blocks])
    return Block(join_values([block.values for block in blocks]), ids, provenances)


def interleave_blocks(blocks: Sequence[Block]) -> Block:
    """Take a row of each block in turn. They must be equally long."""
    if len(blocks) == 1:
        return blocks[0]
    if not _are_one_table(values := [block.values for block in blocks]):
        return join_blocks(blocks).take(turn_order(len(blocks), len(blocks[0])))
    provenances = {serial: own for block in blocks for serial, own in block.provenances.items()}
    ids = interleaved([block.ids for block in blocks])
    return Block(TableRows.interleaved(values), ids, provenances)
