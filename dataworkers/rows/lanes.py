"""The cutter for `Lanes`, which gives each free lane the next sequence."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.column import Column, stack
from dataworkers.batching.fields import oriented
from dataworkers.batching.lanes import Lanes, Window
from dataworkers.batching.measured import fill_grid
from dataworkers.core.results import Batch
from dataworkers.core.scope import Scope, Stage
from dataworkers.rows.blocks import Block, Sample
from dataworkers.rows.cutter import Cut, CutterTerms
from dataworkers.rows.sequences import Held, SequenceCutter
from dataworkers.rows.turns import Turns
from dataworkers.work.batches import MakeBatches
from dataworkers.work.tasks import Phase
from dataworkers.work.user_code import UserCode


class Lane(NamedTuple):
    split: int
    sample: Sample  # the steps that are left


class LaneCutter(SequenceCutter):
    """Cuts windows. If the splits divide the lanes, each keeps its own, for a fixed share."""

    def __init__(self, terms: CutterTerms, turns: Turns, lanes: Lanes) -> None:
        super().__init__(terms, turns)
        self._steps, self._splits = lanes.steps, list(turns.queues)
        self._lanes: list[Lane | None] = [None] * lanes.rows
        # Sequences that were under way on other ranks. They go on first, with `reset`.
        self._laneless: dict[int, deque[Sample]] = {split: deque() for split in turns.queues}

    def held(self, split: int) -> Callable[[], Held]:
        lanes, laneless = self._lanes.copy(), [(sample, -1) for sample in self._laneless[split]]
        return lambda: [
            *((lane.sample, row) for row, lane in enumerate(lanes) if lane and lane.split == split),
            *laneless,
        ]

    def restore(self, split: int, held: Held, moved: bool) -> None:
        self.touched.add(split)  # Its mark may name the lanes of another rank.
        for sample, row in held:
            if moved or not 0 <= row < len(self._lanes):
                self._laneless[split].append(sample)
            else:
                self._lanes[row] = Lane(split, sample)

    def cut(self, step: int, most: int) -> Cut | None:
        lanes, splits, moved = self._lanes, self._splits, set()
        for row, lane in enumerate(lanes):
            if lane is None:
                has_own = splits and not len(lanes) % len(splits)
                lane = self._next_lane(splits[row % len(splits)]) if has_own else None
                lane = lanes[row] = lane or self.turns.take(self._next_lane)
                if lane is not None and lane.sample.start:
                    moved.add(row)
        if not any(lanes):
            return None
        rows: list[Sample | None] = [None] * len(lanes)
        for row, lane in enumerate(lanes):
            if lane is not None:
                split, sample = lane
                stop = min(sample.start + self._steps, length := sample.length)
                rows[row] = sample.steps(sample.start, stop)
                lanes[row] = Lane(split, sample.steps(stop, length)) if stop < length else None
                self.touched.add(split)
        task = JoinWindow(self.terms.epoch, step, rows, self._steps, moved, calls_users=False)
        return self.finish(task, rows, filter(None, rows))

    def _next_lane(self, split: int) -> Lane | None:
        self.touched.add(split)
        sample = self._laneless[split].popleft() if self._laneless[split] else self.pull(split)
        return sample and Lane(split, sample)

    def filler(self, step: int, model: Block) -> MakeBatches:
        lanes = [model.values[0].steps(0, 0)] * len(self._lanes)
        return JoinWindow(self.terms.epoch, step, lanes, self._steps, calls_users=False)


@dataclass
class JoinWindow(MakeBatches):
    epoch: int
    step: int
    lanes: list[Sample | None]
    steps: int
    moved: Container[int] = ()  # rows whose sequence began in a lane of another run
    phase = Phase.ASSEMBLE

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch:
        rows = len(self.lanes)
        busy = {row: lane for row, lane in enumerate(self.lanes) if lane is not None}
        items = [lane.index for lane in busy.values()]
        scope.begin(self.epoch, Stage.COLLATE, (self.step,), items)

        def one_for_each_row(column: Column) -> Any:
            numbers = {row: number for number, row in enumerate(busy)}
            picks = [numbers.get(row, 0) for row in range(rows)]  # A free lane repeats a busy one.
            values = [column.values[pick] for pick in picks]
            return stack(Column(column.path, values, [items[pick] for pick in picks]), 0)

        starts, shape = [(row, 0) for row in busy], (rows, self.steps)
        grid = fill_grid(list(busy.values()), items, starts, shape, code.collator, one_for_each_row)
        lengths = np.array([lane.stop - lane.start if lane else 0 for lane in self.lanes])
        reset = [row in busy and (not busy[row].start or row in self.moved) for row in range(rows)]
        mask = oriented(np.arange(self.steps) < lengths[:, None], grid.swapped, grid.first)
        window = Window(grid.values, mask, oriented(np.array(reset), False, grid.first))
        indices = [lane.index if lane else -1 for lane in self.lanes]
        return Batch(window, len(busy), rows, indices)
