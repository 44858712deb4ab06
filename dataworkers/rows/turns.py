"""The splits of a rank take turns: by row, by packed row or by batch."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from dataworkers.rows.blocks import interleave_blocks, join_blocks
from dataworkers.rows.queue import LazyMark, Mark, RowQueue, Run

T = TypeVar("T")


class Turns:
    """Gives splits their turns. One that has run out keeps its place, as a `Mix` may revive it."""

    def __init__(self, queues: Mapping[int, RowQueue], waiting: Iterable[int]) -> None:
        self.queues = queues  # by split
        self.marks: dict[int, LazyMark] = {}  # of those that have given rows
        self.run_out: set[int] = set()
        self.waiting = deque(sorted(queues.keys() & set(waiting)))  # whose turn has yet to come

    def take(self, unit_of: Callable[[int], T | None]) -> T | None:
        """What the split whose turn it is gives, or None if all have run out."""
        while len(self.run_out) < len(self.queues):
            if not self.waiting:
                self.waiting += self.queues
            unit = None if (split := self.waiting[0]) in self.run_out else unit_of(split)
            self.waiting.popleft()
            if unit is not None:
                return unit
            self.run_out.add(split)
        return None

    def interleave(self, grain: Callable[[], int], need: int) -> Run | None:
        """The stage that takes a row from each split in turn, for several rounds at once.

        Whole rounds take at least `grain` rows from each, so that many splits cost no more.
        """
        while len(self.run_out) < len(self.queues):
            if is_new_round := not self.waiting:
                self.waiting += self.queues
            live = (split for split in self.waiting if split not in self.run_out)
            splits, rounds = list(live if is_new_round else itertools.islice(live, need)), 0
            if is_new_round:
                rounds = max(need // len(splits), grain())
                splits = splits if rounds else splits[:need]
            if not splits:
                self.waiting.clear()
                continue
            ready, rounds = [], rounds or 1
            for split in splits:
                if rows := (queue := self.queues[split]).fill(rounds):
                    ready.append(split)
                    rounds = min(rounds, rows)
                elif queue.failure is None:
                    self.run_out.add(split)
                else:
                    if not ready:
                        queue.require(1)
                    rounds = 1
                    break
            if ready:
                return self._take_rounds(ready, rounds)
        return None

    def _take_rounds(self, splits: Sequence[int], rounds: int) -> Run:
        queues, waiting = [self.queues[split] for split in splits], tuple(self.waiting)
        marks = [queue.marks() for queue in queues]
        mark = partial(_mark, self.marks.copy(), splits, marks, waiting, tuple(self.queues))
        block = interleave_blocks([join_blocks(queue.take(rounds)) for queue in queues])
        self.marks |= {split: queue.mark for split, queue in zip(splits, queues, strict=True)}
        while self.waiting and self.waiting[0] <= splits[-1]:
            self.waiting.popleft()
        return Run(block, mark)


def _mark(
    before: Mapping[int, LazyMark],
    splits: Sequence[int],
    marks: Sequence[Callable[[int], Mark]],
    waiting: Sequence[int],
    everyone: Sequence[int],
    count: int,
) -> Mark:
    rounds, rest = divmod(count, len(splits))
    own = {split: mark() for split, mark in before.items()}
    for number, split in enumerate(splits):
        if taken := rounds + (number < rest):
            own[split] = marks[number](taken)
    last = splits[(count - 1) % len(splits)]
    waiting = waiting if count <= len(splits) else everyone
    return {"splits": own, "waiting": [split for split in waiting if split > last]}
