"""Cuts an epoch's order into steps, and gives this rank's part of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import ENDLESS, Ranges
from dataworkers.core.scope import Indices
from dataworkers.indexed.fetching import FetchBatches
from dataworkers.indexed.orders import Order
from dataworkers.options import Options

Span = tuple[int, int]


class Step(NamedTuple):
    """One step of all ranks, or several that have equal shares of a single span."""

    task: FetchBatches
    spans: list[Span]  # of the places that it takes


class Plan(NamedTuple):
    options: Options
    order: Order
    epoch: int
    done: Ranges[int]
    task: type[FetchBatches]
    most_steps: Callable[[], int]  # in the next task


def _runs(
    plan: Plan, width: int, most: Callable[[], int] = lambda: 1
) -> Iterator[tuple[list[Span], int]]:
    """The undelivered places with their number: a multiple of `width`, but fewer at the end."""
    run: list[Span] = []
    count = 0
    for start, gap_end in plan.done.gaps(0, ENDLESS):
        while start < gap_end:
            wanted = min(gap_end, start + width - count)
            stop = plan.order.reach(wanted)
            if stop - start == width:
                steps = min(most(), (min(gap_end, plan.order.known) - start) // width)
                wanted = stop = start + steps * width
            if stop > start:
                run.append((start, stop))
                count += stop - start
            if count >= width or (stop < wanted and count):
                yield run, count
                run, count = [], 0
            if stop < wanted:
                return
            start = stop


def _slice(run: list[Span], low: int, high: int) -> list[Span]:
    """The places from the `low`-th to before the `high`-th of a run."""
    spans = []
    for start, stop in run:
        if max(low, 0) < min(high, stop - start):
            spans.append((start + max(low, 0), min(stop, start + high)))
        low, high = low - (stop - start), high - (stop - start)
    return spans


def _with_a_row_each(
    runs: Iterator[tuple[list[Span], int]], world_size: int
) -> Iterator[tuple[list[Span], int]]:
    """Move places into the last run from the one before, if it has too few for the ranks."""
    held = next(runs, None)
    while held is not None:
        (run, count), held = held, next(runs, None)
        if held is not None and (lacking := min(world_size - held[1], count - world_size)) > 0:
            held = _slice(run, count - lacking, count) + held[0], held[1] + lacking
            run, count = _slice(run, 0, count - lacking), count - lacking
        if count < world_size:
            raise ValueError(
                f"the last step has {count} rows for {world_size} ranks, so some ranks would have "
                'no batch; pass last="pad" to repeat rows there, or last="drop" to leave it out'
            )
        yield run, count


def _needs_filler(options: Options) -> bool:
    return options.max_skips > 0 or (options.last == "pad" and options.world_size > 1)


def sliced(plan: Plan) -> Iterator[Step | int]:
    """Give the ranks consecutive slices of the order at each step. An int counts dropped rows."""
    options, order, epoch = plan[:3]
    last, size = options.last, options.batch_size or 1
    rank, world = options.rank, options.world_size
    width, low = size * world, size * rank
    filler = order.first_indices() if _needs_filler(options) else None
    runs = (
        _with_a_row_each(_runs(plan, width), world)
        if options.spreads
        else _runs(plan, width, plan.most_steps)
    )
    for run, count in runs:
        if options.spreads:
            low = count * rank // world
            size = count * (rank + 1) // world - low
        own = run if world == 1 else _slice(run, low, low + size)
        places: Indices
        if count > width and world > 1:
            places = np.arange(*run[0]).reshape(-1, world, size)[:, rank].ravel()
            indices = order.take(*run[0])[places - run[0][0]]
        elif len(own) == 1:
            indices, places = order.take(*own[0]), range(*own[0])
        else:
            indices = np.concatenate([np.zeros(0, np.int64), *(order.take(*span) for span in own)])
            places = [place for span in own for place in range(*span)] or [run[0][0] + low]
        if count < width and last == "drop":
            yield len(indices)
        elif own or last == "pad":
            steps = count // width or 1
            slots = options.batch_size and (size if last == "pad" else len(indices) // steps)
            yield Step(plan.task(epoch, places, indices, slots, filler, count=steps), run)


def listed(plan: Plan) -> Iterator[Step | int]:
    """Give each rank one batch at each step, from an order that holds whole batches."""
    options, order, epoch = plan[:3]
    filler = order.first_indices() if _needs_filler(options) else None
    for run, count in _runs(plan, options.world_size):
        own = _slice(run, options.rank, options.rank + 1)
        number = own[0][0] if own else run[0][0]
        model = order.take(number, number + 1)
        indices = model if own else model[:0]
        if count < options.world_size and options.last == "drop":
            yield len(indices)
        elif own or options.last == "pad":
            # Places key `dw.rng()`, so each batch has a range of its own, whatever the sizes.
            places = range(number << 32, (number << 32) + len(model))
            yield Step(plan.task(epoch, places, indices, len(model), filler), run)


def bucketed(plan: Plan, bucketing: Bucketing) -> Iterator[Step | int]:
    """Give each rank a batch by its number. If the last step has too few, they are divided."""
    options, order, epoch = plan[:3]
    world, rank = options.world_size, options.rank
    samples = bucketing.arrange(make_key(Use.BUCKETS, options.seed, epoch))
    yield 0 if rank else bucketing.left_out
    for run, count in _runs(plan, world):
        part, turn = divmod(rank, count)
        (number,) = order.take(*_slice(run, turn, turn + 1)[0])
        first, end = bucketing.cuts[number : number + 2].tolist()
        if count < world and options.last == "drop":
            yield 0 if part else end - first
            continue
        parts = len(range(turn, world, count))
        start, stop = (first + (end - first) * n // parts for n in (part, part + 1))
        slots = bucketing.slots(samples[first], stop - start)
        filler = samples[first : end + options.max_skips]
        if options.max_skips:
            shortest = samples[bucketing.left_out :][-options.max_skips - 1 :]
            filler = np.concatenate([filler, shortest])
        places, indices = range(start, stop) or [first], samples[start:stop]
        yield Step(plan.task(epoch, places, indices, slots, filler), run)
