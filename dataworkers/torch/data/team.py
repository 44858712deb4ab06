"""A DataLoader's workers, as its iterator sees them: requests go in, and replies come out."""

from __future__ import annotations

import functools
import os
import pickle
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch.multiprocessing
from torch.overrides import TorchFunctionMode

from dataworkers.core.checks import seconds
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.protocols import FETCH, Assignment
from dataworkers.device import Mover, is_plain, pinned_copy
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.engine.lifetime import stop_all
from dataworkers.errors import FetchTimeout
from dataworkers.options import Options, new_name, parse_workers
from dataworkers.stats import Stats
from dataworkers.torch import internals
from dataworkers.torch.data.ranks import data_rank
from dataworkers.torch.data.source import RequestSource
from dataworkers.torch.data.worker import Handover, Reply, Request, WorkerSetup

if TYPE_CHECKING:
    from dataworkers.torch.data.loader import DataLoader

_STOP_SECONDS = 5.0


class DataLoaderTimeout(FetchTimeout, RuntimeError):
    """Code that was written for torch catches the latter."""


@dataclass
class TeamStats:
    """The stats of some workers, which it does not keep alive."""

    controller: Controller
    empty_replies: int = 0

    def stats(self) -> Stats:
        stats = self.controller.stats()
        return replace(stats, batches=stats.batches - self.empty_replies)


class WorkerTeam:
    """It serves one iterator, or with `persistent_workers` one after another."""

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
            seed=make_key(Use.GLOBALS, seed, data_rank(loader)),  # ranks may share manual_seed
            ordered=bool(loader.in_order),
            backend="fork" if in_processes else "thread",
            process_context=_context_of(loader) if in_processes else None,
            buffer_batches=count * (loader.prefetch_factor or 0) or 1,
            timeout=seconds("timeout", loader.timeout or None),
            mover=_pinner_for(loader),
        )
        self.handovers: dict[int, Handover] = {}  # each goes with its worker's first request
        self._has_failed, self._process_id = False, os.getpid()
        self._inboxes: list[deque[Assignment]] = [deque() for _ in range(max(count, 1))]
        self._sent = 0
        make_source = functools.partial(RequestSource, setup=setup, inboxes=self._inboxes)
        self._controller = controller = Controller(make_source, options)
        self._consumer, self._run = Consumer(controller), controller.epochs.current
        self.team_stats = TeamStats(controller)
        controller.source.code.alerts.given = warned
        controller.dismiss_with(self)

    @property
    def name(self) -> str:
        return self._controller.name

    @property
    def is_usable(self) -> bool:
        return not self._has_failed and not self.is_inherited

    @property
    def is_inherited(self) -> bool:
        return self._process_id != os.getpid()

    @property
    def replies_taken(self) -> int:
        return self._run.position.step

    def start(self) -> None:
        try:
            self._run = self._controller.begin_loop(self)
        except (TypeError, AttributeError, pickle.PicklingError):
            context = self._controller.options.process_context
            if context is not None and (method := context.get_start_method()) != "fork":
                warnings.warn(
                    f"Got pickle error when starting a worker by {method!r}, which pickles the "
                    "dataset, collate_fn and worker_init_fn. Python 3.14 no longer forks by "
                    'default; on Linux, pass multiprocessing_context="fork"',
                    stacklevel=2,
                )
            raise

    def send(self, request: Request) -> None:
        request.handover = self.handovers.pop(request.worker_id, None)
        assignment, inbox = Assignment(FETCH, request, self._sent), self._inboxes[request.worker_id]
        self._sent += 1
        inbox.append(assignment)
        if self._controller.options.workers:
            self._controller.scheduler.wake()

    def receive(self) -> Reply:
        try:
            batch = self._consumer.read(self._run)
        except FetchTimeout as error:
            raise DataLoaderTimeout(f"DataLoader timed out. {error}") from None
        except Exception:
            self._has_failed = True
            if self._run.failure is not None:  # after any other, the workers have ended already
                self._controller.halt()
            raise
        assert batch is not None
        self.team_stats.empty_replies += not batch.rows
        reply: Reply = batch.value
        return reply

    def stop(self) -> None:
        stop_all([self._controller], _STOP_SECONDS)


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
