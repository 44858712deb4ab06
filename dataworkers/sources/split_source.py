"""The source of every loader whose work is dealt into splits, and what it asks of its data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dataworkers.batching.buckets import BucketCollator
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.measured import MeasuringCollator
from dataworkers.batching.pack import Pack
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import Pipeline
from dataworkers.core.results import Dropped, Skip
from dataworkers.core.state_format import Json
from dataworkers.errors import StateError
from dataworkers.options import Options
from dataworkers.sources.batchers import pipeline_of_batches
from dataworkers.sources.source import AfterBreak, Dealer, DealTerms, Source
from dataworkers.splits import cutters, progress
from dataworkers.splits.assembler import Assembler
from dataworkers.splits.gauges import Gauge, measure_bucketed, measure_sequence, measure_tokens
from dataworkers.splits.mapping import Inputs
from dataworkers.splits.progress import SplitProgress
from dataworkers.splits.reader import SplitReader
from dataworkers.splits.requests import Requests
from dataworkers.splits.split import SplitConfig
from dataworkers.splits.weights import MixTerms


def needs_splits(options: Options) -> bool:
    """Whether these options make any source's rows unknown until they are read."""
    is_split = isinstance(options.batching, Pack) and options.batching.too_long == "split"
    return bool(options.splits or options.expands or options.pooled_buckets or is_split)


class SplitSource(Source):
    kind = "splits"
    is_elastic = True

    def __init__(
        self, options: Options, dealers: Sequence[Dealer], terms: MixTerms | None = None
    ) -> None:
        if any(dealer.pins_workers for dealer in dealers):  # parking one would reopen its shards
            options = replace(options, tuned=False)
        super().__init__(options)
        self._dealers, self._terms = dealers, terms or MixTerms()
        self._first = first = dealers[0]  # a Mix has only kinds that agree in what is read from it
        self.names, self.is_endless = self._terms.names, self._terms.until == "never"
        self.refetches, self.after_break = first.refetches, first.after_break
        self.stream, self.read_by, self.advice = first.stream, first.read_by, first.advice
        data, expands = [dealer.data for dealer in dealers], options.expands and not first.in_chunks
        self.code.source = Inputs(data, self.names, expands, self._gauge())

    def _gauge(self) -> Gauge | None:
        collator, batching = self.code.collator, self.options.batching
        if isinstance(collator, MeasuringCollator):
            pack = batching if isinstance(batching, Pack) else None
            return partial(measure_sequence, collator, pack)
        if isinstance(collator, BucketCollator):
            return partial(measure_bucketed, collator)
        return partial(measure_tokens, self._terms.by == "tokens") if self.names else None

    # Options

    def check(self, options: Options) -> None:
        for dealer in self._dealers:
            dealer.check(options)
        if options.prefetch_next_epoch and len(self._terms.stages) > 1:
            raise ValueError(
                "a schedule of weights needs to know at which step an epoch begins; leave out "
                "prefetch_next_epoch"
            )
        if options.even and self.after_break is not AfterBreak.NEXT_EPOCH:
            raise ValueError(
                'last="even" reads one sample again to shape its filler, which a one-shot iterator '
                "cannot give; pass a generator function"
            )
        super().check(options)

    def check_order(self, options: Options) -> None:
        if options.buckets or options.index_lists is not None:
            raise ValueError(
                "this batching gives indices, but the rows are not known until they are read; use "
                "dw.Buckets(fn, ...) with a function of the sample"
            )
        if options.sampler is not None and not self._first.follows_sampler:
            super().check_order(options)

    def fetching_code(self) -> Sequence[Any]:
        return [dealer.fetching_code for dealer in self._dealers]

    def length(self) -> int | None:
        lengths = [length for dealer in self._dealers if (length := dealer.length()) is not None]
        return sum(lengths) if lengths else None

    # States

    def identity(self) -> dict[str, Json]:
        terms, identities = self._terms, [dealer.identity() for dealer in self._dealers]
        mix = {"names": list(terms.names), "by": terms.by, "until": terms.until}
        return {**super().identity(), "mix": mix if terms.names else None, "data": identities}

    def _progress_of(self, position: Position) -> SplitProgress:
        if isinstance(position.progress, SplitProgress):
            return position.progress
        options = self.options
        # A lone list or stream keeps its order on one rank, unless more is asked for.
        may_grow = options.sharded and self.refetches
        may_grow |= bool(self.names) or self._first.pins_workers
        splits = progress.default_splits(options.world_size) if may_grow else options.world_size
        return SplitProgress(options.splits or splits, position.epoch, {})

    def save_progress(self, position: Position) -> dict[str, Json]:
        rank, world_size = self.options.rank, self.options.world_size
        own = progress.to_json(self._progress_of(position), position, rank, world_size)
        return {"progress": own, "weights": self._terms.past(position.total_step)}

    def load_progress(self, state: Mapping[str, Any], position: Position) -> None:
        options, splits = self.options, state["progress"]["splits"]
        if options.splits not in (None, splits):
            raise StateError(
                f"the state was saved with splits={splits}, but this loader has "
                f"splits={options.splits}; leave that out, and it takes the state's"
            )
        self._terms.check_past(state["weights"], position.total_step)
        progress.load(state["progress"], position, options.rank, options.world_size)

    # Reading

    def open(self, position: Position, limits: Limits) -> Pipeline:
        options, terms = self.options, self._terms
        position.catch_up()
        position.length = self.length()
        position.progress = known = self._progress_of(position)
        names = terms.names or (None,)
        deals = [
            dealer.deal(DealTerms(options, position, known.splits, source, names[source]))
            for source, dealer in enumerate(self._dealers)
        ]
        slots = -(-options.shuffle_buffer // (known.splits * len(deals)))
        pool = (options.pooled_buckets.pool or 0) if options.pooled_buckets else 0
        has_indices = not (self.names or self._first.pins_workers or self._first.in_chunks)
        config = SplitConfig(
            position.began,
            options.seed,
            deals,
            terms,
            slots,
            pool,
            self._most_tokens(),
            has_indices,
        )
        for dealer in self._dealers:
            if warning := dealer.warning(options, known.splits):
                self.code.alerts.warn("shuffle", warning)
        assembler = Assembler(config, position, options, partial(self._cutter, position.began))
        reader = SplitReader(assembler, Requests(options, limits, slots), deals[0])
        return pipeline_of_batches(reader, replace(options, ordered=True))

    def _most_tokens(self) -> float:
        collator, batching = self.code.collator, self.options.batching
        if isinstance(batching, Pack) and batching.too_long == "cut":
            return batching.length
        if isinstance(collator, BucketCollator) and collator.buckets.too_long == "cut":
            return collator.limit
        return math.inf

    def _cutter(
        self, epoch: int, turns: cutters.Turns, notices: list[Skip | Dropped]
    ) -> cutters.Cutter:
        options, collator = self.options, self.code.collator
        common = (turns, epoch, options.last, notices)
        if isinstance(options.batching, Pack):
            return cutters.PackCutter(*common, options.batching)
        if isinstance(options.batching, Lanes):
            return cutters.LaneCutter(*common, options.batching)
        if isinstance(collator, BucketCollator):
            return cutters.BucketCutter(*common, collator)
        if self._first.in_chunks and options.batch_size:
            return cutters.ChunkRowCutter(*common, options.batch_size)
        return cutters.RowCutter(*common, options.batch_size)
