"""The steps that sources of chunks share: checking a chunk, and joining pieces into a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dataworkers.assembly import chunk as chunks
from dataworkers.assembly.chunk import Chunk
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.memory import LARGE
from dataworkers.assembly.traits import Traits
from dataworkers.core.protocols import LocalTask
from dataworkers.core.results import Batch, Coverage, Failure, Fetched, Piece, Skip
from dataworkers.core.scope import Scope, Stage
from dataworkers.work.user_code import FinishBatch, UserCode

_COLLATE = Stage.COLLATE


def skipped(error: Exception, scope: Scope, place: int | None) -> Fetched:
    return Fetched([Skip(place, scope.index, Failure.caught(error, scope.describe()))])


def checked_chunk(code: UserCode, value: Any, copy: bool) -> Chunk | None:
    chunk = chunks.read_chunk(value, code.collator.axes, copy, code.likely_layout)
    if chunk is not None:
        code.likely_layout = chunk.layout
    return chunk


def as_batch(
    code: UserCode, scope: Scope, value: Any, copy: bool, coverage: Coverage | None
) -> Fetched:
    """With `batch_size=None`, a chunk is delivered as it is."""
    rows = chunks.count_rows(value, code.collator.axes)
    batch = code.finish(
        scope, Batch(snapshot(value) if copy else value, rows, rows, None, coverage)
    )
    return Fetched.of_batch(batch)


@dataclass(slots=True)
class JoinChunks(LocalTask):
    epoch: int
    pieces: list[Piece]
    size: int
    pad: bool
    copied: bool  # whether the chunks are the loader's own copies
    step: int | None  # keys the draws of a batch whose rows have no places

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        pieces: list[tuple[Chunk, int, int]] = self.pieces  # type: ignore[assignment]
        first, offset, _ = pieces[0]
        coverage = Coverage() if self.step is None else None
        parts = []
        labels: list[int | str] = []
        rows = 0
        for block, start, stop in pieces:
            parts.append(block.select(start, stop))
            rows += stop - start
            if coverage is not None:
                block.cover(start, stop, coverage)
                if block.label not in labels[-1:]:
                    labels.append(block.label)
        if self.step is None:
            chunk_indices = cast("list[int]", labels)
            offset += first.offset
            scope.begin(self.epoch, _COLLATE, (first.place,), chunk_indices, "chunk", offset)
        else:
            scope.begin(self.epoch, _COLLATE, (self.step,), (), "chunk")
        slots = self.size if self.pad else rows
        batch = Batch(None, rows, slots, None, coverage)
        nbytes = first.nbytes * rows // first.rows
        plain = first.layout.plain and self.copied and not first.traits
        if (
            plain and (len(parts) > 1 or rows < first.rows) and slots == rows and nbytes < LARGE
        ):  # the commonest case
            fields = list(map(np.concatenate, zip(*parts)))  # noqa: B905
            batch.value, batch.nbytes = first.layout.structure.build(fields), nbytes
        else:
            batch.value = self._join(pieces, parts, rows, slots)
        return code.finish_on_worker(scope, batch)

    def _join(
        self, pieces: list[tuple[Chunk, int, int]], parts: list[list[Any]], rows: int, slots: int
    ) -> Any:
        first = pieces[0][0]
        # A view of our own copy would keep the whole chunk alive for as long as the batch.
        as_is = len(parts) == 1 and (rows == first.rows or not self.copied)
        if as_is and chunks.deliverable(parts[0]):
            fields = list(parts[0])
        else:
            fields = chunks.join(first.layout, parts)
        if slots > rows:
            fields = chunks.take(first.layout, fields, np.arange(slots) % rows)
        traits: list[Traits] = []
        if first.traits:
            traits = [own for block, _, _ in pieces for own in block.traits_of_chunks()]
        return chunks.build(first.layout, fields, traits)
