"""Tasks for sources that give one sample at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.core.protocols import Calls, LocalTask, Task
from dataworkers.core.results import (
    Attempts,
    Batch,
    Coverage,
    Digest,
    Entry,
    Failure,
    Fetched,
    Piece,
    Skip,
)
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.work.user_code import FinishBatch, UserCode

_FETCH = Stage.FETCH


class Samples(NamedTuple):
    """A block of samples from consecutive places, the first of which is `place`."""

    place: int
    values: list[Any]
    indices: Sequence[int]
    nbytes: int
    digest: Digest | None = None  # of a sampler's indices, up to the end of the block
    checksums: Sequence[int] = ()  # of a stream's items, up to and including each of these

    @property
    def rows(self) -> int:
        return len(self.values)

    def cover(self, start: int, stop: int, coverage: Coverage) -> None:
        coverage.spans.append((self.place + start, self.place + stop))
        coverage.add_digest(self.digest_at(stop - 1))

    def digest_at(self, row: int) -> Digest | None:
        return (self.place + row + 1, self.checksums[row]) if self.checksums else self.digest


@dataclass(slots=True)
class FetchItems(Task):
    """Items of an indexed source. Several workers may share them, by `split` and `joined`."""

    epoch: int
    places: Sequence[int]  # never empty, so that a batch of filler alone has a place too
    indices: NDArray[np.int64]
    results: list[Any] | None  # once other tasks have fetched them

    def run(self, code: UserCode, scope: Scope) -> Attempts | Fetched:
        scope.begin(self.epoch, _FETCH, self.places, self.indices.tolist())
        results = _attempts(code, scope, together=False)
        return Attempts(results + [None] * (len(self.indices) - len(results)))

    def describe(self) -> tuple[str, str]:
        return "item", name_items("item", self.indices)

    def calls(self, code: UserCode, scope: Scope) -> Calls:
        indices = self.indices.tolist()
        scope.begin(self.epoch, _FETCH, self.places, indices)
        return Calls(lambda row: code.source[indices[row]], range(len(indices)))

    def split(self, count: int) -> list[FetchItems]:
        edges = [len(self.indices) * part // count for part in range(count + 1)]
        return [
            FetchItems(self.epoch, self.places[start:stop], self.indices[start:stop], None)
            for start, stop in itertools.pairwise(edges)
        ]

    def joined(self, parts: Iterable[Attempts]) -> FetchItems:
        return replace(self, results=[value for part in parts for value in part.values])


def _attempts(
    code: UserCode, scope: Scope, together: bool, wanted: Sequence[bool] | None = None
) -> list[Any]:
    lookup: tuple[Any, Iterable[int]] = (code.source, scope.indices)
    if together:
        try:
            lookup = code.lookup(scope)
        except Exception:
            if not code.max_skips:  # with skips, they are fetched singly to find those to blame
                raise
    return code.attempts(scope, *lookup, wanted)


@dataclass(slots=True)
class FetchBatch(FetchItems):
    """A batch whose indices are known beforehand, from fetch to `transform` on one worker."""

    slots: int | None  # rows after filling; None for a lone item that is not made into a batch
    filler_indices: NDArray[np.int64] | None  # to try in turn, if there is no real row to repeat
    coverage: Coverage

    def stays_local(self, code: UserCode) -> bool:
        return any(type(result) is not Failure for result in self.results or ())

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        indices = self.indices
        rows = len(indices)
        scope.begin(self.epoch, _FETCH, self.places, indices)
        full = rows == self.slots and self.results is None
        made = code.collator.fetch_and_join(code, scope) if full else None
        if made is None:
            return self._skip_and_fill(code, scope)
        batch = Batch(made[0], rows, rows, indices, self.coverage, made[1])
        return Fetched.of_batch(code.finish(scope, batch))

    def _skip_and_fill(self, code: UserCode, scope: Scope) -> Fetched:
        scope.indices, indices = self.indices.tolist(), self.indices.tolist()
        samples = self.results or _attempts(code, scope, self.slots is not None and bool(indices))
        entries: list[Entry] = []
        for row, sample in enumerate(samples):
            if type(sample) is Failure:
                entries.append(Skip(None, indices[row], sample))
                indices[row] = -1
        if len(entries) > code.max_skips:
            return Fetched(entries)
        filler, slots = None, self.slots
        if len(entries) == len(indices):
            filler = self._fetch_filler(code, scope)
            if type(filler[1]) is Failure:
                return Fetched([*entries, filler[1]])
            if (own_slots := code.collator.filler_slots(filler[0])) is not None:
                samples, indices, slots = [], [], own_slots
        subject = (self.epoch, self.places[0])
        batch = code.finish(
            scope, *filled(scope, subject, samples, indices, slots, self.coverage, filler)
        )
        return Fetched.of_batch(batch, entries)

    def _fetch_filler(self, code: UserCode, scope: Scope) -> tuple[int, Any]:
        """The first of `filler_indices` that can be fetched, or else the last one's failure."""
        assert self.filler_indices is not None
        for index in self.filler_indices.tolist():
            scope.begin(self.epoch, _FETCH, self.places, [index])
            (sample,) = _attempts(code, scope, together=False)
            if type(sample) is not Failure:
                break
        return index, sample


def filled(
    scope: Scope,
    epoch_and_place: tuple[int, int],
    samples: list[Any],
    indices: list[int],
    slots: int | None,
    coverage: Coverage | None,
    filler: tuple[int, Any] | None = None,
) -> tuple[Batch, list[Any] | None]:
    """The arguments of `finish`, with filler in each slot that has index -1 or is past the end."""
    spare = (slots or 1) - len(indices)
    origins = indices
    rows = len(indices) - indices.count(-1)
    if spare or rows < len(indices):
        real = [pair for pair in zip(indices, samples, strict=True) if pair[0] >= 0]
        repeats = itertools.cycle([filler] if filler else real)
        indices = indices + [-1] * spare
        samples = samples + [None] * spare
        origins = list(indices)
        for row, index in enumerate(indices):
            if index < 0:
                origins[row], original = next(repeats)
                samples[row] = snapshot(original)  # collate may change each in place
    scope.begin(epoch_and_place[0], Stage.COLLATE, epoch_and_place[1:], origins)
    batch = Batch(samples[0], rows, len(indices), indices, coverage)
    return batch, None if slots is None else samples


@dataclass(slots=True)
class FetchSamples(FetchItems):
    """Samples from consecutive places, whose batches are decided once they have come."""

    place: int  # the first, counted among this rank's; `places` count among all ranks'
    wanted: Sequence[bool] | None  # if a block is fetched whole: which of it are undelivered
    digest: Digest | None

    def stays_local(self, code: UserCode) -> bool:
        return self.results is not None

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        scope.begin(self.epoch, _FETCH, self.places, self.indices.tolist())
        results = self.results or _attempts(code, scope, self.wanted is not None, self.wanted)
        block = Samples(self.place, results, self.indices.tolist(), 0, self.digest)
        return _without_failures(code, block, self.wanted)


@dataclass(slots=True)
class MapSamples(Task):
    """Runs `map` on samples that have been read from a stream, and copied."""

    epoch: int
    places: Sequence[int]  # counted among all ranks'
    block: Samples

    def stays_local(self, code: UserCode) -> bool:
        return code.map is None

    def describe(self) -> tuple[str, str]:
        return "item", name_items("item", self.block.indices)

    def calls(self, code: UserCode, scope: Scope) -> Calls:
        scope.begin(self.epoch, _FETCH, self.places, self.block.indices)
        return Calls(self.block.values.__getitem__, range(self.block.rows))

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        block = self.block
        scope.begin(self.epoch, _FETCH, self.places, block.indices)
        if code.map is None:
            rows = block.rows
            return Fetched([(code.collator.prepare(block), 0, rows)], rows, rows, block.nbytes)
        return _without_failures(
            code, block._replace(values=code.attempts_to_map(scope, block.values))
        )


def _without_failures(
    code: UserCode, block: Samples, wanted: Sequence[bool] | None = None
) -> Fetched:
    """The stretches of wanted samples in a block, with a `Skip` for each failure between them."""
    fetched = Fetched([], block.rows)

    def add(start: int, stop: int) -> None:
        if start < stop:
            values, indices = block.values[start:stop], block.indices[start:stop]
            place, checksums = block.place + start, block.checksums[start:stop]
            part = Samples(place, values, indices, size_of(values), block.digest, checksums)
            fetched.entries.append((code.collator.prepare(part), 0, stop - start))
            fetched.rows += stop - start
            fetched.nbytes += part.nbytes

    start = 0
    for row, result in enumerate(block.values):
        failed = type(result) is Failure
        if failed or (wanted is not None and not wanted[row]):
            add(start, row)
            start = row + 1
            if failed:
                fetched.entries.append(Skip(block.place + row, block.indices[row], result))
    add(start, block.rows)
    return fetched


@dataclass(slots=True)
class JoinSamples(LocalTask):
    """Makes a batch of samples that were fetched apart."""

    epoch: int
    pieces: list[Piece]
    size: int | None  # None for a lone item that is not made into a batch
    pad: bool

    def run(self, code: UserCode, scope: Scope) -> Batch | FinishBatch:
        samples: list[Any] = []
        indices: list[int] = []
        coverage = Coverage()
        for block, start, stop in self.pieces:
            assert isinstance(block, Samples)
            samples += block.values[start:stop]
            indices += block.indices[start:stop]
            block.cover(start, stop, coverage)
        slots = self.size if self.pad or self.size is None else len(samples)
        subject = (self.epoch, coverage.spans[0][0])
        return code.finish_on_worker(
            scope, *filled(scope, subject, samples, indices, slots, coverage)
        )
