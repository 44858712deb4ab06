"""The cutter for `Buckets` with a function. The splits take turns by whole batches.

A batch is made around the oldest sequence, so the pool, in order of age, is all that a state needs.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable

from dataworkers.batching.buckets import BucketCollator
from dataworkers.rows.blocks import Block, Sample
from dataworkers.rows.cutter import Cut, CutterTerms, JoinRows, Rows
from dataworkers.rows.sequences import Held, SequenceCutter
from dataworkers.rows.shuffle import plain_bytes
from dataworkers.rows.turns import Turns
from dataworkers.work.batches import MakeBatches


class BucketPool:
    def __init__(
        self, pull: Callable[[], Sample | None], collator: BucketCollator, room: float
    ) -> None:
        """It holds fewer than `pool` samples if they would fill `room` bytes, but a whole batch."""
        self._room, self._tokens = room, 0
        self.samples: dict[int, Sample] = {}  # by age
        self._pull, self._collator = pull, collator
        self._ages = itertools.count()
        self._by_size: list[tuple[int, int]] = []  # size and -age, sorted

    def add(self, sample: Sample) -> None:
        age = next(self._ages)
        if self._collator.buckets.too_long == "cut":
            sample = sample._replace(stop=min(sample.stop, self._collator.limit))
        self.samples[age] = sample
        self._room, self._tokens = self._room - plain_bytes(sample), self._tokens + sample.stop
        bisect.insort(self._by_size, (self._width(sample), -age))

    def _width(self, sample: Sample) -> int:
        return self._collator.width(sample.stop or 1)

    def take_batch(self) -> tuple[list[Sample], int] | None:
        """The oldest sequence with those nearest to it in length, and their rows with filler."""
        buckets = self._collator.buckets
        while len(self.samples) < (buckets.pool or 1):
            is_full = self._room <= 0 and self._tokens >= 2 * buckets.budget
            if is_full or (sample := self._pull()) is None:
                break
            self.add(sample)
        if not self.samples:
            return None
        age, oldest = next(iter(self.samples.items()))
        width, sizes = self._width(oldest), self._by_size
        low = bisect.bisect_left(sizes, (width, -age))
        high, slots = low + 1, 0
        if oldest.stop <= self._collator.limit:
            if buckets.edges:
                slots = self._collator.rows_of_width(width)
                low = max(high - slots, bisect.bisect_left(sizes, (width,)))
            else:
                low, high = self._neighbours(low, width)
        ages = sorted(-age for _, age in sizes[low:high])
        del sizes[low:high]
        taken = [self.samples.pop(age) for age in ages]
        self._room += sum(map(plain_bytes, taken))
        self._tokens -= sum(sample.stop for sample in taken)
        return taken, slots or len(ages)

    def _neighbours(self, at: int, width: int) -> tuple[int, int]:
        sizes, buckets, limit = self._by_size, self._collator.buckets, self._collator.limit
        low, high, budget = at, at + 1, buckets.budget
        while high - low != buckets.max_rows:
            rows = high - low + 1
            down = low > 0 and rows * sizes[high - 1][0] <= budget
            up = high < len(sizes) and sizes[high][0] <= min(budget // rows, limit)
            if up and (not down or sizes[high][0] - width < width - sizes[low - 1][0]):
                high += 1
            elif down:
                low -= 1
            else:
                break
        return low, high


class BucketCutter(SequenceCutter):
    def __init__(
        self, terms: CutterTerms, turns: Turns, collator: BucketCollator, room: float
    ) -> None:
        super().__init__(terms, turns)
        self._collator = collator
        self._pools = {n: BucketPool(self.puller(n), collator, room) for n in turns.queues}

    def held(self, split: int) -> Callable[[], Held]:
        samples = list(self._pools[split].samples.values())
        return lambda: [(sample, -1) for sample in samples]

    def restore(self, split: int, held: Held, moved: bool) -> None:
        for sample, _ in held:
            self._pools[split].add(sample)

    def cut(self, step: int, most: int) -> Cut | None:
        if (batch := self.turns.take(self._next_batch)) is None:
            return None
        return self.finish(self._task(step, *batch), batch[0], batch[0])

    def _next_batch(self, split: int) -> tuple[list[Sample], int] | None:
        self.touched.add(split)
        return self._pools[split].take_batch()

    def filler(self, step: int, model: Block) -> MakeBatches:
        pool = BucketPool(lambda: None, self._collator, 0)
        pool.add(model.values[0])
        task = self._task(step, *pool.take_batch() or ([], 1))
        task.is_borrowed = True
        return task

    def _task(self, step: int, samples: list[Sample], slots: int) -> JoinRows:
        rows = Rows([[sample.value for sample in samples]], [sample.index for sample in samples])
        return JoinRows(self.terms.epoch, step, [rows], slots, calls_users=self.terms.collates)
