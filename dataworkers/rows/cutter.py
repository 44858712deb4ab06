"""Cuts rows into batches of one size, and the base of all cutters."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import tables
from dataworkers.assembly.chunk import Chunk, count_rows, join_chunks
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.records import batch_of_records
from dataworkers.core.results import Batch, Notes, Origin, Origins
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.rows.blocks import (
    Block,
    Provenance,
    Sample,
    TableRow,
    Values,
    Visit,
    join_blocks,
    join_values,
    sources_of,
)
from dataworkers.rows.notices import Notices
from dataworkers.rows.queue import Mark, RowQueue
from dataworkers.work.batches import MakeBatches, filled_batch
from dataworkers.work.tasks import Phase
from dataworkers.work.user_code import UserCode


class Cut(NamedTuple):
    task: MakeBatches
    mark: Callable[[int], Mark]  # after so many of its batches
    annotate: Callable[[Batch, int], None]
    weight: int = 1


@dataclass(frozen=True)
class CutterTerms:
    """What every cutter is told."""

    epoch: int
    last: str
    notices: Notices
    origin: Callable[[Provenance, int], Origin] | None
    has_indices: bool = False  # whether a row's index tells it from those of all other records
    collates: bool = False  # whether the user's `collate` joins the rows
    names: Sequence[str] = ()  # of the sources in a Mix
    most_tokens: float = np.inf  # that a batch keeps of a sample

    def count(self, notes: Notes, samples: Iterable[Sample]) -> None:
        """Add the rows and tokens of each source, and the tokens that were cut."""
        if not self.names and self.most_tokens == np.inf:
            return
        counts: dict[str, list[int]] = {}
        for _, length, start, stop, provenance, _ in samples:
            if (name := provenance.visit.name) is not None:
                own = counts.setdefault(name, [0, 0])
                own[0] += not start
                own[1] += stop - start
            if length > self.most_tokens:
                notes.cut_tokens += length - stop
        notes.sources = counts


class Cutter(abc.ABC):
    """The last stage. `notes` collects what belongs to the next batch, or else to the end."""

    def __init__(self, terms: CutterTerms) -> None:
        self.terms, self.notes = terms, Notes()

    @abc.abstractmethod
    def cut(self, step: int, most: int) -> Cut | None:
        """Up to `most` batches, or None at the end."""

    @abc.abstractmethod
    def filler(self, step: int, model: Block) -> MakeBatches:
        """Makes a batch of the usual form from one row."""


class RowCutter(Cutter):
    def __init__(
        self,
        terms: CutterTerms,
        rows: RowQueue,
        size: int | None,
        *,
        maps: bool,
        chunks: ChunkTerms | None,
    ) -> None:
        """If it `maps`, its rows are still records."""
        super().__init__(terms)
        self._rows, self._size, self._maps, self._chunks = rows, size, maps, chunks

    def cut(self, step: int, most: int) -> Cut | None:
        rows, size, terms = self._rows, self._size or 1, self.terms
        at_hand = rows.require(size)
        if at_hand < size and (not at_hand or terms.last == "drop"):
            self.notes.dropped_rows += at_hand
            return None
        if self._size is None and type(rows.peek(1)[0].values) is Chunk:
            size, most = rows.rest_of_run, 1  # It was begun with a batch size.
        count, size, marks = min(at_hand // size, most) or 1, min(size, at_hand), rows.marks()
        is_begun = rows.is_within_a_run
        batches = [self._in_order(rows.take(size)) for _ in range(count)]
        notes = list(map(self._notes_of, batches))
        weight = max(len(batches[0]) - is_begun, 1) if self._chunks else 1
        found = [[(block.ids, block.provenances) for block in blocks] for blocks in batches]
        annotate = partial(_annotate, terms.origin, terms.has_indices, found, notes)
        return Cut(self._task(step, batches), lambda number: marks(number * size), annotate, weight)

    def _in_order(self, blocks: list[Block]) -> list[Block]:
        """Put the rows of each chunk together, though its split takes turns with others."""
        if self._chunks is None or not self._chunks.are_interleaved or self._size is None:
            return blocks
        block = join_blocks(blocks)
        keys = [provenance.key(row) for provenance, row in block.sources()]
        return [block.take(np.array(sorted(range(len(keys)), key=keys.__getitem__)))]

    def _notes_of(self, blocks: list[Block]) -> Notes | None:
        terms = self.terms
        if not terms.notices.by_row and not terms.names:
            return None
        notes = terms.notices.of_blocks(blocks)
        if terms.names:
            terms.count(notes, (sample for block in blocks for sample in block.values))
        return notes

    def filler(self, step: int, model: Block) -> MakeBatches:
        task = self._task(step, [[model]])
        task.is_borrowed = True
        return task

    def _task(self, step: int, batches: list[list[Block]]) -> JoinRows:
        terms, slots = self.terms, self._size and (self._size if self.terms.last == "pad" else 0)
        rows = [Rows.of(blocks, self._maps) for blocks in batches]
        calls_users = self._maps or terms.collates
        task = JoinRows(terms.epoch, step, rows, slots, count=len(rows), calls_users=calls_users)
        task.chunks = self._chunks
        return task


def _annotate(
    origin: Callable[[Provenance, int], Origin] | None,
    has_indices: bool,
    found: Sequence[Any],
    notes: Sequence[Notes | None],
    batch: Batch,
    number: int,
) -> None:
    batch.notes, batch.has_indices = notes[number] or batch.notes, has_indices
    if origin is not None:
        batch.origins = partial(_origins, origin, found[number], batch.slots)


def _origins(origin: Callable[[Provenance, int], Origin], found: Any, slots: int) -> Origins:
    real: list[Origin | None] = [origin(*row) for part in found for row in sources_of(*part)]
    return real + [None] * (slots - len(real))


class ChunkTerms(NamedTuple):
    are_copies: bool  # whether the chunks are the loader's own
    are_interleaved: bool = False


class Rows(NamedTuple):
    """What a task needs of one batch."""

    parts: list[Values]
    indices: Sequence[int] = ()
    records: Sequence[int] = ()  # These two key the draws of `map`, if that is yet to run.
    visits: Sequence[Visit] = ()

    @classmethod
    def of(cls, blocks: Sequence[Block], with_records: bool) -> Rows:
        if any(type(block.values) is not list for block in blocks):
            return cls([block.values for block in blocks])
        values, indices = list[Any](), list[int]()
        for block in blocks:
            values += block.values
            indices += block.indices()
        if type(values[0]) is Sample:
            values = [sample.value for sample in values]
        if not with_records:
            return cls([values], indices)
        sources = [source for block in blocks for source in block.sources()]
        records = [int(provenance.records[row]) for provenance, row in sources]
        return cls([values], indices, records, [provenance.visit for provenance, _ in sources])


@dataclass
class JoinRows(MakeBatches):
    epoch: int
    step: int
    batches: Sequence[Rows]
    slots: int | None  # 0 for as many as there are rows, and None to deliver one row as it is
    is_borrowed: bool = field(default=False, kw_only=True)  # whether its row serves again
    chunks: ChunkTerms | None = field(default=None, kw_only=True)
    phase = Phase.ASSEMBLE

    def describe(self) -> tuple[str, str]:
        indices = self.batches[self.first].indices
        return "item", name_items("item", indices) if indices else "a batch"

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch:
        rows, step = self.batches[number], self.step + number
        first = rows.parts[0]
        if type(first) is Chunk:
            return self._of_chunks(code, scope, rows.parts, step)
        scope.begin(self.epoch, Stage.COLLATE, (step,), rows.indices)
        if len(rows.parts) > 1 or type(first) is not list or TableRow in map(type, first):
            return self._of_tables(join_values(rows.parts))
        is_shared = code.keeps_rows or self.is_borrowed
        if rows.records:
            scope.begin(self.epoch, Stage.FETCH, rows.records, rows.indices)
            items = code.items(scope, first, _with_their_keys(scope, rows.visits), not is_shared)
            first = list(map(snapshot, items))
        elif self.is_borrowed or (is_shared and (code.transform or code.collate)):
            first = list(map(snapshot, first))
        if self.chunks is None:
            slots = None if self.slots is None else self.slots or len(first)
            if self.is_borrowed and slots:
                return filled_batch(code, scope, step, [], [], slots, (rows.indices[0], first[0]))
            return filled_batch(code, scope, step, first, list(rows.indices), slots)
        scope.noun, scope.indices = "chunk", [index for index in rows.indices if index >= 0]
        count = count_rows(first[0], code.collator.axes)
        return Batch(first[0], count, count, None)

    def _of_chunks(self, code: UserCode, scope: Scope, parts: list[Chunk], step: int) -> Batch:
        labels = list(dict.fromkeys(part.label for part in parts if type(part.label) is int))
        scope.begin(self.epoch, Stage.COLLATE, (step,), labels, "chunk")
        chunk, are_copies = parts[0], self.chunks is None or self.chunks.are_copies
        # A view of our own copy would keep the whole chunk alive for as long as the batch.
        is_own = len(parts) == 1 and not (chunk.is_view and are_copies) and not self.is_borrowed
        if code.transform is not None and (code.keeps_rows or not are_copies):
            is_own = False
        chunk = chunk if is_own and chunk.is_deliverable else join_chunks(parts)
        rows, slots = chunk.rows, self.slots or chunk.rows
        if slots > rows:
            chunk = chunk.take(np.arange(slots) % rows)
        return Batch(chunk.build(), rows, slots, None, chunk.nbytes)

    def _of_tables(self, values: Values) -> Batch:
        rows = len(values)
        slots = self.slots or rows
        if type(values) is list:
            values = [values[row % rows] for row in range(slots)]
            if any(type(value) is not TableRow for value in values):
                samples = [_as_sample(value) for value in values]
                return Batch(batch_of_records(samples, range(slots)), rows, slots, None)
            own = [table.slice(row, row + 1).as_table() for table, row in values]
            values = tables.joined_by_name(own)
        elif slots > rows:
            values = values.take(np.arange(slots) % rows)
        return Batch(tables.batch_of_table(values), rows, slots, None, values.nbytes)


def _as_sample(value: Any) -> Any:
    if type(value) is not TableRow:
        return value
    return value.table.slice(value.row, value.row + 1).as_table().to_pylist()[0]


def _with_their_keys(scope: Scope, visits: Sequence[Visit]) -> Iterator[int]:
    """The numbers of records from several shards, each of which keys its own draws."""
    for row, visit in enumerate(visits):
        scope.noun, scope.offset = visit.noun, visit.key
        yield row
