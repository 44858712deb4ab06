"""Takes each sample from the source that is furthest behind its share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dataworkers.splits.records import Sample
from dataworkers.splits.supply import Supply
from dataworkers.splits.weights import MixTerms, Shares

# A random filter may leave nothing of a small source now and then, but not this often in a row.
_MOST_EMPTY_ROUNDS = 32
_GOLDEN = 0.6180339887498949  # whose multiples spread evenly, modulo 1


class MixerMark(NamedTuple):
    from_step: int = -1  # of the stage that the counts belong to
    counts: Sequence[int] = ()  # the rows or tokens of each source
    rows: int = 0
    run_out: Sequence[int] = ()
    ended: bool = False


class Mixer:
    """It comes after each source's `map` and shuffle, so that it counts what is delivered."""

    def __init__(
        self,
        split: int,
        terms: MixTerms,
        supplies: Sequence[Supply],
        pulls: Sequence[Callable[[], Sample | None]],
        most_tokens: float,
        saved: MixerMark,
    ) -> None:
        """`pulls` give the samples of `supplies`, of which batches keep up to `most_tokens`."""
        self.empty_sources: list[int] = []  # sources that should repeat for ever, but have nothing
        self._terms = terms
        self._supplies = supplies
        self._pulls = pulls
        self._most_tokens = most_tokens
        self._from_step, self._rows, self._ended = saved.from_step, saved.rows, saved.ended
        self._counts, self._run_out = list(saved.counts), list(saved.run_out)
        self._weights: dict[int, float] = {}  # of the sources that take part
        self._empty_rounds = 0
        # How far into its next sample each source is due. If all splits agreed in that, they would
        # all take from one source at the same step.
        self._phases = [(split * _GOLDEN + (n + 0.5) / len(pulls)) % 1 for n in range(len(pulls))]

    def use(self, stage: Shares) -> None:
        if stage.from_step != self._from_step:
            self._from_step, self._counts, self._rows = stage.from_step, [0] * len(self._pulls), 0
        shares = enumerate(stage.weights)
        self._weights = {n: weight for n, weight in shares if weight and n not in self._run_out}

    def next(self) -> Sample | None:
        counts, weights, by_tokens = self._counts, self._weights, self._terms.by == "tokens"
        while weights and not self._ended:
            mean, phases = (sum(counts) + 1) / (self._rows + 1), self._phases
            source = min(weights, key=lambda n: (counts[n] + phases[n] * mean) / weights[n])
            if (sample := self._pulls[source]()) is not None:
                # An empty sample counts too, or a source of them would be due for ever.
                counts[source] += int(min(sample[1], self._most_tokens)) or 1 if by_tokens else 1
                self._rows += 1
                self._empty_rounds = 0
                return sample
            self._at_end_of(source)
        return None

    def _at_end_of(self, source: int) -> None:
        supply, until = self._supplies[source], self._terms.until
        if until == "first":
            self._ended = True
            return
        if until == "never":
            self._empty_rounds += 1
            if self._empty_rounds <= _MOST_EMPTY_ROUNDS and supply.has_had_samples:
                supply.next_round()
                return
            self._empty_rounds = 0
            self.empty_sources.append(source)
        self._run_out.append(source)
        del self._weights[source]

    def mark(self) -> MixerMark:
        counts, run_out = tuple(self._counts), tuple(self._run_out)
        return MixerMark(self._from_step, counts, self._rows, run_out, self._ended)
