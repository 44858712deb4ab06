"""A DataLoader's workers, as its iterator sees them: requests go in, and replies come out."""

from __future__ import annotations

import itertools
import os
import pickle
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.multiprocessing
from torch.overrides import TorchFunctionMode

from dataworkers.batching.collators import Collator
from dataworkers.core.checks import seconds
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.results import Failure, add_note
from dataworkers.device import Mover, is_plain, pinned_copy
from dataworkers.engine import lifetime
from dataworkers.engine.pool import Session, WorkerPool
from dataworkers.engine.runner import Patience, Runner
from dataworkers.environment.settings import Settings
from dataworkers.environment.wakeup import Wakeup
from dataworkers.errors import FetchTimeout, Stopped
from dataworkers.options import Options, new_name, parse_workers
from dataworkers.stats import Stats
from dataworkers.torch import internals
from dataworkers.torch.data.ranks import data_rank
from dataworkers.torch.data.worker import Handover, Reply, Request, WorkerSetup
from dataworkers.work.batches import Batches
from dataworkers.work.tasks import Future
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_STOP_SECONDS = 5.0


class DataLoaderTimeout(FetchTimeout, RuntimeError):
    """A timeout that is also a `RuntimeError`, which code written for torch catches."""


class TeamRunner(Runner):
    """The workers of a team. Their stats outlast it, and do not keep them alive."""

    def __init__(self, options: Options, code: UserCode) -> None:
        super().__init__(options, code)
        self.options, self.running = options, False
        self.replies: deque[Future] = deque()  # in the order of their requests
        lifetime.register(self)

    def halt(self) -> None:
        self.running = False
        self.dismiss()
        self.monitor.stop_clock()

    def after_fork(self) -> object:
        inherited, self.pool, self.running = self.pool, None, False
        return inherited

    def stats(self) -> Stats:
        counters = self.totals()
        outcomes = [future.outcome for future in self.replies.copy()]
        ready = [outcome for outcome in outcomes if isinstance(outcome, Batches)]
        counters.buffered_batches = len(ready)
        counters.buffered_bytes = sum(own.nbytes for own in ready)
        counters.buffer_batches = self.options.buffer_batches or 1
        return self.monitor.stats(self.options, counters, (), "", "")


class WorkerTeam:
    """The workers that serve one iterator, or with `persistent_workers` one after another."""

    def __init__(
        self, loader: DataLoader[Any], seed: int, base_seed: int, warned: dict[str, object]
    ) -> None:
        count, _ = parse_workers(loader.num_workers, "thread")
        setup = WorkerSetup(loader, base_seed)
        in_processes = count and loader.backend == "process"
        options = Options(
            name=new_name(),
            workers=count,
            worker_context=setup.enter,
            # The rank is in the key, as ranks may share their manual_seed.
            seed=make_key(Use.GLOBALS, seed, data_rank(loader)),
            ordered=bool(loader.in_order),
            backend="fork" if in_processes else "thread",
            process_context=_context_of(loader) if in_processes else None,
            buffer_batches=count * (loader.prefetch_factor or 0) or 1,
            timeout=seconds("timeout", loader.timeout or None),
            mover=_pinner_for(loader),
        )
        self.handovers: dict[int, Handover] = {}  # Each goes with its worker's first request.
        self._process_id = os.getpid()
        self._failure: Failure | None = None  # It has ended the workers, so each read raises it.
        self._code = UserCode(
            name=options.name,
            source=[setup],
            collator=Collator(0),
            worker_context=setup.enter,
            seeded=False,  # Each worker seeds itself once, as torch's do.
            mover=options.mover,
        )
        self._code.alerts.given = warned
        self.name, self.replies_taken = options.name, 0
        self.runner = TeamRunner(options, self._code)
        self._unsent: deque[Request] = deque()  # With no workers, each is run when it is awaited.

    @property
    def is_usable(self) -> bool:
        return self.runner.running and not self.is_inherited

    @property
    def is_inherited(self) -> bool:
        return self._process_id != os.getpid()

    def start(self) -> None:
        runner, options = self.runner, self.runner.options
        self._code.settings = Settings() if options.workers else None
        runner.running = True
        runner.monitor.start_clock()
        try:
            self._pool = runner.grow(options)
            self._session = Session(self._pool)
        except (TypeError, AttributeError, pickle.PicklingError):
            context = options.process_context
            if context is not None and (method := context.get_start_method()) != "fork":
                warnings.warn(
                    f"Got pickle error when starting a worker by {method!r}, which pickles the "
                    "dataset, collate_fn and worker_init_fn. Python 3.14 no longer forks by "
                    'default; on Linux, pass multiprocessing_context="fork"',
                    stacklevel=2,
                )
            raise
        # A finaliser is a root, and a stored error's traceback leads from these back to here.
        owners = weakref.ref(runner), weakref.ref(self._pool)
        weakref.finalize(self, _dismiss, *owners, self._process_id).atexit = False

    def send(self, request: Request) -> None:
        request.handover = self.handovers.pop(request.worker_id, None)
        if self.runner.options.workers:
            self._submit(request)
        else:
            self._unsent.append(request)

    def _submit(self, request: Request) -> None:
        wake = self.runner.consumers.wake
        self.runner.replies.append(
            self._session.submit(request, request.worker_id, lambda _: wake())
        )

    def receive(self) -> Reply:
        """Wait for the next reply. If the workers themselves fail, halt them and raise."""
        runner, future = self.runner, self._ready() or self._wait()
        outcome = self._failure or self._pool.failure or future.outcome
        if isinstance(outcome, Batches) and outcome.ending is not None:  # Pinning has failed.
            outcome = outcome.ending.failure
        if not isinstance(outcome, Batches):
            runner.halt()
            if not isinstance(outcome, Failure):
                raise Stopped(f"the workers of {self.name} were stopped")
            self._failure = outcome
            add_note(outcome.error, f"dataworkers: raised in {outcome.where}, loader {self.name!r}")
            raise outcome.error.with_traceback(outcome.traceback)
        batch = outcome.made[0]
        runner.counters.batches += batch.rows > 0
        runner.counters.rows += batch.rows
        self.replies_taken += 1
        runner.replies.remove(future)
        return batch.value  # type: ignore[no-any-return]

    def _ready(self) -> Future | None:
        runner, now = self.runner, time.perf_counter()
        if now >= runner.monitor.due:
            runner.monitor.check(now, 0.0, runner.totals(), runner.options)
        if self._pool.failure is not None or self._pool.is_dismissed:
            return Future()
        awaited = itertools.islice(runner.replies, 1) if runner.options.ordered else runner.replies
        return next((future for future in awaited if future.outcome is not None), None)

    def _wait(self) -> Future:
        runner, pool, wakeup = self.runner, self._pool, Wakeup()
        patience = Patience(runner, runner.options.timeout)
        try:
            runner.consumers.add(wakeup)
            while (future := self._ready()) is None:
                if pool.inline is not None:
                    pool.as_worker(pool.inline, lambda: self._submit(self._unsent.popleft()))
                else:
                    wakeup.sleep(max(patience.check() - time.perf_counter(), 1e-6))
                patience.count()
            return future
        except FetchTimeout as error:
            raise DataLoaderTimeout(f"DataLoader timed out. {error}") from None
        finally:
            runner.consumers.discard(wakeup)

    def stop(self) -> None:
        lifetime.stop_all([self.runner], _STOP_SECONDS)


def _dismiss(
    runner: weakref.ref[TeamRunner], pool: weakref.ref[WorkerPool], process_id: int
) -> None:
    """Dismiss the workers of a team that has been dropped.

    A team in a cycle is collected with its runner, but running workers keep their pool.
    """
    if process_id == os.getpid() and (owner := runner() or pool()) is not None:
        owner.dismiss()


def _context_of(loader: DataLoader[Any]) -> Any:
    return loader.multiprocessing_context or torch.multiprocessing.get_context()


def _pinner_for(loader: DataLoader[Any]) -> Mover | None:
    if not loader.pin_memory:
        return None
    accelerator = torch.accelerator
    if accelerator.is_available() and accelerator.current_accelerator().type != "mps":
        return _Pinner(accelerator.current_device_index() if loader.num_workers else None)
    warnings.warn("pin_memory has no effect: there is no accelerator that uses it", stacklevel=4)
    return None


@dataclass
class _Pinner(Mover):
    """Pins the batch of each reply."""

    # A new thread starts on the first device, on which every rank would then claim memory.
    device_index: int | None

    def move(self, batch: Reply) -> Reply:
        if self.device_index is not None:
            torch.accelerator.set_device_index(self.device_index)
        with _PinningOnOneThread():
            return batch._replace(batch=internals.pin_memory(batch.batch))


class _PinningOnOneThread(TorchFunctionMode):  # type: ignore[misc]
    """Sends `Tensor.pin_memory` to `pinned_copy`, also within a batch's own `pin_memory`."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.pin_memory and is_plain(args[0]) and not args[0].is_pinned():
            return pinned_copy(args[0])
        return function(*args, **(kwargs or {}))
