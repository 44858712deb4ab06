"""A split's pool of sequences, from which it makes rows of `Pack` or batches of `Buckets`.

Each is made around the oldest sequence. So the pool, in order of age, is all that a state needs.
"""

from __future__ import annotations

import abc
import bisect
import itertools
from collections.abc import Callable

from dataworkers.batching.buckets import BucketCollator
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import padded_width
from dataworkers.splits.marks import Held
from dataworkers.splits.records import Sample
from dataworkers.splits.split import Piece

# How far ahead to look for sequences that fit, and what share of a row is not worth looking on for.
# Saved states depend on these.
_POOL_ROWS, _SMALL_GAP = 16, 1 / 128


class SequencePool(abc.ABC):
    def __init__(self, pull: Callable[[], Sample | None]) -> None:
        self._pull = pull
        self._ages = itertools.count()
        self._pieces: dict[int, Piece] = {}  # by age
        self._by_size: list[tuple[int, int]] = []  # size and -age, sorted

    @abc.abstractmethod
    def add(self, piece: Piece) -> None: ...

    def held(self) -> list[Held]:
        return [(sample[3], sample[1], start, -1) for sample, start, _ in self._pieces.values()]

    def _fill(self, is_short: Callable[[], bool]) -> None:
        while is_short() and (sample := self._pull()) is not None:
            self.add(Piece(sample, 0, sample[1]))


class PackPool(SequencePool):
    """Only a sequence that is longer than a row is ever split, and its pieces fill rows exactly.

    It looks no further ahead than it must to fill a row, so that a mix keeps close to its shares.
    """

    def __init__(self, pull: Callable[[], Sample | None], pack: Pack) -> None:
        super().__init__(pull)
        self._length = pack.length
        self._too_long = pack.too_long
        self._steps = 0  # in the pool
        self._enough = pack.length
        self._long: list[int] = []  # the ages of those that are being split

    def add(self, piece: Piece) -> None:
        age = next(self._ages)
        if self._too_long == "cut" and piece.stop > self._length:
            piece = piece._replace(stop=self._length)
        self._pieces[age] = piece
        self._steps += _size(piece)
        if piece.stop <= self._length:
            bisect.insort(self._by_size, (_size(piece), -age))
        elif self._too_long == "split":
            self._long.append(age)

    def plan_row(self) -> list[tuple[int, int]]:
        """The age of each sequence in the next row, and how many of its steps. Empty at the end."""
        while True:
            self._fill(lambda: self._steps < self._enough)
            row = self._best_row() if self._pieces else []
            gap = self._length - sum(steps for _, steps in row)
            can_look_on = self._enough <= self._steps < _POOL_ROWS * self._length
            if gap <= self._length * _SMALL_GAP or not can_look_on:
                self._enough = self._length
                return row
            self._enough = self._steps + self._length

    def _best_row(self) -> list[tuple[int, int]]:
        """The oldest sequence, the longest that still fit, and then parts of long ones."""
        age, oldest = next(iter(self._pieces.items()))
        if oldest.stop > self._length and not self._long:
            return [(age, oldest.stop)]
        row = [(age, min(_size(oldest), self._length))]
        room, below = self._length - row[0][1], len(self._by_size)
        while room and (below := bisect.bisect_left(self._by_size, (room + 1,), 0, below)):
            below -= 1
            size, negated = self._by_size[below]
            if -negated != age:
                row.append((-negated, size))
                room -= size
        for other in self._long:
            if room and other != age:
                row.append((other, min(_size(self._pieces[other]), room)))
                room -= row[-1][1]
        return row

    def take_row(self, row: list[tuple[int, int]]) -> list[Piece]:
        # Empty sequences go last, so that the segments that have cells count from 1 with no gap.
        return sorted(itertools.starmap(self._take, row), key=lambda piece: not piece.stop)

    def _take(self, age: int, steps: int) -> Piece:
        sample, start, stop = piece = self._pieces[age]
        self._steps -= steps
        if steps < _size(piece):
            self._pieces[age] = Piece(sample, start + steps, stop)
            return Piece(sample, start, start + steps)
        if stop <= self._length:
            del self._by_size[bisect.bisect_left(self._by_size, (steps, -age))]
        elif self._long:
            self._long.remove(age)
        return self._pieces.pop(age)


def _size(piece: Piece) -> int:
    """An empty sequence takes a cell too, or a pool or a row could hold any number of them."""
    return piece.stop - piece.start or 1


class BucketPool(SequencePool):
    def __init__(self, pull: Callable[[], Sample | None], collator: BucketCollator) -> None:
        super().__init__(pull)
        self._collator = collator
        self._buckets = collator.buckets

    def add(self, piece: Piece) -> None:
        age = next(self._ages)
        if self._buckets.too_long == "cut":
            piece = piece._replace(stop=min(piece.stop, self._collator.limit))
        self._pieces[age] = piece
        bisect.insort(self._by_size, (self._width(piece), -age))

    def _width(self, piece: Piece) -> int:
        return padded_width(self._collator.pad, _size(piece))

    def take_batch(self) -> tuple[list[Piece], int] | None:
        """The oldest sequence with those nearest to it in length, and their rows with filler."""
        self._fill(lambda: len(self._pieces) < (self._buckets.pool or 1))
        if not self._pieces:
            return None
        age, oldest = next(iter(self._pieces.items()))
        width, budget, sizes = self._width(oldest), self._buckets.max_tokens, self._by_size
        low = bisect.bisect_left(sizes, (width, -age))
        high, slots = low + 1, 0
        if oldest.stop <= self._collator.limit:
            if self._buckets.edges:
                slots = budget // width
                low = max(high - slots, bisect.bisect_left(sizes, (width,)))
            else:
                low, high = self._neighbours(low, width)
        ages = sorted(-age for _, age in sizes[low:high])
        del sizes[low:high]
        return [self._pieces.pop(age) for age in ages], slots or len(ages)

    def _neighbours(self, at: int, width: int) -> tuple[int, int]:
        sizes, budget, limit = self._by_size, self._buckets.max_tokens, self._collator.limit
        low, high = at, at + 1
        while True:
            rows = high - low + 1
            down = low > 0 and rows * sizes[high - 1][0] <= budget
            up = high < len(sizes) and sizes[high][0] <= min(budget // rows, limit)
            if up and (not down or sizes[high][0] - width < width - sizes[low - 1][0]):
                high += 1
            elif down:
                low -= 1
            else:
                return low, high
