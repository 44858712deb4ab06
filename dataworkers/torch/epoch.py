"""A DataLoader's iterator, and the engine behind it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from dataworkers.core.checks import seconds
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import Position, Ranges
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.engine.lifetime import stop_all
from dataworkers.engine.loops import EpochLoop
from dataworkers.hazards.threads import draws_message
from dataworkers.options import Options, new_name, parse_workers
from dataworkers.torch import internals, keys, workers
from dataworkers.torch import progress as draws
from dataworkers.torch.base import index_sampler, own_rank, samplers_of
from dataworkers.torch.fetch import DatasetCode, FetchKeys, pinner_for
from dataworkers.torch.progress import Progress
from dataworkers.torch.source import NextPass, TorchSource

_REMEDIES = (
    "Use dataworkers.torch.data.DataLoader, or have each worker open its own in worker_init_fn"
)
_STOCK = ("builtins", "torch.utils.data.sampler")
_STOP_SECONDS = 5.0
_END = object()


def generators_of(loader: Any) -> list[Any]:
    """The global generator, and then those of the loader and its samplers."""
    own = [getattr(part, "generator", None) for part in (loader, *samplers_of(loader))]
    return [
        torch.default_generator,
        *dict.fromkeys(g for g in own if isinstance(g, torch.Generator)),
    ]


class Engine:
    """It serves one iterator, or with `persistent_workers` one after another."""

    def __init__(self, loader: Any, seed: int, base_seed: int, warned: dict[str, object]) -> None:
        """Each epoch may have an engine of its own, and they share what was `warned` of."""
        self.rank = own_rank()
        seed = make_key(Use.GLOBALS, seed, self.rank)  # ranks often share their manual_seed
        count, _ = parse_workers(loader.num_workers, loader.backend)
        work = DatasetCode(loader, seed, base_seed)
        options = Options(
            name=new_name(),
            workers=count,
            worker_context=work.enter,
            seed=seed,
            ordered=bool(loader.in_order),
            backend=loader.backend,
            buffer_batches=count * (loader.prefetch_factor or 2) or None,
            timeout=seconds("timeout", loader.timeout or None),
            mover=pinner_for(loader),
        )
        self._pass = NextPass()
        self._progress: Progress | None = None
        self._position = Position(0, 0)
        self._info: Any = None  # of an iterable dataset's reader
        make_source = functools.partial(TorchSource, work=work, next_pass=self._pass)
        self.controller = Controller(make_source, options)
        self.alerts = self.controller.source.code.alerts
        self.alerts.given, self.alerts.remedies = warned, _REMEDIES

    def dataset_tasks(self, loader: Any, progress: Progress) -> Iterator[FetchKeys]:
        init_fn = None
        if loader.num_workers and self._info is None:
            copy = workers.own_copy(loader.dataset)
            self._info = internals.make_worker_info(0, 1, progress.base_seed or 0, copy)
            init_fn = loader.worker_init_fn
        dataset = loader.dataset if self._info is None else self._info.dataset
        return keys.from_dataset(
            dataset, loader.batch_size, loader.drop_last, progress.epoch, self._info, init_fn
        )

    def run(self, progress: Progress, tasks: Iterator[FetchKeys]) -> EpochLoop:
        position = Position(progress.epoch, progress.epoch, done=Ranges(progress.done.spans()))
        self._pass.tasks, self._position, self._progress = tasks, position, progress
        self._pass.number += 1
        self.controller.resume(position)
        return EpochLoop(Consumer(self.controller))

    def check_current(self, progress: Progress) -> None:
        if progress is not self._progress:
            raise RuntimeError(
                "this iterator was replaced by a later one, as persistent workers serve one at a "
                "time; make a second DataLoader for a second loop"
            )

    def update_progress(self) -> None:
        if self._progress is not None:
            self._progress.adopt(self.controller.scheduler.copy_of(self._position), self.rank)


@dataclass
class History:
    """What a DataLoader keeps from one iterator to the next."""

    progress: Progress
    draws_globally: bool  # whether the order is drawn from torch's global generator
    warned: dict[str, object] = field(default_factory=dict)


class Epoch:
    """It draws from torch's generators when torch's own iterator would, to give the same order."""

    def __init__(self, loader: Any, engine: Engine, history: History, keyed: bool) -> None:
        """If it is `keyed`, the order depends only on the first seed and on the epoch."""
        self._keyed = keyed
        self._loader = loader
        self._engine = engine
        self._history = history
        self._progress = history.progress
        self._batches: EpochLoop | None = None
        self._begun = self._ended = False
        self._iterable = isinstance(loader.dataset, IterableDataset)
        if not loader.persistent_workers:  # the loader keeps the engine, for its stats
            engine.controller.dismiss_with(self)
        # Lightning calls set_epoch only after it has made the first iterator.
        waits = any(hasattr(sampler, "set_epoch") for sampler in samplers_of(loader))
        if loader.num_workers and not waits and self._progress.latest is None:
            self._open()

    def _open(self) -> EpochLoop:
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
        pending = self._undelivered_tasks()
        head: list[FetchKeys] = []
        if not (self._iterable and loader.num_workers):
            # If torch's samplers drew from a generator later, when would depend on the workers.
            stock = all(type(s).__module__ in _STOCK for s in samplers_of(loader))
            whole = stock and loader.num_workers and len(generators) > 1
            head = list(itertools.islice(pending, None if whole else 1))
        drew = self._history.draws_globally = draws.note(generators[:1]) != opening[:1]
        if resumed or self._keyed:
            draws.restore(generators[:1], afterwards)
        progress.opening = opening if drew else [None, *opening[1:]]
        progress.latest = None
        self._batches = self._engine.run(progress, _joined(head, pending))
        return self._batches

    def _undelivered_tasks(self) -> Iterator[FetchKeys]:
        loader, progress = self._loader, self._progress
        if self._iterable:
            tasks = self._engine.dataset_tasks(loader, progress)
        else:
            batched = loader.batch_sampler is not None
            tasks = keys.from_sampler(index_sampler(loader), batched, progress.epoch)
        digest, done = progress.digest, progress.done
        if digest is not None and digest[0] == self._engine.rank:
            tasks = keys.checked(tasks, digest[1], digest[2], self._iterable)
        return (task for task in tasks if task.number not in done) if done.spans() else tasks

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def _first(self) -> Any:
        """This thread only waits, so whatever is drawn meanwhile is drawn by the workers."""
        batches, loader = self._batches or self._open(), self._loader
        self._engine.check_current(self._progress)
        self._begun, before = True, torch.get_rng_state()
        batch = next(batches, _END)
        shared = loader.num_workers and (loader.backend == "thread" or self._iterable)
        if shared and not self._progress.keyed and not torch.equal(before, torch.get_rng_state()):
            self._progress.keyed = True
            self._engine.alerts.warn("draws", draws_message("torch"))
        return batch

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        batch = next(self._batches, _END) if self._begun and self._batches else self._first()
        if batch is not _END:
            return batch
        self._ended = True
        if self._history.progress is self._progress:
            self._history.progress = self._progress.following()
        if not self._loader.persistent_workers:
            stop_all([self._engine.controller], _STOP_SECONDS)
        raise StopIteration


def _joined(head: list[FetchKeys], rest: Iterator[FetchKeys]) -> Iterator[FetchKeys]:
    """Unlike `itertools.chain`, closing it closes the rest."""
    yield from head
    yield from rest
