"""Plans that follow an `Order`: those of indexed sources and `Chunks`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import Position, Ranges
from dataworkers.core.protocols import Task
from dataworkers.core.results import Coverage, Dropped, Failure, Planned
from dataworkers.core.scope import Scope, Stage
from dataworkers.options import Options
from dataworkers.sources.orders import Order
from dataworkers.sources.plan_reader import Hints, Plan
from dataworkers.work.samples import FetchBatch, FetchSamples
from dataworkers.work.tasks import Known

Span = tuple[int, int]


class OrderPlan(Plan):
    """Hands out the tasks that a generator, such as those below, makes of an order."""

    def __init__(
        self,
        tasks: Iterator[Task],
        order: Order,
        position: Position,
        items_per_task: int = 1,
        first_needed: Callable[[int], int] = lambda delivered: delivered,
    ) -> None:
        """`first_needed` turns a count of delivered places into a place of the order."""
        self.runs_user_code = order.runs_user_code
        self._tasks = tasks
        self._items_per_task = items_per_task
        self._first_needed = first_needed
        self._order = order
        self._epoch = position.began
        self._unchecked: Position | None = position
        # A sampler may block or watch the training, so it is read only as far as there is room.
        self._per_read = 1 if order.runs_user_code else 64

    def read(self, scope: Scope, hints: Hints) -> Planned:
        scope.begin(self._epoch, Stage.SAMPLER, (0,), ())
        tasks: list[Task] = []
        try:
            if (position := self._unchecked) is not None:
                self._order.resume(position, self._first_needed(position.done.prefix))
                self._unchecked = None
            else:
                self._order.forget(self._first_needed(hints.delivered))
            for task in itertools.islice(self._tasks, self._per_read):
                tasks.append(task)
        except Exception as error:
            return Planned([*tasks, Known(Failure.caught(error, scope.describe()))], True)
        return Planned(tasks, len(tasks) < self._per_read, self._items_per_task)


def _runs(done: Ranges, width: int, order: Order) -> Iterator[tuple[list[Span], int]]:
    """The undelivered places, `width` at a time, with their number: fewer only at the end."""
    run: list[Span] = []
    count = 0
    for start, gap_end in done.gaps():
        while start < gap_end:
            wanted = min(gap_end, start + width - count)
            stop = order.reach(wanted)
            if stop > start:
                run.append((start, stop))
                count += stop - start
            if count == width or (stop < wanted and count):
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
    """If the last run has too few places for the ranks, it takes some from the one before."""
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


def sliced_batches(options: Options, order: Order, position: Position) -> Iterator[Task]:
    """At each step, the ranks take consecutive slices of the order."""
    epoch, last, size = position.began, options.last, options.batch_size or 1
    width = size * options.world_size
    low = size * options.rank
    filler = order.first_indices() if _needs_filler(options) else None
    runs, world = _runs(position.done, width, order), options.world_size
    for run, count in _with_a_row_each(runs, world) if options.spreads else runs:
        if options.spreads:
            low, size = count * options.rank // world, count * (options.rank + 1) // world
            size -= low
        own = run if world == 1 else _slice(run, low, low + size)
        places: Sequence[int]
        if len(own) == 1:
            start, stop = own[0]
            indices, places = order.take(start, stop), range(start, stop)
        else:
            indices = np.concatenate([np.zeros(0, np.int64), *(order.take(*span) for span in own)])
            places = [place for span in own for place in range(*span)] or [run[0][0] + low]
        if count < width and last == "drop":
            yield Known(Dropped(len(indices)))
        elif own or last == "pad":
            slots = options.batch_size and (size if last == "pad" else len(indices))
            coverage = Coverage(run, order.digest(run[-1][1]))
            yield FetchBatch(epoch, places, indices, None, slots, filler, coverage)


def listed_batches(options: Options, order: Order, position: Position) -> Iterator[Task]:
    """The order holds whole batches, and at each step the ranks take one each."""
    filler = order.first_indices() if _needs_filler(options) else None
    for run, count in _runs(position.done, options.world_size, order):
        own = _slice(run, options.rank, options.rank + 1)
        number = own[0][0] if own else run[0][0]
        model = order.take(number, number + 1)
        indices = model if own else model[:0]
        if count < options.world_size and options.last == "drop":
            yield Known(Dropped(len(indices)))
        elif own or options.last == "pad":
            # Places key `dw.rng()`, so each batch has a range of its own, whatever the sizes.
            places = range(number << 32, (number << 32) + len(model))
            coverage = Coverage(run, order.digest(run[-1][1]))
            yield FetchBatch(position.began, places, indices, None, len(model), filler, coverage)


def bucket_batches(
    options: Options, bucketing: Bucketing, order: Order, position: Position
) -> Iterator[Task]:
    """The order holds the numbers of batches. Too few for the last step are split among ranks."""
    world, rank = options.world_size, options.rank
    samples = bucketing.arrange(make_key(Use.BUCKETS, options.seed, position.began))
    if bucketing.left_out and not rank:
        yield Known(Dropped(bucketing.left_out))
    for run, count in _runs(position.done, world, order):
        part, turn = divmod(rank, count)
        (number,) = order.take(*_slice(run, turn, turn + 1)[0])
        first, end = bucketing.cuts[number : number + 2].tolist()
        if count < world and options.last == "drop":
            yield Known(Dropped(0 if part else end - first))
            continue
        parts = len(range(turn, world, count))
        start, stop = (first + (end - first) * n // parts for n in (part, part + 1))
        slots = bucketing.slots(samples[first], stop - start)
        filler = samples[first : end + options.max_skips]
        if options.max_skips:
            shortest = samples[bucketing.left_out :][-options.max_skips - 1 :]
            filler = np.concatenate([filler, shortest])
        places, indices = range(start, stop) or [first], samples[start:stop]
        yield FetchBatch(position.began, places, indices, None, slots, filler, Coverage(run))


def sample_blocks(
    options: Options, order: Order, position: Position, together: bool
) -> Iterator[Task]:
    """Every `world_size`-th sample, in blocks, for a batcher to make batches of.

    Blocks begin at multiples of their size. If they are fetched `together`, a block that was partly
    delivered is asked for whole, so that `__getitems__` sees what it saw the first time.
    """
    world, rank, size = options.world_size, options.rank, options.block_size
    resume_at = 0
    for start, gap_end in position.done.gaps():
        start = max(start, resume_at)
        while start < gap_end:
            stop = start - start % size + size
            start, stop = (stop - size, stop) if together else (start, min(stop, gap_end))
            first = start * world + rank
            places = range(first, order.reach((stop - 1) * world + rank + 1), world)
            if not places:
                return
            indices = order.take(first, places[-1] + 1)[::world]
            wanted = None
            if together:
                wanted = [start + row not in position.done for row in range(len(places))]
            if wanted is None or any(wanted):
                digest = order.digest(places[-1] + 1)
                yield FetchSamples(position.began, places, indices, None, start, wanted, digest)
            start = resume_at = stop
