"""The base of the cutters that hold sequences back: `Pack`, `Lanes` and `Buckets`.

A split's mark gains what they have `held` of it: for each, its source, round and key, the checksum
of its record, its length, the steps that are left as a start and a stop, and its lane or -1.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from dataworkers.core.results import Batch, Notes, Origin, Origins
from dataworkers.rows.blocks import Provenance, Sample
from dataworkers.rows.cutter import Cut, Cutter, CutterTerms
from dataworkers.rows.queue import LazyMark, Mark
from dataworkers.rows.turns import Turns
from dataworkers.work.batches import MakeBatches

Held = Sequence[tuple[Sample, int]]  # each with its lane
Pointer = tuple[Provenance, int] | None


class SequenceCutter(Cutter):
    def __init__(self, terms: CutterTerms, turns: Turns) -> None:
        super().__init__(terms)
        self.turns = turns
        self.touched: set[int] = set()  # the splits that have changed since the last batch

    @abc.abstractmethod
    def held(self, split: int) -> Callable[[], Held]:
        """The samples that have left that split, and as of now are not wholly in a batch."""

    @abc.abstractmethod
    def restore(self, split: int, held: Held, moved: bool) -> None:
        """Take back the samples that were held. If the ranks `moved`, they lose their lanes."""

    def puller(self, split: int) -> Callable[[], Sample | None]:
        """Return `pull` for one split. It is weak, as a cycle would keep rows after a stop."""
        return partial(SequenceCutter.pull, weakref.proxy(self), split)

    def pull(self, split: int) -> Sample | None:
        sample, notices = self.turns.queues[split].pop(), self.terms.notices
        if notices.by_row and sample is not None:
            notices.add_to(self.notes, [sample.id])
        return sample

    def finish(self, task: MakeBatches, rows: Sequence[Any], samples: Iterable[Sample]) -> Cut:
        """Give a task its mark and notes. `rows` hold the samples as `info.mask` has them."""
        turns, notes = self.turns, self.notes
        self.terms.count(notes, samples)
        for split in self.touched:
            turns.marks[split] = partial(_with_held, turns.queues[split].mark, self.held(split))
        self.touched, self.notes = set(), Notes()
        pointers = [[s[4:] for s in row] if type(row) is list else row and row[4:] for row in rows]
        mark = partial(_mark, turns.marks.copy(), tuple(turns.waiting))
        return Cut(task, mark, partial(_annotate, self.terms, pointers, notes))


def _mark(marks: Mapping[int, LazyMark], waiting: Sequence[int], count: int) -> Mark:
    return {"splits": {split: mark() for split, mark in marks.items()}, "waiting": waiting}


def _with_held(mark: LazyMark, held: Callable[[], Held]) -> Mark:
    listed = []
    for (_, length, start, stop, provenance, row), lane in held():
        visit, crc = provenance.visit, provenance.checksum(row)
        listed.append(
            [visit.source, visit.round, *provenance.key(row), crc, length, start, stop, lane]
        )
    return {**mark(), "held": listed}


def _annotate(terms: CutterTerms, rows: Sequence[Any], notes: Notes, batch: Batch, _: int) -> None:
    assert terms.origin is not None
    batch.notes, batch.has_indices = notes, terms.has_indices
    shape = getattr(batch.indices, "shape", (batch.slots,))
    batch.origins = partial(_origins, terms.origin, rows, shape)


def _origins(
    origin: Callable[[Provenance, int], Origin], rows: Sequence[Any], shape: Sequence[int]
) -> Origins:
    def padded(row: Sequence[Pointer], length: int) -> list[Origin | None]:
        return [pointer and origin(*pointer) for pointer in row] + [None] * (length - len(row))

    if len(shape) == 1:
        return padded(rows, shape[0])
    return [padded(rows[row] if row < len(rows) else (), shape[1]) for row in range(shape[0])]
