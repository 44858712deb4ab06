"""Samples from a generator function, or any other iterable."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from dataworkers.batching.pad import pads_by_itself
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import Pipeline, Reader
from dataworkers.options import Options
from dataworkers.sources.batchers import pipeline_of_samples, queue_for
from dataworkers.sources.iteration import Stream
from dataworkers.sources.plan_reader import PlanReader, Turn
from dataworkers.sources.source import AfterBreak, Dealer, ReadBy, Source
from dataworkers.sources.split_source import needs_splits
from dataworkers.sources.stream_deal import StreamDealer, check_stream
from dataworkers.sources.stream_plan import StreamPlan

log = logging.getLogger("dataworkers")


class StreamSource(Source):
    kind = "stream"
    stream: Stream
    advice = "A stream is read by one thread at a time, so move the slow part into map."

    def __init__(self, options: Options, origin: Any) -> None:
        super().__init__(options)  # its plan reads the stream, so tasks and workers never see it
        self.stream = Stream(origin, gives_rows=partial(_gives_rows, options))
        if self.stream.one_shot:
            self.after_break = AfterBreak.SAME_ITERATOR
        # On threads, the stream may rely on what a worker's `worker_context` gives it.
        needs_context = options.worker_context is not None and options.on_threads
        self.read_by = ReadBy.FIRST_WORKER if needs_context else ReadBy.suiting(options)

    def dealer(self) -> Dealer | None:
        is_dealt = needs_splits(self.options) or self.options.even
        return StreamDealer(self.stream, self.read_by) if is_dealt else None

    def check_order(self, options: Options) -> None:
        check_stream(self.stream, options)
        super().check_order(options)

    def check_position(self, position: Position) -> None:
        if position.step and position.digest is None:
            log.warning(
                "%s: this state has no checksum of the stream, as an earlier release began its "
                "epoch, so the rest of that epoch is right only if the stream gives the same "
                "items as then",
                self.options.name,
            )

    @property
    def takes_back(self) -> bool:
        return self.options.automatic and not self.options.on_threads

    def open(self, position: Position, limits: Limits) -> Pipeline:
        options, stream = self.options, self.stream
        stream.used_up = stream.one_shot
        keeps_items = self.takes_back and options.stated_workers != 0
        plan = StreamPlan(options, stream, position.copy(), keeps_items)
        # Each call of a function gives an iterator of its own, but an object may be in use.
        return self._pipeline(plan, None if stream.is_function else self.turn, position, limits)

    def reopen(self, position: Position, limits: Limits, old: Reader) -> Pipeline:
        assert isinstance(old, PlanReader) and isinstance(old.plan, StreamPlan)
        old.plan.take_back(self.options, position.copy().done)
        return self._pipeline(old.plan, old.turn, position, limits)

    def _pipeline(
        self, plan: StreamPlan, turn: Turn | None, position: Position, limits: Limits
    ) -> Pipeline:
        reader = PlanReader(plan, queue_for(self.options), position, limits, turn=turn)
        return pipeline_of_samples(reader, self.options, position)


def _gives_rows(options: Options, table: Any) -> bool:
    """Whether a table in the stream stands for its rows. The user's code gets tables whole."""
    if options.map is not None:
        return False
    if pads_by_itself(options.collate) or (options.batching and options.collate is None):
        return is_kind_of(type(table), "pyarrow", "RecordBatch")  # any other is one sequence
    return options.batch_size is not None and options.collate is None
