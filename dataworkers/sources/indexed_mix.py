"""A `Mix` of indexed sources by rows, which is itself indexed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dataworkers.assembly.memory import Recycler
from dataworkers.core.limits import Limits
from dataworkers.core.position import ENDLESS, OwnProgress, Position
from dataworkers.core.protocols import Pipeline
from dataworkers.core.results import BatchCounts, Origin
from dataworkers.core.scope import Indices, Scope, scope_in_hand
from dataworkers.core.state_format import Json
from dataworkers.options import Options
from dataworkers.sources.batchers import collator_for
from dataworkers.sources.indexed import IndexedSource
from dataworkers.sources.mix_order import MixOrder
from dataworkers.sources.source import steps_for
from dataworkers.splits.gauges import length_of
from dataworkers.splits.weights import MixTerms
from dataworkers.work.collators import Collator


class EndToEnd:
    """Several datasets as one."""

    def __init__(self, names: Sequence[str], datasets: Sequence[Any]) -> None:
        self.names, self.datasets = names, datasets
        self.sizes = list(map(len, datasets))
        self._firsts = [0, *itertools.accumulate(self.sizes)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def source_of(self, index: int) -> int:
        return bisect.bisect_right(self._firsts, index) - 1

    def origin_of(self, index: int) -> Origin:
        source = self.source_of(index)
        return Origin(self.names[source], None, index - self._firsts[source])

    def __getitem__(self, index: int) -> Any:
        source, scope = self.source_of(index), scope_in_hand()
        assert scope is not None
        scope.source, scope.first_index = self.names[source], self._firsts[source]
        return self.datasets[source][index - scope.first_index]


class CountingCollator(Collator):
    def __init__(self, collator: Collator, items: EndToEnd) -> None:
        super().__init__(collator.axes)
        self._collator, self._items = collator, items

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        return self._collator.join(samples, scope, memory, indices)

    def counts(self, samples: list[Any], indices: Indices) -> BatchCounts:
        counts = [[0, 0] for _ in self._items.names]
        for sample, index in zip(samples, indices, strict=True):
            if index >= 0:
                own = counts[self._items.source_of(index)]
                own[0] += 1
                own[1] += length_of(sample) or 0
        return BatchCounts(0, dict(zip(self._items.names, counts, strict=True)))


@dataclass(frozen=True)
class StagePlaces(OwnProgress):
    """Where each stage of a schedule begins, by its step. That depends on the rows of a step."""

    places: Mapping[int, int]

    def in_epoch(self, epoch: int) -> None:
        return None


class IndexedMixSource(IndexedSource):
    kind = "mix"

    def __init__(self, options: Options, datasets: Sequence[Any], terms: MixTerms) -> None:
        self._items = EndToEnd(terms.names, datasets)
        self._terms, self.names = terms, terms.names
        self.is_endless = terms.until == "never"
        collator = CountingCollator(collator_for(options), self._items)
        super().__init__(replace(options, shuffle_buffer=0), self._items, collator)

    def origin_of(self, index: int) -> Origin:
        return self._items.origin_of(index)

    def fetching_code(self) -> Sequence[Any]:
        return self._items.datasets

    def check_order(self, options: Options) -> None:
        if options.sampler is not None or options.batching is not None:
            raise ValueError(
                "a Mix gives the order itself, so leave out sampler and lists of indices, and give "
                "Buckets a function of the sample"
            )

    def steps(self, position: Position) -> int:
        length = self._new_order(position).length
        if length == ENDLESS:
            raise TypeError('this loader has no len(): with until="never" its epoch has no end')
        return super().steps(position) if self._closes_gaps else steps_for(length, self.options)

    def rows_in_last_step(self, options: Options) -> int | None:
        if self.is_endless:
            return 0
        if self._closes_gaps or len(self._terms.stages) > 1:
            return None
        return self._new_order(Position(0, 0)).length % (options.block_size * options.world_size)

    def identity(self) -> dict[str, Json]:
        mix: dict[str, Json] = {
            "names": list(self.names),
            "sizes": self._items.sizes,
            "until": self._terms.until,
        }
        return {**super().identity(), "mix": mix}

    def save_progress(self, position: Position) -> dict[str, Json]:
        places = self._places(position)
        begun = [[step, place] for step, place in places.items() if step < position.total_step]
        return {"progress": begun, "weights": self._terms.past(position.total_step)}

    def load_progress(self, state: Mapping[str, Any], position: Position) -> None:
        self._terms.check_past(state["weights"], position.total_step)
        position.progress = StagePlaces(dict(state["progress"]))

    def open(self, position: Position, limits: Limits) -> Pipeline:
        position.catch_up()
        position.progress = StagePlaces(self._places(position))
        return super().open(position, limits)

    def _places(self, position: Position) -> dict[int, int]:
        """Of the stages that begin within this epoch, or would if it were long enough."""
        known = position.progress.places if isinstance(position.progress, StagePlaces) else {}
        width, now = self.options.block_size * self.options.world_size, position.total_step
        return {
            step: known[step] if step < now else position.done.prefix + (step - now) * width
            for step, _ in self._terms.stages
            if step > position.earlier_steps
        }

    def _new_order(self, position: Position) -> MixOrder:
        options, terms = self.options, self._terms
        starts = {position.earlier_steps: 0, **self._places(position)}
        stages = [(place, terms.at(step).weights) for step, place in starts.items()]
        key = (options.seed, position.began) if options.shuffle else None
        return MixOrder(self._items.sizes, stages, terms.until, key, self._filler_indices)
