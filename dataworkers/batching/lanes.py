"""`Lanes`: windows for stateful RNNs, in which each row continues from the batch before."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.column import Column, stack
from dataworkers.batching.fields import Field, checked_fields, oriented
from dataworkers.batching.measured import Measured, fill_grid, measured_in
from dataworkers.core.checks import whole_number
from dataworkers.core.protocols import Batcher, LocalTask
from dataworkers.core.results import Batch, Block, Carry, Coverage
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import StateError
from dataworkers.work.user_code import FinishBatch, UserCode


class Window(NamedTuple):
    """A batch of `Lanes`. With `batch_axes=1`, sequences and `mask` are [steps, rows, ...]."""

    values: Any
    """In the samples' structure: sequences as [rows, steps, ...], other fields one for each row."""
    mask: Any
    """[rows, steps], true where a value is real."""
    reset: Any
    """[rows], true where a new sequence starts, so the RNN's state must be zeroed."""


@dataclass(frozen=True)
class Lanes:
    """Windows of `steps` from `rows` sequences at once. Row r continues row r of the batch before.

    A sequence starts at a window's start, and is never split across rows. `fields` names the
    sequences, if a sample has other arrays too.
    """

    rows: int
    steps: int
    # States of the first release hold the repr of a subclass, so that has to stay as it was.
    fields: Sequence[Field] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", checked_fields(self.fields))
        for name in ("rows", "steps"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))


Lane = tuple[Measured, int] | None  # its sequence and the next step of that, or None if it is free


class LaneBatcher(Batcher):
    """Gives each free lane the next sequence. Its `carry` is each lane's place and step."""

    def __init__(self, lanes: Lanes, epoch: int, carry: Carry) -> None:
        self._steps = lanes.steps
        self._epoch = epoch
        self._lanes: list[Lane] = [None] * lanes.rows
        self._queue: deque[Measured] = deque()
        # After a resume, the sequences that were under way must come back to their own lanes.
        assert not isinstance(carry, int)
        self._reserved: dict[int | None, tuple[int, int]] = {
            lane[0]: (row, lane[1]) for row, lane in enumerate(carry or ()) if lane
        }

    def add(self, block: Block, start: int, stop: int) -> None:
        for sequence in measured_in(block, start, stop):
            if sequence.place not in self._reserved:
                self._queue.append(sequence)
                continue
            row, step = self._reserved[sequence.place]
            if sequence.length <= step:
                raise StateError(
                    f"item {sequence.item} has length {sequence.length}, but the state was at "
                    f"its step {step}; resume from the same data"
                )
            self._lanes[row] = (sequence, step)
            del self._reserved[sequence.place]

    def skip(self, place: int | None) -> None:
        self._reserved.pop(place, None)

    def end(self) -> None:
        if self._reserved:
            raise StateError("a sequence that the state was in is gone; resume from the same data")
        self.ended = True

    def cut(self) -> JoinWindow | None:
        if self._reserved:
            return None
        lanes = self._lanes
        for row, lane in enumerate(lanes):
            if lane is None and self._queue:
                lanes[row] = (self._queue.popleft(), 0)
        if not (any(lanes) if self.ended else all(lanes)):
            return None
        coverage = Coverage()
        self._lanes = [None] * len(lanes)
        for row, lane in enumerate(lanes):
            if lane is not None:
                sequence, step = lane[0], lane[1] + self._steps
                sequence.cover(coverage, whole=step >= sequence.length)
                self._lanes[row] = (sequence, step) if step < sequence.length else None
        coverage.carry = [lane and [lane[0].place, lane[1]] for lane in self._lanes]
        return JoinWindow(self._epoch, lanes, self._steps, coverage)


@dataclass(slots=True)
class JoinWindow(LocalTask):
    epoch: int
    lanes: list[Lane]
    steps: int
    coverage: Coverage
    moved: Container[int] = ()  # rows whose sequence began in a lane of another run

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        rows = len(self.lanes)
        busy = {row: lane for row, lane in enumerate(self.lanes) if lane is not None}
        items = [sequence.item for sequence, _ in busy.values()]
        leader, offset = next(iter(busy.values()))
        scope.begin(self.epoch, Stage.COLLATE, (leader.place,), items, offset=offset)

        def one_for_each_row(column: Column) -> Any:
            numbers = {row: number for number, row in enumerate(busy)}
            picks = [numbers.get(row, 0) for row in range(rows)]  # a free lane repeats a busy one
            values = [column.values[pick] for pick in picks]
            return stack(Column(column.path, values, [items[pick] for pick in picks]), 0)

        stretches = [(sequence, step, step + self.steps) for sequence, step in busy.values()]
        starts = [(row, 0) for row in busy]
        grid = fill_grid(stretches, starts, (rows, self.steps), code.collator, one_for_each_row)
        left = np.array([lane[0].length - lane[1] if lane else 0 for lane in self.lanes])
        reset = np.array(
            [row in busy and (not busy[row][1] or row in self.moved) for row in range(rows)]
        )
        mask = oriented(np.arange(self.steps) < left[:, None], grid.swapped, grid.first)
        window = Window(grid.values, mask, oriented(reset, False, grid.first))
        indices = [lane[0].item if lane else -1 for lane in self.lanes]
        return code.finish_on_worker(scope, Batch(window, len(busy), rows, indices, self.coverage))
