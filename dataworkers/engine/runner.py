"""Starts a loader's workers, waits for what they make, and ends them."""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from dataworkers.core.scope import Scope, current
from dataworkers.engine import lifetime
from dataworkers.engine.pool import WorkerPool
from dataworkers.engine.timeline import Timeline
from dataworkers.environment.machine import threads_beside_event_loop
from dataworkers.environment.wakeup import Signal
from dataworkers.errors import FetchTimeout
from dataworkers.executors.backends import Executors
from dataworkers.options import Options
from dataworkers.stats import PATIENCE, Counters, Usage
from dataworkers.tuning.monitor import Monitor
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")


class Runner:
    """Starts and dismisses workers, for one thread at a time. They never refer to it."""

    def __init__(self, options: Options, code: UserCode) -> None:
        self.name = options.name
        self.pool: WorkerPool | None = None
        self.consumers = Signal()
        self.counters = Counters()
        self.monitor = Monitor(options)
        self.executors = Executors(options, code, lifetime.quiet)
        # A stop must not wait while another thread starts thousands of workers.
        self.waiting_stops: set[object] = set()
        self._code, self._on_threads = code, True
        self._timeline: Timeline | None = None
        self._leaving: list[WorkerPool] = []  # dismissed, and perhaps not yet ended
        self._earlier, self._earlier_remote = Usage(), Usage()

    def grow(self, options: Options) -> WorkerPool:
        """Start workers until there are as many as `options` say, or with none, the inline one."""
        if (pool := self.pool) is None:
            new_scope = partial(Scope, 0, options.seed, options.rank)
            pool = self.pool = WorkerPool(self.name, self._code, self.consumers, new_scope)
            pool.timeline = self._timeline
        count, self._on_threads = max(options.workers, 1), options.on_threads or not options.workers
        if options.calls:  # A Fetcher's function is meant for several threads.
            is_serial = self._code.lock is not None and not self._code.stateful
            count = min(count, 1 if is_serial else threads_beside_event_loop())
        try:
            missing = range(len(pool.workers), count)
            for executor in self.executors.make(options, missing) if missing else ():
                if not self.waiting_stops or not pool.workers:
                    (pool.add_thread if options.workers else pool.add_inline)(executor)
        except BaseException:
            self.dismiss()
            raise
        pool.activate(count)
        return pool

    def dismiss(self) -> None:
        """Tell the workers to end. It takes no lock, so a finaliser may call it."""
        if (pool := self.pool) is not None:
            self._earlier, remote = self._usage()
            self._earlier_remote = remote._replace(process_ids=())
            self._leaving = [*(old for old in self._leaving if old.is_alive), pool]
            pool.dismiss()
            self.pool = None
        self.consumers.wake()

    def join(self, deadline: float) -> None:
        """Wait for the dismissed workers, and leave those that have not ended by then."""
        for pool in self._leaving:
            pool.join(deadline)

    def wait(self, deadline: float) -> bool:
        """Whether the dismissed workers ended by `deadline`. Any process that has not is killed."""
        stuck = [report for pool in self._leaving for report in pool.end_by(deadline)]
        if stuck:
            log.warning("%s: some workers did not stop in time:\n%s", self.name, "\n".join(stuck))
        return not stuck

    def hold(self) -> Callable[[], None]:
        """Have no worker begin a task until the function returned is called."""
        if (pool := self.pool) is None:
            return lambda: None
        pool.hold(True)
        return partial(pool.hold, False)

    def is_in_user_code(self, since: float) -> bool:
        """Whether another thread of this process is in a task that it began after `since`."""
        on_threads = self._on_threads
        pools = [*self._leaving, *filter(None, [self.pool])]
        workers = [
            w for pool in pools for w in (pool.everyone if on_threads else [pool.reader]) if w
        ]
        return any(
            (worker.busy_since or since) > since and worker.is_alive
            for worker in workers
            if worker.executor.scope is not current.scope
        )

    # Reports

    def _usage(self) -> tuple[Usage, Usage]:
        local, remote = (Usage(), Usage()) if (pool := self.pool) is None else pool.usage()
        return self._earlier.plus(local), self._earlier_remote.plus(remote)

    def totals(self) -> Counters:
        """A copy of the counters, with those that the workers keep."""
        counters = copy.copy(self.counters)
        local, remote = self._usage()
        counters.usage, counters.remote_cpu_seconds = local.plus(remote), remote.cpu_seconds
        pool, now = self.pool, time.perf_counter()
        running = [now - job.began for job in (pool.running.copy() if pool else ())]
        counters.running_tasks, counters.running_seconds = len(running), sum(running)
        return counters

    @contextmanager
    def recording(self) -> Iterator[Timeline]:
        if self._timeline is not None:
            raise RuntimeError(f"{self.name} is already recording a timeline")
        try:
            self._record(timeline := Timeline())
            yield timeline
        finally:
            self._record(None)

    def _record(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        if (pool := self.pool) is not None:
            pool.timeline = timeline


class Patience:
    """Times one read's wait, and warns or raises if that grows long."""

    def __init__(self, runner: Runner, timeout: float) -> None:
        self.began = self.now = time.perf_counter()
        self._runner, self._timeout, self._warn_at = runner, timeout, self.began + PATIENCE
        runner.counters.waits += 1

    def count(self) -> None:
        """Add the time since the last call to the stats."""
        runner, since, self.now = self._runner, self.now, time.perf_counter()
        runner.counters.wait_seconds += self.now - since
        if runner.pool is not None and (timeline := runner.pool.timeline) is not None:
            timeline.wait(since, self.now)

    def check(self) -> float:
        """Warn or raise if the wait is long, and return until when the consumer may sleep."""
        runner, waited, pool = self._runner, self.now - self.began, self._runner.pool
        if waited >= self._timeout:
            awaited, reports = (pool.awaited(), pool.report()) if pool else ("rows", [])
            raise FetchTimeout(
                f"{runner.name}: no batch within {self._timeout:g} s; waiting for {awaited}. "
                "Nothing is lost: read again, or raise the timeout.\n" + "\n".join(reports)
            )
        if self.now >= self._warn_at:
            awaited = pool.awaited() if pool else "rows"
            log.warning("%s: no data for %.0f s; waiting for %s", runner.name, waited, awaited)
            self._warn_at = self.now + 2 * waited
        return min(self.began + self._timeout, self._warn_at, runner.monitor.due)
