"""The one lock, and who waits for what."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Container, Sequence
from threading import RLock

from dataworkers.core.limits import Limits
from dataworkers.core.position import ENDLESS, Position
from dataworkers.core.protocols import FINISH, READ, Assignment
from dataworkers.core.results import Batch, Failure, Fetched, Outcome, Skip
from dataworkers.core.scope import current
from dataworkers.core.unfit import Doubts
from dataworkers.engine.buffer import End, EpochBuffer
from dataworkers.engine.records import EpochRun, WorkerState
from dataworkers.engine.timeline import Timeline
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.machine import HAS_GIL
from dataworkers.environment.wakeup import Wakeup
from dataworkers.stats import Counters, Skipped

_MOST_SKIPS_IN_STATS = 10_000

Wait = tuple[float, float, bool]  # from when, until when, and whether it is the first of its read


class Scheduler:
    """Hands tasks to workers and batches to consumers, and wakes whoever can make progress.

    `_lock` guards this object, the workers' states, and the open buffers with their positions and
    limits. Nobody blocks or runs user code while holding it, and whoever changes a buffer calls
    `_wake` before letting go, or `serve` afterwards. It is reentrant only so that a signal handler
    which touches the loader does not wait for its own thread.
    """

    def __init__(self, limits: Limits, doubts: Doubts) -> None:
        self.failure: Failure | None = None  # of a worker, rather than of a task
        self.doubts = doubts
        self._lock = RLock()
        self._contenders = 0  # see `_give_way`
        self._limits = limits
        self._counters = Counters()
        self._skipped: deque[Skipped] = deque(maxlen=_MOST_SKIPS_IN_STATS)
        self._timeline: Timeline | None = None
        self._serving: EpochRun | None = None  # the run that consumers may take from
        self._buffers: Sequence[EpochBuffer] = ()  # this epoch's, and perhaps the next one's
        self._consumers: list[Wakeup] = []
        self._workers: dict[WorkerState, None] = {}  # an ordered set, as is `_idle`
        self._idle: dict[WorkerState, None] = {}
        self._starting: set[WorkerState] = set()  # still entering their worker_context
        self._active = ENDLESS  # workers with lower ids get tasks, and the rest are parked
        self._holds = 0  # while there are any, all are parked
        self._reading_worker: WorkerState | None = None  # of the user's stream or sampler
        self._lent: WorkerState | None = None  # as which consumers read it, if they do
        self._read_by: dict[EpochBuffer, WorkerState] = {}

    def _give_way(self) -> None:
        """On the two busiest paths, let a thread that holds the lock run, rather than queue for it.

        A thread that queued would own the lock while it waited for the GIL, and from then on all
        would take turns that way, at several switches a batch. `_contenders` is only a hint.
        """
        for _ in range(20):
            time.sleep(0)
            if not self._contenders:
                return

    # Consumers

    @property
    def is_serving(self) -> bool:
        return self._serving is not None

    def awaits_work(self, run: EpochRun) -> bool:
        """Whether `run` is served and has nothing ready. It takes no lock, so it is a hint."""
        buffer = run.buffer
        return run is self._serving and not (buffer is None or buffer.has_outcome or self.failure)

    def has_outcome(self, run: EpochRun) -> bool:
        """Whether `run` is served and has something ready. It too is a hint."""
        return run is self._serving and not self.awaits_work(run)

    def take(
        self, run: EpochRun, wakeup: Wakeup | None = None, waited: Wait | None = None
    ) -> Batch | End | Failure | list[Skip] | None:
        """The next outcome of `run`, or first the skips before it, which the caller must log.

        If there is none, `wakeup` is woken when there may be. It does all else before it takes a
        batch, as Ctrl-C may strike.
        """
        if self._contenders:
            self._give_way()
        self._contenders += HAS_GIL
        try:
            with self._lock:
                if waited is not None:
                    since, now, is_first = waited
                    self._counters.waits += is_first
                    self._counters.wait_seconds += now - since
                    if self._timeline is not None:
                        self._timeline.wait(since, now)
                buffer = run.buffer
                if run is not self._serving or buffer is None or self.failure is not None:
                    if wakeup is not None:
                        wakeup.wake()  # the caller has to find out why, so it must not sleep
                    return None
                slot = buffer.next_slot()
                if slot is None and wakeup is not None and buffer.reader.has_uncollected:
                    with ctrl_c_deferred():
                        buffer.collect()
                        self._wake()
                    slot = buffer.next_slot()
                if slot is None:
                    return self._end_or_wait(run, buffer, wakeup)
                if slot.notices and (skips := buffer.unlogged_skips(slot)):
                    return skips
                buffer.release(slot, self._skipped)
                if self._idle or self._consumers or self._reading_worker:
                    self._wake()
                if type(batch := slot.outcome) is not Batch:
                    with ctrl_c_deferred():  # or the failure could leave the buffer and be lost
                        return self._conclude(run, buffer.deliver(slot))
                if batch.counts is not None:
                    self._counters.add(batch.counts)
                    batch.counts = None
                buffer.deliver(slot)
                self._counters.batches += 1
                self._counters.rows += batch.rows
                return batch
        finally:
            self._contenders -= HAS_GIL

    def _end_or_wait(
        self, run: EpochRun, buffer: EpochBuffer, wakeup: Wakeup | None
    ) -> Batch | End | Failure | list[Skip] | None:
        # The end waits for every worker_context, so that a failure there is never missed.
        if buffer.at_ending and self._all_started:
            if skips := buffer.unlogged_skips(None):
                return skips
            with ctrl_c_deferred():
                return self._conclude(run, buffer.conclude(self._skipped))
        if wakeup is not None and wakeup not in self._consumers:
            self._consumers.append(wakeup)
        return None

    def _conclude(self, run: EpochRun, outcome: Batch | End | Failure) -> Batch | End | Failure:
        if isinstance(outcome, End):
            run.ended = True
            self._counters.dropped_rows += outcome.dropped_rows
        elif isinstance(outcome, Failure) and self.doubts.of_failure(outcome):
            self.failure = outcome  # the epoch goes on once the workers are replaced
        elif isinstance(outcome, Failure):
            run.failure = outcome
        self._serving = None
        self._wake_consumers()
        return outcome

    def end_instead(self, run: EpochRun) -> None:
        """The batch that was just taken is filler that no rank needs, and the epoch ends."""
        with self._lock, ctrl_c_deferred():
            run.position.catch_up()
            run.position.step -= 1
            self._counters.batches -= 1
            self._conclude(run, End(run.position.dropped_rows))

    def release_leaked_lock(self) -> None:
        release_leaked(self._lock)

    def stop_waiting(self, wakeup: Wakeup) -> None:
        with self._lock:
            self._consumers = [other for other in self._consumers if other is not wakeup]

    # Workers

    def exchange(
        self, worker: WorkerState, outcome: Outcome, furthest: int = READ
    ) -> Assignment | None:
        """Accept the outcome of the worker's task, if it has one, and give it the next.

        A worker that would take any phase, and gets nothing, is woken when that changes.
        """
        # These are held until we return, as freeing a buffer or its samples may run user code.
        buffer, done = worker.buffer, worker.assignment
        now = time.perf_counter()
        if self._contenders:
            self._give_way()
        self._contenders += HAS_GIL
        try:
            with self._lock:
                if buffer is not None and done is not None:
                    counters, seconds = self._counters, now - worker.began
                    counters.fetched_rows += buffer.accept(done, outcome, worker.role, seconds)
                    counters.tasks += 1
                    counters.task_seconds += seconds
                    if type(outcome) is Fetched:
                        counters.empty_calls = counters.empty_calls + 1 if outcome.idle else 0
                    elif done.phase == FINISH:
                        counters.finish_seconds += seconds
                    if self._timeline is not None:
                        self._timeline.task(worker.role, done, worker.began, now)
                elif worker.idle:
                    self._mark_awake(worker)
                return self._assign(worker, furthest, now)
        finally:
            self._contenders -= HAS_GIL

    def _assign(self, worker: WorkerState, furthest: int, now: float) -> Assignment | None:
        role, assignment = worker.role, None
        worker.buffer = worker.delay = None
        is_active = role.worker_id < self._active and not worker.dismissed and not self._holds
        if furthest >= FINISH and is_active and not worker.to_close:
            if worker.scope.abandoned:
                worker.scope.abandoned = False
            for buffer in self._buffers:
                assignment = buffer.assign(role, furthest)
                if assignment is not None:
                    worker.buffer, worker.began = buffer, now
                    if worker is self._reading_worker and assignment.phase == READ:
                        self._read_by[buffer] = worker
                    break
                if furthest == READ and not buffer.reader.exhausted:
                    worker.delay = buffer.delay(role)
                    break
        worker.assignment = assignment
        if self._consumers or self._idle or self._reading_worker:
            self._wake()
        if assignment is None and furthest == READ and not worker.dismissed:
            worker.idle = True
            if is_active and role.works:
                self._idle[worker] = None
        return assignment

    def withdraw(self, worker: WorkerState) -> None:
        """Its task gets no outcome, as the buffer that gave it is about to be dropped."""
        with self._lock:
            worker.buffer = worker.assignment = None

    def add_worker(self, worker: WorkerState, is_reading_thread: bool) -> None:
        with self._lock:
            self._workers[worker] = None
            self._starting.add(worker)
            worker.began = time.perf_counter()
            if is_reading_thread:
                self._reading_worker = worker

    def lend_consumers(self, reader: WorkerState) -> None:
        """From now on, waiting consumers are woken when there is something to read."""
        with self._lock:
            self._workers[reader], self._lent = None, reader

    def worker_started(self, worker: WorkerState) -> None:
        with self._lock:
            self._starting.discard(worker)
            self._wake_consumers()

    def remove_worker(self, worker: WorkerState, failure: Failure | None) -> None:
        with self._lock:
            if failure is not None and not worker.dismissed and self.failure is None:
                self.failure = failure
            self._starting.discard(worker)
            self._workers.pop(worker, None)
            self._mark_awake(worker)
            self._wake_consumers()
            self._wake()  # it may have been woken for work that it will not take

    def forget_dismissed(self) -> None:
        with self._lock:
            self._workers = {w: None for w in self._workers if w.assignment or not w.dismissed}
            self._starting = {w for w in self._starting if not w.dismissed}
            self._idle = {w: None for w in self._idle if not w.dismissed}

    @property
    def _all_started(self) -> bool:
        return all(worker.dismissed for worker in self._starting)

    # Waking

    def _wake(self) -> None:
        """Wake the consumers if they can go on, and one worker, which will wake the next."""
        if not self._buffers:
            return
        first = self._buffers[0]
        if self._consumers and (first.has_outcome or self._consumers_can_read):
            self._wake_consumers()
        reading = self._reading_worker
        if reading is not None and reading.idle and self._has_work_for(reading):
            self._wake_worker(reading)
        for worker in reversed(self._idle):  # the one that went idle last has the warmest cache
            if worker.dismissed:
                continue
            if self._has_work_for(worker):
                self._wake_worker(worker)
                return
            if not first.reader.personal:
                return

    @property
    def _consumers_can_read(self) -> bool:
        lent = self._lent
        return lent is not None and not lent.dismissed and self._has_work_for(lent)

    def _has_work_for(self, worker: WorkerState) -> bool:
        for buffer in self._buffers:
            if buffer.has_work(worker.role):
                return True
            if not buffer.reader.exhausted:
                # One that found no room sleeps untimed, and must learn how long to back off.
                return worker.delay is None and buffer.delay(worker.role) is not None
        return False

    def _wake_worker(self, worker: WorkerState) -> None:
        worker.wakeup.wake()  # first, so that Ctrl-C cannot leave it unlisted and asleep
        self._mark_awake(worker)

    def _mark_awake(self, worker: WorkerState) -> None:
        worker.idle = False
        self._idle.pop(worker, None)

    def _wake_consumers(self) -> None:
        for wakeup in self._consumers:
            wakeup.wake()
        self._consumers.clear()

    def wake_consumers(self) -> None:
        """It takes no lock, as thousands of workers that queue for it could delay a stop."""
        for wakeup in self._consumers[:]:
            wakeup.wake()

    # The controller

    def serve(self, run: EpochRun | None, buffers: Sequence[EpochBuffer]) -> None:
        """From now on, consumers take from `run`, and workers work on `buffers`."""
        with ctrl_c_deferred(), self._lock:  # or the workers could sleep through it
            self._serving = run if run is not None and run.under_way else None
            for buffer in self._buffers:  # while the caller still holds the earlier one
                buffer.earlier = None
            self._buffers = buffers
            for earlier, buffer in zip((None, *buffers), buffers, strict=False):
                buffer.earlier = earlier
            self._wake_consumers()
            self._wake()

    def halt(self) -> None:
        """Serve no more batches. It takes no lock."""
        self._serving = None
        self.wake_consumers()

    @property
    def buffers(self) -> Sequence[EpochBuffer]:
        return self._buffers

    def abandon_all_but(self, kept: Container[EpochBuffer]) -> None:
        with self._lock:
            for worker in self._workers:
                if worker.buffer is not None and worker.buffer not in kept:
                    worker.scope.abandoned = True
        self.close_readers(kept)

    def close_readers(self, kept: Container[EpochBuffer] = ()) -> None:
        """Have each closed by the thread that read it. It takes no lock, for finalisers."""
        for buffer, worker in self._read_by.copy().items():
            if buffer in kept:
                continue
            self._read_by.pop(buffer, None)
            if worker in self._workers:
                worker.to_close.append(buffer.reader.close)
                worker.wakeup.wake()

    def is_reading_in_vain(self, worker: WorkerState, kept: Container[EpochBuffer]) -> bool:
        """Whether it is in a read that nobody wants, and that no other read has to wait for."""
        with self._lock:
            buffer = worker.buffer
            return buffer is not None and buffer not in kept and buffer.reader.independent

    def clear_failure(self) -> None:
        with self._lock:
            self.failure = None

    def set_workers(self, count: int, awaited_rows: int = 0) -> None:
        """Park the workers beyond `count`, and fit the buffer's depth to the rest."""
        with self._lock:
            self._limits.fit(count, awaited_rows)
            if count != self._active:
                self._active = count
                for worker in self._workers:
                    self._wake_worker(worker)
            self._wake()

    def hold(self, held: bool) -> None:
        """Begin or end a time in which no worker is given a task."""
        with self._lock:
            self._holds += 1 if held else -1
            if not self._holds:
                for worker in self._workers:
                    self._wake_worker(worker)
                self._wake_consumers()

    def has_running(self, since: float, nearest: int) -> bool:
        """Whether another thread has a task of phase `nearest` or beyond, begun after `since`."""
        with self._lock:
            return any(
                worker.assignment.phase >= nearest and worker.began > since
                for worker in self._workers
                if worker.assignment is not None and worker.scope is not current.scope
            )

    def has_starting(self, since: float) -> bool:
        """Whether another thread is entering its worker_context, and began after `since`."""
        with self._lock:
            others = [worker for worker in self._starting if worker.scope is not current.scope]
            return any(worker.began > since for worker in others)

    def wake(self) -> None:
        with self._lock:
            self._wake()

    def resize(self, buffer: EpochBuffer, batch_size: int | None) -> None:
        with self._lock:
            buffer.resize(batch_size)

    def continue_in(self, buffer: EpochBuffer, position: Position) -> None:
        with self._lock:
            buffer.continue_in(position)

    def copy_of(self, position: Position) -> Position:
        with self._lock:
            return position.copy()

    # Reports

    def counters(self) -> Counters:
        with self._lock:
            counters, now = copy.copy(self._counters), time.perf_counter()
            running = [now - worker.began for worker in self._workers if worker.assignment]
            counters.running_tasks, counters.running_seconds = len(running), sum(running)
            counters.buffered_batches = sum(buffer.ready_batches for buffer in self._buffers)
            counters.buffered_bytes = sum(buffer.nbytes for buffer in self._buffers)
            counters.buffer_batches = self._limits.batches
            if counters.fetched_rows:
                limits = self._limits
                counters.fetches_that_fit = limits.nbytes / (limits.pace.bytes_per_fetch + 1)
            return counters

    def skipped(self) -> tuple[Skipped, ...]:
        with self._lock:
            return tuple(self._skipped)

    def record(self, timeline: Timeline | None) -> bool:
        """Record into `timeline`, or with None stop. False if another is being recorded."""
        with self._lock:
            if timeline is not None and self._timeline is not None:
                return False
            self._timeline = timeline
            return True

    def awaited(self) -> str:
        """What the next batch is waiting for, in words."""
        with self._lock:
            if self._counters.empty_calls:
                return f"a Fetcher that has returned None {self._counters.empty_calls} times"
            busy = [
                (task.phase, task.number, task.part or 0, worker.scope.describe())
                for worker in self._workers
                if (task := worker.assignment) is not None and worker.buffer in self._buffers[:1]
            ]
            return min(busy)[-1] if busy else "rows" if self._all_started else "a worker to start"
