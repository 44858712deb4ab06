"""The task that makes a rank's next batch, and says what that batch stands for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dataworkers.core.protocols import LocalTask
from dataworkers.core.results import (
    Batch,
    BatchCounts,
    Coverage,
    Dropped,
    Entry,
    Failure,
    Fetched,
    Origin,
    Origins,
    Skip,
)
from dataworkers.core.scope import Indices, Scope
from dataworkers.splits.cutters import Cut
from dataworkers.splits.progress import SplitProgress
from dataworkers.splits.records import Deal, Pointer
from dataworkers.splits.split import Piece, SplitConfig
from dataworkers.work.user_code import FinishBatch, UserCode

_Row = tuple[int, Pointer] | None  # a sample without its value, which `Info` must not keep alive


@dataclass(slots=True)
class Step(LocalTask):
    """With no `cut` it is the last, and gives only its notices."""

    config: SplitConfig
    notices: Sequence[Skip | Dropped | Failure]
    cut: Cut | None = None
    progress: SplitProgress | None = None
    warnings: Sequence[str] = ()
    spent: Sequence[object] = ()  # samples to be freed off the lock, as that may run user code
    _counts: BatchCounts | None = None
    _rows: Sequence[Any] = ()

    def run(self, code: UserCode, scope: Scope) -> Fetched | Batch | FinishBatch:
        for warning in self.warnings:
            code.alerts.warn(warning, warning)
        if self.cut is None:
            return Fetched([])
        if self.config.terms.names or self.config.most_tokens < np.inf:
            samples: Sequence[Any] = self.cut.rows
            whole = (Piece(sample, 0, sample[1]) for sample in samples)
            self._counts = _counts(self.config, self.cut.pieces or whole)
        self._rows = [
            [piece.sample[2:] for piece in row] if isinstance(row, list) else row and row[2:]
            for row in self.cut.rows
        ]
        made = self.cut.join.run(code, scope)
        assert isinstance(made, (Batch, FinishBatch))
        return made

    def result(self, outcome: object) -> Fetched:
        """The rest is added only now, so that it never has to go to another process."""
        if not isinstance(outcome, Batch):
            return Fetched([*self.notices, *([outcome] if isinstance(outcome, Failure) else [])])
        entries: list[Entry] = [notice for notice in self.notices if isinstance(notice, Skip)]
        dropped = sum(notice.rows for notice in self.notices if isinstance(notice, Dropped))
        outcome.coverage = Coverage(dropped_rows=dropped, progress=self.progress)
        outcome.counts = self._counts
        if not self._rows:
            outcome.rows = 0
            if outcome.indices is not None:
                outcome.indices = np.full(np.shape(outcome.indices), -1, np.int64)
        outcome.origins = partial(
            _origins, self.config.deals, self._rows, outcome.indices, outcome.slots
        )
        outcome.has_indices = self.config.has_indices
        return Fetched.of_batch(outcome, entries)


def _counts(config: SplitConfig, pieces: Iterable[Piece]) -> BatchCounts:
    counts, cut = [[0, 0] for _ in config.deals], 0
    for (_, length, _, pointer), start, stop in pieces:
        own = counts[pointer[0].source]
        own[0] += not start
        own[1] += stop - start
        if length > config.most_tokens:
            cut += length - stop
    return BatchCounts(cut, dict(zip(config.terms.names, counts, strict=False)))


def _origins(
    deals: Sequence[Deal], rows: Sequence[Any], indices: Indices | None, slots: int
) -> Origins:
    def padded(row: Sequence[_Row], length: int) -> list[Origin | None]:
        real = [each and deals[each[1][0].source].origin(*each) for each in row]
        return real + [None] * (length - len(row))

    shape = (slots,) if indices is None else np.shape(indices)
    if len(shape) == 1:
        return padded(rows, shape[0])
    return [padded(rows[row] if row < len(rows) else (), shape[-1]) for row in range(shape[0])]
