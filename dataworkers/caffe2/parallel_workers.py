"""Caffe2's `parallel_workers`: threads that call a function in a loop, with no queue."""

from __future__ import annotations

import atexit
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dataworkers.coordination.coordinator import Coordinator, Member, member_named
from dataworkers.coordination.data_input import InitFun, WorkerIds, checked_threads
from dataworkers.coordination.reporter import Reporter, Totals, checked_loggers
from dataworkers.core.checks import check_callable
from dataworkers.core.results import Abandoned
from dataworkers.environment.threads import WorkerThread, join_by

__all__ = ["global_coordinator", "init_workers"]

log = logging.getLogger("dataworkers")

global_coordinator = Coordinator()
_worker_ids = WorkerIds()
atexit.register(global_coordinator.stop, 1.0)


@dataclass(eq=False)
class _Group:
    """The threads of one call of `init_workers`. A failure in one ends them all."""

    name: str
    ids: range
    worker_fun: Callable[[int], object]
    init_fun: InitFun | None
    shutdown_fun: Callable[[], object] | None

    def __post_init__(self) -> None:
        # These need no lock, as each thread writes only its own entries.
        self.calls = dict.fromkeys(self.ids, 0)
        self.seconds = dict.fromkeys(self.ids, 0.0)
        self.threads: list[threading.Thread] = []
        self._halted = threading.Event()

    def start(self) -> None:
        for worker_id in self.ids[len(self.threads) :]:
            name = f"dataworkers-{self.name}-{worker_id}"
            self.threads.append(WorkerThread(name, functools.partial(self._run, worker_id)))
            self.threads[-1].start()

    def _run(self, worker_id: int) -> None:
        try:
            while not self._halted.is_set():
                began = time.perf_counter()
                self.worker_fun(worker_id)
                self.seconds[worker_id] += time.perf_counter() - began
                self.calls[worker_id] += 1
        except Abandoned:  # The interpreter is exiting, which is no failure.
            raise
        except BaseException:  # There is no consumer to raise it to.
            log.exception("%s: worker %d failed, so its group stops", self.name, worker_id)
            self._halted.set()

    def halt(self) -> None:
        self._halted.set()
        # `shutdown_fun` runs before the threads are awaited, as it may be what lets them return.
        if self.shutdown_fun is not None and self.threads:
            try:
                self.shutdown_fun()
            except Exception:
                log.exception("%s: shutdown_fun failed", self.name)


class _Workers(Member):
    """The groups that share a `worker_name`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, None)
        self.groups: list[_Group] = []
        self.reporter = Reporter(name, self._totals)
        self._starting = threading.RLock()

    def get_worker_ids(self) -> list[int]:
        return [worker_id for group in self.groups for worker_id in group.ids]

    def prepare(self) -> None:
        with self._starting:
            for group in self.groups:
                if group.init_fun is not None:
                    group.init_fun(self, global_coordinator)
                    group.init_fun = None

    def start(self) -> None:
        with self._starting:
            self.reporter.start()
            for group in self.groups:
                group.start()

    def halt(self) -> None:
        for group in self.groups:
            group.halt()
        self.reporter.halt()

    def wait(self, deadline: float) -> bool:
        threads = [thread for group in self.groups for thread in group.threads]
        stuck = [thread.name for thread in threads if not join_by(thread, deadline)]
        if stuck:
            log.warning("%s: some workers did not stop in time: %s", self.name, ", ".join(stuck))
        return self.reporter.wait(deadline) and not stuck

    def _totals(self) -> Totals:
        calls = sum(sum(group.calls.values()) for group in self.groups)
        return Totals(calls, sum(sum(group.seconds.values()) for group in self.groups), 0.0, 0)


def init_workers(
    worker_fun: Callable[[int], object],
    num_worker_threads: int = 2,
    worker_name: str = "train",
    init_fun: InitFun | None = None,
    external_loggers: Iterable[Any] | None = None,
    shutdown_fun: Callable[[], object] | None = None,
) -> Coordinator:
    """Have each thread call `worker_fun(worker_id)` in a loop, once the coordinator is started."""
    check_callable("worker_fun", worker_fun, "worker_id")
    if init_fun is not None:
        check_callable("init_fun", init_fun, "worker_coordinator", "global_coordinator")
    if shutdown_fun is not None:
        check_callable("shutdown_fun", shutdown_fun)
    threads = checked_threads(num_worker_threads)
    loggers = checked_loggers(external_loggers)
    with member_named(global_coordinator, worker_name, lambda: _Workers(worker_name)) as workers:
        if not isinstance(workers, _Workers):
            raise ValueError(f"{worker_name!r} is the name of a loader; use another worker_name")
        ids = _worker_ids.take(threads)
        workers.groups.append(_Group(worker_name, ids, worker_fun, init_fun, shutdown_fun))
        workers.reporter.add(loggers)
    return global_coordinator
