"""A DataLoader's job: fetch one batch's samples, and collate them."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from dataworkers.assembly.kinds import Internal
from dataworkers.assembly.memory import Recycler
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.results import Abandoned
from dataworkers.core.scope import Scope, Stage, current
from dataworkers.device import Mover
from dataworkers.torch import collate, workers


class Task(Internal):
    """One batch's keys or samples, on their way through the engine."""

    __slots__ = ("content", "digest", "epoch", "indices", "number")

    def __init__(self, epoch: int, number: int, content: Any) -> None:
        self.epoch = epoch
        self.number = number  # of the batch, in its epoch
        self.content = content  # what the sampler gave, or an iterable dataset's samples
        self.indices: list[int] | None = None  # the keys, if they are whole numbers
        self.digest = 0  # of those, and of all before them


def as_indices(keys: Any) -> list[int] | None:
    try:
        indices = list(map(operator.index, keys))
    except TypeError:
        return None
    return (
        indices if all(-(2**63) <= end(indices, default=0) < 2**63 for end in (min, max)) else None
    )


class Work:
    """The engine's `worker_context` and `transform`. Worker processes get a copy of it."""

    def __init__(self, loader: Any, seed: int, base_seed: int) -> None:
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._dataset = None if self._iterable else loader.dataset
        self._init_fn = None if self._iterable else loader.worker_init_fn
        self._batched = loader.batch_sampler is not None
        self._collate_fn = loader.collate_fn
        self._quick = self._batched and collate.can_replace(loader.collate_fn)
        self._count = loader.num_workers
        self._remote = loader.backend != "thread" and self._count > 0
        self._seed, self._base_seed = seed, base_seed
        self._initialised = None if self._remote else threading.Barrier(max(self._count, 1))

    @contextlib.contextmanager
    def enter(self, worker_id: int) -> Iterator[tuple[Any, Any, Recycler]]:
        """The worker's dataset, its WorkerInfo and its memory."""
        if not self._count:
            yield self._dataset, None, Recycler()
            return
        dataset = self._dataset if self._remote else workers.own_copy(self._dataset)
        info = workers.make_info(worker_id, self._count, self._base_seed, dataset)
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
        yield dataset, info, _memory_of_worker() if self._remote else Recycler()

    def __call__(self, task: Task) -> tuple[int, int, Any]:
        scope = current.scope
        assert scope is not None
        dataset, info, memory = scope.resource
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
        outer, workers.visible.info = workers.visible.info, info
        try:
            samples = keys if self._iterable else self._fetch(dataset, keys, scope)
        finally:
            workers.visible.info = outer
        scope.stage = Stage.COLLATE
        if self._quick and type(samples) is list and samples:
            batch = collate.quick_collate(samples, memory)
        else:
            batch = self._collate_fn(samples if self._batched else samples[0])
        return task.number, task.digest, batch

    def _fetch(self, dataset: Any, keys: Sequence[Any], scope: Scope) -> Any:
        if self._batched and (getitems := getattr(dataset, "__getitems__", None)):
            scope.stage = Stage.GETITEMS
            return getitems(keys)
        samples = []
        for scope.row, key in enumerate(keys):
            if scope.abandoned:
                raise Abandoned
            samples.append(dataset[key])
        return samples


def _memory_of_worker() -> Recycler:
    from dataworkers.executors import host

    return host.batch_memory or Recycler()


class Pinner(Mover):
    def move(self, batch: Any) -> Any:
        return (*batch[:-1], pin_memory(batch[-1]))


class WorkerPinner(Pinner):
    """A new thread starts on the first device, on which every rank would then claim memory."""

    def __init__(self) -> None:
        self._index = torch.accelerator.current_device_index()

    def move(self, batch: Any) -> Any:
        torch.accelerator.set_device_index(self._index)
        return super().move(batch)
