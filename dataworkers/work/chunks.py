"""Jobs for sources that give many rows at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataworkers.assembly import chunk as chunks
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.chunk import Chunk
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.batching.fixed import Piece, cover_rows, traits_in
from dataworkers.core.results import Batch, Coverage, Empty, Failure, Fetched, Skip
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import BatchError, EndOfData, StateError
from dataworkers.work.user_code import Recipe


@dataclass(slots=True)
class CallFetcher:
    """One call of a `Fetcher`'s function, by the worker that it is meant for."""

    epoch: int
    call: int
    size: int | None

    def run(self, recipe: Recipe, scope: Scope) -> Fetched:
        scope.begin(self.epoch, Stage.FETCH, (self.call,), (), "chunk", scope.worker_id)
        try:
            scope.check_fatal()
            try:
                value = recipe.source.fn(scope.worker_id, self.size)
            except EndOfData:
                return Fetched([], ends=True)
            if value is None:
                return Fetched([], idle=True)
            value = recipe.mapped(scope, value)
        except Exception as error:
            return _skipped(error, scope, None)
        if self.size is None:
            return _passed_through(recipe, scope, value, None)
        chunk = _read(recipe, value)
        if chunk is None:
            return Fetched([])
        chunk.label = f"worker {scope.worker_id}"
        return Fetched([(chunk, 0, chunk.rows)], 1, chunk.rows, chunk.nbytes)


@dataclass(slots=True)
class FetchChunk:
    epoch: int
    place: int  # among this rank's
    global_place: int
    index: int
    rebatched: bool
    may_end: bool
    remainder: tuple[int, list[tuple[int, int]]] | None  # its rows, and those not yet delivered
    expected: int | None = None  # its checksum, when part of it was delivered
    loaded: bool = False  # whether that was before a state was saved

    def run(self, recipe: Recipe, scope: Scope) -> Fetched:
        scope.begin(self.epoch, Stage.FETCH, (self.global_place,), (self.index,), "chunk")
        try:
            scope.check_fatal()
            if scope.seeder is not None:
                scope.seeder.seed(scope, False)
            try:
                value = recipe.source.fn(self.index)
            except EndOfData:
                if self.may_end:
                    return Fetched([], ends=True)
                error = ValueError(
                    f"chunk {self.index} raised EndOfData, but count={recipe.source.count} says "
                    "that it exists; give the true count"
                )
                return Fetched([Failure.caught(error, scope.describe())])
            crc = _checksum(value) if self.rebatched or self.expected is not None else 0
            value = recipe.mapped(scope, value)
        except Exception as error:
            return _skipped(error, scope, self.place)
        if value is None:
            raise BatchError(
                f"chunk {self.index} is None; return its rows (there may be none), or raise "
                "dw.EndOfData"
            )
        whole = Coverage([(self.place, self.place + 1)])
        if not self.rebatched and self.remainder is None:
            return _passed_through(recipe, scope, value, whole)
        chunk = _read(recipe, value)
        rows = 0 if chunk is None else chunk.rows
        saved_rows, gaps = self.remainder or (rows, [(0, rows)])
        if rows != saved_rows:
            raise StateError(
                f"chunk {self.index} had {saved_rows} rows when part of it was delivered, and has "
                f"{rows} now; resume from the same data"
            )
        if self.expected not in (None, crc):
            self._report_change(recipe)
        if chunk is None:
            return Fetched([Empty(self.place)])
        chunk.place, chunk.label, chunk.checksum = self.place, self.index, crc
        if self.rebatched:
            return Fetched([(chunk, *gap) for gap in gaps], 1, rows, chunk.nbytes)
        rest = chunks.join(chunk.layout, [chunk.select(*gap) for gap in gaps])
        whole = cover_rows([(chunk, *gap) for gap in gaps], Coverage())
        return _passed_through(
            recipe, scope, chunks.build(chunk.layout, rest, [chunk.traits]), whole
        )

    def _report_change(self, recipe: Recipe) -> None:
        changed = f"chunk {self.index} is not as it was when part of it was delivered"
        fix = "make it depend only on its index, the epoch and dw.rng()"
        if self.loaded:
            raise StateError(f"{changed}; resume from the same data, and {fix}")
        recipe.alerts.warn("chunk", f"{changed}, so rows may be repeated or missed; {fix}")


def _checksum(chunk: Any) -> int:
    try:
        return checksum(chunk)
    except RecursionError:  # it contains itself, which is refused once its fields are listed
        return 0


def _skipped(error: Exception, scope: Scope, place: int | None) -> Fetched:
    return Fetched([Skip(place, scope.index, Failure.caught(error, scope.describe()))])


def _read(recipe: Recipe, value: Any) -> Chunk | None:
    chunk = chunks.read_chunk(value, recipe.axes, recipe.copies_chunks, recipe.likely_layout)
    if chunk is not None:
        recipe.likely_layout = chunk.layout
    return chunk


def _passed_through(recipe: Recipe, scope: Scope, value: Any, coverage: Coverage | None) -> Fetched:
    rows = chunks.count_rows(value, recipe.axes)
    value = recipe.transformed(scope, snapshot(value) if recipe.copies_chunks else value)
    nbytes = size_of(value)
    return Fetched([Batch(value, rows, rows, None, nbytes, coverage)], 1, rows, nbytes)


@dataclass(slots=True)
class FinishChunks:
    """Joins pieces of chunks into a batch."""

    epoch: int
    pieces: list[Piece]
    size: int
    pad: bool
    step: int | None  # keys the draws of a Fetcher's batch, whose rows have no places

    def run(self, recipe: Recipe, scope: Scope) -> Batch:
        first, start, _ = self.pieces[0]
        if self.step is None:
            labels = list(dict.fromkeys([piece[0].label for piece in self.pieces]))
            scope.begin(
                self.epoch, Stage.COLLATE, (first.place,), labels, "chunk", first.offset + start
            )
            coverage = cover_rows(self.pieces, Coverage())
        else:
            scope.begin(self.epoch, Stage.COLLATE, (self.step,), (), "chunk")
            coverage = None
        parts = []
        rows = 0
        for block, low, high in self.pieces:
            parts.append(block.select(low, high))
            rows += high - low
        # A view of our own copy would keep the whole chunk alive for as long as the batch.
        as_is = len(parts) == 1 and (rows == first.rows or not recipe.copies_chunks)
        if as_is and chunks.deliverable(parts[0]):
            fields = list(parts[0])
        else:
            fields = chunks.join(first.layout, parts)
        slots = self.size if self.pad else rows
        if slots > rows:
            fields = chunks.take(first.layout, fields, np.arange(slots) % rows)
        value = recipe.transformed(
            scope, chunks.build(first.layout, fields, traits_in(self.pieces))
        )
        return Batch(value, rows, slots, None, size_of(value), coverage)
