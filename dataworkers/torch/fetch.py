"""A DataLoader's task: fetch one batch's samples, and collate them."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset

from dataworkers.assembly.memory import Recycler
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.protocols import Task
from dataworkers.core.results import Batch, Coverage, Fetched
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.device import Mover
from dataworkers.torch import collate, internals, workers
from dataworkers.work.user_code import UserCode

_AS_IT_IS = contextlib.nullcontext()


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
        return Fetched.of_batch(batch)


def as_indices(keys: Any) -> list[int] | None:
    try:
        indices = list(map(operator.index, keys))
    except TypeError:
        return None
    return (
        indices if all(-(2**63) <= end(indices, default=0) < 2**63 for end in (min, max)) else None
    )


class BatchMaker:
    """Fetches and collates as torch does."""

    def __init__(self, loader: Any, keeps_layout: bool, owns_process: bool = False) -> None:
        self.batched = loader.batch_sampler is not None
        self.collate_fn = loader.collate_fn
        self._quick = self.batched and collate.can_replace(loader.collate_fn)
        self._keeps_layout = keeps_layout
        self._owns_process = owns_process

    def begin(self, scope: Scope, task: FetchKeys, count: int) -> None:
        start = task.number << 32  # places key `dw.rng()`, so each batch has a range of its own
        places = range(start, start + max(count, 1))
        if task.indices is None:
            scope.begin(task.epoch, Stage.FETCH, places, range(count), "sample")
        else:
            scope.begin(task.epoch, Stage.FETCH, places, task.indices)

    def samples(self, scope: Scope, dataset: Any, keys: Any, items: Iterable[Any]) -> Any:
        """`items` fetches them one at a time."""
        if self.batched and (getitems := getattr(dataset, "__getitems__", None)):
            scope.stage = Stage.GETITEMS
            return getitems(keys)
        return list(items)

    def collate(self, scope: Scope, samples: Any, memory: Recycler) -> Any:
        scope.stage = Stage.COLLATE
        quick = collate.QuickCollate(memory, self._keeps_layout)
        if self._quick and type(samples) is list and samples:
            return quick(samples)
        if not self.batched:
            return self.collate_fn(samples[0])
        with internals.stacking_with(quick.stack) if self._owns_process else _AS_IT_IS:
            return self.collate_fn(samples)


class DatasetCode:
    """The dataset and functions of a DataLoader whose tasks any worker may get."""

    def __init__(self, loader: Any, seed: int, base_seed: int) -> None:
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self._dataset = None if self.is_iterable else loader.dataset
        self._init_fn = None if self.is_iterable else loader.worker_init_fn
        self._maker = BatchMaker(loader, keeps_layout=False)
        self._count = loader.num_workers
        self._remote = loader.backend != "thread" and self._count > 0
        self._seed, self._base_seed = seed, base_seed
        self._threads = None if self._remote else workers.ThreadStart(self._count, self._init_fn)

    def parts(self) -> dict[str, object]:
        return {"dataset": self._dataset, "collate_fn": self._maker.collate_fn}

    @contextlib.contextmanager
    def enter(self, worker_id: int) -> Iterator[tuple[Any, Any]]:
        """The engine's `worker_context`. It gives the worker's dataset and its WorkerInfo."""
        if not self._count:
            yield self._dataset, None
            return
        dataset = self._dataset if self._remote else workers.own_copy(self._dataset)
        info = internals.make_worker_info(worker_id, self._count, self._base_seed, dataset)
        if self._threads is not None:
            self._threads.initialise(info)
        else:
            workers.seed_globals(info.seed)
            if self._init_fn is not None:
                with workers.showing(info):
                    self._init_fn(worker_id)
        yield dataset, info

    def make_batch(self, task: FetchKeys, code: UserCode, scope: Scope) -> tuple[Any, int]:
        """The batch, and its rows."""
        (dataset, info), maker = scope.resource, self._maker
        samples = keys = task.content if maker.batched else (task.content,)
        maker.begin(scope, task, len(keys))
        if self._remote:  # by batch, as any worker may get it
            workers.seed_globals(make_key(Use.GLOBALS, self._seed, task.epoch, task.number))
        if not self.is_iterable:
            # Hidden from collate_fn, which would take it as a reason to use /dev/shm.
            with workers.showing(info):
                samples = maker.samples(scope, dataset, keys, code.items(scope, dataset, keys))
        return maker.collate(scope, samples, code.memory), len(keys)


def pinner_for(loader: Any) -> Pinner | None:
    if not loader.pin_memory:
        return None
    accelerator = torch.accelerator
    if accelerator.is_available() and accelerator.current_accelerator().type != "mps":
        return WorkerPinner() if loader.num_workers else Pinner()
    warnings.warn("pin_memory has no effect: there is no accelerator that uses it", stacklevel=4)
    return None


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
