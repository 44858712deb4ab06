"""`Loader`, the public handle."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, Self, TypeVar, overload

from dataworkers.core.checks import check_flag, seconds, uint64, whole_number
from dataworkers.core.results import Batch
from dataworkers.device import mover_for
from dataworkers.engine import lifetime
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.engine.loops import EpochLoop, StepLoop
from dataworkers.engine.peeking import peek
from dataworkers.engine.ranks import consumer_for
from dataworkers.engine.state import splits_of_mix
from dataworkers.environment.mesh import Shard
from dataworkers.errors import EndOfData
from dataworkers.hazards.agreement import new_loader_key
from dataworkers.hazards.ranks import check_shard_is_stated
from dataworkers.info import Info as Info
from dataworkers.info import info_of
from dataworkers.options import (
    Backend,
    Batching,
    Last,
    Options,
    WorkerContext,
    new_name,
    parse_axes,
    parse_count,
    parse_shard,
    parse_shuffle_buffer,
    parse_workers,
    refuse_keywords,
)
from dataworkers.sources.recognise import recognise
from dataworkers.stats import Stats

if TYPE_CHECKING:  # A default needs Python 3.13, but every checker has this module.
    import typing_extensions
    from torch.distributed.device_mesh import DeviceMesh

    B = typing_extensions.TypeVar("B", covariant=True, default=Any)
else:
    B = TypeVar("B", covariant=True)


class Loader(Generic[B]):
    """Batches from `source`, made ahead of the consumer by workers.

    Every row is delivered exactly once in an epoch. With `ordered=True`, the batches are the same
    for any number of workers, except from a `Fetcher`. A delivered batch belongs to the consumer.
    An exception in user code is raised to the consumer, and again on every later read of that
    epoch. Dropping the loader ends its workers. `Loader[B]` tells a type checker what a batch is.

    Args:
        source: `Arrays`, `Shards`, `Mix`, `Chunks`, `Fetcher`, an array, an object with `__len__`
            and `__getitem__`, an iterable or a generator function.
        batch_size: Rows in a batch. None passes items through as they come.
        batch_axes: The batch axis: an int, or one for each field.
        last: The short final batch: "keep" (the default), "drop" or "pad". It must be stated
            with `shard` and `batch_size`. "even" pads, and gives filler until all ranks have ended.
        batching: `Buckets`, `Lanes`, `Pack` or lists of indices, in place of `batch_size`.
        map: Runs on each item of the source. A generator function may yield any number of samples.
        collate: Turns a list of samples into a batch; see `Pad`.
        transform: Runs on each batch.
        shuffle: True for a new order each epoch, or how many rows a rank shuffles at a time.
        seed: Keys the shuffle and all random draws. None keys them as 0 does, and lets other
            generators than `rng()` follow the program's own seeding too.
        sampler: An iterable of indices, in place of `shuffle`.
        ordered: False delivers what is ready first.
        shard: `(rank, world_size)`, a `DeviceMesh` of one dimension, or "auto" for the job's
            data-parallel rank. A job of several ranks must state it, unless a trainer divides.
        splits: How many parts rows of unknown number are dealt into, and so the most ranks that a
            saved run can go on with.
        workers: A count, or "auto" to tune it as the loader runs (the default, but 2 for a
            `Fetcher`). 0 runs in the caller. With `async def` code, it is the calls in flight.
        backend: Where user code runs. "auto" uses processes, and the loop's own thread for code
            that would be wrong there. "thread", "process", "fork" and "ray" are taken on trust.
        worker_context: Gives a context manager that each worker enters; see `context()`.
        buffer_batches: The most batches (or chunks) fetched and not delivered.
        buffer_bytes: The most bytes fetched and not delivered.
        timeout: The longest wait for one batch, in seconds. None sets no limit.
        max_skips: How many failed items an epoch may step over.
        retries: How often a fetch, `read` or `map` is tried again after an error that may pass.
        prefetch_next_epoch: Start on the next epoch before this one has been delivered.
        device: A torch device or its name, or a JAX device or sharding, to deliver on.
        name: For errors, threads, logs and the coordinator.
    """

    _stated_shard: Shard | Literal["auto"] | None = None  # the user's, whatever a trainer has set

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        batch_axes: Any = 0,
        last: Last | None = None,
        batching: Batching | None = None,
        map: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        shuffle: bool | int = False,
        seed: int | None = None,
        sampler: Iterable[int] | None = None,
        ordered: bool = True,
        shard: tuple[int, int] | Literal["auto"] | DeviceMesh | None = None,
        splits: int | None = None,
        workers: int | Literal["auto"] | None = None,
        backend: Backend = "auto",
        worker_context: WorkerContext | None = None,
        buffer_batches: int | None = None,
        buffer_bytes: int = 2**30,
        timeout: float | None = 600.0,
        max_skips: int = 0,
        retries: int = 0,
        prefetch_next_epoch: bool = False,
        device: Any = None,
        name: str | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            refuse_keywords(unknown, list(inspect.signature(Loader).parameters)[1:-1])
        make_pipeline = recognise(source)
        count, tuned = parse_workers(workers, backend)
        part = parse_shard(shard)
        options = Options(
            name=new_name() if name is None else name,
            dataset=source,
            workers=count,
            tuned=tuned,
            stated_workers=workers,
            batch_size=parse_count("batch_size", batch_size),
            batch_axes=parse_axes(batch_axes),
            stated_last=last,
            batching=batching,
            map=map,
            collate=collate,
            transform=transform,
            shuffle_buffer=parse_shuffle_buffer(shuffle),
            shuffle=bool(shuffle),
            seed=0 if seed is None else uint64("seed", seed),
            has_seed=seed is not None,
            sampler=sampler,
            ordered=ordered,
            stated_shard=part,
            splits=parse_count("splits", splits),
            backend="thread" if backend == "auto" else backend,
            automatic=backend == "auto",
            worker_context=worker_context,
            buffer_batches=parse_count("buffer_batches", buffer_batches),
            buffer_bytes=whole_number("buffer_bytes", buffer_bytes, 1),
            timeout=seconds("timeout", timeout, zero=False),
            max_skips=whole_number("max_skips", max_skips, 0),
            retries=whole_number("retries", retries, 0),
            prefetch_next_epoch=prefetch_next_epoch,
            mover=mover_for(device, part.world_size if part else 1),
        )
        self._set_up(Controller(make_pipeline, options), options)
        self._follows_job = isinstance(shard, str)
        self._stated_shard = "auto" if self._follows_job else part

    def _set_up(self, controller: Controller, given: Options) -> None:
        self._consumer = consumer_for(controller, new_loader_key())
        self._controller, self._given = controller, given
        self._follows_job = False  # until its first use, as a mesh may be made after the loader
        self._loaded: dict[str, Any] | None = None  # until it is read from or moved
        self._is_shard_checked = False

    def __iter__(self) -> Iterator[B]:
        """One epoch. After a `break`, the next loop begins the next epoch.

        A `Fetcher` or a one-shot iterator just goes on. So does any source after a timeout, a
        stop or a Ctrl-C that interrupted the loop's wait.
        """
        if str(sys._getframe(1).f_globals.get("__name__")).endswith(".data_connector"):
            # Lightning has no hook that needs no line of the user's, but it tries `iter` first.
            importlib.import_module("dataworkers.torch.lightning").attach()
            return iter(())
        return EpochLoop(self._for_a_loop())

    def with_info(self) -> Iterator[tuple[B, Info]]:
        """One epoch, as `(batch, info)`."""
        return EpochLoop(self._for_a_loop(), self._describe)

    @overload
    def steps(self, n: int | None = None, *, info: Literal[False] = False) -> Iterator[B]: ...

    @overload
    def steps(self, n: int | None = None, *, info: Literal[True]) -> Iterator[tuple[B, Info]]: ...

    def steps(self, n: int | None = None, *, info: bool = False) -> Iterator[Any]:
        """The next `n` batches from where the loader stands, across epochs. None never ends.

        It never rewinds, skips or gives fewer, so ranks stay in step. With `info`, it gives
        `(batch, info)`.

        Raises:
            EndOfData: If a whole epoch has no batch.
        """
        check_flag("info", info)
        count = parse_count("n", n, 0)
        return StepLoop(self._for_a_loop(), count, self._describe if info else None)

    def peek(self, step: int | None = None) -> tuple[B, Info]:
        """`(batch, info)` of the next step, or of any `total_step`, leaving the loader as it is.

        An indexed source fetches only that batch, and other data is read up to it. A stream, a
        sampler or a `Fetcher` can show only the next step.
        """
        batch = peek(self._placed(), self._given, parse_count("step", step, 0))
        return batch.value, self._describe(batch)

    @property
    def _describe(self) -> Callable[[Batch], Info]:
        return partial(info_of, self._controller.pipeline.origin_of)

    def _for_a_loop(self) -> Consumer:
        controller = self._placed()
        if controller.options.stated_shard is None and not controller.pipeline.code.stateful:
            check_shard_is_stated(self.name)
        self._is_shard_checked, self._loaded = True, None
        return self._consumer

    def _placed(self) -> Controller:
        self._follow_job()
        self._follows_job = False
        return self._controller

    def _follow_job(self) -> None:
        if self._follows_job and (shard := parse_shard("auto")) != self._given.stated_shard:
            rebuild(self, stated_shard=shard)
            self._follows_job = True

    def get(self, timeout: float | None = None) -> B:
        """The next batch. Safe from several threads; starts the workers if they never ran.

        Raises:
            EndOfData: At an epoch's end, until a loop begins or `epoch` is assigned.
            Stopped: After `stop()`.
            FetchTimeout: After `timeout` seconds (by default the loader's). Nothing is lost.
        """
        return self._next_batch(timeout).value  # type: ignore[no-any-return]

    def __dataworkers_get_with_info__(self) -> tuple[B, Info]:
        """Return the next `(batch, info)`, for a net's queue op."""
        batch = self._next_batch(None)
        return batch.value, self._describe(batch)

    def _next_batch(self, timeout: float | None) -> Batch:
        consumer = self._consumer if self._is_shard_checked else self._for_a_loop()
        batch = consumer.read(None, None if timeout is None else seconds("timeout", timeout))
        if batch is None:
            raise EndOfData(f"{self.name} is at the end of an epoch; set_epoch(n) begins another")
        return batch

    def __len__(self) -> int:
        """The batches in a whole epoch on this rank. `TypeError` if that cannot be known."""
        self._follow_job()
        return self._controller.epochs.steps()

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would ask for a length that it may not have.

    @property
    def name(self) -> str:
        return self._controller.name

    @property
    def dataset(self) -> Any:
        """The source, as it was given."""
        return self._given.dataset

    @property
    def batch_size(self) -> int | None:
        """Assigning it holds from the next batch, and no row is lost or repeated."""
        return self._controller.options.batch_size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self._controller.resize(size)

    @property
    def epoch(self) -> int:
        """The epoch that the next loop runs. Assigning another value starts that one afresh."""
        return self._controller.epochs.upcoming

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        before = self.epoch
        self._controller.set_epoch(uint64("epoch", epoch))
        self._loaded = self._loaded if epoch == before else None

    def rewind(self) -> None:
        """Start the current epoch afresh, even if it has ended or was left by a `break`."""
        self._controller.rewind()
        self._loaded = None

    def start(self) -> None:
        """Start fetching ahead, from where the loader stands. Harmless if it is running."""
        self._placed().start()

    def stop(self, timeout: float | None = 5.0) -> bool:
        """End the workers, keeping the position, and wake blocked consumers with `Stopped`.

        Returns whether every worker ended within `timeout` seconds, and logs those that did not.
        """
        return lifetime.stop_all([self._controller], seconds("timeout", timeout))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def state_dict(self) -> dict[str, Any]:
        """What has been delivered, as small plain JSON. `StateError` if it cannot be exact."""
        return self._controller.save()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position; the next loop finishes its epoch.

        A state that is damaged or does not fit raises `StateError`, and changes nothing.
        """
        controller = self._placed()
        if (splits := splits_of_mix(controller.pipeline, state)) is None:
            controller.load(state)
        else:
            rebuild(self, state, splits=splits)
        self._loaded, self._is_shard_checked = state, False

    def stats(self) -> Stats:
        return self._controller.stats()

    @contextmanager
    def record_timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write each worker's tasks and the consumer's waits in the block to a Perfetto trace."""
        with self._controller.runner.recording() as timeline, open(path, "w") as file:
            try:
                yield
            finally:
                json.dump(timeline.as_trace(self.name), file)

    def __repr__(self) -> str:
        options = self._controller.options
        return (
            f"<Loader {self.name!r}: {type(self.dataset).__name__}, "
            f"batch_size={options.batch_size}, workers={options.shown_workers}, "
            f"epoch={self.epoch}, "
            f"{'running' if self._controller.running else 'not running'}>"
        )

    @property
    def __dataworkers_world_size__(self) -> int:
        """The number of ranks, so that another loader can refuse to shard this one again."""
        return self._controller.options.world_size

    @property
    def __dataworkers_holds__(self) -> dict[str, object]:
        """What to watch, so that a worker process notices if user code reads its copy."""
        return {"running": self._controller.running}

    def __reduce__(self) -> Never:
        raise TypeError(
            "a Loader cannot be pickled or copied, as it owns workers; make another one and pass "
            "it this one's state_dict()"
        )


def controller_of(loader: Loader) -> Controller:
    """Return a loader's controller, for the library's other layers."""
    return loader._controller


def loader_of(controller: Controller) -> Loader:
    loader: Loader = Loader.__new__(Loader)
    loader._set_up(controller, controller.options)
    return loader


def state_later(loader: Loader) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the loader's state as of now. This is cheap at every step."""
    return loader._controller.save_later()


def stated_shard(loader: Loader) -> Shard | Literal["auto"] | None:
    return loader._stated_shard


def rebuild(loader: Loader, state: dict[str, Any] | None = None, /, **changes: Any) -> None:
    """Change options that decide on a loader's rows, and go to `state` or its epoch's start."""
    old, loaded = loader._controller, state or loader._loaded
    if (role := old.pipeline.used_up) is not None:
        raise ValueError(
            f"the {role} is an iterator that has been read from, so it cannot be divided among the "
            "ranks now; pass a generator function, or a loader that has not started"
        )
    given = loader._given
    count, _ = parse_workers(given.stated_workers, "auto" if given.automatic else given.backend)
    given = dataclasses.replace(given, workers=count, batch_size=loader.batch_size, **changes)
    new = Controller(old.make_pipeline, given)
    if loaded is not None:
        new.load(loaded)
    elif epoch := old.epochs.current.position.epoch:
        new.set_epoch(epoch)
    loader.stop()
    loader._set_up(new, given)
    loader._loaded = loaded
