"""`init_data_input_workers`: a named pool of fetcher threads that feeds one net or several."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dataworkers.coordination.coordinator import (
    Coordinator,
    Member,
    global_coordinator,
    member_named,
    net_of,
)
from dataworkers.coordination.reporter import Reporter, Totals, checked_loggers
from dataworkers.core.checks import check_callable, check_flag, seconds, whole_number
from dataworkers.errors import BatchError
from dataworkers.loader import Loader, controller_of
from dataworkers.nets import names as naming
from dataworkers.nets.net import Net
from dataworkers.options import MAX_WORKERS
from dataworkers.sources.fetcher import Fetcher

InitFun = Callable[[Any, Any], object]


class WorkerIds:
    """A process-wide sequence of worker ids."""

    def __init__(self) -> None:
        self.next = 0

    def take(self, count: int) -> range:
        """Hand out the next `count` ids. The caller must hold its coordinator's lock."""
        self.next += count
        return range(self.next - count, self.next)


worker_ids = WorkerIds()


@dataclass(frozen=True)
class Fields:
    """What the nets of one pool must agree on."""

    names: tuple[str, ...]
    batch_columns: tuple[int, ...]
    dont_rebatch: bool


@dataclass(eq=False)
class Feed:
    """One call of `init_data_input_workers`: its function, and the queue that its nets read."""

    pool: DataInput
    namescope: str
    fetch_fun: Callable[[int, int], Any]
    batch_size: int
    timeout: float

    @property
    def name(self) -> str:
        return self.pool.name

    def get(self) -> Any:
        return self.pool.get(self)


class DataInput(Member):
    """A pool of fetcher threads. `init_fun` gets it as its `data_coordinator`."""

    loader: Loader

    def __init__(self, name: str, fields: Fields, batch_size: int, buffered: int) -> None:
        loader = Loader(
            Fetcher(self._fetch),
            None if fields.dont_rebatch else batch_size,
            batch_axes=dict(zip(fields.names, fields.batch_columns, strict=True)),
            backend="thread",
            buffer_batches=buffered,
            name=name,
        )
        super().__init__(name, loader)
        self.fields = fields
        self.reporter = Reporter(name, self._totals)
        self._feeds: list[Feed] = []
        # For each of the loader's workers, the id that `fetch_fun` sees, and whose function it is.
        self._workers: list[tuple[int, Feed]] = []
        self._initialisers: list[InitFun] = []
        self._initialised = 0
        self._started = self._halted = False
        self._starting = threading.RLock()
        self._resizing = threading.Lock()

    def attach(self, feed: Feed, ids: range, init_fun: InitFun | None) -> None:
        self._feeds.append(feed)
        if init_fun is not None and init_fun not in self._initialisers:
            self._initialisers.append(init_fun)
        self._workers += [(number, feed) for number in ids]

    def get_worker_ids(self) -> list[int]:
        return [number for number, _ in self._workers]

    def _fetch(self, worker: int, _: int | None) -> dict[str, Any] | None:
        worker_id, feed = self._workers[worker]
        arrays = feed.fetch_fun(worker_id, feed.batch_size)
        if arrays is None:
            return None
        names = self.fields.names
        if not isinstance(arrays, (list, tuple)):
            found = f"one {type(arrays).__name__}"
        elif len(arrays) != len(names):
            found = f"{len(arrays)} fields"
        else:
            return dict(zip(names, arrays, strict=True))
        raise BatchError(
            f"fetch_fun returned {found} on worker {worker_id}, but there are {len(names)} names, "
            f"{list(names)}; return a list with one array for each"
        )

    def prepare(self) -> None:
        with self._starting:
            for init_fun in self._initialisers[self._initialised :]:
                init_fun(self, global_coordinator)
                self._initialised += 1

    def start(self) -> None:
        with self._starting:
            if self._halted:
                return
            workers = len(self._workers)
            self.prepare()
            if workers != controller_of(self.loader).options.workers:
                controller_of(self.loader).set_workers(workers)
            self.reporter.start()
            self.loader.start()
            self._started = True
            if self._halted:  # Another thread stopped it while it was starting.
                self.halt()

    def halt(self) -> None:
        self._halted = True
        super().halt()
        self.reporter.halt()

    def wait(self, deadline: float) -> bool:
        return super().wait(deadline) & self.reporter.wait(deadline)

    def get(self, feed: Feed) -> Any:
        """Take one batch of the size that `feed` wants, and start the pool if need be."""
        if not self._started:
            self.start()
        size = feed.batch_size
        agreed = self.loader.batch_size == size and all(f.batch_size == size for f in self._feeds)
        if agreed or self.fields.dont_rebatch:
            return self.loader.get(feed.timeout)
        with self._resizing:
            self.loader.batch_size = size
            return self.loader.get(feed.timeout)

    def redirect(self, namescope: str | None, net: Net, batch_size: int) -> None:
        batch_size = whole_number("batch_size", batch_size, 1)
        feeds = [feed for feed in self._feeds if feed.namescope == naming.as_prefix(namescope)]
        if not feeds:
            raise KeyError(
                f"source {self.name!r} was not registered in the name scope {namescope!r}, but in "
                f"{[feed.namescope for feed in self._feeds]}"
            )
        for feed in feeds:
            feed.batch_size = batch_size
        with naming.name_scope(feeds[0].namescope, reset=True):
            net.dequeue(feeds[0], self.fields.names)

    def _totals(self) -> Totals:
        stats = self.loader.stats()
        return Totals(
            stats.fetched_rows, stats.fetch_seconds, stats.assembly_seconds, stats.buffered_batches
        )


def init_data_input_workers(
    net: Any,
    input_blob_names: Sequence[str],
    fetch_fun: Callable[[int, int], Any],
    batch_size: int,
    num_worker_threads: int = 2,
    input_source_name: str = "train",
    max_buffered_batches: int = 800,
    init_fun: InitFun | None = None,
    external_loggers: Iterable[Any] | None = None,
    dont_rebatch: bool = False,
    batch_columns: Sequence[int] | None = None,
    timeout: float | None = 600,
) -> Coordinator:
    """Feed `net` from fetcher threads, and return the global coordinator, which starts them.

    `fetch_fun(worker_id, batch_size)` returns a list with one array for each name, of any number
    of rows. These are cut and joined to `batch_size` rows, field `i` along `batch_columns[i]`,
    unless `dont_rebatch` is set. Nets that give the same `input_source_name` share one pool, and
    each row goes to exactly one of them. docs/reference/caffe2.md describes every argument.
    """
    net = net_of(net)
    fields = _checked_fields(input_blob_names, batch_columns, dont_rebatch)
    check_callable("fetch_fun", fetch_fun, "worker_id", "batch_size")
    if init_fun is not None:
        check_callable("init_fun", init_fun, "data_coordinator", "global_coordinator")
    batch_size = whole_number("batch_size", batch_size, 1)
    threads = checked_threads(num_worker_threads)
    buffered = whole_number("max_buffered_batches", max_buffered_batches, 1)
    patience = seconds("timeout", timeout, zero=False)
    loggers = checked_loggers(external_loggers)
    if not isinstance(input_source_name, str) or not input_source_name:
        raise TypeError(f"input_source_name must be a name, not {input_source_name!r}")

    make = functools.partial(DataInput, input_source_name, fields, batch_size, buffered)
    with member_named(global_coordinator, input_source_name, make) as pool:
        if not isinstance(pool, DataInput) or pool.fields != fields:
            has = pool.fields if isinstance(pool, DataInput) else "a Loader of its own"
            raise ValueError(
                f"source {input_source_name!r} has {has}, so it cannot also give {fields}; use "
                "another input_source_name, or stop that source first"
            )
        feed = Feed(pool, naming.current_prefix(), fetch_fun, batch_size, patience)
        pool.attach(feed, worker_ids.take(threads), init_fun)
        pool.reporter.add(loggers)
    net.dequeue(feed, fields.names)
    return global_coordinator


def checked_threads(count: Any) -> int:
    threads = whole_number("num_worker_threads", count, 1)
    if threads > MAX_WORKERS:
        raise ValueError(f"num_worker_threads must be at most {MAX_WORKERS}, not {threads}")
    return threads


def _checked_fields(given_names: Any, batch_columns: Any, dont_rebatch: Any) -> Fields:
    names = naming.checked_names("input_blob_names", given_names)
    if not names:
        raise ValueError("input_blob_names must hold at least one name")
    check_flag("dont_rebatch", dont_rebatch)
    columns = [0] * len(names) if batch_columns is None else batch_columns
    wanted = f"batch_columns must hold one axis for each of {list(names)}, not {batch_columns!r}"
    if not isinstance(columns, Iterable) or not all(hasattr(axis, "__index__") for axis in columns):
        raise TypeError(wanted)
    axes = tuple(map(int, columns))
    if len(axes) != len(names):
        raise ValueError(wanted)
    return Fields(names, axes, bool(dont_rebatch))
