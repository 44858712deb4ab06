"""The task that makes batches of known indices, from the fetch to `transform` on one worker."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.copies import snapshot
from dataworkers.batching.collators import StackingCollator
from dataworkers.core.results import Abandoned, Batch, Ending, Failure, Notes, Skip
from dataworkers.core.scope import Indices, Scope, Stage, name_items
from dataworkers.work.batches import MakeBatches, filled_batch
from dataworkers.work.tasks import Result, Task, awaited
from dataworkers.work.user_code import Mapped, UserCode

_FETCH = Stage.FETCH


@dataclass
class FetchBatches(MakeBatches):
    """Fetches and makes `count` batches, which have equal shares of the `indices`."""

    epoch: int
    places: Indices  # It is never empty, so that a batch of filler alone has a place too.
    indices: NDArray[np.int64]
    slots: int | None  # rows after filling; None for a lone item that is not made into a batch
    filler: NDArray[np.int64] | None  # indices to try in turn, if there is no real row to repeat

    def describe(self) -> tuple[str, str]:
        return "item", name_items("item", self.indices)

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        if scope.awaiter is None or scope.answers is not None:
            return super().run(code, scope)
        scope.begin(self.epoch, _FETCH, self.places, indices := self.indices.tolist())
        return awaited(self, scope, lambda row: code.source[0][indices[row]])

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch | Ending:
        rows, source, collator = len(self.indices) // self.count, code.source[0], code.collator
        own = slice(number * rows, number * rows + (rows or 1))
        indices = self.indices[own]
        scope.begin(self.epoch, _FETCH, self.places[own], indices.tolist())
        lookup = code.lookup(scope, source) if self.slots and rows else (source, scope.indices)
        if rows == self.slots and not code.max_skips and isinstance(collator, StackingCollator):
            value, nbytes = collator.stack(code.items(scope, *lookup), code.memory)
            return Batch(value, rows, rows, indices, nbytes)
        return self._skip_and_fill(code, scope, *lookup)

    def _skip_and_fill(
        self, code: UserCode, scope: Scope, source: Any, keys: Any
    ) -> Batch | Ending:
        indices, key, slots = list(scope.indices), scope.places[0], self.slots
        skips: list[Skip] = []
        if code.max_skips:
            samples = [
                _attempt(code, scope, source, own, skips) for scope.row, own in enumerate(keys)
            ]
            indices = [
                -1 if type(own) is Skip else n for n, own in zip(indices, samples, strict=True)
            ]
        else:
            samples = list(map(snapshot, code.items(scope, source, keys)))
        if len(skips) > code.max_skips:
            return Ending(Notes(skips), skips[-1].failure)
        filler = None
        if len(skips) == len(indices):
            filler = self._fetch_filler(code, scope)
            if type(filler[1]) is Skip:
                return Ending(Notes(skips), filler[1].failure)
            if (own_slots := code.collator.filler_slots(filler[0])) is not None:
                samples, indices, slots = [], [], own_slots
        batch = filled_batch(code, scope, key, samples, indices, slots, filler)
        if skips:
            batch.notes = batch.notes or Notes()
            batch.notes.skips = skips
        return batch

    def _fetch_filler(self, code: UserCode, scope: Scope) -> tuple[int, Any]:
        """The first of `filler` that can be fetched, or else the last one's `Skip`."""
        assert self.filler is not None
        places, source = scope.places, code.source[0]
        for index in self.filler.tolist():
            scope.begin(self.epoch, _FETCH, places, [index])
            if (awaiter := scope.awaiter) is not None:
                calls = awaiter.gather(scope, partial(_item, source, index))
                scope.answers = awaiter.wait_for(calls, scope)
            if type(sample := _attempt(code, scope, source, index, [])) is not Skip:
                break
        return index, sample


def _item(source: Any, index: int, row: int) -> Any:
    return source[index]


def _attempt(code: UserCode, scope: Scope, source: Any, key: Any, skips: list[Skip]) -> Any:
    """A copy of the item after `map`, or its `Skip`. None is fetched once too many have failed."""
    if scope.abandoned:
        raise Abandoned
    if len(skips) > code.max_skips:
        return None
    try:
        scope.stage = _FETCH
        return snapshot(Mapped(code, scope, source)[key])
    except Exception as error:
        skips.append(Skip(scope.index, Failure.caught(error, scope.describe())))
        return skips[-1]
