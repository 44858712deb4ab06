"""Samples by index, from any object with `__len__` and `__getitem__`."""

from __future__ import annotations

from functools import partial
from typing import Any

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.functions import getitems_of
from dataworkers.core.results import origins_in
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.indexed.schedule import IndexSchedule
from dataworkers.options import Options
from dataworkers.rows.deals import IndexedRows, StreamRows
from dataworkers.rows.schedule import RowSchedule, needs_splits
from dataworkers.sources.pipeline import Pipeline, code_for
from dataworkers.sources.stream import check_shuffle
from dataworkers.streams.stream import Stream
from dataworkers.work.user_code import UserCode


def indexed_pipeline(
    options: Options, dataset: Any, task: type[FetchBatches] = FetchBatches
) -> Pipeline:
    """Make the pipeline of an indexed source.

    It goes by batches of indices, unless the options need a stream of rows, as splits and packing
    do.
    """
    code, weak = code_for(options, [dataset])
    for role, order in (("sampler", options.sampler), ("batching", options.index_lists)):
        if order is not None:
            code.stream = Stream(order, role)
    length, check = partial(length_of_source, weak, 0), partial(_check_order, weak)
    is_dealt = needs_splits(options) or (options.even and options.sequences is not None)
    if not is_dealt and options.sequences is None:
        schedule = IndexSchedule(weak, task)
        pipeline = Pipeline(options, code, schedule, length, shares_steps=True, check_more=check)
        pipeline.origin_of = origins_in(dataset)
        return pipeline
    together = not is_dealt and getitems_of(dataset) is not None
    rows = (IndexedRows if options.sampler is None else StreamRows)(length)
    may_grow = is_dealt and options.sharded and options.sampler is None
    if is_dealt:
        check = partial(check_shuffle, code.stream)
    by_rows = RowSchedule(weak, [rows], may_grow=may_grow, is_plain=not is_dealt, together=together)
    return Pipeline(options, code, by_rows, length, check_more=check)


def length_of_source(code: UserCode, source: int) -> int:
    length = len(code.source[source])
    if isinstance(code.collator, Bucketing):
        code.collator.check_length(length)
    return length


def _check_order(code: UserCode, options: Options) -> None:
    if options.shuffle_buffer:
        raise ValueError("an indexed source is shuffled whole, not in windows: use shuffle=True")
    if options.sampler is not None and not (options.batching is None or options.sequences):
        raise ValueError("this batching gives the order itself; leave out sampler")
    if code.stream is not None and options.shuffle:
        raise ValueError(f"{code.stream.role} gives the order itself; leave out shuffle")
