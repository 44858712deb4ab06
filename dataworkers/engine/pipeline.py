"""Puts together the plan, grouper and window that a loader's options call for."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataworkers.batching.fixed import ChunkRebatcher, Finish, Mixer, Rebatcher
from dataworkers.batching.lanes import LaneCutter, Lanes
from dataworkers.batching.pack import Pack, Packer
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import ENDLESS, Position
from dataworkers.core.results import Failure, Grouper, Job
from dataworkers.engine.buffer import Rules, Window
from dataworkers.engine.lines import ArrivalLine, Line, ProbingLine
from dataworkers.engine.supply import Bounds, FetcherSupply, GatherSupply, Pace, PlanSupply, Turn
from dataworkers.environment.settings import Isolation
from dataworkers.options import Options
from dataworkers.sources import ordered
from dataworkers.sources.iteration import Stream
from dataworkers.sources.kinds import Chunks, Fetcher, Indexed
from dataworkers.sources.orders import Computed, Order, Recorded, RecordedLists
from dataworkers.sources.stream_plan import StreamPlan
from dataworkers.work.chunks import CallFetcher, FinishChunks
from dataworkers.work.samples import FinishSamples
from dataworkers.work.user_code import Recipe

_MOST_DONORS = 1024
_QUICK_BATCH, _DEEP_BATCHES, _DEEP_BYTES = 0.001, 64, 2**24


@dataclass(slots=True, eq=False)
class Pass:
    """One run through an epoch. Workers never refer to it."""

    position: Position
    window: Window | None = None
    order: Order | None = None  # outlives the window if it records a sampler
    first_layout: list[Any] = field(default_factory=list)  # see ChunkRebatcher
    claimed: bool = False  # by a loop, so that the next loop moves on
    loop: weakref.ref[object] | None = None  # that loop, which is gone after a `break`
    ended: bool = False
    failure: Failure | None = None


def _first_needed(options: Options) -> Callable[[int], int]:
    """From how many places have been delivered, to the first place of the order that is needed.

    Samples that are fetched in blocks count a rank's own places, and a block is asked for whole.
    """
    if not options.weaves and not options.closes_gaps:
        return int
    size = int(options.batching.rows) if options.weaves else options.batch_size or 1
    world_size = options.world_size
    return lambda delivered: delivered // size * size * world_size


class Pipeline:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.recipe = Recipe(options)
        self.bounds = Bounds(0, options.buffer_bytes, 0)
        self._pace = Pace()
        self.make_room_for(options.workers)
        self.stream = options.source if isinstance(options.source, Stream) else None
        for role in ("sampler", "batching"):
            if isinstance(getattr(options, role), Iterable):
                self.stream = Stream(getattr(options, role), role)
        self._turn = Turn()
        if self.recipe.bucketing is not None:
            self.source_length()

    def make_room_for(self, workers: int, hungry: bool = False) -> None:
        """Set the bounds. Small, quick batches for a `hungry` consumer get a deeper buffer.

        Each time that the buffer fills or empties, threads are switched.
        """
        options, pace = self.options, self._pace
        batches = max(4 * workers, 8)
        rows = self._block_size
        if hungry and 0 < rows * pace.seconds_per_row < _QUICK_BATCH:
            fitting = int(_DEEP_BYTES / (rows * pace.bytes_per_row + 1))
            batches = max(batches, min(fitting, _DEEP_BATCHES))
        self.bounds.workers = max(workers, 1)
        self.bounds.batches = options.buffer_batches or batches

    @property
    def _bundles(self) -> bool:
        options = self.options
        plain = (
            options.transform is None and options.batch_axes == 0 and options.backend == "thread"
        )
        if not self.recipe.gathers or not plain or options.buffer_batches or self.stream:
            return False
        arrays = self.recipe.source.dataset
        # Views of one tensor share a version counter, which autograd checks.
        return all(isinstance(field, np.ndarray) for field in arrays._fields) and not any(
            arrays._traits
        )

    @property
    def _divisible(self) -> bool:
        """Whether workers may share a batch. Samples that user code consumes may not pickle."""
        options, source = self.options, self.options.source
        if options.backend != "thread" and (options.collate or options.transform):
            return False
        return isinstance(source, Indexed) and not source.getitems and not self.recipe.gathers

    @property
    def refetches(self) -> bool:
        """Whether a window can be dropped, and made again from its position."""
        return isinstance(self.options.source, (Indexed, Chunks))

    def code_on_threads(self) -> tuple[bool, dict[str, Any]]:
        """Whether user code runs on threads of this process, and that which runs on several."""
        options, source = self.options, self.options.source
        on_threads = options.backend == "thread"
        if not options.workers or not (on_threads or options.iterates):
            return False, {}
        if not on_threads or (options.workers == 1 and not options.tuned):
            return True, {}
        code = {name: getattr(options, name) for name in ("map", "collate", "transform")}
        if not isinstance(source, Stream):
            code = {"source": source.dataset if isinstance(source, Indexed) else source.fn, **code}
        return True, code

    def source_length(self) -> int | None:
        source = self.options.source
        if isinstance(source, Indexed):
            length = len(source.dataset)
            if self.recipe.bucketing is not None:
                self.recipe.bucketing.check_length(length)
            return length
        return source.count if isinstance(source, Chunks) else None

    def steps(self, run: Pass) -> int:
        """The batches of the whole of that epoch on this rank."""
        options = self.options
        length = self.source_length()
        if length is None or options.weaves or (options.chunked and options.batch_size):
            raise TypeError("this loader has no len(): its rows are not known until they are read")
        if options.closes_gaps or (options.chunked and options.max_skips):
            raise TypeError("this loader has no len(): with max_skips it depends on what fails")
        if self.recipe.bucketing is not None:
            steps, rest = divmod(len(self.recipe.bucketing.cuts) - 1, options.world_size)
            return steps + (rest > 0 and options.last != "drop")
        if self.stream is not None:
            length = self._stated_length(self.stream, run)
        size = options.batch_size or 1
        steps, rest = divmod(length, size * options.world_size)
        least = {"keep": size * options.rank, "pad": 0, "drop": rest}[options.last]
        return steps + (rest > least)

    @staticmethod
    def _stated_length(stream: Stream, run: Pass) -> int:
        """A sampler's length, which may depend on the epoch that it was last given."""
        if not isinstance(stream.origin, Sized):
            raise TypeError(f"this loader has no len(), as its {stream.role} has none")
        if isinstance(run.order, Recorded) and run.order.stated_length is not None:
            return run.order.stated_length
        if hasattr(stream.origin, "set_epoch"):
            stream.origin.set_epoch(run.position.began)
        return len(stream.origin)

    def check(self, run: Pass) -> None:
        """Compare a loaded position with a sampler now, if that runs no user code."""
        if self.stream and isinstance(self.stream.origin, (list, tuple, range, np.ndarray)):
            self._order(run.position).resume(
                run.position, _first_needed(self.options)(run.position.done.prefix)
            )

    def open(self, run: Pass) -> Window:
        """A window that delivers whatever `run` has not."""
        options, source = self.options, self.options.source
        if self.stream is not None:
            self.stream.used_up = self.stream.one_shot
        if isinstance(source, Fetcher):
            return self._fetcher_window(run)
        if isinstance(source, Stream):
            plan = StreamPlan(options, source, run.position.copy(), self.recipe.reuse)
            return self._sample_window(
                PlanSupply(plan, self._reading_turn(), self._pace), run.position
            )
        if run.position.length is None:
            run.position.length = self.source_length()
        start = run.position.copy()
        order = run.order or self._order(start)
        if self.stream is not None:
            run.order = order

        def supply(jobs: Iterator[Job]) -> PlanSupply:
            plan = ordered.OrderedPlan(jobs, order, start, _first_needed(options))
            if self._bundles:
                return GatherSupply(plan, self._reading_turn(), self._pace, self.bounds)
            return PlanSupply(plan, self._reading_turn(), self._pace, self._divisible)

        if isinstance(source, Chunks):
            return self._chunk_window(supply(ordered.chunk_fetches(options, order, start)), run)
        if options.weaves or (options.closes_gaps and not self.recipe.gathers):
            lone = options.batch_size is None and not options.weaves
            together = source.getitems is not None and not lone
            jobs = ordered.sample_blocks(options, order, start, self._block_size, together)
            return self._sample_window(supply(jobs), run.position)
        if self.recipe.bucketing is not None:
            jobs = ordered.bucket_batches(options, self.recipe.bucketing, order, start)
        elif options.batching is not None:
            jobs = ordered.listed_batches(options, order, start)
        else:
            jobs = ordered.sliced_batches(options, order, start)
        rules = Rules(options.ordered, options.max_skips)
        return Window(supply(jobs), self._line(), Grouper(), run.position, rules, self.bounds)

    def _line(self) -> Line:
        return Line() if self.options.ordered else ArrivalLine()

    @property
    def _block_size(self) -> int:
        """How many samples are fetched together, and take the room of one batch."""
        options = self.options
        return int(options.batching.rows) if options.weaves else options.batch_size or 1

    def _reading_turn(self) -> Turn:
        """An abandoned epoch may still be inside the user's object, which then has to wait."""
        return self._turn if self.stream and not self.stream.is_function else Turn()

    def _order(self, position: Position) -> Order:
        options = self.options
        length = ENDLESS if position.length is None else position.length
        if self.recipe.bucketing is not None:
            length = len(self.recipe.bucketing.cuts) - 1
        donors = min(options.max_skips * options.world_size + 1, _MOST_DONORS)
        if self.stream is not None:
            kind = Recorded if self.stream.role == "sampler" else RecordedLists
            return kind(self.stream, position.began, length, donors, Isolation(options.workers > 0))
        key = make_key(Use.ORDER, options.seed, position.began) if options.shuffle else None
        return Computed(length, key, donors)

    @property
    def _keeps_inputs(self) -> bool:
        """Whether undelivered batches can be cut again. User code may change rows in place."""
        options = self.options
        untouched = options.collate is None and options.transform is None
        return untouched and options.batch_size is not None and not self.refetches

    def _sample_window(self, supply: PlanSupply, position: Position) -> Window:
        options = self.options
        epoch, pad, lone = position.began, options.last == "pad", options.batch_size is None
        grouper: Grouper
        if isinstance(options.batching, Lanes):
            grouper = LaneCutter(options.batching, epoch, position.carry)
        elif isinstance(options.batching, Pack):
            grouper = Packer(options.batching, epoch, options.last)
        else:
            grouper = Rebatcher(
                self._block_size,
                options.last == "drop",
                lambda pieces, size: FinishSamples(epoch, pieces, None if lone else size, pad),
            )
        in_order = options.ordered or isinstance(grouper, LaneCutter)  # each continues the last
        rules = Rules(in_order, options.max_skips, self._block_size, 0, self._keeps_inputs)
        return Window(supply, self._line(), grouper, position, rules, self.bounds)

    def _chunk_window(self, supply: PlanSupply, run: Pass) -> Window:
        options, position = self.options, run.position
        epoch, pad = position.began, options.last == "pad"
        # A pool that was left half delivered can only be made again in order.
        in_order = options.ordered or position.carry is not None
        line = Line() if in_order else ArrivalLine() if options.shuffle else ProbingLine()
        grouper = self._chunk_grouper(
            lambda pieces, size: FinishChunks(epoch, pieces, size, pad, None), run, in_order
        )
        return Window(supply, line, grouper, position, self._chunk_rules(in_order), self.bounds)

    def _fetcher_window(self, run: Pass) -> Window:
        supply = FetcherSupply(self._calls(run.position), max(self.options.workers, 1))
        grouper = self._chunk_grouper(self._fetcher_finish(run.position), run, False)
        rules = self._chunk_rules(True)  # even if `ordered` is off, or a worker's rows would swap
        return Window(supply, ArrivalLine(), grouper, run.position, rules, self.bounds)

    def _calls(self, position: Position) -> Callable[[int], Job]:
        epoch, size = position.began, self.options.batch_size
        return lambda call: CallFetcher(epoch, call, size)

    def _fetcher_finish(self, position: Position) -> Finish:
        epoch, pad, steps = position.began, self.options.last == "pad", itertools.count()
        return lambda pieces, size: FinishChunks(epoch, pieces, size, pad, next(steps))

    def _chunk_grouper(self, finish: Finish, run: Pass, in_order: bool) -> Grouper:
        options, position = self.options, run.position
        if options.batch_size is None:
            return Grouper()
        cutting = (options.batch_size, options.last == "drop", finish, run.first_layout)
        if not options.shuffle_buffer:
            return ChunkRebatcher(*cutting)
        numbers = (options.seed, position.began, options.rank)

        def key(place: int, row: int) -> int:
            return make_key(Use.POOL, *numbers, place, row)

        return Mixer(*cutting, options.shuffle_buffer, key, position.carry or 0, in_order)

    def _chunk_rules(self, ordered_batches: bool) -> Rules:
        # A stated bound counts chunks. The default one lets small chunks fill several batches.
        chunk_room = ENDLESS if self.options.buffer_batches else 1
        return Rules(ordered_batches, self.options.max_skips, 1, chunk_room, self._keeps_inputs)

    def carry_over(self, window: Window, position: Position) -> None:
        """Let a Fetcher's window go on in another epoch."""
        assert isinstance(window.supply, FetcherSupply)
        window.go_on(position)
        window.supply.make_call = self._calls(position)
        if isinstance(window.grouper, Rebatcher):
            window.grouper.finish = self._fetcher_finish(position)

    def recut(self, window: Window, options: Options) -> None:
        """Change the batch size of a window whose rows cannot be fetched again."""
        size = options.batch_size
        if size is None or not window.rules.keeps_inputs:
            raise ValueError(
                "batch_size cannot change in the middle of this epoch: the rows of a Fetcher or "
                "stream cannot be fetched again, and batches that went through collate or "
                "transform, or batch_size=None, cannot be cut again; assign it between epochs, or "
                "after set_epoch"
            )
        self.options = options
        grouper: Any = window.grouper
        grouper.put_back([piece for job in window.recall() for piece in job.pieces])
        grouper.size = size
        if isinstance(window.supply, FetcherSupply):
            window.supply.make_call = self._calls(window.position)
        else:
            assert isinstance(window.supply.plan, StreamPlan)
            window.rules.unit = size
            window.supply.plan.align(window.position.done.prefix, size)
