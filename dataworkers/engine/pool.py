"""Starts a loader's workers, dismisses them, and waits for them to end."""

from __future__ import annotations

import contextvars
import functools
import math
import time
from collections import deque
from collections.abc import Container

from dataworkers.core.protocols import FINISH, Executor, Role, Usage
from dataworkers.core.scope import Scope
from dataworkers.engine.async_workers import AsyncWorker, SharedThreads
from dataworkers.engine.buffer import EpochBuffer
from dataworkers.engine.inline import CarefulInlineWorker, InlineWorker
from dataworkers.engine.records import WorkerState
from dataworkers.engine.scheduler import Scheduler
from dataworkers.engine.workers import ThreadWorker, Worker, wake_next
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.machine import threads_beside_event_loop
from dataworkers.executors.backends import Executors
from dataworkers.executors.local import CallerExecutor, LocalExecutor
from dataworkers.sources.source import ReadBy, Source
from dataworkers.stats import Counters

_MANY_WORKERS = 64
_MOST_REPORTS = 8  # listing a stack takes longer the more threads there are


class WorkerPool:
    """The controller's lock guards it, but `dismiss` takes none, so a finaliser may call that."""

    def __init__(self, source: Source, scheduler: Scheduler, executors: Executors) -> None:
        self.inline: InlineWorker | None = None
        self.reader: InlineWorker | None = None  # if consumers read the stream for the workers
        # A stop must not wait while another thread starts thousands of workers.
        self.waiting_stops: set[object] = set()
        self._source = source
        self._scheduler = scheduler
        self._executors = executors
        self._workers: list[Worker] = []  # by id
        self._reading_thread: ThreadWorker | None = None
        self._leaving: list[Worker] = []  # dismissed, and perhaps not yet ended
        self._earlier = self._earlier_remote = Usage()  # of workers that were dismissed

    def grow_to(self, count: int) -> None:
        """Start threads until there are `count`, or with 0, the one inline worker."""
        options, read_by = self._source.options, self._source.read_by
        if not self._workers:
            self._scheduler.forget_dismissed()
        try:
            if options.calls and count and not self._workers:
                self._start_async_workers(count)
            missing = range(len(self._workers), max(count, 1))
            executors = self._executors.make(missing) if missing else []
            for worker_id, executor in zip(missing, executors, strict=True):
                name = f"dataworkers-{options.name}-{worker_id}"
                if self.waiting_stops:
                    break
                if count:
                    role = Role(worker_id, reads=read_by is ReadBy.FIRST_WORKER and not worker_id)
                    self._workers.append(worker := self._new_thread(name, role, executor))
                    self._start(worker)
                else:
                    kind = InlineWorker if self._source.reopens else CarefulInlineWorker
                    self._workers.append(inline := kind(name, executor))
                    self._scheduler.add_worker(inline.state, is_reading_thread=False)
                    self.inline = inline
            if read_by is ReadBy.CONSUMER and count and self.reader is None:
                executor = CallerExecutor(Scope(0, options.seed, options.rank))
                name = f"dataworkers-{options.name}-reader"
                self.reader = InlineWorker(name, executor, entered=True, works=False)
                self._scheduler.lend_consumers(self.reader.state)
            if read_by is ReadBy.OWN_THREAD and self._reading_thread is None:
                name, role = f"dataworkers-{options.name}-reader", Role(0, reads=True, works=False)
                executor = LocalExecutor(Scope(0, options.seed, options.rank))
                worker = self._reading_thread = self._new_thread(name, role, executor)
                self._start(worker)
        except BaseException:
            self.dismiss()
            raise

    def _start_async_workers(self, count: int) -> None:
        name, code = f"dataworkers-{self._source.options.name}", self._source.code
        # A Fetcher's function is meant for several threads, and its `map` takes the lock.
        is_serial = code.lock is not None and not code.stateful
        shared = SharedThreads(name, 1 if is_serial else threads_beside_event_loop(), count)
        with ctrl_c_deferred():
            for worker_id in range(count):
                executor, role = self._executors.make_awaiting(worker_id), Role(worker_id)
                worker = AsyncWorker(
                    f"{name}-{worker_id}", role, executor, self._scheduler, code, shared
                )
                self._workers.append(worker)
                self._scheduler.add_worker(worker.state, is_reading_thread=False)
            for thread in shared.threads:
                contextvars.Context().run(thread.start)

    def _new_thread(self, name: str, role: Role, executor: Executor) -> ThreadWorker:
        return ThreadWorker(name, role, executor, self._scheduler, self._source.code)

    def _start(self, worker: ThreadWorker) -> None:
        self._scheduler.add_worker(worker.state, worker.state.role.reads)
        with ctrl_c_deferred():
            # Where threads inherit context variables, their values could keep the loader alive.
            contextvars.Context().run(worker.thread.start)

    def replace_reading_thread_if_stuck(self, kept: Container[EpochBuffer]) -> None:
        """An abandoned epoch's read may block for good, which must not hold up the next epoch."""
        thread = self._reading_thread
        if thread is not None and self._scheduler.is_reading_in_vain(thread.state, kept):
            self._leaving = [*self._still_leaving(), thread]
            self._earlier = self._earlier.plus(Usage(thread.cpu_seconds))
            self._reading_thread = None
            thread.dismiss()
            thread.state.wakeup.wake()

    def finish_batch_inline(self) -> bool:
        """Make one batch on the caller's thread, if there is one. It must need no user code."""
        worker = InlineWorker("consumer", CallerExecutor(Scope(-1, 0, 0)), entered=True)
        with ctrl_c_deferred():
            return worker.work(self._scheduler, self._source.code, FINISH)

    def _on_duty(self) -> list[Worker]:
        return [*self._workers, *filter(None, [self._reading_thread, self.reader])]

    @property
    def is_empty(self) -> bool:
        return not self._workers

    def _still_leaving(self) -> list[Worker]:
        return [worker for worker in self._leaving if worker.alive]

    @property
    def many_are_leaving(self) -> bool:
        return len(self._still_leaving()) > _MANY_WORKERS

    def dismiss(self) -> None:
        self._earlier, remote = self._usage()
        self._earlier_remote = remote._replace(process_ids=())
        workers = self._on_duty()
        self._leaving = self._still_leaving() + workers
        sleeping: deque[WorkerState] = deque()
        for worker in workers:
            if isinstance(worker, ThreadWorker):
                worker.to_wake = sleeping
        for worker in workers:
            worker.dismiss()
        # Only now that none would sleep again.
        sleeping += [worker.state for worker in workers if isinstance(worker, ThreadWorker)]
        wake_next(sleeping)
        self._workers, self._reading_thread = [], None
        self.inline = self.reader = None

    def wait(self, deadline: float) -> list[str]:
        """Wait for the dismissed workers, and report on those that have not ended by then."""
        leaving = self._leaving
        try:
            for worker in leaving:
                worker.executor.give_up_at(math.inf)  # not before its stack has been taken
            for worker in leaving:
                worker.join(deadline)
            return _reports([worker for worker in leaving if worker.alive])
        finally:
            for worker in leaving:
                worker.executor.give_up_at(min(deadline, time.monotonic()))

    def join(self, deadline: float) -> None:
        """Wait for the dismissed workers, and leave those that have not ended by then."""
        for worker in self._leaving:
            worker.join(deadline)

    def report(self) -> list[str]:
        return _reports([*self._on_duty(), *self._still_leaving()])

    def counters(self) -> Counters:
        """The scheduler's, with those that the workers keep."""
        counters = self._scheduler.counters()
        local, counters.remote = self._usage()
        counters.cpu_seconds, counters.calls, _ = local.plus(counters.remote)
        return counters

    def _usage(self) -> tuple[Usage, Usage]:
        """Of the workers' threads, and of what works for them elsewhere."""
        workers = self._on_duty()
        calls = sum(worker.state.scope.calls for worker in self._workers)
        local = self._earlier.plus(Usage(sum(worker.cpu_seconds for worker in workers), calls))
        remotes = [worker.executor.remote_usage() for worker in workers]
        return local, functools.reduce(Usage.plus, filter(any, remotes), self._earlier_remote)


def _reports(workers: list[Worker]) -> list[str]:
    """Those that have been busy for longest come first."""
    workers = sorted(workers, key=lambda worker: (worker.state.idle, worker.state.began))
    reports = [worker.report() for worker in workers[:_MOST_REPORTS]]
    return reports + [f"and {len(workers) - len(reports)} more"] * (len(workers) > len(reports))
