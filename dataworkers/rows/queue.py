"""`RowQueue`, which stands between any two stages, and knows where they stood after each row."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from dataworkers.core.results import Broken, Failure
from dataworkers.errors import BatchError, StateError
from dataworkers.rows.blocks import Block, Sample

Mark = dict[str, Any]  # Where a stage stood, as JSON. It is worked out only if it is asked for.
LazyMark = Callable[[], Mark]


class Run(NamedTuple):
    """Some consecutive rows of a stage: at least one."""

    block: Block
    mark: Callable[[int], Mark]  # after so many of them


# Gives the next rows, or None at the end. It is told how many are needed, and may give any number.
Stage = Callable[[int], Run | None]


class RowQueue:
    def __init__(self, stage: Stage, start: Mark) -> None:
        self.rows = 0  # at hand
        self.mark: LazyMark = lambda: start  # after the last row that was taken
        self.failure: Failure | None = None  # which stands after those at hand
        self._stage = stage
        self._runs: deque[Run] = deque()
        self._taken = 0  # of the first run

    def fill(self, count: int) -> int:
        """Wait for `count` rows, the end or a failure, and say how many rows are at hand."""
        try:
            while self.rows < count and self.failure is None:
                if (run := self._stage(count - self.rows)) is None:
                    break
                self._runs.append(run)
                self.rows += len(run.block)
        except Broken as broken:
            self.failure = broken.failure
        except (BatchError, StateError) as error:
            self.failure = Failure.caught(error, "joining rows")
        return self.rows

    def require(self, count: int) -> int:
        """As `fill`, but a failure among the first `count` rows is raised, as `Broken`."""
        if self.fill(count) < count and self.failure is not None:
            raise Broken(self.failure)
        return self.rows

    @property
    def rest_of_run(self) -> int:
        """How many rows are left of the first run."""
        return len(self._runs[0].block) - self._taken

    @property
    def is_within_a_run(self) -> bool:
        return self._taken > 0

    def peek(self, count: int) -> list[Block]:
        """The next `count` of the rows at hand."""
        blocks, start = [], self._taken
        for block, _ in self._runs:
            stop = min(start + count, len(block.ids))
            blocks.append(block.slice(start, stop))
            if not (count := count - (stop - start)):
                break
            start = 0
        return blocks

    def take(self, count: int) -> list[Block]:
        blocks = self.peek(count)
        for block in blocks:
            self._advance(len(block.ids))
        return blocks

    def pop(self) -> Sample | None:
        """The next row of a stage that goes by length, or None at its end."""
        if not self.rows and not self.require(1):
            return None
        sample: Sample = self._runs[0].block.values[self._taken]
        self._advance(1)
        return sample

    def _advance(self, count: int) -> None:
        block, mark = self._runs[0]
        self.rows -= count
        self._taken += count
        self.mark = partial(mark, self._taken)
        if self._taken == len(block.ids):
            self._runs.popleft()
            self._taken = 0

    def marks(self) -> Callable[[int], Mark]:
        """The mark after any number of the rows that are now at hand. It keeps no row alive."""
        now, taken = self.mark, self._taken
        runs = [(len(run.block), run.mark) for run in self._runs]

        def mark_after(count: int) -> Mark:
            if count:
                count += taken
                for rows, mark in runs:
                    if count <= rows:
                        return mark(count)
                    count -= rows
            return now()

        return mark_after
