"""The cutter for `Pack`. Each split fills rows from a pool of its own.

A row is made around the oldest sequence, so the pool, in order of age, is all that a state needs.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dataworkers.assembly.column import Column, stack
from dataworkers.batching import fields
from dataworkers.batching.measured import fill_grid
from dataworkers.batching.pack import Pack, Packed
from dataworkers.core.results import Batch
from dataworkers.core.scope import Scope, Stage
from dataworkers.rows.blocks import Block, Sample
from dataworkers.rows.cutter import Cut, CutterTerms
from dataworkers.rows.sequences import Held, SequenceCutter
from dataworkers.rows.turns import Turns
from dataworkers.work.batches import MakeBatches
from dataworkers.work.tasks import Phase
from dataworkers.work.user_code import UserCode

# How far ahead to look for sequences that fit, and what share of a row is not worth looking on for.
# Saved states depend on these.
_POOL_ROWS, _SMALL_GAP = 16, 1 / 128


class PackPool:
    """Holds one split's sequences, and chooses those of each row.

    Only a sequence that is longer than a row is ever split, and its pieces fill rows exactly.

    It looks no further ahead than it must to fill a row, so that a mix keeps close to its shares.
    """

    def __init__(self, pull: Callable[[], Sample | None], pack: Pack) -> None:
        self.samples: dict[int, Sample] = {}  # by age
        self._pull, self._length, self._too_long = pull, pack.length, pack.too_long
        self._ages = itertools.count()
        self._by_size: list[tuple[int, int]] = []  # size and -age, sorted
        self._long: list[int] = []  # the ages of those that are being split
        self._steps = 0

    def add(self, sample: Sample) -> None:
        age = next(self._ages)
        if self._too_long == "cut" and sample.stop > self._length:
            sample = sample.steps(sample.start, self._length)
        self.samples[age] = sample
        self._steps += (size := _size(sample))
        if sample.length > self._length and self._too_long == "split":
            self._long.append(age)
        elif size <= self._length:
            bisect.insort(self._by_size, (size, -age))

    def plan_row(self) -> list[tuple[int, int]]:
        """The age of each sequence in the next row, and how many of its steps. Empty at the end."""
        enough = self._length
        while True:
            while self._steps < enough and (sample := self._pull()) is not None:
                self.add(sample)
            row, gap = self._best_row() if self.samples else ([], 0)
            if (
                gap <= self._length * _SMALL_GAP
                or not enough <= self._steps < _POOL_ROWS * self._length
            ):
                return row
            enough = self._steps + self._length

    def _best_row(self) -> tuple[list[tuple[int, int]], int]:
        """The oldest sequence, the longest that still fit, parts of long ones; and the gap left."""
        age, oldest = next(iter(self.samples.items()))
        if oldest.stop > self._length and not self._long:
            return [(age, oldest.stop)], 0
        row, by_size = [(age, min(_size(oldest), self._length))], self._by_size
        room, below = self._length - row[0][1], len(by_size)
        while room and (below := bisect.bisect_left(by_size, (room + 1,), 0, below)):
            below -= 1
            size, negated = by_size[below]
            if -negated != age:
                row.append((-negated, size))
                room -= size
        for other in self._long:
            if room and other != age:
                row.append((other, min(_size(self.samples[other]), room)))
                room -= row[-1][1]
        return row, room

    def take_row(self, row: list[tuple[int, int]]) -> list[Sample]:
        return _empty_last(itertools.starmap(self._take, row))

    def take_steps(self, count: int) -> list[Sample]:
        """The next `count` steps, end to end, or all that are left. Only a cut one stays here."""
        taken = []
        while count:
            held = self.samples
            if (sample := held.pop(next(iter(held))) if held else self._pull()) is None:
                break
            if sample.stop > (stop := sample.start + count):
                self.samples = {-1: sample.steps(stop, sample.stop), **held}
                sample = sample.steps(sample.start, stop)
            taken.append(sample)
            count -= sample.stop - sample.start
        return taken

    def _take(self, age: int, steps: int) -> Sample:
        sample = self.samples[age]
        self._steps -= steps
        if steps < _size(sample):
            self.samples[age] = sample.steps(sample.start + steps, sample.stop)
            return sample.steps(sample.start, sample.start + steps)
        if sample.length > self._length and self._too_long == "split":
            self._long.remove(age)
        elif steps <= self._length:
            del self._by_size[bisect.bisect_left(self._by_size, (steps, -age))]
        return self.samples.pop(age)


def _empty_last(row: Iterable[Sample]) -> list[Sample]:
    """Put empty sequences last, so that the segments with cells count from 1 with no gap."""
    return sorted(row, key=lambda sample: not sample.stop)


def _size(sample: Sample) -> int:
    """Count a sequence's cells. An empty one takes one too, or a row could hold any number."""
    return sample.stop - sample.start or 1


class _GoesAlone(Exception):
    """The next row needs a batch of its own, so the one in hand ends early."""


class PackCutter(SequenceCutter):
    def __init__(self, terms: CutterTerms, turns: Turns, pack: Pack) -> None:
        super().__init__(terms, turns)
        self._pack = pack
        self._pools = {split: PackPool(self.puller(split), pack) for split in turns.queues}

    def held(self, split: int) -> Callable[[], Held]:
        samples = list(self._pools[split].samples.values())
        return lambda: [(sample, -1) for sample in samples]

    def restore(self, split: int, held: Held, moved: bool) -> None:
        for sample, _ in held:
            self._pools[split].add(sample)

    def cut(self, step: int, most: int) -> Cut | None:
        rows: list[list[Sample]] = []
        slots, length, is_last = self._pack.rows, self._pack.length, False
        try:
            while len(rows) < slots and not is_last:
                row = (
                    self._joined_row()
                    if self._pack.concat
                    else self.turns.take(partial(self._next_row, bool(rows)))
                )
                is_last = row is None
                if row is not None:
                    rows.append(row)
                    if row[0].stop - row[0].start > length:
                        slots, length = 1, row[0].stop
        except _GoesAlone:
            pass
        if is_last and (not rows or self.terms.last == "drop"):
            self.notes.dropped_rows += sum(map(len, rows))
            return None
        grid = rows + [[] for _ in range(slots - len(rows)) if self.terms.last != "keep"]
        task = JoinPack(self.terms.epoch, step, grid, length, calls_users=False)
        return self.finish(task, rows, itertools.chain.from_iterable(rows))

    def _next_row(self, has_rows: bool, split: int) -> list[Sample] | None:
        pool = self._pools[split]
        self.touched.add(split)
        row = pool.plan_row()
        if row and row[0][1] > self._pack.length and has_rows:
            raise _GoesAlone
        return pool.take_row(row) or None

    def _joined_row(self) -> list[Sample] | None:
        """Fill a row end to end, going on from split to split, so only the last row has a gap."""
        row, room = [], self._pack.length
        while room and (part := self.turns.take(partial(self._next_steps, room))):
            row += part
            room -= sum(sample.stop - sample.start for sample in part)
        if room and self.terms.last == "drop":
            self.notes.dropped_rows += len(row)
            return None
        return _empty_last(row) or None

    def _next_steps(self, count: int, split: int) -> list[Sample] | None:
        self.touched.add(split)
        return self._pools[split].take_steps(count) or None

    def filler(self, step: int, model: Block) -> MakeBatches:
        rows: list[list[Sample]] = [[] for _ in range(self._pack.rows)]
        rows[0].append(model.values[0].steps(0, 0))
        return JoinPack(self.terms.epoch, step, rows, self._pack.length, calls_users=False)


@dataclass
class JoinPack(MakeBatches):
    epoch: int
    step: int
    rows: list[list[Sample]]
    length: int
    phase = Phase.ASSEMBLE

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch:
        stretches = [stretch for row in self.rows for stretch in row]
        items = [stretch.index for stretch in stretches]
        scope.begin(self.epoch, Stage.COLLATE, (self.step,), items)
        shape, counts = (len(self.rows), self.length), list(map(len, self.rows))
        segments, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        indices = np.full((len(self.rows), max(counts)), -1, np.int64)
        indices[np.arange(max(counts)) < np.array(counts)[:, None]] = items
        steps, starts = np.arange(self.length), []
        for row_number, row in enumerate(self.rows):
            step, own_segments, own_positions = 0, segments[row_number], positions[row_number]
            for segment, (_, _, start, stop, _, _) in enumerate(row, 1):
                starts.append((row_number, step))
                own_segments[step : step + stop - start] = segment
                own_positions[step : step + stop - start] = steps[: stop - start]
                step += stop - start

        def one_for_each_segment(column: Column) -> Any:
            values = stack(column, 0)
            edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
            by_row = [values[start:stop] for start, stop in edges]
            if type(values) is list:
                return by_row
            firsts = [(row, 0) for row in range(len(by_row))]
            return fields.lay_out(by_row, firsts, indices.shape, False, 0, column.path)

        grid = fill_grid(stretches, items, starts, shape, code.collator, one_for_each_segment)
        beside = [fields.oriented(a, grid.swapped, grid.first) for a in (segments, positions)]
        return Batch(Packed(grid.values, *beside), len(stretches), indices.size, indices)
