"""`Mix`: several sources, in stated shares."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from dataworkers.assembly.memory import Recycler
from dataworkers.batching.collators import Collator, length_of
from dataworkers.core.checks import check_choice
from dataworkers.core.results import Notes, Origin, origins_in
from dataworkers.core.scope import Indices, Scope, scope_in_hand
from dataworkers.core.state_format import Json
from dataworkers.indexed.schedule import IndexSchedule
from dataworkers.options import Options
from dataworkers.rows.deals import IndexedRows
from dataworkers.rows.schedule import RowSchedule, RowSource, needs_splits
from dataworkers.rows.weights import By, MixTerms, Shares, Until, Weights, checked_stages
from dataworkers.sources.chunks import ChunkReader, Chunks
from dataworkers.sources.indexed import length_of_source
from dataworkers.sources.pipeline import Pipeline, code_for, collator_for
from dataworkers.sources.recognise import indexed_form
from dataworkers.sources.shard_deal import ShardRows
from dataworkers.sources.shards import ADVICE, Shards, collator_for_shards


class Mix:
    """The samples of `sources`, a dict by name of indexed sources, `Shards` and `Chunks`.

    The sources of a `Mix` among them share its weight, under names such as "web/en".

    Args:
        weights: Each source's share of what is delivered, after `map`: a dict by name, or a
            schedule `[(from_step, dict), ...]`. With None, every row comes once.
        by: Whether shares count "rows" or "tokens", which are a sample's length.
        until: What happens when a source runs out. With "first" the epoch ends, with "all" the
            others go on, and with "never" it is repeated. It must be stated with `weights`.
    """

    _terms: MixTerms

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | None = None,
        *,
        by: By = "rows",
        until: Until | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(n, str) for n in sources):
            raise TypeError('sources must be a dict by name, as in {"web": web, "code": code}')
        if not sources:
            raise ValueError("sources is empty; Mix needs at least one")
        check_choice("by", by, *get_args(By))
        self.sources = dict(sources)
        self._has_weights, until = weights is not None, _checked_until(until, weights is not None)
        inner = {name: source for name, source in sources.items() if isinstance(source, Mix)}
        self._members: list[Any] = []
        for name, source in sources.items():
            self._members += source._members if name in inner else [_member(name, source)]
        for name, mix in inner.items():
            if mix._has_weights and (
                weights is None or (mix._terms.by, mix._terms.until) != (by, until)
            ):
                raise ValueError(
                    f"the Mix {name!r} has weights, so the one around it needs some too, with "
                    f"by={mix._terms.by!r} and until={mix._terms.until!r} as it has"
                )
        names = tuple(sources)
        stages = (
            (Shares(0, (1.0,) * len(names)),) if weights is None else checked_stages(weights, names)
        )
        terms = MixTerms(names, stages, by, until).joined({n: m._terms for n, m in inner.items()})
        self._terms = replace(terms, stages=self._by_size()) if weights is None else terms
        names, stages = self._terms.names, self._terms.stages
        for source, (name, member) in enumerate(zip(names, self._members, strict=True)):
            if name in names[:source]:
                raise ValueError(f"an inner Mix makes a second source {name!r}; rename one")
            is_used = any(stage.weights[source] for stage in stages)
            if until == "never" and is_used and not isinstance(member, Shards) and not len(member):
                raise ValueError(f"the source {name!r} is empty, so it cannot repeat; give it 0")

    def _by_size(self) -> tuple[Shares]:
        """Weigh the sources so that they run out together, as far as is known without reading."""
        members = self._members
        sizes = [len(member.files if isinstance(member, Shards) else member) for member in members]
        are_alike = len({isinstance(member, Shards) for member in members}) == 1
        return (Shares(0, tuple(float(size or 1) if are_alike else 1.0 for size in sizes)),)

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        terms, members = self._terms, self._members
        shards = [member for member in members if isinstance(member, Shards)]
        if options.batch_axes and any(isinstance(each.read, ChunkReader) for each in shards):
            raise ValueError(
                "in a Mix, Chunks have their rows on axis 0; leave out batch_axes, and move the "
                "axes in transform"
            )
        if terms.by == "rows" and not (shards or options.sequences or needs_splits(options)):
            pipeline = self._by_index(replace(options, shuffle_buffer=0))
        else:
            pipeline = self._by_rows(replace(options, tuned=options.tuned and not shards))
        pipeline.names, pipeline.is_endless = terms.names, terms.until == "never"
        pipeline.advice = ADVICE if shards else ""
        return pipeline

    def _by_index(self, options: Options) -> Pipeline:
        items = EndToEnd(self._terms.names, self._members)
        code, weak = code_for(options, [items], CountingCollator(collator_for(options), items))
        schedule = IndexSchedule(weak, mix=self._terms, sizes=items.sizes)
        pipeline = Pipeline(
            options, code, schedule, items.__len__, self._members, shares_steps=True
        )
        pipeline.origin_of, pipeline.check_more = items.origin_of, _check_has_no_order
        return pipeline

    def _by_rows(self, options: Options) -> Pipeline:
        code, weak = code_for(options, self._members, collator_for_shards(options, self._members))
        lengths = {
            number: partial(length_of_source, weak, number)
            for number, member in enumerate(self._members)
            if not isinstance(member, Shards)
        }
        sources: list[RowSource] = [
            IndexedRows(lengths[number])
            if number in lengths
            else ShardRows(member.corpus, member.described)
            for number, member in enumerate(self._members)
        ]
        schedule = RowSchedule(weak, sources, self._terms, may_grow=True)
        fetching = [
            member.read if isinstance(member, Shards) else member for member in self._members
        ]

        def length() -> int | None:
            return sum(own() for own in lengths.values()) if lengths else None

        def is_named_by(number: int, saved: Json) -> bool:
            return isinstance(rows := sources[number], ShardRows) and rows.is_named_by(saved)

        return Pipeline(options, code, schedule, length, fetching, is_named_by=is_named_by)


def _check_has_no_order(options: Options) -> None:
    if options.sampler is not None or options.batching is not None:
        raise ValueError(
            "a Mix gives the order itself, so leave out sampler and lists of indices, and give "
            "Buckets a function of the sample"
        )


class EndToEnd:
    """Several datasets as one."""

    def __init__(self, names: Sequence[str], datasets: Sequence[Any]) -> None:
        self.names, self.datasets = names, datasets
        self.sizes = list(map(len, datasets))
        self._firsts = [0, *itertools.accumulate(self.sizes)]

    def __len__(self) -> int:
        for name, size, dataset in zip(self.names, self.sizes, self.datasets, strict=True):
            if len(dataset) != size:
                raise ValueError(
                    f"the source {name!r} had {size} items and now has {len(dataset)}, but a Mix "
                    "plans its order by the sizes that it began with; make a new Mix and Loader"
                )
        return self._firsts[-1]

    def source_of(self, index: int) -> int:
        return bisect.bisect_right(self._firsts, index) - 1

    def origin_of(self, index: int) -> Origin:
        source = self.source_of(index)
        origin = origins_in(self.datasets[source])(index - self._firsts[source])
        return origin._replace(source=self.names[source])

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

    def notes(self, samples: list[Any], indices: Indices) -> Notes:
        counts = [[0, 0] for _ in self._items.names]
        for sample, index in zip(samples, indices, strict=True):
            if index >= 0:
                own = counts[self._items.source_of(index)]
                own[0] += 1
                own[1] += length_of(sample) or 0
        return Notes(sources=dict(zip(self._items.names, counts, strict=True)))


def _member(name: str, source: Any) -> Any:
    if isinstance(source, Shards):
        return source
    if isinstance(source, Chunks):
        if not source.count:
            raise ValueError(f"a Mix deals chunks to its splits, so {name!r} needs a count above 0")
        return Shards(range(source.count), ChunkReader(source.fn))
    member = None if isinstance(source, str) else indexed_form(source)
    if member is None:
        raise TypeError(
            f"a Mix takes indexed sources, Shards, Chunks and mixes, but {name!r} is a "
            f"{type(source).__name__}; give its files to dw.Shards, with a function that reads one"
        )
    return member


def _checked_until(until: Until | None, has_weights: bool) -> Until:
    if until is None and has_weights:
        raise ValueError(
            'with weights, say what happens when a source runs out: until="first" (the epoch '
            'ends), "all" (the others go on) or "never" (it is repeated)'
        )
    if until is not None:
        check_choice("until", until, *get_args(Until))
    if until not in (None, "all") and not has_weights:
        raise ValueError(f"until={until!r} needs weights; with none, every row comes once")
    return until or "all"
