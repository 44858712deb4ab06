"""Samples by index, from any object with `__len__` and `__getitem__`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import Pipeline, Task
from dataworkers.hazards.ranks import check_same_on_every_rank
from dataworkers.options import Options
from dataworkers.sources import order_plan
from dataworkers.sources.batchers import pipeline_of_batches, pipeline_of_samples, queue_for
from dataworkers.sources.index_deal import IndexDealer
from dataworkers.sources.iteration import Stream
from dataworkers.sources.order_plan import OrderPlan
from dataworkers.sources.orders import ListOrder, Order, SamplerOrder, seeded_order
from dataworkers.sources.plan_reader import PlanReader
from dataworkers.sources.source import AfterBreak, Dealer, ReadBy, Source, steps_for
from dataworkers.sources.split_source import needs_splits
from dataworkers.sources.stream_deal import StreamDealer
from dataworkers.work.collators import Collator
from dataworkers.work.tasks import TaskGroup

_MOST_FILLER_INDICES = 1024
_SMALL_BATCH = 8  # rows, assumed where a batching decides on them


class IndexedSource(Source):
    kind = "indexed"
    refetches = True
    make_group = TaskGroup
    may_fail = True  # whether fetching a sample runs user code

    def __init__(self, options: Options, dataset: Any, collator: Collator | None = None) -> None:
        super().__init__(options, dataset, collator)
        self.shares_steps = options.sequences is None
        collator = self.code.collator
        self._bucketing = collator if isinstance(collator, Bucketing) else None
        for role, order in (("sampler", options.sampler), ("batching", options.index_lists)):
            if order is not None:
                self.stream, self.read_by = Stream(order, role), ReadBy.suiting(options)
        if self.stream is not None and self.stream.one_shot:
            self.after_break = AfterBreak.SAME_ITERATOR
        # An epoch may be opened again, and a second pass over a sampler might give other indices.
        self._recorded: WeakKeyDictionary[Position, SamplerOrder] = WeakKeyDictionary()

    def dealer(self) -> Dealer | None:
        options = self.options
        if not needs_splits(options) and not (options.even and options.sequences):
            return None
        if options.sampler is None or self.stream is None:
            return IndexDealer(self.code.source)
        return StreamDealer(self.stream, self.read_by, self.code.source)

    def calls_per_task(self) -> int:
        options = self.options
        return options.block_size if options.batching is None or options.sequences else _SMALL_BATCH

    def check_order(self, options: Options) -> None:
        if options.shuffle_buffer:
            raise ValueError(
                "an indexed source is shuffled whole, with no buffer: use shuffle=True"
            )
        if options.sampler is not None and not (options.batching is None or options.sequences):
            raise ValueError("this batching gives the order itself; leave out sampler")
        if self.stream is not None and options.shuffle:
            raise ValueError(f"{self.stream.role} gives the order itself; leave out shuffle")
        if self.stream is not None and options.world_size > 1:
            check_same_on_every_rank(self.stream.origin, self.stream.role)
        if self._bucketing is not None:
            self.length()

    @property
    def _closes_gaps(self) -> bool:
        """Whether later rows take the place of skipped ones, rather than filler."""
        options = self.options
        return options.max_skips > 0 and not options.sharded and options.batching is None

    # Size

    def length(self) -> int:
        length = len(self.code.source)
        if self._bucketing is not None:
            self._bucketing.check_length(length)
        return length

    def steps(self, position: Position) -> int:
        options, length = self.options, self.length()
        if options.sequences:
            return super().steps(position)
        if self._closes_gaps:
            raise TypeError("this loader has no len(): with max_skips it depends on what fails")
        if self._bucketing is not None:
            steps, rest = divmod(len(self._bucketing.cuts) - 1, options.world_size)
            return steps + (rest > 0 and options.last != "drop")
        if self.stream is not None:
            length = self._length_of_sampler(self.stream, position)
        return steps_for(length, options)

    def _length_of_sampler(self, sampler: Stream, position: Position) -> int:
        """It may depend on the epoch that the sampler was last given."""
        if not isinstance(sampler.origin, Sized):
            raise TypeError(f"this loader has no len(), as its {sampler.role} has none")
        order = self._recorded.get(position)
        if order is not None and order.stated_length is not None:
            return order.stated_length
        sampler.epochs.set(position.began)
        return len(sampler.origin)

    def return_to(self, position: Position) -> None:
        if self.stream is not None:
            self.stream.epochs.set(position.began)

    def rows_in_last_step(self, options: Options) -> int | None:
        order = self.code.source if options.sampler is None else options.sampler
        if self._closes_gaps or not isinstance(order, Sized):
            return None
        return len(order) % (options.block_size * options.world_size)

    # States

    def check_position(self, position: Position) -> None:
        """A sampler is compared now if that runs no user code, and otherwise at the first read."""
        if self.stream and isinstance(self.stream.origin, (list, tuple, range, np.ndarray)):
            self._new_order(position).resume(position, self._first_needed()(position.done.prefix))

    # Reading

    def open(self, position: Position, limits: Limits) -> Pipeline:
        options = self.options
        if position.length is None:
            position.length = self.length()
        start = position.copy()
        order = self._recorded.get(position) or self._new_order(start)
        if self.stream is not None:
            assert isinstance(order, SamplerOrder)
            self._recorded[position], self.stream.used_up = order, self.stream.one_shot
        in_blocks = options.sequences is not None or (self._closes_gaps and self.may_fail)
        tasks = self._blocks(order, start) if in_blocks else self._batches(order, start)
        items = options.block_size if in_blocks else 1
        on_threads = options.on_threads and options.workers > 0 and not options.calls
        groups = on_threads and not (in_blocks or self.stream or options.buffer_batches)
        reader = PlanReader(
            OrderPlan(tasks, order, start, items, self._first_needed()),
            queue_for(options),
            position,
            limits,
            turn=self.turn if self.stream else None,
            shares_fetches=self._may_share_fetches(),
            group=self.make_group if groups else None,
        )
        if in_blocks:
            return pipeline_of_samples(reader, options, position, refetches=True)
        return pipeline_of_batches(reader, options)

    def _blocks(self, order: Order, start: Position) -> Iterator[Task]:
        options = self.options
        is_batched = options.batch_size is not None or options.sequences is not None
        return order_plan.sample_blocks(options, order, start, is_batched and self._has_getitems())

    def _batches(self, order: Order, start: Position) -> Iterator[Task]:
        if self._bucketing is not None:
            return order_plan.bucket_batches(self.options, self._bucketing, order, start)
        if self.options.index_lists is not None:
            return order_plan.listed_batches(self.options, order, start)
        return order_plan.sliced_batches(self.options, order, start)

    @property
    def _filler_indices(self) -> int:
        return min(self.options.max_skips * self.options.world_size + 1, _MOST_FILLER_INDICES)

    def _new_order(self, position: Position) -> Order:
        options, sampler = self.options, self.stream
        length = position.length or 0
        head = self._filler_indices
        if sampler is not None:
            kind = SamplerOrder if sampler.role == "sampler" else ListOrder
            isolation = sampler.isolation(position.began, options.workers > 0)
            return kind(sampler, position.began, length, head, isolation)
        if self._bucketing is not None:
            length = len(self._bucketing.cuts) - 1
        return seeded_order(options, position, length, head)

    def _first_needed(self) -> Callable[[int], int]:
        """From how many places are delivered, to the first place of the order that is needed.

        Samples that are fetched in blocks count a rank's own places, and a block is needed whole.
        """
        if not self.options.sequences and not self._closes_gaps:
            return lambda delivered: delivered
        size, world_size = self.options.block_size, self.options.world_size
        return lambda delivered: delivered // size * size * world_size

    def _has_getitems(self) -> bool:
        """With async code, each item is a call of its own."""
        has_it = getattr(self.code.source, "__getitems__", None) is not None
        return has_it and not self.options.calls

    def _may_share_fetches(self) -> bool:
        options = self.options
        if not options.on_threads and (options.collate or options.transform):
            return False  # the samples that those take may not pickle
        return self.may_fail and not options.calls and not self._has_getitems()
