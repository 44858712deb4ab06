"""A DataLoader's task: fetch one batch's samples, and collate them."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from dataworkers.core.permutation import Use, make_key
from dataworkers.core.protocols import Task
from dataworkers.core.results import Batch, Coverage, Fetched
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.device import Mover
from dataworkers.torch import collate, internals, workers
from dataworkers.work.user_code import UserCode


@dataclass(slots=True)
class FetchKeys(Task):
    epoch: int
    number: int  # of the batch, in its epoch
    content: Any  # what the sampler gave, or an iterable dataset's samples
    indices: list[int] | None = None  # the keys, if they are whole numbers
    digest: int = 0  # of those, and of all before them

    def describe(self) -> tuple[str, str]:
        if self.indices is None:
            return "sample", f"batch {self.number}"
        return "item", name_items("item", self.indices)

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        work: DatasetCode = code.source
        value, rows = work.make_batch(self, code, scope)
        coverage = Coverage([(self.number, self.number + 1)], (self.number, self.digest))
        batch = code.finish(scope, Batch(value, rows, rows, None, coverage))
        return Fetched([batch], 1, rows, batch.nbytes or 0)


def as_indices(keys: Any) -> list[int] | None:
    try:
        indices = list(map(operator.index, keys))
    except TypeError:
        return None
    return (
        indices if all(-(2**63) <= end(indices, default=0) < 2**63 for end in (min, max)) else None
    )


class DatasetCode:
    """The DataLoader's dataset and functions. Worker processes get a copy of it."""

    def __init__(self, loader: Any, seed: int, base_seed: int) -> None:
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self._dataset = None if self.is_iterable else loader.dataset
        self._init_fn = None if self.is_iterable else loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._collate_fn = loader.collate_fn
        self._quick = self._batched and collate.can_replace(loader.collate_fn)
        self._count = loader.num_workers
        self._remote = loader.backend != "thread" and self._count > 0
        self._seed, self._base_seed = seed, base_seed
        self._initialised = None if self._remote else threading.Barrier(max(self._count, 1))

    def parts(self) -> dict[str, object]:
        return {"dataset": self._dataset, "collate_fn": self._collate_fn}

    @contextlib.contextmanager
    def enter(self, worker_id: int) -> Iterator[tuple[Any, Any]]:
        """The engine's `worker_context`. It gives the worker's dataset and its WorkerInfo."""
        if not self._count:
            yield self._dataset, None
            return
        dataset = self._dataset if self._remote else workers.own_copy(self._dataset)
        info = internals.make_worker_info(worker_id, self._count, self._base_seed, dataset)
        if self._remote:
            workers.seed_globals(info.seed)
            if self._init_fn is not None:
                with workers.showing(info):
                    self._init_fn(worker_id)
        elif self._init_fn is not None and self._initialised is not None:
            try:
                workers.initialise_thread(self._init_fn, info)
            finally:  # nobody draws until all have put the generators back
                self._initialised.wait()
        yield dataset, info

    def make_batch(self, task: FetchKeys, code: UserCode, scope: Scope) -> tuple[Any, int]:
        """The batch, and its rows."""
        dataset, info = scope.resource
        keys = task.content if self._batched else (task.content,)
        start, count = task.number << 32, len(keys)
        places = range(start, start + max(count, 1))
        if task.indices is None:
            scope.begin(task.epoch, Stage.FETCH, places, range(count), "sample")
        else:
            scope.begin(task.epoch, Stage.FETCH, places, task.indices)
        if self._remote:  # by batch, as any worker may get it
            workers.seed_globals(make_key(Use.GLOBALS, self._seed, task.epoch, task.number))
        # Hidden from collate_fn, which would take it as a reason to use /dev/shm.
        outer, internals.visible.info = internals.visible.info, info
        try:
            if self.is_iterable:
                samples = keys
            elif self._batched and (getitems := getattr(dataset, "__getitems__", None)):
                scope.stage = Stage.GETITEMS
                samples = getitems(keys)
            else:
                samples = list(code.items(scope, dataset, keys))
        finally:
            internals.visible.info = outer
        scope.stage = Stage.COLLATE
        if self._quick and type(samples) is list and samples:
            return collate.quick_collate(samples, code.memory), count
        return self._collate_fn(samples if self._batched else samples[0]), count


class Pinner(Mover):
    def move(self, batch: Any) -> Any:
        return internals.pin_memory(batch)


class WorkerPinner(Pinner):
    """A new thread starts on the first device, on which every rank would then claim memory."""

    def __init__(self) -> None:
        self._index = torch.accelerator.current_device_index()

    def move(self, batch: Any) -> Any:
        torch.accelerator.set_device_index(self._index)
        return super().move(batch)
