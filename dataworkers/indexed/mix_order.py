"""The order of a `Mix` of indexed sources: a pure function of the place, with no table.

Row k of a source with weight w is due at the time (k + 1/2) / w, and the order is that of time.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.position import ENDLESS
from dataworkers.indexed.orders import SeededOrder
from dataworkers.rows.weights import Until

BLOCK = 4096  # places that are put in order at a time. Saved states depend on it.


class _Stretch:
    """The places from `start` on that have one set of weights."""

    def __init__(
        self, start: int, weights: Sequence[float], taken: Sequence[int], left: Sequence[int]
    ) -> None:
        self.start, self.taken, self._left = start, taken, left
        exact = list(map(Fraction, weights))
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._weights = [int(weight * scale) for weight in exact]
        self._most = max(self._weights)

    def length(self, until: Until) -> int:
        used = [(w, left) for w, left in zip(self._weights, self._left, strict=True) if w]
        if until != "first":
            return min(sum(left for _, left in used), ENDLESS)
        end = min(Fraction(2 * left + 1, 2 * weight) for weight, left in used)
        return sum(math.ceil(end * weight - Fraction(1, 2)) for weight, _ in used)

    def _by_tick(self, tick: int) -> list[int]:
        """Count each source's rows up to a tick. None gives more than one row in a tick."""
        most, pairs = self._most, zip(self._weights, self._left, strict=True)
        return [min((2 * tick * weight + most) // (2 * most), left) for weight, left in pairs]

    def counts(self, places: int) -> list[int]:
        """How many of its first `places` each source has. It must have that many."""
        if not places:
            return [0] * len(self._weights)
        low, high = 0, places
        while sum(self._by_tick(high)) < places:
            low, high = high, high * high + 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if sum(self._by_tick(middle)) < places else (low, middle)
        counts, after = self._by_tick(low), self._by_tick(high)
        due = [source for source, count in enumerate(counts) if after[source] > count]
        due.sort(key=lambda source: Fraction(2 * counts[source] + 1, self._weights[source]))
        for source in due[: places - sum(counts)]:
            counts[source] += 1
        return counts

    def rows(self, low: int, high: int) -> tuple[list[range], NDArray[np.intp]]:
        """Each source's rows among those places, and the order of all of them, end to end."""
        spans = list(map(range, self.counts(low), self.counts(high)))
        pairs = [(span, w) for span, w in zip(spans, self._weights, strict=True) if span]
        origin = min(Fraction(2 * span.start + 1, 2 * weight) for span, weight in pairs)
        unit = max(weight for _, weight in pairs)
        times = [
            float((Fraction(2 * span.start + 1, 2 * weight) - origin) * unit)
            + np.arange(len(span)) * (unit / weight if len(span) > 1 else 0)
            for span, weight in pairs
        ]
        ahead = zip(spans, self.taken, strict=True)
        rows = [range(span.start + taken, span.stop + taken) for span, taken in ahead]
        return rows, np.argsort(np.concatenate(times), kind="stable")


class MixOrder(SeededOrder):
    """The order of a `Mix`, whose indices count the sources' items end to end."""

    def __init__(
        self,
        sizes: Sequence[int],
        stages: Sequence[tuple[int, Sequence[float]]],
        until: Until,
        key: tuple[int, int] | None,
        head: int,
    ) -> None:
        """`stages` are the weights from some places on. A `key` shuffles each source."""
        super().__init__(ENDLESS, None, head)
        self._sizes, self._key = sizes, key
        self._firsts = [0, *itertools.accumulate(sizes)]
        self._stretches: list[_Stretch] = []
        taken = [0] * len(sizes)
        for start, weights in stages:
            if start > self.length:
                break
            if self._stretches:
                before = self._stretches[-1]
                counts = before.counts(start - before.start)
                taken = [sum(pair) for pair in zip(taken, counts, strict=True)]
            left = [size - count for size, count in zip(sizes, taken, strict=True)]
            left = [ENDLESS] * len(sizes) if until == "never" else left
            self._stretches.append(stretch := _Stretch(start, weights, taken, left))
            self.length = min(start + stretch.length(until), ENDLESS)
        self._shuffles: dict[int, tuple[int, Permutation]] = {}  # each source's latest round

    def take(self, start: int, stop: int) -> NDArray[np.int64]:
        parts = [self._block[:0]]
        while start < stop:
            if not 0 <= start - self._start < len(self._block):
                self._load(start)
            parts.append(self._block[start - self._start : stop - self._start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _load(self, place: int) -> None:
        starts = [stretch.start for stretch in self._stretches]
        number = bisect.bisect_right(starts, place) - 1
        stretch, end = self._stretches[number], [*starts, self.length][number + 1]
        low = (place - stretch.start) // BLOCK * BLOCK
        rows, order = stretch.rows(low, min(low + BLOCK, end - stretch.start))
        indices = [self._indices(source, span) for source, span in enumerate(rows) if span]
        self._start, self._block = stretch.start + low, np.concatenate(indices)[order]

    def _indices(self, source: int, rows: range) -> NDArray[np.int64]:
        size = self._sizes[source]
        if self._key is None:
            return np.arange(rows.start, rows.stop, dtype=np.int64) % size + self._firsts[source]
        parts = []
        for round in range(rows.start // size, (rows.stop - 1) // size + 1):
            if self._shuffles.get(source, (-1,))[0] != round:
                key = make_key(Use.ROUND, *self._key, source, round)
                self._shuffles[source] = (round, Permutation(size, key))
            low, high = max(rows.start - round * size, 0), min(rows.stop - round * size, size)
            parts.append(self._shuffles[source][1].take(low, high))
        return np.concatenate(parts) + self._firsts[source]
