"""Shuffles the rows of chunks within consecutive pools, before they are cut into batches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dataworkers.assembly import chunk as chunks
from dataworkers.assembly.chunk import Chunk
from dataworkers.assembly.traits import Traits
from dataworkers.batching.fixed import LayoutCheck, RowQueue
from dataworkers.core.permutation import Permutation
from dataworkers.core.protocols import Batcher, Task
from dataworkers.core.results import Block, Coverage, Piece

# A state holds the checksums of only this many of a pool's chunks, so that it stays small.
_CHECKSUMS_OF_A_POOL = 8


class Pool(Chunk):
    """The rows of several pieces of chunks, in a shuffled order. It has no fields of its own."""

    def __init__(
        self, pieces: list[Piece], key: Callable[[int, int], int], repeatable: bool
    ) -> None:
        """`repeatable` says whether a resumed run would make the same pool."""
        self._pieces = cast("list[tuple[Chunk, int, int]]", pieces)
        self._repeatable = repeatable
        first, self.offset, _ = self._pieces[0]
        self._edges = np.cumsum([0] + [stop - start for _, start, stop in pieces])
        nbytes = sum(c.nbytes * (stop - start) // c.rows for c, start, stop in pieces)
        super().__init__(first.layout, [], int(self._edges[-1]), nbytes)
        self.place, self.label, self.traits = first.place, first.label, first.traits
        self._order = Permutation(self.rows, key(self.place, self.offset))

    def select(self, start: int, stop: int) -> list[Any]:
        wanted = self._order.take(start, stop)
        by_source = np.argsort(wanted)
        rows = wanted[by_source]
        bounds = np.searchsorted(rows, self._edges)
        parts = []
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            chunk, first, _ = self._pieces[number]
            own = rows[bounds[number] : bounds[number + 1]] + (first - self._edges[number])
            parts.append(chunks.take(self.layout, chunk.fields, own))
        return chunks.take(self.layout, chunks.join(self.layout, parts), np.argsort(by_source))

    def traits_of_chunks(self) -> list[Traits]:
        return [chunk.traits for chunk, _, _ in self._pieces]

    def cover(self, start: int, stop: int, coverage: Coverage) -> None:
        """A repeatable pool counts once all of it is delivered, and any other row by row."""
        if not self._repeatable:
            rows = self._order.take(start, stop)
            numbers = np.searchsorted(self._edges, rows, "right") - 1
            within = rows - self._edges[numbers]
            for number, row in zip(numbers.tolist(), within.tolist(), strict=True):
                chunk, first, _ = self._pieces[number]
                chunk.cover(first + row, first + row + 1, coverage)
        elif stop == self.rows:
            coverage.carry = None
            for chunk, first, end in self._pieces:
                chunk.cover(first, end, coverage)
        else:
            coverage.carry = stop
            some = self._pieces[:_CHECKSUMS_OF_A_POOL]
            coverage.chunks += [(chunk.place, chunk.checksum) for chunk, _, _ in some]


@dataclass(eq=False)
class PoolBatcher(Batcher):
    """Passes the rows of chunks on to another batcher, in shuffled pools of `capacity` rows.

    Unlike a sliding buffer, pools let a resume fetch only the chunks of the pool that it is in.
    """

    batcher: Batcher
    check: LayoutCheck
    capacity: int
    make_pool: Callable[[list[Piece]], Pool]
    delivered: int  # how many rows of the first pool an earlier run has delivered

    def __post_init__(self) -> None:
        self._queue = RowQueue()

    def add(self, block: Block, start: int, stop: int) -> None:
        self.check.apply(block)
        self._queue.add(block, start, stop)

    def cut(self) -> Task | None:
        while (task := self.batcher.cut()) is None:
            if self._queue.rows < (1 if self.ended else self.capacity):
                if self.ended:
                    self.batcher.end()
                return self.batcher.cut()
            pool = self.make_pool(self._queue.take(self.capacity))
            if self.delivered < pool.rows:
                self.batcher.add(pool, self.delivered, pool.rows)
            self.delivered = 0
        return task

    @property
    def dropped_rows(self) -> int:
        return self.batcher.dropped_rows
