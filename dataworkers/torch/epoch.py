"""A DataLoader's iterator, and the engine behind it."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import Ranges
from dataworkers.hazards.threads import draws_message
from dataworkers.loader import Loader
from dataworkers.torch import progress as draws
from dataworkers.torch import tasks, workers
from dataworkers.torch.progress import Progress
from dataworkers.torch.work import Pinner, Task, Work, WorkerPinner

_REMEDIES = 'Pass backend="process", or have each worker open its own in worker_init_fn'


def rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )


def samplers_of(loader: Any) -> list[Any]:
    return [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]


def generators_of(loader: Any) -> list[Any]:
    """The global generator, and then those of the loader and its samplers."""
    own = [getattr(part, "generator", None) for part in (loader, *samplers_of(loader))]
    return [
        torch.default_generator,
        *dict.fromkeys(g for g in own if isinstance(g, torch.Generator)),
    ]


class Engine:
    """It serves one iterator, or with `persistent_workers` one after another."""

    def __init__(self, loader: Any, seed: int, base_seed: int) -> None:
        seed = make_key(Use.GLOBALS, seed, rank())  # ranks often share their manual_seed
        count, work = loader.num_workers, Work(loader, seed, base_seed)
        pinner = WorkerPinner if count else Pinner
        self._inbox = tasks.Inbox()
        self._info: Any = None  # of an iterable dataset's reader
        self.core: Loader[tuple[int, int, Any]] = Loader(
            self._inbox,
            transform=work,
            worker_context=work.enter,
            seed=seed,
            ordered=bool(loader.in_order),
            workers=count,
            backend=loader.backend,
            buffer_batches=count * (loader.prefetch_factor or 2) or None,
            timeout=loader.timeout or None,
            device=pinner() if loader.pin_memory and _can_pin() else None,
        )
        self.alerts = self.core._feed.alerts
        # Each epoch may have an engine of its own, and a warning is given once for all.
        self.alerts.given, self.alerts.remedies = loader._warnings_given, _REMEDIES

    def dataset_tasks(self, loader: Any, progress: Progress) -> Iterator[Task]:
        init_fn = None
        if loader.num_workers and self._info is None:
            copy = workers.own_copy(loader.dataset)
            self._info = workers.make_info(0, 1, progress.base_seed or 0, copy)
            init_fn = loader.worker_init_fn
        dataset = loader.dataset if self._info is None else self._info.dataset
        return tasks.from_dataset(
            dataset, loader.batch_size, loader.drop_last, progress.epoch, self._info, init_fn
        )

    def run(self, pending: Iterator[Task]) -> Iterator[tuple[int, int, Any]]:
        epoch = self._inbox.latest[0] + 1
        self._inbox.latest = (epoch, pending)
        self.core.set_epoch(epoch)
        return iter(self.core)


def _can_pin() -> bool:
    accelerator = torch.accelerator
    if accelerator.is_available() and accelerator.current_accelerator().type != "mps":
        return True
    warnings.warn("pin_memory has no effect: there is no accelerator that uses it", stacklevel=4)
    return False


class Epoch:
    """It draws from torch's generators when torch's own iterator would, to give the same order."""

    def __init__(self, loader: Any, engine: Engine, progress: Progress, keyed: bool) -> None:
        """If it is `keyed`, the order depends only on the first seed and on the epoch."""
        self._keyed = keyed
        self._loader = loader
        self._engine = engine
        self._progress = progress
        self._rank = rank()
        self._results: Iterator[tuple[int, int, Any]] | None = None
        self._begun = self._ended = False
        self._iterable = isinstance(loader.dataset, IterableDataset)
        if not loader.persistent_workers:  # the loader keeps the engine, for its stats
            weakref.finalize(self, engine.core._feed.dismiss).atexit = False
        # Lightning calls set_epoch only after it has made the first iterator.
        waits = any(hasattr(sampler, "set_epoch") for sampler in samplers_of(loader))
        if loader.num_workers and not waits and progress.latest is None:
            self._open()

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        """The first task is made on this thread, as that is where samplers draw."""
        loader, progress = self._loader, self._progress
        generators = generators_of(loader)
        resumed = progress.opening is not None
        draws.restore(generators[:1] if resumed else generators, progress.latest or [])
        afterwards = draws.note(generators[:1])
        if self._keyed:
            generators[0].manual_seed(make_key(Use.ORDER, progress.seed or 0, progress.epoch))
        draws.restore(generators, progress.opening or [])
        opening = draws.note(generators)
        pending = tasks.undelivered(self._tasks(), Ranges(progress.done.spans()))
        head: list[Task] = []
        if not (self._iterable and loader.num_workers):
            # If torch's samplers drew from a generator later, when would depend on the workers.
            stock = all(type(s).__module__ in _STOCK for s in samplers_of(loader))
            whole = stock and loader.num_workers and len(generators) > 1
            head = list(itertools.islice(pending, None if whole else 1))
        loader._draws_globally = draws.note(generators[:1]) != opening[:1]
        if resumed or self._keyed:
            draws.restore(generators[:1], afterwards)
        progress.opening = opening if loader._draws_globally else [None, *opening[1:]]
        progress.latest = None
        self._results = self._engine.run(_joined(head, pending))
        return self._results

    def _tasks(self) -> Iterator[Task]:
        loader, progress = self._loader, self._progress
        if self._iterable:
            made = self._engine.dataset_tasks(loader, progress)
        else:
            batched = loader.batch_sampler is not None
            sampler = loader.batch_sampler if batched else loader.sampler
            made = tasks.from_sampler(sampler, batched, progress.epoch)
        digest = progress.digest
        if digest is None or digest[0] != self._rank:
            return made
        return tasks.checked(made, digest[1], digest[2], self._iterable)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def _first(self) -> tuple[int, int, Any] | None:
        """This thread only waits, so whatever is drawn meanwhile is drawn by the workers."""
        results, loader = self._results or self._open(), self._loader
        self._begun, before = True, torch.get_rng_state()
        result = next(results, None)
        shared = loader.num_workers and (loader.backend == "thread" or self._iterable)
        if shared and not self._progress.keyed and not torch.equal(before, torch.get_rng_state()):
            self._progress.keyed = True
            self._engine.alerts.warn("draws", draws_message("torch"))
        return result

    def __next__(self) -> Any:
        progress = self._progress
        if self._ended:
            raise StopIteration
        result = next(self._results, None) if self._begun and self._results else self._first()
        if result is None:
            self._ended = True
            if self._loader._progress is progress:
                self._loader._progress = progress.following()
            if not self._loader.persistent_workers:
                self._engine.core.stop()
            raise StopIteration
        number, digest, batch = result
        progress.done.add(number, number + 1)
        if progress.digest is None or number > progress.digest[1]:
            progress.digest = (self._rank, number, digest)
        return batch


_STOCK = ("builtins", "torch.utils.data.sampler")


def _joined(head: list[Task], rest: Iterator[Task]) -> Iterator[Task]:
    yield from head
    yield from rest
