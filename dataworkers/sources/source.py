"""`Source`: all that a loader asks of its data. docs/architecture.md says how to add one."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import pads_by_itself
from dataworkers.core.functions import is_async
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import Pipeline, Reader
from dataworkers.core.results import Origin
from dataworkers.core.state_format import Json
from dataworkers.environment.machine import threads_beside_event_loop
from dataworkers.hazards.fingerprint import DatasetCheck
from dataworkers.options import Options
from dataworkers.sources.batchers import collator_for, name_of_batching
from dataworkers.sources.iteration import Stream
from dataworkers.sources.plan_reader import Turn
from dataworkers.splits.records import Deal
from dataworkers.work.collators import Collator
from dataworkers.work.user_code import UserCode

_DEFAULT_CALLS = 64


class AfterBreak(enum.Enum):
    """What the next loop gets, once an epoch has been left unfinished."""

    NEXT_EPOCH = enum.auto()  # from its start
    SAME_ITERATOR = enum.auto()  # the rest of the rows; after a failure there are none
    MORE_ROWS = enum.auto()  # whatever comes next, also after a failure


class ReadBy(enum.Enum):
    """The thread that runs `READ` tasks which call the user's stream or sampler."""

    NOBODY = enum.auto()
    FIRST_WORKER = enum.auto()  # whose slow tasks then keep the others short of work
    OWN_THREAD = enum.auto()
    CONSUMER = enum.auto()  # so that the user's code never runs beside their loop

    @classmethod
    def suiting(cls, options: Options) -> ReadBy:
        return cls.OWN_THREAD if options.tuned or options.workers > 1 else cls.FIRST_WORKER


class Source(abc.ABC):
    """One loader's view of its data. A subclass needs `kind` and `open`; the rest suits a stream.

    The loader calls it from one thread at a time, and never under the scheduler's lock.
    """

    kind: ClassVar[str]  # its name in saved states, so it must never change
    refetches = False  # whether work in flight may be dropped, as any item can be fetched again
    reopens = True  # whether `open` can go on from any position, if need be by a replay
    shares_steps = False  # whether ranks take slices of each step, and so can share one position
    after_break = AfterBreak.NEXT_EPOCH
    stream: Stream | None = None  # the user's stream or sampler
    read_by = ReadBy.NOBODY
    advice = ""  # for a user whose loader is slow
    is_elastic = False  # whether `load_progress` decides which ranks a state serves
    is_divisible = True  # whether `shard` applies
    is_endless = False  # whether an epoch has no last batch
    names: Sequence[str] = ()  # of the sources that it mixes

    def __init__(
        self, options: Options, data: Any = None, collator: Collator | None = None
    ) -> None:
        """Tasks find `data` as `code.source`. It is pickled for workers in other processes."""
        self.options = options  # replaced when the batch size or the worker count changes
        self.turn = Turn()  # for plans that read the same object of the user's in every epoch
        self.code = UserCode(
            name=options.name,
            source=data,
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

    @abc.abstractmethod
    def open(self, position: Position, limits: Limits) -> Pipeline:
        """What delivers the rest of the epoch. `position` moves on as batches are delivered."""

    @property
    def takes_back(self) -> bool:
        """Whether the work ahead can be dropped and done again, with no replay."""
        return self.refetches

    def reopen(self, position: Position, limits: Limits, old: Reader) -> Pipeline:
        """As `open`, for a source that `takes_back` what was handed out by the `old` reader."""
        return self.open(position, limits)

    @property
    def has_equal_steps(self) -> bool:
        """Whether all ranks make as many steps in an epoch, without asking each other."""
        options = self.options
        return self.is_endless or (
            self.shares_steps and (options.last != "keep" or options.spreads)
        )

    def dealer(self) -> Dealer | None:
        """What deals its data to splits, if the options call for that and it has none yet."""
        return None

    def origin_of(self, index: int) -> Origin:
        return Origin(None, None, index)

    # Async code

    def fetching_code(self) -> Sequence[Any]:
        """The user's datasets and functions that tasks call for items."""
        return [self.code.source]

    def calls_per_task(self) -> int:
        """The fewest that a task usually makes into that code."""
        return 1

    def fit_to_async_code(self) -> None:
        """If it has any, `workers` counts calls, and the engine needs enough tasks to make them."""
        options = self.options
        if is_async(options.collate) or is_async(options.transform):
            raise TypeError("collate and transform cannot be async; do the awaiting in map")
        if not any(map(is_async, [options.map, *self.fetching_code()])):
            return
        if not options.on_threads:
            raise ValueError(
                f"async code runs on an event loop in this process, not with backend="
                f"{options.backend!r}; leave that out"
            )
        is_stated = options.stated_workers not in (None, "auto")
        calls = options.calls or (options.workers if is_stated else _DEFAULT_CALLS)
        # Twice as many as it takes, so that some can wait for their slowest call or their thread.
        wanted = max(2 * -(-calls // self.calls_per_task()), threads_beside_event_loop())
        tasks = options.workers and min(calls, wanted)
        self.options = replace(options, workers=tasks, calls=max(calls, 1), tuned=False)
        if tasks and self.read_by is ReadBy.FIRST_WORKER:
            self.read_by = ReadBy.OWN_THREAD  # a read may block, and a worker shares its thread

    # Options

    def check(self, options: Options) -> None:
        """Refuse options that it cannot honour. It is also asked before a change of batch size."""
        is_settled = options.stated_last or options.spreads or self.is_endless
        if options.sharded and options.batch_size and not is_settled:
            raise ValueError(
                'with shard and batch_size, say what the short final batch becomes: last="pad" '
                '(every row; use info.mask), "drop", "keep" or "even". The first two give all '
                'ranks equal steps on an indexed source; on other sources, only "even" does'
            )
        if not self.is_elastic and (options.splits or (options.even and not self.shares_steps)):
            option = "splits" if options.splits else 'last="even"'
            raise ValueError(
                f"{option} needs data that can be dealt to the ranks and read again, such as "
                "dw.Shards or dw.Chunks with a count; leave it out"
            )
        self.check_order(options)
        _check_collate(options)
        if options.batch_size is None and not isinstance(options.batching, Pack):
            self._check_last(options)
        if options.mover and options.batch_size and isinstance(options.batch_axes, int):
            # Now, since the device itself would refuse only at the end of the epoch.
            last_rows = self.rows_in_last_step(options) if options.last == "keep" else 0
            keeps_rows = options.transform is None and options.collate is None
            axis = options.batch_axes if keeps_rows else None
            options.mover.check_rows(options.batch_size, last_rows, axis)
        if options.prefetch_next_epoch and self.after_break is not AfterBreak.NEXT_EPOCH:
            raise ValueError(
                "prefetch_next_epoch needs a source that can be read again from its start, which "
                "a Fetcher or a one-shot iterator cannot; leave it out"
            )

    def check_order(self, options: Options) -> None:
        """Refuse `sampler`, `Buckets` and lists of indices, unless it takes them."""
        orders = {"sampler": options.sampler, "batching": options.buckets or options.index_lists}
        for name, order in orders.items():
            if order is not None:
                raise ValueError(f"{name} gives indices, so it needs a source with __getitem__")

    def _check_last(self, options: Options) -> None:
        has_short_step = options.sharded and self.shares_steps  # one that not all ranks share
        has_short_step |= options.stated_last == "even"
        has_filler = options.last == "pad" and isinstance(options.batching, (Buckets, Lanes))
        if options.last != "keep" and not has_short_step and not has_filler:
            cause = "needs a batch_size" if options.batching is None else "is not for this batching"
            raise ValueError(f"last={options.last!r} {cause}, as no batch is short; leave it out")

    # Size

    def length(self) -> int | None:
        """Its items, if that is known. A state is refused if it was saved with another."""
        return None

    def steps(self, position: Position) -> int:
        """The batches of the whole of that epoch on this rank, or else `TypeError`."""
        raise TypeError("this loader has no len(): its rows are not known until they are read")

    def rows_in_last_step(self, options: Options) -> int | None:
        """Of all ranks together, if that step is short and they are known."""
        return None

    # States

    def take_first_fingerprint(self) -> None:
        """A stream's samples are checked as they are read, and it may reorder what it holds."""
        is_stream = self.stream is not None and self.stream.role == "source"
        dataset = None if is_stream or not self.is_divisible else self.options.dataset
        self.dataset_check = DatasetCheck(dataset, self.length())
        if self.stream is not None:
            self.stream.is_compared = self.options.world_size > 1

    def identity(self) -> dict[str, Json]:
        """What gives places their meaning. It is saved in a state, and compared on loading."""
        options = self.options
        return {
            "source": self.kind,
            "seed": options.seed,
            "shuffle": options.shuffle,
            "shuffle_buffer": options.shuffle_buffer,
            "sampler": options.sampler is not None,
            "batching": name_of_batching(options, self.code.collator, self.is_elastic),
        }

    def upgrade_identity(self, stored: Mapping[str, Json]) -> Mapping[str, Json]:
        """The first release stored the name of a user's subclass of `Lanes` or `Pack`."""
        sequences = self.options.sequences
        if sequences is not None and stored.get("batching") == repr(sequences):
            return {**stored, "batching": self.identity()["batching"]}
        return stored

    def save_progress(self, position: Position) -> dict[str, Json]:
        """The keys that a state needs for `position.progress`."""
        return {}

    def load_progress(self, state: Mapping[str, Any], position: Position) -> None:  # noqa: B027
        """Put those keys into `position`, or raise `StateError`."""

    def check_position(self, position: Position) -> None:  # noqa: B027
        """Raise `StateError` if it can already tell that a loaded position cannot be reached."""

    def used_up(self) -> str | None:
        """What the user calls an iterator that has been read from, and cannot be read again."""
        return self.stream.role if self.stream and self.stream.used_up else None

    def return_to(self, position: Position) -> None:  # noqa: B027
        """`steps` was asked about another epoch, but this is still the one under way."""

    def parallel_code(self) -> dict[str, Any]:
        """The user's objects that workers call, by name."""
        options, data = self.options, self.fetching_code()
        names = [f"source {name!r}" for name in self.names] or ["source"]
        return {
            **dict(zip(names, data, strict=True)),
            "map": options.map,
            "collate": options.collate,
            "transform": options.transform,
            "batching": options.pooled_buckets and options.pooled_buckets.lengths,
        }


MakeSource = Callable[[Options], Source]


class DealTerms(NamedTuple):
    """What one source's data is dealt by, in the epoch of `position`."""

    options: Options
    position: Position
    splits: int
    source: int  # its number in a `Mix`, and its name there
    name: str | None


class Dealer(abc.ABC):
    """One source's data, as splits see it. Members that `Source` has too mean the same."""

    data: Any  # which tasks find in `code.source.data`
    refetches = True
    after_break = AfterBreak.NEXT_EPOCH
    stream: Stream | None = None
    read_by = ReadBy.NOBODY
    advice = ""
    pins_workers = False  # whether a worker keeps what it reads open
    follows_sampler = False
    in_chunks = False

    @property
    def fetching_code(self) -> Any:
        return self.data

    def length(self) -> int | None:
        return None

    def identity(self) -> Json:
        return {"length": self.length()}

    @abc.abstractmethod
    def deal(self, terms: DealTerms) -> Deal: ...

    def check(self, options: Options) -> None:  # noqa: B027
        """Refuse options that it cannot honour."""

    def warning(self, options: Options, splits: int) -> str | None:
        """Of options that will do much less than they seem to."""
        return None


def _check_collate(options: Options) -> None:
    if options.collate is None:
        return
    if options.sequences:
        raise ValueError("Lanes and Pack join the samples themselves; use transform")
    if options.batch_axes != 0 and not pads_by_itself(options.collate):
        raise ValueError("your collate lays the batch out, so leave out batch_axes")
    if options.batch_size is None and options.batching is None:
        raise ValueError("collate needs batch_size or batching; for single items use map")


def steps_for(items: int, options: Options) -> int:
    """This rank's batches, if the ranks take that many items in slices of `batch_size`."""
    size = options.batch_size or 1
    steps, rest = divmod(items, size * options.world_size)
    if options.spreads:
        return steps + (rest > 0)
    least = {"keep": size * options.rank, "pad": 0, "drop": rest}[options.last]
    return steps + (rest > least)
