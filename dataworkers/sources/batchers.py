"""Gives a source the collator and the batcher that the options call for."""

from __future__ import annotations

from dataworkers.batching.buckets import BucketCollator, Bucketing
from dataworkers.batching.fixed import NoBatcher, SampleBatcher
from dataworkers.batching.lanes import LaneBatcher, Lanes
from dataworkers.batching.measured import MeasuringCollator
from dataworkers.batching.pack import Pack, PackBatcher
from dataworkers.batching.pad import PaddingCollator, pads_by_itself
from dataworkers.core.ordering import ArrivalQueue, ResultQueue
from dataworkers.core.position import ENDLESS, Position
from dataworkers.core.protocols import Batcher, Pipeline, Reader
from dataworkers.options import Options
from dataworkers.work.collators import Collator, StackingCollator, UserCollator


def collator_for(options: Options) -> Collator:
    axes = options.batch_axes
    if options.buckets is not None:
        return Bucketing(options.buckets, options.collate, options.shuffle, axes)
    if options.pooled_buckets is not None:
        return BucketCollator(options.pooled_buckets, options.collate, axes)
    if (sequences := options.sequences) is not None:
        value = sequences.value if isinstance(sequences, Pack) else 0
        return MeasuringCollator(axes, sequences.fields, value)
    if pads_by_itself(options.collate):
        return PaddingCollator(options.collate, axes)
    return StackingCollator(axes) if options.collate is None else UserCollator(options.collate)


def name_of_batching(options: Options, collator: Collator, rows_may_change: bool) -> str | None:
    """For a state. It is the same for a user's subclass."""
    if isinstance(collator, BucketCollator):
        return collator.identity
    if isinstance(batching := options.batching, (Lanes, Pack)):
        rows = "" if rows_may_change else f"rows={batching.rows}, "
        named = f", fields={batching.fields}" if batching.fields else ""
        if isinstance(batching, Lanes):
            return f"Lanes({rows}steps={batching.steps}{named})"
        return f"Pack({rows}length={batching.length}, too_long={batching.too_long!r}{named})"
    return None if batching is None else "lists"


def queue_for(options: Options) -> ResultQueue:
    return ResultQueue() if options.ordered else ArrivalQueue()


def pipeline_of_batches(reader: Reader, options: Options) -> Pipeline:
    """For a reader whose fetches give whole batches."""
    return Pipeline(reader, NoBatcher(), options.ordered)


def pipeline_of_samples(
    reader: Reader, options: Options, position: Position, refetches: bool = False
) -> Pipeline:
    """For a reader whose fetches give blocks of `Samples`."""
    batching, epoch, ordered = options.batching, position.began, options.ordered
    batcher: Batcher
    if isinstance(batching, Lanes):
        batcher, ordered = LaneBatcher(batching, epoch, position.carry), True  # rows continue
    elif isinstance(batching, Pack):
        batcher = PackBatcher(batching, epoch, options.last)
    else:
        batcher = SampleBatcher(epoch, options.batch_size, options.last)
    resizable = not refetches and _leaves_rows_alone(options)
    return Pipeline(reader, batcher, ordered, options.block_size, resizable=resizable)


def pipeline_of_chunks(
    reader: Reader, batcher: Batcher, options: Options, ordered: bool, refetches: bool
) -> Pipeline:
    # A stated bound counts chunks. The default one lets small chunks fill several batches.
    chunk_room = ENDLESS if options.buffer_batches else 1
    resizable = not refetches and _leaves_rows_alone(options)
    return Pipeline(reader, batcher, ordered, chunk_room=chunk_room, resizable=resizable)


def _leaves_rows_alone(options: Options) -> bool:
    """Whether undelivered batches can be cut again. User code may change rows in place."""
    return options.batch_size is not None and options.collate is None and options.transform is None


def check_chunk_options(options: Options) -> None:
    if options.sequences or options.pooled_buckets:
        raise ValueError(
            "Buckets, Lanes and Pack take one sequence from each sample, but this source gives "
            "chunks; use an indexed source or a generator function"
        )
    if options.collate is not None:
        raise ValueError("collate joins samples, but this source gives chunks; use transform")
