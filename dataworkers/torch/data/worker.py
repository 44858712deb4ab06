"""What one of the DataLoader's workers does: what one of torch's would, while keeping a mark."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.sizes import size_of
from dataworkers.core.items import Items
from dataworkers.core.results import Abandoned, Batch, Failure
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.torch import collate, internals, threads
from dataworkers.torch.data import generators, streams
from dataworkers.torch.data.marks import END, Mark, Passes, Snapshotter
from dataworkers.work.batches import Batches
from dataworkers.work.tasks import Task
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class Handover(NamedTuple):
    """The mark that a new worker goes on from."""

    mark: Mark
    restores: bool  # It is false if the dataset already stands at the mark.


class Reply(NamedTuple):
    """A worker's answer to one request, with its mark after that."""

    number: int
    mark: Mark | None
    batch: Any = None
    failure: Failure | None = None
    ended: bool = False  # It is true if this worker's iterable dataset has no more.


@dataclass(slots=True)
class Request(Task):
    """A task for one worker. Whatever the dataset raises is its reply, as the loop may go on."""

    epoch: int
    number: int  # Batches are numbered within their epoch.
    keys: Any  # what the sampler gave
    indices: list[int] | None = None  # the keys, if they are whole numbers
    worker_id: int = 0
    begins: bool = False  # whether it is that worker's first of the pass
    fetches: bool = True
    handover: Handover | None = None

    def describe(self) -> tuple[str, str]:
        if self.indices is None:
            return "sample", f"batch {self.number}"
        return "item", name_items("item", self.indices)

    def enter(self, scope: Scope, number: int, rows: int) -> None:
        """Tell `scope` that the batch with this number is being made."""
        start = number << 32  # Places key `dw.rng()`, so each batch has a range of its own.
        places = range(start, start + max(rows, 1))
        if self.indices is None:
            scope.begin(self.epoch, Stage.FETCH, places, range(rows), "sample")
        else:
            scope.begin(self.epoch, Stage.FETCH, places, self.indices)

    def run(self, code: UserCode, scope: Scope) -> Batches:
        reply, rows = scope.resource.answer(self, scope, code.memory)
        return Batches([Batch(reply, rows, rows, None)], rows, size_of(reply.batch))


class WorkerSetup:
    """A DataLoader's dataset and functions, from which each worker sets itself up."""

    def __init__(self, loader: DataLoader[Any], base_seed: int) -> None:
        self.dataset = loader.dataset
        self.count: int = loader.num_workers
        self.batched = loader.batch_sampler is not None
        self.batch_size: int = loader.batch_size or 1
        self.drop_last: bool = loader.drop_last
        self.snapshot_every: int | None = loader.snapshot_every_n_steps
        self._init_fn = loader.worker_init_fn
        self._base_seed = base_seed
        self._collate_fn = loader.collate_fn
        self._is_stock_collate = self.batched and internals.is_stock_collate(loader.collate_fn)
        self._in_processes = self.count > 0 and loader.backend == "process"
        on_threads = self.count > 0 and not self._in_processes
        self._threads = threading.Barrier(self.count) if on_threads else None

    @contextlib.contextmanager
    def enter(self, worker_id: int) -> Iterator[_MapWorker | _IterableWorker]:
        """Set up one worker as torch would. The engine calls this as its `worker_context`."""
        dataset = self.dataset
        is_iterable = isinstance(dataset, IterableDataset)
        roots, shared = {"dataset": dataset, "collate_fn": self._collate_fn}, generators.GLOBALS
        # Threads share every generator, so none has a state of its own.
        if self._threads is not None:
            dataset, roots, shared = threads.own_copy(dataset), {"dataset": None}, {}
            internals.become_worker_thread(worker_id, self.count, self._base_seed, dataset)
            if self._init_fn is not None:
                threads.initialise(self._init_fn, worker_id, self._threads)
        elif self.count:
            torch.set_num_threads(1)
            internals.become_worker(worker_id, self.count, self._base_seed, dataset)
            if self._init_fn is not None:
                self._init_fn(worker_id)
        elif not is_iterable:  # The loader saves the caller's generators itself.
            shared = {}
        snapshotter = Snapshotter(roots, [dataset], shared)
        snapshotter.known = generators.read(shared if self.count else {})
        yield (_IterableWorker if is_iterable else _MapWorker)(self, dataset, snapshotter)

    def collate(self, scope: Scope, samples: Any, memory: Recycler) -> Any:
        """Make the batch that torch would make of these samples."""
        scope.stage = Stage.COLLATE
        quick = collate.QuickCollate(memory, keeps_layout=not self.count)
        if self._is_stock_collate and type(samples) is list and samples:
            return quick(samples)
        if not self.batched:
            return self._collate_fn(samples[0])
        if not self._in_processes:
            return self._collate_fn(samples)
        with internals.stacking_with(quick.stack):
            return self._collate_fn(samples)


class _MapWorker:
    """Answers requests from a map-style dataset."""

    def __init__(self, setup: WorkerSetup, dataset: Any, snapshotter: Snapshotter) -> None:
        self._setup = setup
        self._dataset = dataset
        self._snapshotter = snapshotter
        self._has_looked = False

    def answer(self, task: Request, scope: Scope, memory: Recycler) -> tuple[Reply, int]:
        snapshotter = self._snapshotter
        keys = [0] if not task.fetches else task.keys if self._setup.batched else (task.keys,)
        fetch = partial(self._fetch, task, keys, scope, memory)
        if task.handover is not None and task.handover.restores:
            snapshotter.restore(task.handover.mark.snapshot, fetch)
        if not task.fetches:
            snapshotter.look_for_generators()
            return Reply(task.number, self._mark()), 0
        batch, failure = fetch()
        # This comes after a fetch, as some generators are made on first use.
        if not self._has_looked:
            self._has_looked = True
            snapshotter.look_for_generators()
        return Reply(task.number, self._mark(), batch, failure), 0 if failure else len(keys)

    def _fetch(
        self, task: Request, keys: Any, scope: Scope, memory: Recycler
    ) -> tuple[Any, Failure | None]:
        setup, dataset = self._setup, self._dataset
        task.enter(scope, task.number, len(keys))
        try:
            if setup.batched and (getitems := getattr(dataset, "__getitems__", None)):
                scope.stage = Stage.GETITEMS
                samples = getitems(keys)
            else:
                samples = list(Items(scope, dataset, keys))
            return setup.collate(scope, samples, memory), None
        except Exception as error:
            return None, Failure.caught(error, scope.describe())

    def _mark(self) -> Mark | None:
        snapshot = self._snapshotter.take()
        return Mark(snapshot) if snapshot.draws or self._snapshotter.stateful else None


class _IterableWorker(Passes):
    """Answers requests from an iterable dataset."""

    differs = (
        "the iterable dataset gave other samples than when the state was saved, so it cannot be "
        "resumed exactly. Call its set_epoch as you did then and seed its shuffles, or give it "
        "state_dict() and load_state_dict(). With num_workers=0 it needs a generator of its own"
    )
    _scope: Scope  # These three belong to the task in hand.
    _memory: Recycler
    _task: Request

    def __init__(self, setup: WorkerSetup, dataset: Any, snapshotter: Snapshotter) -> None:
        if snapshotter.stateful and streams.state_loses_rows(dataset):
            snapshotter.stateful = []
        super().__init__(dataset, snapshotter, setup.snapshot_every)
        self._must_not_draw = bool(snapshotter.stateful) and streams.state_repeats_work(dataset)
        self._setup = setup
        self._turn = self._rows = 0  # its reads in this pass, and the rows of the last

    def answer(self, task: Request, scope: Scope, memory: Recycler) -> tuple[Reply, int]:
        self._task, self._scope, self._memory = task, scope, memory
        task.enter(scope, task.number, 1)
        if task.handover is not None:
            self._take_over(task.handover)
        if task.begins:
            self.begin()
        if not task.fetches:
            return Reply(task.number, self.mark), 0
        self._turn = task.number // max(self._setup.count, 1)
        try:
            batch = self.read()
        except Exception as error:
            return Reply(task.number, self.mark, None, Failure.caught(error, scope.describe())), 0
        if batch is END:
            self.finish()
            return Reply(task.number, self.mark, ended=True), 0
        return Reply(task.number, self.mark, batch), self._rows

    def _take_over(self, handover: Handover) -> None:
        mark, task, count = handover.mark, self._task, self._setup.count
        if not handover.restores:
            self.mark = mark
            return
        self._turn = max(task.number // max(count, 1) - sum(mark.reads[-1:]), 0)
        with generators.preserved({} if count else generators.GLOBALS):
            for _ in self.replay(mark):
                pass

    def take(self, iterator: Iterator[Any]) -> tuple[Any, bool]:
        setup, scope, task = self._setup, self._scope, self._task
        number = self._turn * max(setup.count, 1) + task.worker_id
        task.enter(scope, number, setup.batch_size)
        self._turn += 1
        samples, before = [], self._must_not_draw and self.snapshotter.draws()
        for scope.row in range(setup.batch_size):
            if scope.abandoned:
                raise Abandoned
            if (sample := next(iterator, END)) is END:
                break
            samples.append(sample)
        if self._must_not_draw and self.snapshotter.draws() != before:
            self._must_not_draw, self.snapshotter.stateful = False, []
        self._rows, ended = len(samples), len(samples) < setup.batch_size
        if not samples or (ended and setup.drop_last):
            return END, True
        return setup.collate(scope, samples, self._memory), ended

    def digest(self, batch: Any, earlier: int) -> int:
        return checksum(batch, earlier)
