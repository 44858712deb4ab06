"""The stage that takes each sample from the source that is furthest behind its share.

Its mark holds those of its `sources`, and as `mixer` the step at which the present weights began,
each source's count since, the rows since, and the sources that have run out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dataworkers.core.results import Broken, Failure
from dataworkers.rows.blocks import Block, Sample
from dataworkers.rows.queue import LazyMark, Mark, RowQueue, Run
from dataworkers.rows.weights import MixTerms, Shares

# A random filter may leave nothing of a small source now and then, but not this often in a row.
_MOST_EMPTY_ROUNDS = 32
_EMPTY_SOURCE = (
    "the source {!r} gives a split no sample at all, so it cannot have its weight; check its files "
    "and your filter, give it a weight of 0, or if it is tiny, pass fewer splits"
)
_GOLDEN = 0.6180339887498949  # whose multiples spread evenly, modulo 1


class _Taken(NamedTuple):
    source: int
    mark: LazyMark
    counted: int
    run_out: tuple[int, ...]


class Mixer:
    """It comes after each source's `map` and shuffle, so that it counts what is delivered."""

    def __init__(
        self,
        split: int,
        splits: int,
        terms: MixTerms,
        open_round: Callable[[int, int | None], RowQueue],
        mark: Mark,
        most_tokens: float,
    ) -> None:
        """`open_round` gives a source's rows in a round, or with None from its saved mark on.

        Batches keep up to `most_tokens` of a sample.
        """
        count = len(terms.names)
        self._terms, self._open_round, self._most_tokens = terms, open_round, most_tokens
        # Shards go round the splits, so each split comes to all of them in that many rounds.
        self._empty_rounds, self._most_empty_rounds = 0, splits + _MOST_EMPTY_ROUNDS
        saved = mark.get("sources", [{}] * count)
        self._marks: list[LazyMark] = [own.copy for own in saved]
        self._rounds: list[int] = [own.get("round", 0) for own in saved]
        self._queues: dict[int, RowQueue] = {}
        self._from_step, counts, self._rows, run_out = mark.get("mixer", (-1, [0] * count, 0, ()))
        self._counts, self._run_out = np.array(counts, np.float64), tuple(run_out)
        # How far into its next sample each source is due. If all splits agreed in that, they would
        # all take from one source at the same step.
        self._own_phases = (split * _GOLDEN + (np.arange(count) + 0.5) / count) % 1

    def use(self, stage: Shares) -> None:
        if stage.from_step != self._from_step:
            self._from_step, self._counts, self._rows = stage.from_step, 0 * self._counts, 0
        used = [n for n, weight in enumerate(stage.weights) if weight and n not in self._run_out]
        self._weights = np.array([weight or 1 for weight in stage.weights])
        self._phases = np.full(len(stage.weights), math.inf)
        self._phases[used] = self._own_phases[used]
        self._unseen, self._end = set(used), math.inf
        self._total = float(self._counts.sum())
        self._queues |= {n: self._open_round(n, None) for n in used if n not in self._queues}

    def read(self, need: int) -> Run | None:
        before = (self._marks.copy(), self._from_step, self._counts.tolist(), self._rows)
        samples, trail = list[Sample](), list[_Taken]()
        try:
            while len(samples) < need and (sample := self._next()) is not None:
                source = sample.provenance.visit.source
                # An empty sample counts too, or a source of them would be due for ever.
                tokens = int(min(sample.stop - sample.start, self._most_tokens)) or 1
                counted = tokens if self._terms.by == "tokens" else 1
                self._counts[source] += counted
                self._total, self._rows = self._total + counted, self._rows + 1
                self._marks[source] = mark = self._queues[source].mark
                samples.append(sample)
                trail.append(_Taken(source, mark, counted, self._run_out))
        except Broken:
            if not samples:  # Otherwise it is raised again, once those have been taken.
                raise
        return Run(Block.of_samples(samples), partial(_mark, *before, trail)) if samples else None

    def _next(self) -> Sample | None:
        until = self._terms.until
        while True:
            mean = (self._total + 1) / (self._rows + 1)
            due = (self._counts + self._phases * mean) / self._weights
            source = int(due.argmin())
            if until == "first":
                self._look_for_the_end(source)
            if due[source] >= self._end:
                return None
            if (sample := self._queues[source].pop()) is not None:
                self._empty_rounds = 0
                return sample
            if until == "never":
                self._repeat(source)
            else:
                self._run_out, self._phases[source] = (*self._run_out, source), math.inf

    def _repeat(self, source: int) -> None:
        if self._empty_rounds >= self._most_empty_rounds:
            error = ValueError(_EMPTY_SOURCE.format(self._terms.names[source]))
            raise Broken(Failure.caught(error, "mixing sources"))
        self._empty_rounds += 1
        self._rounds[source] += 1
        self._queues[source] = self._open_round(source, self._rounds[source])

    def _look_for_the_end(self, taken_next: int) -> None:
        """It ends where a source's share does. To go on until that is due would favour the rest."""
        for source in self._unseen:
            if not (queue := self._queues[source]).fill(1) and queue.failure is None:
                self._end = min(self._end, self._counts[source] / self._weights[source])
        self._unseen = {taken_next}


def _mark(
    marks: list[LazyMark],
    from_step: int,
    counts: Sequence[float],
    rows: int,
    trail: list[_Taken],
    count: int,
) -> Mark:
    marks, totals = marks.copy(), list(map(int, counts))
    for taken in trail[:count]:
        marks[taken.source] = taken.mark
        totals[taken.source] += taken.counted
    mixer = [from_step, totals, rows + count, trail[count - 1].run_out]
    return {"sources": [mark() for mark in marks], "mixer": mixer}
