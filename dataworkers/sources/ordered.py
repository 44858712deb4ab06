"""Plans that follow an `Order`: those of indexed sources and `Chunks`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dataworkers.batching.buckets import Bucketing
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import Position, Ranges
from dataworkers.core.results import Coverage, Dropped, Failure, Fetched, Hints, Job, Planned, Ready
from dataworkers.core.scope import Scope, Stage
from dataworkers.options import Options
from dataworkers.sources.orders import Computed, Order
from dataworkers.work.chunks import FetchChunk
from dataworkers.work.samples import FetchBatch, FetchSamples

Span = tuple[int, int]


class OrderedPlan:
    """Hands out what one of the generators below yields."""

    def __init__(
        self, jobs: Iterator[Job], order: Order, position: Position, in_order: Callable[[int], int]
    ) -> None:
        """`in_order` turns a count of delivered places into a place before which none is needed."""
        self._jobs = jobs
        self._in_order = in_order
        self._order = order
        self._epoch = position.began
        self._unchecked: Position | None = position
        # A sampler is user code that may block or watch the training, so it is not read ahead.
        self.cheap = isinstance(order, Computed)
        self._per_read = 64 if self.cheap else 1

    def read(self, scope: Scope, hints: Hints) -> Planned:
        scope.begin(self._epoch, Stage.SAMPLER, (0,), ())
        jobs: list[Job] = []
        try:
            if self._unchecked is not None:
                self._order.resume(self._unchecked, self._in_order(self._unchecked.done.prefix))
                self._unchecked = None
            else:
                self._order.forget(self._in_order(hints.delivered))
            for job in itertools.islice(self._jobs, self._per_read):
                jobs.append(job)
        except Exception as error:
            return Planned([*jobs, Ready(Fetched([Failure.caught(error, scope.describe())]))], True)
        return Planned(jobs, len(jobs) < self._per_read)

    def close(self) -> None:
        """The order outlives the plan, and a sampler is closed when it is next opened."""


def _runs(done: Ranges, width: int, order: Order) -> Iterator[tuple[list[Span], int]]:
    """The undelivered places, `width` at a time, with their number: fewer only at the end."""
    run: list[Span] = []
    count = 0
    for start, gap_end in done.gaps():
        while start < gap_end:
            stop = start + width
            if not count and stop <= gap_end and order.reach(stop) == stop:  # nearly always
                yield [(start, stop)], width
                start = stop
                continue
            wanted = min(gap_end, stop - count)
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


def _needs_donors(options: Options) -> bool:
    return options.max_skips > 0 or (options.last == "pad" and options.world_size > 1)


def sliced_batches(options: Options, order: Order, position: Position) -> Iterator[Job]:
    """At each step, the ranks take consecutive slices of the order."""
    size = options.batch_size or 1
    width = size * options.world_size
    low = size * options.rank
    donors = order.first_indices() if _needs_donors(options) else None
    for run, count in _runs(position.done, width, order):
        own = run if width == size else _slice(run, low, low + size)
        places: Sequence[int]
        if len(own) == 1:
            start, stop = own[0]
            indices, places = order.take(start, stop), range(start, stop)
        else:
            indices = np.concatenate([np.zeros(0, np.int64), *(order.take(*span) for span in own)])
            places = [place for span in own for place in range(*span)] or [run[0][0] + low]
        if count < width and options.last == "drop":
            yield Ready(Fetched([Dropped(len(indices))]))
        elif own or options.last == "pad":
            slots = options.batch_size and (size if options.last == "pad" else len(indices))
            coverage = Coverage(run, [], order.digest(run[-1][1]))
            yield FetchBatch(position.began, indices, places, slots, donors, coverage)


def listed_batches(options: Options, order: Order, position: Position) -> Iterator[Job]:
    """The order holds whole batches, and at each step the ranks take one each."""
    donors = order.first_indices() if _needs_donors(options) else None
    for run, count in _runs(position.done, options.world_size, order):
        own = _slice(run, options.rank, options.rank + 1)
        number = own[0][0] if own else run[0][0]
        (model,) = order.take(number, number + 1)
        indices = model if own else model[:0]
        if count < options.world_size and options.last == "drop":
            yield Ready(Fetched([Dropped(len(indices))]))
        elif own or options.last == "pad":
            places = range(number << 32, (number << 32) + len(model))
            coverage = Coverage(run, [], order.digest(run[-1][1]))
            yield FetchBatch(position.began, indices, places, len(model), donors, coverage)


def bucket_batches(
    options: Options, bucketing: Bucketing, order: Order, position: Position
) -> Iterator[Job]:
    """The order holds the numbers of batches. Too few for the last step are split among ranks."""
    world, rank = options.world_size, options.rank
    samples = bucketing.arrange(make_key(Use.BUCKETS, options.seed, position.began))
    if bucketing.left_out and not rank:
        yield Ready(Fetched([Dropped(bucketing.left_out)]))
    for run, count in _runs(position.done, world, order):
        part, turn = divmod(rank, count)
        (number,) = order.take(*_slice(run, turn, turn + 1)[0])
        first, end = bucketing.cuts[number : number + 2].tolist()
        if count < world and options.last == "drop":
            yield Ready(Fetched([Dropped(0 if part else end - first)]))
            continue
        parts = len(range(turn, world, count))
        start, stop = (first + (end - first) * n // parts for n in (part, part + 1))
        slots = bucketing.slots(samples[first], stop - start)
        donors = samples[first : end + options.max_skips]
        if options.max_skips:
            donors = np.concatenate(
                [donors, samples[bucketing.left_out :][-options.max_skips - 1 :]]
            )
        places = range(start, stop) or [first]
        yield FetchBatch(position.began, samples[start:stop], places, slots, donors, Coverage(run))


def sample_blocks(
    options: Options, order: Order, position: Position, size: int, together: bool
) -> Iterator[Job]:
    """Every `world_size`-th sample, in blocks, for a grouper to make batches of.

    Blocks begin at multiples of `size`. If they are fetched `together`, a block that was partly
    delivered is asked for whole, so that `__getitems__` sees what it saw the first time.
    """
    world, rank = options.world_size, options.rank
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
            indices = order.take(first, places[-1] + 1)[::world].tolist()
            wanted = None
            if together:
                wanted = [start + row not in position.done for row in range(len(places))]
            if wanted is None or any(wanted):
                digest = order.digest(places[-1] + 1)
                yield FetchSamples(
                    position.began, start, places, indices, None, together, wanted, digest
                )
            start = resume_at = stop


def chunk_fetches(options: Options, order: Order, position: Position) -> Iterator[Job]:
    """Every `world_size`-th chunk."""
    rebatched = options.batch_size is not None
    for gap in position.done.gaps():
        for place in range(*gap):
            at = place * options.world_size + options.rank
            if order.reach(at + 1) <= at:
                return
            remainder = None
            if place in position.parts:
                rows, delivered = position.parts[place]
                remainder = (rows, list(delivered.gaps(rows)))
            index = int(order.take(at, at + 1)[0])
            yield FetchChunk(
                position.began,
                place,
                at,
                index,
                rebatched,
                not options.shuffle,
                remainder,
                position.chunks.get(place),
                position.loaded,
            )
