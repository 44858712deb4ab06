"""`Pack`: several whole sequences in each row."""

from __future__ import annotations

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

import numpy as np

from dataworkers.assembly.column import Column, stack
from dataworkers.batching import fields
from dataworkers.batching.fields import Field, TooLong
from dataworkers.batching.measured import Measured, fill_grid, measured_in
from dataworkers.core.checks import check_choice, whole_number
from dataworkers.core.protocols import Batcher, LocalTask
from dataworkers.core.results import Batch, BatchCounts, Block, Coverage
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import BatchError
from dataworkers.work.user_code import FinishBatch, UserCode

# How far ahead to look for a sequence that fits. Saved states depend on these.
_POOL_BATCHES, _POOL_ROWS = 2, 64


class Packed(NamedTuple):
    """A batch of `Pack`. With `batch_axes=1`, [rows, length] becomes [length, rows]."""

    values: Any
    """In the samples' structure: sequences as [rows, length, ...]. Any other field is indexed
    [row][segment - 1], as `info.indices` is."""
    segments: Any
    """[rows, length]: which sequence of its row a cell belongs to, from 1. 0 is padding."""
    positions: Any
    """[rows, length]: a cell's step within its sequence."""


@dataclass(frozen=True)
class Pack:
    """Batches of `rows` rows of `length` steps, each filled with whole sequences.

    A sequence that cannot fit is an "error", goes "alone" into a batch of one longer row, is left
    out ("skip"), is "cut", or is "split" across rows. `value` pads the rows, and may be a dict by
    field. `fields` names the sequences, if a sample has other arrays too.
    """

    rows: int
    length: int
    too_long: TooLong = "error"
    # States of the first release hold the repr of a subclass, so that has to stay as it was.
    value: Any = field(default=0, kw_only=True, repr=False, hash=False)
    fields: Sequence[Field] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("rows", "length"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        check_choice("too_long", self.too_long, *get_args(TooLong))
        object.__setattr__(self, "value", fields.checked_value(self.value, "Pack"))
        object.__setattr__(self, "fields", fields.checked_fields(self.fields))


def too_long_to_pack(pack: Pack, index: int, length: int) -> BatchError:
    return fields.too_long_error(index, length, pack.length, "Pack's length", "split")


class PackBatcher(Batcher):
    """Starts each row with the oldest sequence, and fills it with the longest that still fit.

    The pool to choose from is always the shortest run of undelivered sequences that has enough
    steps. So the next batch depends only on what has been delivered, and a state needs no more.
    """

    def __init__(self, pack: Pack, epoch: int, last: str) -> None:
        self._pack = pack
        self._epoch = epoch
        self._last = last
        self._queue: deque[Measured] = deque()
        self._pool: OrderedDict[int, Measured] = OrderedDict()  # by place, oldest first
        self._by_length: list[tuple[int, int]] = []  # length and -place, sorted
        # The pool needs this many more steps before a batch can be cut.
        self._lacking = max(_POOL_BATCHES * pack.rows, _POOL_ROWS) * pack.length
        self._coverage = Coverage()
        self._dropped = 0

    def add(self, block: Block, start: int, stop: int) -> None:
        pack = self._pack
        for sequence in measured_in(block, start, stop):
            if sequence.length > pack.length and pack.too_long == "error":
                raise too_long_to_pack(pack, sequence.item, sequence.length)
            self._queue.append(sequence)

    @property
    def dropped_rows(self) -> int:
        return self._dropped + self._coverage.dropped_rows

    def cut(self) -> JoinPack | None:
        pack = self._pack
        while self._lacking > 0 and self._queue:
            sequence = self._queue.popleft()
            if sequence.length <= pack.length or pack.too_long == "cut":
                kept = min(sequence.length, pack.length)
                self._admit(sequence._replace(length=kept, cut=sequence.length - kept))
            elif pack.too_long == "alone":
                return self._finish([[sequence]], 1, sequence.length)
            else:
                sequence.cover(self._coverage)
                self._coverage.dropped_rows += 1
        if not self._pool or (self._lacking > 0 and not self.ended):
            return None
        rows: list[list[Measured]] = []
        while self._pool and len(rows) < pack.rows:
            rows.append(self._fill_row())
        if len(rows) < pack.rows and self._last == "drop":
            self._dropped += sum(map(len, rows))
            return None
        return self._finish(rows, pack.rows if self._last == "pad" else len(rows), pack.length)

    def _admit(self, sequence: Measured) -> None:
        self._pool[sequence.place] = sequence
        bisect.insort(self._by_length, (sequence.length, -sequence.place))
        self._lacking -= max(sequence.length, 1)

    def _fill_row(self) -> list[Measured]:
        oldest = next(iter(self._pool.values()))
        at = bisect.bisect_left(self._by_length, (oldest.length, -oldest.place))
        row, room = [], self._pack.length
        while at >= 0:
            sequence = self._pool.pop(-self._by_length.pop(at)[1])
            self._lacking += max(sequence.length, 1)
            row.append(sequence)
            # An empty sequence counts as one step, as in `_admit`. Otherwise the rows of one batch
            # could use up the whole pool before the data has ended.
            room -= max(sequence.length, 1)
            at = bisect.bisect_left(self._by_length, (room + 1,)) - 1 if room else -1
        # Empty sequences go last, so that the segments that have cells count from 1 with no gap.
        return sorted(row, key=lambda sequence: not sequence.length)

    def _finish(self, rows: list[list[Measured]], slots: int, length: int) -> JoinPack:
        coverage, self._coverage = self._coverage, Coverage()
        for row in rows:
            for sequence in row:
                sequence.cover(coverage)
        return JoinPack(self._epoch, rows + [[]] * (slots - len(rows)), length, coverage)


@dataclass(slots=True)
class JoinPack(LocalTask):
    epoch: int
    rows: list[list[Measured]]
    length: int
    coverage: Coverage

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        sequences = [sequence for row in self.rows for sequence in row]
        items = [sequence.item for sequence in sequences]
        scope.begin(self.epoch, Stage.COLLATE, (sequences[0].place,), items)
        shape = (len(self.rows), self.length)
        segments, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        indices = np.full((len(self.rows), max(map(len, self.rows))), -1, np.int64)
        steps = np.arange(self.length)
        starts = []
        for number, row in enumerate(self.rows):
            step = 0
            for segment, sequence in enumerate(row):
                starts.append((number, step))
                indices[number, segment] = sequence.item
                segments[number, step : step + sequence.length] = segment + 1
                positions[number, step : step + sequence.length] = steps[: sequence.length]
                step += sequence.length

        def one_for_each_segment(column: Column) -> Any:
            values = stack(column, 0)
            edges = np.cumsum([0, *map(len, self.rows)]).tolist()
            by_row = [values[start:stop] for start, stop in itertools.pairwise(edges)]
            if type(values) is list:
                return by_row
            firsts = [(row, 0) for row in range(len(by_row))]
            return fields.lay_out(by_row, firsts, indices.shape, False, 0, column.path)

        stretches = [(s, s.start, s.start + s.length) for s in sequences]
        grid = fill_grid(stretches, starts, shape, code.collator, one_for_each_segment)
        beside = [fields.oriented(a, grid.swapped, grid.first) for a in (segments, positions)]
        value = Packed(grid.values, *beside)
        batch = Batch(value, len(sequences), indices.size, indices, self.coverage)
        if cut := sum(sequence.cut for sequence in sequences):
            batch.counts = BatchCounts(cut)
        return code.finish_on_worker(scope, batch)
