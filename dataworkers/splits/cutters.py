"""Which rows of a rank's splits make its next batch: one class for each kind of batching.

Any call may raise `Starved`, and goes on from where it was when it is made again.
"""

from __future__ import annotations

import abc
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from dataworkers.batching.buckets import BucketCollator
from dataworkers.batching.lanes import JoinWindow, Lanes
from dataworkers.batching.measured import Measured
from dataworkers.batching.pack import JoinPack, Pack
from dataworkers.core.protocols import Task
from dataworkers.core.results import Coverage, Dropped, Skip
from dataworkers.splits.joins import JoinRows, JoinRowsOfChunks
from dataworkers.splits.marks import Held
from dataworkers.splits.pools import BucketPool, PackPool, SequencePool
from dataworkers.splits.records import Sample
from dataworkers.splits.split import Piece, Split

T = TypeVar("T")
P = TypeVar("P", bound=SequencePool)


class Turns:
    """The splits take turns. One that has run out keeps its turn: a later stage may revive it."""

    def __init__(self, splits: Sequence[Split], waiting: Iterable[int]) -> None:
        self.splits = splits
        self.touched: dict[Split, None] = {}  # since the last batch
        self.run_out: set[Split] = set()
        numbers = set(waiting)
        self.waiting = deque(split for split in splits if split.number in numbers)

    def take(self, unit_of: Callable[[Split], T | None]) -> T | None:
        """What the split whose turn it is gives, or None if all have run out."""
        units: list[T] = []
        self.fill(units, 1, unit_of)
        return units[0] if units else None

    def fill(
        self, units: list[Any], count: int, unit_of: Callable[[Split], Any] | None = None
    ) -> None:
        """Add to `units` until there are `count`. By default, a unit is a sample."""
        waiting, run_out, splits = self.waiting, self.run_out, len(self.splits)
        while len(units) < count and len(run_out) < splits:
            if not waiting:
                waiting += self.splits
            if (split := waiting[0]) not in run_out:
                self.touched[split] = None
                if (unit := split.next() if unit_of is None else unit_of(split)) is None:
                    run_out.add(split)
                else:
                    units.append(unit)
            waiting.popleft()


class Cut(NamedTuple):
    join: Task
    rows: Sequence[Sample | None] | list[list[Piece]]  # as `info.mask` has them, up to the filler
    pieces: Sequence[Piece] | None  # the same as one run, unless the rows are whole samples


@dataclass(eq=False)
class Cutter(abc.ABC):
    turns: Turns
    epoch: int
    last: str
    notices: list[Skip | Dropped]

    @abc.abstractmethod
    def cut(self, step: int) -> Cut | None:
        """The next batch, or None at the end."""

    @abc.abstractmethod
    def filler(self, step: int, model: Sample) -> Task:
        """Makes a batch of the usual form that holds nothing real."""

    def restore(self, split: Split, pieces: list[tuple[Piece, int]], moved: bool) -> None:  # noqa: B027
        """Take back what `held` told of. If the ranks have `moved`, the lanes were another's."""

    @property
    def lacking(self) -> int:
        """How many more samples the batch in hand is sure to need."""
        return 1

    def held(self, split: Split) -> Sequence[Held]:
        """The samples that have left the split, and are not yet wholly in a batch."""
        return ()


@dataclass(eq=False)
class RowCutter(Cutter):
    size: int | None

    def __post_init__(self) -> None:
        self._rows: list[Sample] = []

    def cut(self, step: int) -> Cut | None:
        rows, size = self._rows, self.size or 1
        self.turns.fill(rows, size)
        if len(rows) < size and (not rows or self.last == "drop"):
            self.notices.append(Dropped(len(rows)))
            return None
        self._rows = []
        return Cut(self._join(step, rows), rows, None)

    @property
    def lacking(self) -> int:
        return (self.size or 1) - len(self._rows)

    def filler(self, step: int, model: Sample) -> Task:
        return self._join(step, [model], borrowed=True)

    def _join(self, step: int, rows: list[Sample], borrowed: bool = False) -> Task:
        slots = self.size and (self.size if self.last == "pad" else len(rows))
        return JoinRows(self.epoch, step, rows, slots, borrowed)


class ChunkRowCutter(RowCutter):
    """Each value is a chunk, and the sample's output is a row of it."""

    def _join(self, step: int, rows: list[Sample], borrowed: bool = False) -> Task:
        rows.sort(key=lambda sample: sample[3])  # so that rows of one chunk are copied together
        return JoinRowsOfChunks(self.epoch, step, rows, self.size or 1, self.last == "pad")


class PoolCutter(Cutter, Generic[P]):
    """Keeps a pool of sequences for each split."""

    _pools: dict[Split, P]

    def restore(self, split: Split, pieces: list[tuple[Piece, int]], moved: bool) -> None:
        for piece, _ in pieces:
            self._pools[split].add(piece)

    def held(self, split: Split) -> Sequence[Held]:
        return self._pools[split].held()


@dataclass(eq=False)
class BucketCutter(PoolCutter[BucketPool]):
    """The splits take turns by whole batches."""

    collator: BucketCollator

    def __post_init__(self) -> None:
        self._pools = {split: BucketPool(split.next, self.collator) for split in self.turns.splits}

    def cut(self, step: int) -> Cut | None:
        batch = self.turns.take(lambda split: self._pools[split].take_batch())
        if batch is None:
            return None
        pieces, slots = batch
        rows = [piece.sample for piece in pieces]
        return Cut(JoinRows(self.epoch, step, rows, slots), rows, pieces)

    def filler(self, step: int, model: Sample) -> Task:
        pool = BucketPool(lambda: None, self.collator)
        pool.add(Piece(model, 0, model[1]))
        _, slots = pool.take_batch() or ((), 1)
        return JoinRows(self.epoch, step, [model], slots, borrowed=True)


@dataclass(eq=False)
class PackCutter(PoolCutter[PackPool]):
    pack: Pack

    def __post_init__(self) -> None:
        self._pools = {split: PackPool(split.next, self.pack) for split in self.turns.splits}
        self._rows: list[list[Piece]] = []

    def cut(self, step: int) -> Cut | None:
        pack, rows = self.pack, self._rows
        slots, length, is_last = pack.rows, pack.length, False
        try:
            while len(rows) < slots and not is_last:
                row = self.turns.take(self._next_row)
                is_last = row is None
                if row is not None:
                    rows.append(row)
                    if row[0].stop - row[0].start > length:
                        slots, length = 1, row[0].stop
        except _GoesAlone:
            pass
        if is_last and (not rows or self.last == "drop"):
            self.notices.append(Dropped(sum(map(len, rows))))
            return None
        self._rows = []
        grid = [[_measured(piece, step) for piece in row] for row in rows]
        if self.last != "keep":
            grid += [[] for _ in range(slots - len(rows))]
        join = JoinPack(self.epoch, grid, length, Coverage())
        return Cut(join, rows, [piece for row in rows for piece in row])

    def _next_row(self, split: Split) -> list[Piece] | None:
        pool = self._pools[split]
        row = pool.plan_row()
        if row and row[0][1] > self.pack.length and self._rows:
            raise _GoesAlone
        return pool.take_row(row) or None

    def filler(self, step: int, model: Sample) -> Task:
        rows: list[list[Measured]] = [[] for _ in range(self.pack.rows)]
        rows[0].append(model[0].emptied()._replace(place=step))
        return JoinPack(self.epoch, rows, self.pack.length, Coverage())


class _GoesAlone(Exception):
    """The next row needs a batch of its own, so the one in hand ends early."""


def _measured(piece: Piece, step: int) -> Measured:
    sequence: Measured = piece.sample[0]
    return sequence._replace(place=step, start=piece.start, length=piece.stop - piece.start)


@dataclass(eq=False)
class LaneCutter(Cutter):
    """If the splits divide the lanes, each keeps to its own, and so gives a fixed share of rows."""

    layout: Lanes

    def __post_init__(self) -> None:
        self._lanes: list[tuple[Split, Piece] | None] = [None] * self.layout.rows
        # Sequences that were under way on other ranks. They go on first, with `reset`.
        self._laneless: dict[Split, deque[Piece]] = {split: deque() for split in self.turns.splits}
        self._moved: set[int] = set()

    def cut(self, step: int) -> Cut | None:
        lanes, splits = self._lanes, self.turns.splits
        for row, lane in enumerate(lanes):
            if lane is None:
                has_own = splits and not len(lanes) % len(splits)
                lane = self._next_lane(splits[row % len(splits)]) if has_own else None
                lane = lanes[row] = lane or self.turns.take(self._next_lane)
                if lane is not None and lane[1].start:
                    self._moved.add(row)
        if not any(lanes):
            return None
        rows = [lane and lane[1].sample for lane in lanes]
        windows = [
            lane and (lane[1].sample[0]._replace(place=step), lane[1].start) for lane in lanes
        ]
        pieces = []
        for row, lane in enumerate(lanes):
            if lane is not None:
                split, (sample, start, length) = lane
                stop = min(start + self.layout.steps, length)
                pieces.append(Piece(sample, start, stop))
                lanes[row] = (split, Piece(sample, stop, length)) if stop < length else None
                self.turns.touched[split] = None
        moved, self._moved = self._moved, set()
        return Cut(
            JoinWindow(self.epoch, windows, self.layout.steps, Coverage(), moved), rows, pieces
        )

    def _next_lane(self, split: Split) -> tuple[Split, Piece] | None:
        self.turns.touched[split] = None
        if self._laneless[split]:
            return split, self._laneless[split].popleft()
        sample = split.next()
        return sample and (split, Piece(sample, 0, sample[1]))

    def filler(self, step: int, model: Sample) -> Task:
        empty = (model[0].emptied()._replace(place=step), 0)
        return JoinWindow(self.epoch, [empty] * len(self._lanes), self.layout.steps, Coverage())

    def restore(self, split: Split, pieces: list[tuple[Piece, int]], moved: bool) -> None:
        self.turns.touched[split] = None  # its mark may name the lanes of another rank
        for piece, row in pieces:
            if moved or not 0 <= row < len(self._lanes):
                self._laneless[split].append(piece)
            else:
                self._lanes[row] = (split, piece)

    def held(self, split: Split) -> Sequence[Held]:
        lanes = enumerate(self._lanes)
        own = [(lane[1], row) for row, lane in lanes if lane is not None and lane[0] is split]
        own += [(piece, -1) for piece in self._laneless[split]]
        return [(sample[3], length, start, row) for (sample, start, length), row in own]
