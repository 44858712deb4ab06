"""Batchers that cut a flow of rows into batches of one size."""

from __future__ import annotations

import abc
import itertools
from collections import deque
from dataclasses import dataclass

from dataworkers.assembly.chunk import Chunk, Layout, conform
from dataworkers.core.protocols import Batcher, Task
from dataworkers.core.results import Block, Piece
from dataworkers.work.chunks import JoinChunks
from dataworkers.work.samples import JoinSamples


class NoBatcher(Batcher):
    """For fetches that give whole batches."""

    def add(self, block: Block, start: int, stop: int) -> None:
        raise TypeError("a fetch gave rows, but its source has no batcher for them")

    def cut(self) -> None:
        return None


class RowQueue:
    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[Piece] = deque()

    def add(self, block: Block, start: int, stop: int) -> None:
        self._pieces.append((block, start, stop))
        self.rows += stop - start

    def take(self, count: int) -> list[Piece]:
        """The first `count` rows, or all if there are fewer."""
        count = min(count, self.rows)
        self.rows -= count
        pieces = []
        while count:
            block, start, stop = self._pieces.popleft()
            if stop - start > count:
                self._pieces.appendleft((block, start + count, stop))
                stop = start + count
            pieces.append((block, start, stop))
            count -= stop - start
        return pieces

    def put_back(self, pieces: list[Piece]) -> None:
        self._pieces.extendleft(reversed(pieces))
        self.rows += sum(stop - start for _, start, stop in pieces)


class FixedBatcher(Batcher):
    def __init__(self, epoch: int, size: int, last: str) -> None:
        self._epoch = epoch
        self._size = size
        self._last = last
        self._queue = RowQueue()

    @abc.abstractmethod
    def _task_for(self, pieces: list[Piece]) -> Task: ...

    def add(self, block: Block, start: int, stop: int) -> None:
        self._queue.add(block, start, stop)

    def cut(self) -> Task | None:
        rows = self._queue.rows
        if rows >= self._size or (self.ended and rows and self._last != "drop"):
            return self._task_for(self._queue.take(self._size))
        return None

    @property
    def dropped_rows(self) -> int:
        return self._queue.rows

    def resize(self, batch_size: int, withdrawn: list[Task]) -> None:
        for task in reversed(withdrawn):
            assert isinstance(task, (JoinSamples, JoinChunks))
            self._queue.put_back(task.pieces)
        self._size = batch_size

    def continue_in(self, epoch: int) -> None:
        self._epoch = epoch


class SampleBatcher(FixedBatcher):
    def __init__(self, epoch: int, size: int | None, last: str) -> None:
        """With no `size`, each sample is delivered alone, as it is."""
        super().__init__(epoch, size or 1, last)
        self._alone = size is None

    def _task_for(self, pieces: list[Piece]) -> Task:
        size = None if self._alone else self._size
        return JoinSamples(self._epoch, pieces, size, self._last == "pad")


@dataclass(slots=True)
class LayoutCheck:
    """Holds every chunk of an epoch to the first one's layout, wherever batches' edges fall."""

    layout: Layout | None = None
    label: int | str = 0

    def apply(self, chunk: Block) -> None:
        assert isinstance(chunk, Chunk)
        if self.layout is None:
            self.layout, self.label = chunk.layout, chunk.label
        elif chunk.layout is not self.layout:
            conform(chunk, self.layout, self.label)


class ChunkBatcher(FixedBatcher):
    def __init__(self, epoch: int, size: int, last: str, copied: bool, check: LayoutCheck) -> None:
        super().__init__(epoch, size, last)
        self._copied = copied
        self._check = check

    def add(self, block: Block, start: int, stop: int) -> None:
        self._check.apply(block)
        self._queue.add(block, start, stop)

    def _task_for(self, pieces: list[Piece]) -> JoinChunks:
        return JoinChunks(self._epoch, pieces, self._size, self._last == "pad", self._copied, None)


class UnplacedChunkBatcher(ChunkBatcher):
    """For chunks that have no place in the epoch. It numbers the batches, to key their draws."""

    def __init__(self, epoch: int, size: int, last: str, copied: bool) -> None:
        super().__init__(epoch, size, last, copied, LayoutCheck())
        self._steps = itertools.count()

    def _task_for(self, pieces: list[Piece]) -> JoinChunks:
        pad = self._last == "pad"
        return JoinChunks(self._epoch, pieces, self._size, pad, self._copied, next(self._steps))

    def continue_in(self, epoch: int) -> None:
        self._epoch, self._steps = epoch, itertools.count()
