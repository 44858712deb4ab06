"""Groupers that cut a flow of rows into batches of one size. They move references, not rows."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import chunk as chunks
from dataworkers.assembly.chunk import Chunk, Layout
from dataworkers.assembly.traits import Traits
from dataworkers.core.permutation import Permutation
from dataworkers.core.results import Coverage, Grouper

Piece = tuple[Any, int, int]  # some Samples, Chunk or Pool, and a range of its rows
Finish = Callable[[list[Piece], int], Any]


class Samples(NamedTuple):
    """Samples from consecutive places, the first of which is `place`."""

    place: int
    values: list[Any]
    indices: Sequence[int]
    nbytes: int
    digest: tuple[int, int] | None  # of a sampler's indices, up to the end of the block
    checksums: Sequence[int] = ()  # of a stream's items, up to and including each of these

    def digest_at(self, row: int) -> tuple[int, int] | None:
        return (self.place + row + 1, self.checksums[row]) if self.checksums else self.digest


class Rebatcher(Grouper):
    """Cuts pieces into runs of `size` rows, and gives each run, with that size, to `finish`."""

    def __init__(self, size: int, drop_last: bool, finish: Finish) -> None:
        self.size = size
        self.finish = finish
        self._drop_last = drop_last
        self._pieces: deque[Piece] = deque()
        self._rows = 0
        self._ended = False

    def add(self, entry: Piece) -> None:
        self._pieces.append(entry)
        self._rows += entry[2] - entry[1]

    def cut(self) -> Any:
        wanted = self.size
        if self._rows < wanted:
            if not self._ended or self._drop_last or not self._rows:
                return None
            wanted = self._rows
        self._rows -= wanted
        run = []
        while wanted:
            block, start, stop = self._pieces.popleft()
            if stop - start > wanted:
                self._pieces.appendleft((block, start + wanted, stop))
                stop = start + wanted
            run.append((block, start, stop))
            wanted -= stop - start
        return self.finish(run, self.size)

    def end(self) -> None:
        self._ended = True

    @property
    def dropped_rows(self) -> int:
        return self._rows

    def put_back(self, pieces: list[Piece]) -> None:
        """Take back the pieces of undelivered batches, to cut them again."""
        self._pieces.extendleft(reversed(pieces))
        self._rows += sum(stop - start for _, start, stop in pieces)


class ChunkRebatcher(Rebatcher):
    """Also holds every chunk to the first one's layout, wherever the batches' edges fall."""

    def __init__(
        self, size: int, drop_last: bool, finish: Finish, first: list[tuple[Layout, int | str]]
    ) -> None:
        """`first` gets that layout and its chunk's label, and keeps them over a restart."""
        super().__init__(size, drop_last, finish)
        self._first = first

    def add(self, entry: Piece) -> None:
        chunk: Chunk = entry[0]
        if not self._first:
            self._first.append((chunk.layout, chunk.label))
        elif chunk.layout is not self._first[0][0]:
            chunks.conform(chunk, *self._first[0])
        self._pieces.append(entry)
        self._rows += entry[2] - entry[1]


class Pool:
    """The rows of several pieces of chunks, in a shuffled order."""

    def __init__(self, pieces: list[Piece], key: int, repeatable: bool) -> None:
        self.pieces = pieces
        self.repeatable = repeatable  # whether a resumed run would make the same pool
        first = pieces[0][0]
        self.layout: Layout = first.layout
        self.place: int = first.place
        self.offset: int = pieces[0][1]  # with `place`, tells this pool from every other
        self.label: int = first.label
        self._edges = np.cumsum([0] + [stop - start for _, start, stop in pieces])
        self.rows = int(self._edges[-1])
        self.nbytes = sum(c.nbytes * (stop - start) // c.rows for c, start, stop in pieces)
        self._order = Permutation(self.rows, key)

    def select(self, start: int, stop: int) -> list[Any]:
        wanted = self._order.take(start, stop)
        by_source = np.argsort(wanted)
        rows = wanted[by_source]
        bounds = np.searchsorted(rows, self._edges)
        parts = []
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            chunk, first, _ = self.pieces[number]
            own = rows[bounds[number] : bounds[number + 1]] + (first - self._edges[number])
            parts.append(chunks.take(self.layout, chunk.fields, own))
        return chunks.take(self.layout, chunks.join(self.layout, parts), np.argsort(by_source))

    def rows_of_chunks(self, start: int, stop: int) -> list[Piece]:
        """The same rows as `select`, one piece for each."""
        rows = self._order.take(start, stop)
        numbers = np.searchsorted(self._edges, rows, "right") - 1
        pieces = []
        for number, row in zip(
            numbers.tolist(), (rows - self._edges[numbers]).tolist(), strict=True
        ):
            chunk, first, _ = self.pieces[number]
            pieces.append((chunk, first + row, first + row + 1))
        return pieces


class Mixer(Rebatcher):
    """Shuffles rows within consecutive pools of `capacity` before it cuts batches.

    Pools, unlike a sliding buffer, let a resumed run fetch only the chunks of the pool that it
    stopped in. `taken` says how many rows of that pool were delivered.
    """

    def __init__(
        self,
        size: int,
        drop_last: bool,
        finish: Finish,
        first: list[tuple[Layout, int | str]],
        capacity: int,
        key: Callable[[int, int], int],
        taken: int,
        repeatable: bool,
    ) -> None:
        super().__init__(size, drop_last, finish)
        self._taken = taken
        self._pools = ChunkRebatcher(
            capacity,
            False,
            lambda run, _: Pool(run, key(run[0][0].place, run[0][1]), repeatable),
            first,
        )

    def add(self, entry: Piece) -> None:
        self._pools.add(entry)

    def cut(self) -> Any:
        while self._rows < self.size and (pool := self._pools.cut()) is not None:
            if self._taken < pool.rows:
                super().add((pool, self._taken, pool.rows))
            self._taken = 0
        return super().cut()

    def end(self) -> None:
        self._pools.end()
        super().end()


def traits_in(pieces: list[Piece]) -> list[Traits]:
    """Those of each chunk that these pieces have rows of, if the first has any."""
    first = pieces[0][0]
    if type(first) is Pool:
        return [traits for pool, _, _ in pieces for traits in traits_in(pool.pieces)]
    return [chunk.traits for chunk, _, _ in pieces] if first.traits else []


def cover_rows(pieces: list[Piece], coverage: Coverage) -> Coverage:
    """Add pieces of chunks or pools to `coverage`.

    A repeatable pool counts once all of it is delivered; any other, row by row.
    """
    for block, start, stop in pieces:
        if type(block) is Pool and not block.repeatable:
            cover_rows(block.rows_of_chunks(start, stop), coverage)
        elif type(block) is Pool:
            coverage.carry = stop if stop < block.rows else None
            if stop == block.rows:
                cover_rows(block.pieces, coverage)
            else:  # a few, so that the state stays small
                coverage.chunks += [(c.place, c.checksum) for c, _, _ in block.pieces[:8]]
        elif stop - start == block.rows:
            coverage.spans.append((block.place, block.place + 1))
        else:
            coverage.parts.append((block.place, start, stop, block.rows))
            coverage.chunks.append((block.place, block.checksum))
    return coverage
