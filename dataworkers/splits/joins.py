"""The tasks that make batches of the splits' samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dataworkers.assembly.copies import snapshot
from dataworkers.batching.fixed import LayoutCheck
from dataworkers.core.protocols import Task
from dataworkers.core.results import Batch, Piece
from dataworkers.core.scope import Scope
from dataworkers.splits.records import Sample
from dataworkers.work.chunks import JoinChunks
from dataworkers.work.samples import filled
from dataworkers.work.user_code import FinishBatch, UserCode


@dataclass(slots=True)
class JoinRows(Task):
    epoch: int
    step: int
    rows: Sequence[Sample]
    slots: int | None  # None for a lone sample that is not made into a batch
    borrowed: bool = False  # whether the rows are filler that is used again, and must be copied

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        values, _, indices, _ = map(list, zip(*self.rows, strict=True))
        values = list(map(snapshot, values)) if self.borrowed else values
        batch, samples = filled(scope, (self.epoch, self.step), values, indices, self.slots, None)
        if self.borrowed:
            batch.indices = [-1] * batch.slots
        return code.finish_on_worker(scope, batch, samples)


@dataclass(slots=True)
class JoinRowsOfChunks(Task):
    epoch: int
    step: int
    rows: Sequence[Sample]
    size: int
    pad: bool

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        pieces: list[Piece] = []
        for chunk, _, _, (_, _, row, _, _) in self.rows:
            if pieces and pieces[-1][0] is chunk and pieces[-1][2] == row:
                pieces[-1] = (chunk, pieces[-1][1], row + 1)
            else:
                pieces.append((chunk, row, row + 1))
        check = LayoutCheck()
        for chunk, _, _ in pieces:
            check.apply(chunk)
        return JoinChunks(self.epoch, pieces, self.size, self.pad, True, self.step).run(code, scope)
