"""A loader's options, each checked by itself. Its source checks how they combine."""

from __future__ import annotations

import copy
import difflib
import itertools
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.axes import Axes
from dataworkers.batching.buckets import Buckets
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.batching.pad import Pad, pads_by_itself
from dataworkers.core.checks import check_callable, check_choice, check_flag, whole_number
from dataworkers.core.functions import yields
from dataworkers.core.libraries import is_kind_of
from dataworkers.device import Mover
from dataworkers.environment.launcher import job_size
from dataworkers.environment.machine import usable_cores
from dataworkers.environment.mesh import Shard, data_shard, shard_of_mesh

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

Last = Literal["keep", "drop", "pad", "even"]
Backend = Literal["thread", "process", "fork", "ray", "auto"]
Batching = Buckets | Lanes | Pack | Iterable[Iterable[int]]
WorkerContext = Callable[[int], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
MAX_WORKERS = 4096
MAX_SPLITS = 2**16
_WHOLE = Shard(0, 1)
_numbers = itertools.count()
_TORCH_NAMES = {
    "dataset": "pass it first, as the source",
    "num_workers": "use workers",
    "drop_last": 'use last="drop"',
    "collate_fn": "use collate",
    "batch_sampler": "use batching",
    "pin_memory": 'use device="cuda"',
    "pin_memory_device": "use device",
    "worker_init_fn": "use worker_context",
    "generator": "use seed",
    "prefetch_factor": "use buffer_batches",
    "persistent_workers": "leave it out",
    "in_order": "use ordered",
    "multiprocessing_context": 'use backend="fork" or "process"',
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options that `Loader` documents. A `stated_` field is as the user gave it, or None."""

    name: str
    dataset: Any = None  # the source, as it was given
    workers: int  # if it is `tuned`, only the count to begin with
    tuned: bool = False
    calls: int = 0  # of async code that may be in flight, if there is any
    stated_workers: int | Literal["auto"] | None = None
    batch_size: int | None = None
    batch_axes: Axes = 0
    stated_last: Last | None = None
    batching: Batching | None = None
    map: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    shuffle: bool = False
    shuffle_buffer: int = 0
    seed: int = 0
    sampler: Iterable[int] | None = None
    ordered: bool = True
    stated_shard: Shard | None = None
    spreads: bool = False  # whether the ranks share the rows of a short step, and so need no filler
    ends_together: bool = False  # whether all ranks end as soon as one has run out
    backend: Backend = "thread"  # never "auto", which becomes one of the others
    automatic: bool = False  # whether the loader chooses where user code runs
    has_seed: bool = True  # whether the user gave one
    process_context: BaseContext | None = None  # with "fork": starts the workers in place of one
    worker_context: WorkerContext | None = None
    buffer_batches: int | None = None
    buffer_bytes: int = 2**30
    timeout: float = math.inf
    max_skips: int = 0
    retries: int = 0
    splits: int | None = None
    prefetch_next_epoch: bool = False
    mover: Mover | None = None
    collates: bool = field(default=False, init=False)  # whether `collate` is the user's own code

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "collates", not (self.collate is None or pads_by_itself(self.collate))
        )
        check_flag("ordered", self.ordered)
        check_flag("prefetch_next_epoch", self.prefetch_next_epoch)
        for name, function, parameter in (
            ("map", self.map, "item"),
            ("collate", self.collate, "samples"),
            ("transform", self.transform, "batch"),
            ("worker_context", self.worker_context, "worker_id"),
        ):
            if function is not None:
                check_callable(name, function, parameter)
        for name, order, wanted in (
            ("sampler", self.sampler, "an iterable of indices"),
            ("batching", self.index_lists, "Buckets, Lanes, Pack or lists of indices"),
        ):
            if not isinstance(order, Iterable | None) or isinstance(order, str):
                raise TypeError(f"{name} must be {wanted}, or None, not {order!r}")
        if isinstance(self.collate, type) and issubclass(self.collate, Pad):
            raise TypeError("collate needs an instance of Pad: write collate=dw.Pad()")
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"name must be a string that is not empty, not {self.name!r}")
        if self.stated_last is not None:
            check_choice("last", self.stated_last, *get_args(Last))
        if self.splits is not None and not self.world_size <= self.splits <= MAX_SPLITS:
            raise ValueError(
                f"splits must be from the world size, {self.world_size}, to {MAX_SPLITS}, not "
                f"{self.splits}; each rank needs a split of its own"
            )
        if self.batching is not None and self.batch_size:
            raise ValueError("batching takes the place of batch_size; leave that out")

    def without_code(self) -> Options:
        """Return a copy without the user's objects, which a schedule must not keep alive."""
        plain = copy.copy(self)
        for name in ("dataset", "map", "collate", "transform", "sampler", "worker_context"):
            object.__setattr__(plain, name, None)
        if self.index_lists is not None:
            object.__setattr__(plain, "batching", ())
        return plain

    @property
    def shard(self) -> Shard:
        return self.stated_shard or _WHOLE

    @property
    def rank(self) -> int:
        return self.shard.rank

    @property
    def world_size(self) -> int:
        return self.shard.world_size

    @property
    def sharded(self) -> bool:
        """Whether it behaves as one of several ranks, as a single rank does if `last` is stated."""
        is_whole = self.world_size == 1 and self.batch_size and self.stated_last is None
        return self.stated_shard is not None and not is_whole

    @property
    def follows_program(self) -> bool:
        """Whether the program's seeding goes into the draws. Ranks that share a part need one."""
        may_be_shared = self.world_size > 1 or self.shard.members is not None
        return not self.has_seed and not (may_be_shared and self.world_size < job_size())

    @property
    def last(self) -> Literal["keep", "drop", "pad"]:
        """What becomes of a short batch."""
        if self.stated_last is None:
            return "pad" if isinstance(self.batching, (Buckets, Lanes, Pack)) else "keep"
        return "pad" if self.stated_last == "even" else self.stated_last

    @property
    def even(self) -> bool:
        """Whether a rank that has run out goes on with filler."""
        return self.stated_last == "even" and self.world_size > 1

    @property
    def expands(self) -> bool:
        """Whether `map` yields any number of samples for one."""
        return yields(self.map)

    @property
    def axis_of_rows(self) -> int | None:
        """The batch axis of every field, if that is known."""
        keeps_rows = self.transform is None and self.collate is None
        return self.batch_axes if keeps_rows and isinstance(self.batch_axes, int) else None

    @property
    def on_threads(self) -> bool:
        return self.backend == "thread"

    @property
    def shown_workers(self) -> int:
        """What `workers` means to the user."""
        return self.workers and (self.calls or self.workers)

    # At most one of these four is the `batching`.

    @property
    def buckets(self) -> Buckets | None:
        batching = self.batching
        return batching if isinstance(batching, Buckets) and not batching.pool else None

    @property
    def pooled_buckets(self) -> Buckets | None:
        batching = self.batching
        return batching if isinstance(batching, Buckets) and batching.pool else None

    @property
    def sequences(self) -> Lanes | Pack | None:
        return self.batching if isinstance(self.batching, (Lanes, Pack)) else None

    @property
    def index_lists(self) -> Iterable[Iterable[int]] | None:
        return None if isinstance(self.batching, (Buckets, Lanes, Pack)) else self.batching

    @property
    def block_size(self) -> int:
        """How many samples are fetched together, and take the room of one batch."""
        return self.sequences.rows if self.sequences else self.batch_size or 1


def new_name() -> str:
    return f"loader-{next(_numbers)}"


def refuse_keywords(unknown: Iterable[str], known: list[str]) -> None:
    for name in unknown:
        if name in _TORCH_NAMES:
            raise TypeError(
                f"{name} is an argument of torch's DataLoader; here, {_TORCH_NAMES[name]}. "
                "dataworkers.torch.data.DataLoader takes torch's arguments"
            )
        close = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(known)}"
        raise TypeError(f"Loader has no option {name}; {hint}")


def parse_count(name: str, count: int | None, least: int = 1) -> int | None:
    return None if count is None else whole_number(name, count, least, ", or None")


def parse_axes(axes: object) -> Axes:
    if hasattr(axes, "__index__") and not isinstance(axes, bool):
        return int(axes)
    if isinstance(axes, (tuple, list)) and axes:
        return tuple(map(parse_axes, axes))
    inside = nest.members(axes)
    if inside is not None and inside[0]:
        return {key: parse_axes(inner) for key, inner in zip(*inside, strict=True)}
    raise TypeError(f"batch_axes must be an int, or one per field such as (1, 1, 0), not {axes!r}")


def parse_workers(workers: object, backend: Backend) -> tuple[int, bool]:
    """Return the number of workers, and whether it is tuned as the loader runs."""
    check_choice("backend", backend, *get_args(Backend))
    if workers is None or (isinstance(workers, str) and workers == "auto"):
        tuned = backend in ("thread", "auto")
        return min(usable_cores(), 8) if tuned else usable_cores(), tuned
    count = whole_number("workers", workers, 0, ', or "auto"')
    if count > MAX_WORKERS:
        raise ValueError(f"workers must be at most {MAX_WORKERS}, not {count}")
    return count, False


def parse_shuffle_buffer(shuffle: object) -> int:
    """Return the size of the shuffle buffer, or 0 for True and False."""
    if isinstance(shuffle, (bool, np.bool_)):
        return 0
    return whole_number("shuffle", shuffle, 1, " (the rows of a window), or True or False")


def parse_shard(shard: object) -> Shard | None:
    if shard is None or isinstance(shard, Shard):
        return shard
    if isinstance(shard, str) and shard == "auto":
        return data_shard()
    if is_kind_of(type(shard), "torch.distributed.device_mesh", "DeviceMesh"):
        return shard_of_mesh(shard)
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise TypeError(
            f'shard must be (rank, world_size), "auto", a DeviceMesh or None, not {shard!r}'
        )
    rank = whole_number("shard's rank", shard[0], 0)
    world_size = whole_number("shard's world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(f"shard's rank must be below its world_size, not {rank} of {world_size}")
    return Shard(rank, world_size)
