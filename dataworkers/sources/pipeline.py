"""`Pipeline`: one loader's source and options, as the engine sees them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dataworkers.batching.buckets import BucketCollator, Bucketing, Buckets
from dataworkers.batching.collators import Collator, StackingCollator, UserCollator
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.measured import MeasuringCollator
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import PaddingCollator, pads_by_itself
from dataworkers.core.functions import is_async
from dataworkers.core.results import Failure, Origin
from dataworkers.core.state_format import Json
from dataworkers.environment.machine import threads_beside_event_loop
from dataworkers.hazards.fingerprint import DatasetCheck
from dataworkers.hazards.ranks import check_same_on_every_rank
from dataworkers.options import Options
from dataworkers.streams.stream import Stream
from dataworkers.work.batches import Schedule
from dataworkers.work.user_code import UserCode

_DEFAULT_CALLS = 64
_SMALL_BATCH = 8  # rows, assumed where a batching decides on them


@dataclass(eq=False)
class Pipeline:
    """One loader's code, schedule and options.

    Each kind of source makes its own, in its method `__dataworkers_source__(options)`.
    """

    options: Options  # It is replaced when the batch size or the worker count changes.
    code: UserCode
    schedule: Schedule
    length: Callable[[], int | None] = lambda: None  # A state must agree in it.
    fetching: Sequence[Any] = ()  # the user's datasets and functions, if `code.source` wraps them
    names: Sequence[str] = ()  # of the sources that it mixes
    advice: str = ""  # for a user whose loader is slow
    shares_steps: bool = False  # whether ranks take slices of each step, and share one position
    is_endless: bool = False  # whether an epoch has no last batch
    origin_of: Callable[[int], Origin] = lambda index: Origin(None, None, index)
    check_more: Callable[[Options], None] = lambda options: None
    # For rows that outlive a failure: it drops that one, and says whether it was the source's.
    drop_failure: Callable[[Failure], bool] | None = None
    # Whether an entry of a state's `data` is an earlier release's name for that source.
    is_named_by: Callable[[int, Json], bool] = lambda number, saved: False
    is_read_by_consumer: bool = field(default=False, init=False)  # its stream or sampler

    def __post_init__(self) -> None:
        self.fetching = self.fetching or self.code.source
        self._fit_to_async_code()

    @property
    def stream(self) -> Stream | None:
        """The user's stream or sampler."""
        return self.code.stream

    @property
    def refetches(self) -> bool:
        """Whether its items come from workers alone, who can fetch any of them again."""
        return not self.code.keeps_rows

    @property
    def goes_on_after_break(self) -> bool:
        """Whether its rows cannot be had again, so that the next loop gets the rest of them."""
        return self.code.stateful or (self.stream is not None and self.stream.one_shot)

    @property
    def has_equal_steps(self) -> bool:
        """Whether all ranks make as many steps in an epoch, without asking each other."""
        options = self.options
        is_equal = self.shares_steps and (options.last != "keep" or options.spreads)
        return self.is_endless or is_equal

    @property
    def short_series(self) -> int:
        """The series in its sources that are too short for a window."""
        ours = [own for own in self.fetching if hasattr(type(own), "__dataworkers_short_series__")]
        return sum(own.__dataworkers_short_series__ for own in ours)

    @property
    def used_up(self) -> str | None:
        """What the user calls an iterator that has been read from, and cannot be read again."""
        return self.stream.role if self.stream and self.stream.used_up else None

    def _fit_to_async_code(self) -> None:
        """With async code, make `workers` count calls, and allow enough tasks to make them."""
        options = self.options
        if is_async(options.collate) or is_async(options.transform):
            raise TypeError("collate and transform cannot be async; do the awaiting in map")
        if not any(map(is_async, [options.map, *self.fetching])):
            return
        if not options.on_threads:
            raise ValueError(
                f"async code runs on an event loop in this process, not with backend="
                f"{options.backend!r}; leave that out"
            )
        is_stated = options.stated_workers not in (None, "auto")
        calls = options.calls or (options.workers if is_stated else _DEFAULT_CALLS)
        each = options.block_size if options.batching is None else _SMALL_BATCH
        # The queue gives out a spare task for each, which covers the wait for a slow call.
        wanted = -(-calls // each) if self.shares_steps and not options.max_skips else calls
        tasks = options.workers and min(calls, max(wanted, threads_beside_event_loop()))
        self.options = replace(options, workers=tasks, calls=max(calls, 1), tuned=False)

    def check(self, options: Options) -> None:
        """Refuse options that it cannot honour. It is also asked before a change of batch size."""
        self.check_more(options)
        is_settled = options.stated_last or options.spreads or self.is_endless
        if options.sharded and options.batch_size and not is_settled:
            raise ValueError(
                'with shard and batch_size, say what the short final batch becomes: last="pad" '
                '(every row; use info.mask), "drop", "keep" or "even". The first two give all '
                'ranks equal steps on an indexed source; on other sources, only "even" does'
            )
        self.schedule.check(options)
        if (stream := self.stream) is not None and options.world_size > 1:
            check_same_on_every_rank(stream.origin, stream.role)
        _check_collate(options)
        if options.batch_size is None and not isinstance(options.batching, Pack):
            self._check_last(options)
        if options.prefetch_next_epoch and self.goes_on_after_break:
            raise ValueError(
                "prefetch_next_epoch needs a source that can be read again from its start, which "
                "a Fetcher or a one-shot iterator cannot; leave it out"
            )

    def _check_last(self, options: Options) -> None:
        has_short_step = options.sharded and self.shares_steps  # one that not all ranks share
        has_short_step |= options.stated_last == "even"
        has_filler = options.last == "pad" and isinstance(options.batching, (Buckets, Lanes))
        if options.last != "keep" and not has_short_step and not has_filler:
            cause = "needs a batch_size" if options.batching is None else "is not for this batching"
            raise ValueError(f"last={options.last!r} {cause}, as no batch is short; leave it out")

    def take_first_fingerprint(self) -> None:
        """Set up the checks that notice a change in the data.

        A stream gets no fingerprint, as it may reorder what it holds. Its samples are checked as
        they are read.
        """
        self.dataset_check = DatasetCheck(
            self.options.dataset if self.refetches else None, self.length()
        )
        if self.stream is not None:
            self.stream.is_compared = self.options.world_size > 1

    def identity(self) -> dict[str, Json]:
        """What gives a position its meaning. It is saved in a state, and compared on loading."""
        options = self.options
        return {
            **self.schedule.identity(options),
            "seed": options.seed,
            "shuffle": options.shuffle,
            "shuffle_buffer": options.shuffle_buffer,
            "sampler": options.sampler is not None,
            "batching": _name_of_batching(options, self.code.collator),
        }

    def parallel_code(self) -> dict[str, Any]:
        """The user's objects that workers call, by name."""
        options = self.options
        names = [f"source {name!r}" for name in self.names] or ["source"]
        return {
            **dict(zip(names, self.fetching, strict=True)),
            "map": options.map,
            "collate": options.collate,
            "transform": options.transform,
            "batching": options.pooled_buckets and options.pooled_buckets.lengths,
        }


MakePipeline = Callable[[Options], Pipeline]


def code_for(
    options: Options, sources: Sequence[Any], collator: Collator | None = None
) -> tuple[UserCode, UserCode]:
    """Bundle the user's objects, and return the bundle with a weak proxy of it for a schedule.

    `sources` are what tasks will find in its `source`.
    """
    code = UserCode(
        name=options.name,
        source=sources,
        map=options.map,
        collate=options.collate,
        transform=options.transform,
        worker_context=options.worker_context,
        collator=collator or collator_for(options),
        max_skips=options.max_skips,
        retries=options.retries,
        guarded=options.automatic,
        mover=options.mover,
    )
    return code, weakref.proxy(code)


def collator_for(options: Options) -> Collator:
    axes = options.batch_axes
    if options.buckets is not None:
        return Bucketing(options.buckets, options.collate, options.shuffle, axes)
    if options.pooled_buckets is not None:
        return BucketCollator(options.pooled_buckets, options.collate, axes)
    if options.sequences is not None:
        return MeasuringCollator(axes, options.sequences)
    if pads_by_itself(options.collate):
        return PaddingCollator(options.collate, axes)
    return StackingCollator(axes) if options.collate is None else UserCollator(options.collate)


def _name_of_batching(options: Options, collator: Collator) -> str | None:
    """Name the batching for a state, alike for a user's subclass and for any number of rows."""
    if isinstance(collator, BucketCollator):
        return collator.identity
    if isinstance(batching := options.batching, (Lanes, Pack)):
        named = f", fields={batching.fields}" if batching.fields else ""
        if isinstance(batching, Lanes):
            return f"Lanes(steps={batching.steps}{named})"
        named += ", concat=True" * batching.concat
        return f"Pack(length={batching.length}, too_long={batching.too_long!r}{named})"
    return None if batching is None else "lists"


def _check_collate(options: Options) -> None:
    if options.collate is None:
        return
    if options.sequences:
        raise ValueError("Lanes and Pack join the samples themselves; use transform")
    if options.batch_axes != 0 and not pads_by_itself(options.collate):
        raise ValueError("your collate lays the batch out, so leave out batch_axes")
    if options.batch_size is None and options.batching is None:
        raise ValueError("collate needs batch_size or batching; for single items use map")
