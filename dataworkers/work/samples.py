"""Jobs for sources that give one sample at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.batching.fixed import Piece, Samples
from dataworkers.batching.strands import measured
from dataworkers.core.results import Batch, Coverage, Failure, Fetched, Job, Ready, Skip
from dataworkers.core.scope import Scope, Stage
from dataworkers.work.user_code import Recipe

_FETCH, _COLLATE = Stage.FETCH, Stage.COLLATE


@dataclass(slots=True)
class FetchPart:
    """Some of the items of a job that several workers share."""

    epoch: int
    places: Sequence[int]
    indices: list[int]

    def run(self, recipe: Recipe, scope: Scope) -> list[Any]:
        scope.begin(self.epoch, _FETCH, self.places, self.indices)
        results = recipe.attempts(scope, False)
        return results + [None] * (len(self.indices) - len(results))


class Divisible:
    """A job whose items can be fetched apart. `results` is set once they have been."""

    __slots__ = ()
    epoch: int
    places: Sequence[int]
    indices: Any

    def split(self, count: int) -> list[FetchPart]:
        indices = list(map(int, self.indices))
        edges = [len(indices) * part // count for part in range(count + 1)]
        return [
            FetchPart(self.epoch, self.places[start:stop], indices[start:stop])
            for start, stop in itertools.pairwise(edges)
        ]

    def joined(self: Any, parts: list[list[Any] | Failure]) -> Job:
        results: list[Any] = []
        for part in parts:
            if isinstance(part, Failure):
                return Ready(Fetched([part]))
            results += part
        return replace(self, results=results)  # type: ignore[no-any-return]


@dataclass(slots=True)
class FetchBatch(Divisible):
    """A batch whose indices are known beforehand, from fetch to `transform` on one worker."""

    epoch: int
    indices: NDArray[np.int64]
    places: Sequence[int]  # never empty, so that a batch of filler alone has a place too
    slots: int | None  # rows after filling; None for a lone item that is not made into a batch
    donors: NDArray[np.int64] | None  # where filler comes from if there is no real row
    coverage: Coverage
    results: list[Any] | None = None

    def run(self, recipe: Recipe, scope: Scope) -> Fetched:
        rows = len(self.indices)
        if rows != self.slots or self.results is not None:
            return self._run_carefully(recipe, scope)
        if recipe.gathers:
            scope.begin(self.epoch, _COLLATE, self.places, self.indices)
            value = recipe.source.dataset._gather(self.indices, recipe.axes, recipe.memory)
            nbytes = size_of(value)
        elif recipe.stacks and not recipe.max_skips:
            scope.begin(self.epoch, _FETCH, self.places, self.indices.tolist())
            value, nbytes = recipe.stacked(scope)
        else:
            return self._run_carefully(recipe, scope)
        if recipe.transform is not None:
            value = recipe.transformed(scope, value)
            nbytes = size_of(value)
        return Fetched(
            [Batch(value, rows, rows, self.indices, nbytes, self.coverage)], 1, rows, nbytes
        )

    def _run_carefully(self, recipe: Recipe, scope: Scope) -> Fetched:
        """The slower way, which can skip and fill."""
        indices = self.indices.tolist()
        scope.begin(self.epoch, _FETCH, self.places, indices)
        samples = self.results or recipe.attempts(scope, self.slots is not None and bool(indices))
        entries: list[Any] = []
        for row, sample in enumerate(samples):
            if type(sample) is Failure:
                entries.append(Skip(None, indices[row], sample))
                indices[row] = -1
        if len(entries) > recipe.max_skips:
            return Fetched(entries)
        stand_in, slots = None, self.slots
        if len(entries) == len(indices):
            stand_in = self._borrow(recipe, scope)
            if type(stand_in[1]) is Failure:
                return Fetched([*entries, stand_in[1]])
            if recipe.bucketing is not None:  # the shape of the donor's own bucket
                samples, indices, slots = [], [], recipe.bucketing.slots(stand_in[0], 0)
        batch = finish(recipe, scope, self.epoch, self.places[0], samples, indices, slots, stand_in)
        batch.coverage = self.coverage
        return Fetched([*entries, batch], 1, batch.rows, batch.nbytes)

    def _borrow(self, recipe: Recipe, scope: Scope) -> tuple[int, Any]:
        """The first donor that can be fetched, or else the last one's failure."""
        assert self.donors is not None
        for donor in self.donors.tolist():
            scope.begin(self.epoch, Stage.FETCH, self.places, [donor])
            (sample,) = recipe.attempts(scope, False)
            if type(sample) is not Failure:
                break
        return donor, sample


@dataclass(slots=True)
class GatherRun:
    """Several whole batches of `Arrays` by one gather, as views of it that do not overlap.

    Only for batches that need no user code, which might block and so strand the others.
    """

    jobs: list[FetchBatch]

    def run(self, recipe: Recipe, scope: Scope) -> Fetched:
        first, indices = self.jobs[0], np.concatenate([job.indices for job in self.jobs])
        scope.begin(first.epoch, _COLLATE, first.places, indices)
        structure, rows = recipe.source.dataset._structure, len(first.indices)
        whole = recipe.source.dataset._gather(indices, 0, recipe.memory)
        fields, nbytes = structure.fields(whole), size_of(whole)
        batches = []
        for number, job in enumerate(self.jobs):
            own = slice(number * rows, (number + 1) * rows)
            value = structure.build([field[own] for field in fields])
            batches.append(
                Batch(value, rows, rows, job.indices, nbytes // len(self.jobs), job.coverage)
            )
        return Fetched(batches, len(batches), len(indices), nbytes)


def finish(
    recipe: Recipe,
    scope: Scope,
    epoch: int,
    place: int,
    samples: list[Any],
    indices: list[int],
    slots: int | None,
    stand_in: tuple[int, Any] | None = None,
) -> Batch:
    """Fill the slots that have no real sample (index -1, or past the end), collate, transform."""
    spare = (slots or 1) - len(indices)
    sources = indices
    rows = len(indices) - indices.count(-1)
    if spare or rows < len(indices):
        real = [pair for pair in zip(indices, samples, strict=True) if pair[0] >= 0]
        repeats = itertools.cycle([stand_in] if stand_in else real)
        indices = indices + [-1] * spare
        samples = samples + [None] * spare
        sources = list(indices)
        for row, index in enumerate(indices):
            if index < 0:
                sources[row], original = next(repeats)
                samples[row] = snapshot(original)  # collate may change each in place
    scope.begin(epoch, Stage.COLLATE, (place,), sources)
    if slots is None:
        value = samples[0]
    elif recipe.gathers:  # the same batch as a full one would be, strings and objects included
        value = recipe.source.dataset._gather(np.array(sources), recipe.axes, recipe.memory)
    else:
        value = recipe.collated(scope, samples)
    value = recipe.transformed(scope, value)
    return Batch(value, rows, len(indices), indices, size_of(value), None)


@dataclass(slots=True)
class FetchSamples(Divisible):
    """Samples from consecutive places, whose batches are decided once they have come."""

    epoch: int
    place: int  # the first, among this rank's
    places: Sequence[int]  # among all ranks'
    indices: list[int]
    given: list[Any] | None = None  # already read from a stream, so only `map` is left
    whole_batch: bool = False
    wanted: Sequence[bool] | None = None  # which of a whole batch are still undelivered
    digest: tuple[int, int] | None = None
    results: list[Any] | None = None
    checksums: Sequence[int] = ()  # of a stream's items, up to and including each of these
    given_bytes: int = 0

    def run(self, recipe: Recipe, scope: Scope) -> Fetched:
        if self.results is not None:
            results = self.results
        elif self.given is not None and recipe.map is None:
            results = self.given
        else:
            scope.begin(self.epoch, Stage.FETCH, self.places, self.indices)
            results = recipe.attempts(scope, self.whole_batch, self.given, self.wanted)
        fetched = Fetched([], len(results))
        start = 0
        for row, result in enumerate(results):
            failed = type(result) is Failure
            if failed or (self.wanted is not None and not self.wanted[row]):
                self._add(recipe, fetched, results, start, row)
                start = row + 1
                if failed:
                    fetched.entries.append(Skip(self.place + row, self.indices[row], result))
        self._add(recipe, fetched, results, start, len(results))
        return fetched

    def _add(
        self, recipe: Recipe, fetched: Fetched, results: list[Any], start: int, stop: int
    ) -> None:
        if start < stop:
            values = results[start:stop]
            indices = self.indices[start:stop]
            nbytes = self.given_bytes if results is self.given else size_of(values)
            block = Samples(
                self.place + start,
                values,
                indices,
                nbytes,
                self.digest,
                self.checksums[start:stop],
            )
            fetched.entries.append((measured(block) if recipe.weaves else block, 0, stop - start))
            fetched.rows += stop - start
            fetched.nbytes += block.nbytes


@dataclass(slots=True)
class FinishSamples:
    """Makes a batch of samples that were fetched apart."""

    epoch: int
    pieces: list[Piece]
    size: int | None
    pad: bool

    def run(self, recipe: Recipe, scope: Scope) -> Batch:
        samples: list[Any] = []
        indices: list[int] = []
        coverage = Coverage()
        for block, start, stop in self.pieces:
            samples += block.values[start:stop]
            indices += block.indices[start:stop]
            coverage.spans.append((block.place + start, block.place + stop))
            if (digest := block.digest_at(stop - 1)) is not None:
                coverage.digest = max(digest, coverage.digest or digest)
        slots = self.size if self.pad or self.size is None else len(samples)
        batch = finish(recipe, scope, self.epoch, coverage.spans[0][0], samples, indices, slots)
        batch.coverage = coverage
        return batch
