"""The workers of a loader from a start to a stop, and the queues from which they take tasks.

It has no lock, so neither Ctrl-C nor a finaliser can leave one held. Jobs move only by single
operations on deques and dicts, which are atomic. Whoever adds a job wakes a worker afterwards, and
a worker says that it is idle before it looks at the queues for the last time.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Scope, current
from dataworkers.engine.timeline import Timeline
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.threads import WorkerThread, join_by, seconds_until
from dataworkers.environment.wakeup import Signal, Wakeup
from dataworkers.executors.local import LocalExecutor, Step
from dataworkers.stats import Usage
from dataworkers.work.tasks import HERE, READER, Future, Outcome, Phase, Pool, Result, Task
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")
_CPU_READING_INTERVAL = 0.005  # The thread's clock is a system call, too slow for every tiny task.
_PATIENCE_WITH_A_READ = 0.2
_MOST_REPORTS = 8  # Listing a stack takes longer the more threads there are.


@dataclass(slots=True, eq=False)
class Job:
    """A task on its way through one or more workers."""

    task: Task
    session: Session
    worker: int | None
    then: Callable[[Future], None] | None
    future: Future = field(default_factory=Future)
    began: float = 0.0
    must_finish: bool = False
    cancel_await: Callable[[], None] | None = None

    def finish(self, outcome: Outcome) -> None:
        self.future.outcome = outcome
        if self.then is not None:
            self.then(self.future)
        elif self.session.is_waiting:
            self.session.wake()


class Worker:
    """A thread, or the part that a consumer's or a schedule's thread plays while it runs a task."""

    def __init__(self, name: str, executor: LocalExecutor, enters: bool = True) -> None:
        """With `enters`, it enters the `worker_context` before its first task."""
        self.name, self.executor, self.must_enter = name, executor, enters
        self.number = executor.scope.worker_id
        self.jobs: deque[Job] = deque()  # that only it may take
        self.wakeup = Wakeup()
        self.thread: threading.Thread | None = None
        self.turn = threading.RLock()  # of the consumers, if it has no thread
        self.busy_since: float | None = None
        self.job: Job | None = None
        self.at_exit: Callable[[], None] | None = None
        self.is_retired = False
        self.tasks = self.rows = 0
        self.cpu_seconds = self.task_seconds = self.assembly_seconds = 0.0

    @property
    def is_alive(self) -> bool:
        return self.busy_since is not None if self.thread is None else self.thread.is_alive()

    @property
    def usage(self) -> Usage:
        own = self.tasks, self.rows, self.task_seconds, self.assembly_seconds
        return Usage(self.cpu_seconds, self.executor.scope.calls, (), *own)

    def is_stuck(self) -> bool:
        """Whether it fails to give up a task that was cancelled, for which this waits briefly."""
        deadline = time.monotonic() + _PATIENCE_WITH_A_READ
        while self.job is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.job is not None

    def report(self) -> str:
        """What it is doing, for a timeout or a slow stop."""
        if self.busy_since is None or not self.is_alive:
            return f"{self.name} is idle"
        if self.thread is None:
            return f"{self.name}, on a consumer's thread, is in {self.executor.describe()}"
        stack = self.executor.stack(self.thread.ident or 0)
        return f"{self.name} is in {self.executor.describe()}:\n{stack}"

    def close(self) -> None:
        try:
            if self.at_exit is not None:
                self.at_exit()
            self.executor.close()
        except (Exception, SystemExit):  # No consumer is left to raise it to.
            log.exception("%s: leaving its worker_context failed", self.name)
        self.at_exit = None


class WorkerPool:
    """Runs jobs on workers. Idle ones hold no user object, which could keep the loader alive."""

    def __init__(
        self, name: str, code: UserCode, consumers: Signal, new_scope: Callable[[], Scope]
    ) -> None:
        self.name, self.consumers, self.new_scope = f"dataworkers-{name}", consumers, new_scope
        self.workers: list[Worker] = []  # by id
        self.reader: Worker | None = None  # of the user's stream or sampler
        self.inline: Worker | None = None  # the only worker, if consumers run all tasks
        self.others: list[Worker] = []  # which take no jobs from the queues
        self.earlier = Usage()  # of those that have ended
        self.session: Session | None = None
        self.failure: Failure | None = None  # of a worker, rather than of a task
        self.active = ENDLESS  # Workers with higher ids are parked.
        self.idle_calls = 0  # of a Fetcher, since it last gave something
        self.timeline: Timeline | None = None
        self.is_dismissed = False
        self.running: dict[Job, Worker] = {}  # in the order in which they began
        self.starting: set[Worker] = set()  # still entering their worker_context
        self._code = weakref.ref(code)
        self._urgent: deque[Job] = deque()
        self._shared: deque[Job] = deque()
        self._idle: dict[Worker, None] = {}
        self._holds: list[None] = []  # While there are any, no job begins.

    # Starting

    @ctrl_c_deferred()  # A worker that is listed but was never started would never work or end.
    def add_thread(self, executor: LocalExecutor) -> None:
        self.workers.append(worker := Worker(f"{self.name}-{len(self.workers)}", executor))
        self.starting.add(worker)
        self._start(worker)

    def add_inline(self, executor: LocalExecutor) -> None:
        self.inline = Worker(f"{self.name}-0", executor)
        self.workers.append(self.inline)

    @ctrl_c_deferred()
    def add_reader(self, executor: LocalExecutor, has_thread: bool) -> None:
        """Add the stream's reader, in place of any that is stuck in a read which nobody wants."""
        if (old := self.reader) is not None:
            old.is_retired = True
            old.wakeup.wake()
            self.others.append(old)
        self.reader = Worker(f"{self.name}-reader", executor, enters=False)
        if has_thread:
            self._start(self.reader)

    def add_other(self, worker: Worker) -> None:
        """Track a worker that takes no jobs, and keep only the totals of those that have ended."""
        for old in [old for old in self.others if not old.is_alive]:
            self.others.remove(old)
            self.earlier = self.earlier.plus(old.usage)
        self.others.append(worker)

    def _start(self, worker: Worker) -> None:
        worker.busy_since = time.perf_counter()
        worker.thread = WorkerThread(worker.name, partial(self._work, worker))
        start_thread(worker.thread)

    def activate(self, count: int) -> None:
        if count != self.active:
            self.active = count
            self._wake_all()

    def hold(self, held: bool) -> None:
        """Begin or end a time in which no worker begins a task."""
        self._holds.append(None) if held else self._holds.pop()
        if not self._holds:
            self._wake_all()

    def _wake_all(self) -> None:
        for worker in self.everyone:
            worker.wakeup.wake()
        self.consumers.wake()

    @property
    def everyone(self) -> list[Worker]:
        return [*self.workers, *filter(None, [self.reader]), *self.others]

    # The queues

    def put(self, job: Job, first: bool = False) -> None:
        if job.worker is None:
            queue = (
                self._urgent
                if job.task.phase is Phase.ASSEMBLE or job.must_finish
                else self._shared
            )
            queue.appendleft(job) if first else queue.append(job)
            self._wake_one()
        else:
            is_read = job.worker == READER and self.reader is not None
            worker = (
                self.reader if is_read else self.workers[max(job.worker, 0) % len(self.workers)]
            )
            assert worker is not None
            queue = worker.jobs
            queue.appendleft(job) if first else queue.append(job)
            (self.consumers if worker.thread is None else worker.wakeup).wake()
        if job.session.is_cancelled and not job.must_finish:
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # A worker has it.
                queue.remove(job)
                self._finish(job, Abandoned())

    def _wake_one(self) -> None:
        with contextlib.suppress(KeyError):  # The one that went idle last has the warmest cache.
            self._idle.popitem()[0].wakeup.wake()

    def cancel(self) -> None:
        """Drop the jobs that wait, and tell those that run that they are not wanted."""
        for queue in (self._urgent, self._shared, *(worker.jobs for worker in self.everyone)):
            for job in list(iter(partial(_pop, queue), None)):
                self.put(job) if job.must_finish else self._finish(job, Abandoned())
        for job, worker in self.running.copy().items():
            if worker.job is job:
                worker.executor.abandon(True)
            if (cancel := job.cancel_await) is not None and not job.must_finish:
                cancel()

    def _next_job(self, worker: Worker) -> Job | None:
        takes_any = worker.number < self.active and worker is not self.reader
        for queue in (self._urgent, worker.jobs, self._shared) if takes_any else (worker.jobs,):
            if queue and not self._holds and (job := _pop(queue)):
                return job
        return None

    # Working

    def _work(self, worker: Worker) -> None:
        current.scope, read_at = worker.executor.scope, 0.0
        try:
            is_ready = self._enter(worker)
            while is_ready and not worker.is_retired:
                # This comes before the look at `_holds`, so a fork waits for any job it misses.
                worker.busy_since = now = time.perf_counter()
                job = self._next_job(worker)
                if job is None or now >= read_at:
                    worker.cpu_seconds, read_at = time.thread_time(), now + _CPU_READING_INTERVAL
                if job is not None:
                    self._idle.pop(worker, None)
                    if self._idle and (self._urgent or self._shared):
                        self._wake_one()
                    self.run(worker, job)
                    del job
                elif self.is_dismissed and not any(
                    job.must_finish and job.cancel_await for job in self.running.copy()
                ):
                    break
                else:
                    self._rest(worker)
        except BaseException as error:
            self._fail(Failure.caught(error, f"{worker.name} itself"))
        finally:
            self._idle.pop(worker, None)
            self._wake_one()  # Thousands that woke at once would keep a stop waiting for the GIL.
            worker.close()

    def _rest(self, worker: Worker) -> None:
        worker.busy_since = None
        if worker.number >= self.active and not self.is_dismissed:
            self._idle.pop(worker, None)
            self._wake_one()  # It may have been woken for a job that it must not take.
        elif worker not in self._idle and worker is not self.reader:
            self._idle[worker] = None
            return
        worker.wakeup.sleep(None)

    def _enter(self, worker: Worker) -> bool:
        code = self._code()
        failure = worker.executor.enter(code) if worker.must_enter and code is not None else None
        if (
            failure is not None
            and isinstance(failure.error, KeyboardInterrupt)
            and worker.thread is None
        ):
            raise failure.error
        worker.must_enter = failure is not None
        if failure is not None:
            self._fail(failure)
        self.starting.discard(worker)
        self.consumers.wake()
        return failure is None

    def _fail(self, failure: Failure) -> None:
        if not self.is_dismissed and self.failure is None:
            self.failure = failure
        self.consumers.wake()

    def run(self, worker: Worker, job: Job) -> None:
        """Take the job one step further."""
        task, executor, code = job.task, worker.executor, self._code()
        began = time.perf_counter()
        worker.job, self.running[job], job.began = job, worker, job.began or began
        if executor.scope.abandoned:
            executor.abandon(False)
        step: Step = Abandoned()
        try:
            if code is not None and (job.must_finish or not job.session.is_cancelled):
                job.must_finish |= not task.is_repeatable
                step = executor.run(task, code)
                while worker is self.inline and not isinstance(step, Outcome):
                    step = (
                        executor.run(step, code)
                        if isinstance(step, Task)
                        else _awaited(executor, step)
                    )
        finally:
            worker.job, job.cancel_await = None, None
            ended = time.perf_counter()
            self._count(worker, job, step, began, ended)
            if inspect.isawaitable(step) and code is not None:
                job.cancel_await = _nothing  # No worker may leave before the job is back.
                cancel = executor.begin_awaiting(step, code, partial(self._go_on, job))
                job.cancel_await = cancel
                if job.session.is_cancelled and not job.must_finish:
                    cancel()
            else:
                self._go_on(job, step)
        if (
            worker.thread is None
            and type(step) is Failure
            and isinstance(step.error, KeyboardInterrupt)
        ):
            raise step.error

    def _go_on(self, job: Job, step: Step) -> None:
        if isinstance(step, Task):
            job.task, job.worker = step, job.worker if step is job.task else None
            self.put(job, first=True)
        elif isinstance(step, Outcome):
            is_interrupt = type(step) is Failure and isinstance(step.error, KeyboardInterrupt)
            is_given_up = is_interrupt and self.running[job].thread is None
            self._finish(job, Abandoned() if is_given_up else step)

    def _finish(self, job: Job, outcome: Outcome) -> None:
        self.running.pop(job, None)
        job.finish(outcome)
        if job.must_finish and self.is_dismissed:
            self._wake_one()

    def _count(self, worker: Worker, job: Job, step: Step, began: float, ended: float) -> None:
        phase = job.task.phase
        if job.future.seconds and phase is not Phase.ASSEMBLE and worker.executor.scope.awaiter:
            began = job.began + job.future.seconds  # Its time on the event loop counts too.
        job.future.seconds += ended - began
        worker.task_seconds += ended - began
        if phase is Phase.ASSEMBLE:
            worker.assembly_seconds += ended - began
        if isinstance(step, Result):
            worker.tasks += 1
            worker.rows += 0 if phase is Phase.ASSEMBLE else step.rows
            self.idle_calls = self.idle_calls + 1 if step.is_idle else 0
        if (timeline := self.timeline) is not None:
            timeline.task(worker.name.rpartition("-")[2], phase.value, began, ended)

    # On a consumer's or a schedule's thread

    def as_worker(self, worker: Worker, work: Callable[[], object]) -> bool:
        """Do `work` as a worker that has no thread. False if another consumer is at it."""
        outer, began = current.scope, time.thread_time()
        try:
            if worker.busy_since is not None or not worker.turn.acquire(False):
                return False
        except KeyboardInterrupt:  # It struck as `acquire` returned.
            release_leaked(worker.turn)
            raise
        try:
            worker.busy_since, current.scope = time.perf_counter(), worker.executor.scope
            if not worker.must_enter or (not self.is_dismissed and self._enter(worker)):
                work()
        finally:
            worker.busy_since, current.scope = None, outer
            worker.turn.release()
            worker.cpu_seconds += time.thread_time() - began
            if self.is_dismissed:
                self._close_unless_busy(worker)
            self.consumers.wake()
        return True

    def read_for_workers(self) -> bool:
        """Run the next of the reads that are left to consumers. False if there is none to run."""
        reader = self.reader
        if reader is None or reader.thread is not None or not reader.jobs:
            return False
        return self.as_worker(reader, partial(self._run_next, reader))

    def _run_next(self, worker: Worker) -> None:
        if (job := _pop(worker.jobs)) is not None:
            self.run(worker, job)

    # Stopping

    def dismiss(self) -> None:
        """Tell the workers to end. It waits for nothing, so a finaliser may call it."""
        self.is_dismissed = True
        for worker in self.everyone:
            worker.executor.dismiss()
        if self.session is not None:
            self.session.cancel()
        self._wake_one()
        for worker in self.everyone:
            if worker.thread is None:
                self._close_unless_busy(worker)
            elif worker not in self._idle:
                worker.wakeup.wake()

    def _close_unless_busy(self, worker: Worker) -> None:
        if worker.turn.acquire(False):
            try:
                if worker.busy_since is None:
                    worker.close()
            finally:
                worker.turn.release()

    def join(self, deadline: float) -> None:
        for worker in self.everyone:
            if worker.thread is not None:
                join_by(worker.thread, deadline)
            elif worker.turn.acquire(True, seconds_until(deadline)):
                worker.turn.release()

    def end_by(self, deadline: float) -> list[str]:
        """Wait for the dismissed workers, and report on those that have not ended by then."""
        workers = self.everyone
        try:
            for worker in workers:
                worker.executor.give_up_at(math.inf)  # not before its stack has been taken
            self.join(deadline)
            return (self.report() or [f"{self.name} is ending"]) if self.is_alive else []
        finally:
            for worker in workers:
                worker.executor.give_up_at(min(deadline, time.monotonic()))

    @property
    def is_alive(self) -> bool:
        return any(worker.is_alive for worker in self.everyone)

    # Reports

    def usage(self) -> tuple[Usage, Usage]:
        """Return the usage of the workers' threads, and of what works for them elsewhere."""
        workers = self.everyone
        columns = zip(self.earlier, *(worker.usage for worker in workers), strict=True)
        local = Usage(*(sum(column[1:], column[0]) for column in columns))
        remote = filter(any, (worker.executor.remote_usage() for worker in workers))
        return local, reduce(Usage.plus, remote, Usage())

    def awaited(self) -> str:
        """What the next batch is waiting for, in words."""
        if self.idle_calls:
            return f"a Fetcher that has returned None {self.idle_calls} times"
        if self.workers and (call := self.workers[0].executor.awaited_call()):
            return call[0]
        busy = [worker for job, worker in self.running.copy().items() if worker.job is job]
        if busy:
            return busy[0].executor.describe()
        return "a worker to start" if self.starting else "rows"

    def report(self) -> list[str]:
        """Say what each worker is doing, beginning with those that have been busy for longest."""
        workers = [w for w in self.everyone if w.job is not None or w not in self.others]
        workers = [w for w in workers if w.is_alive or not self.is_dismissed]
        workers.sort(key=lambda worker: worker.busy_since or math.inf)
        reports = [worker.report() for worker in workers[:_MOST_REPORTS]]
        if self.workers and (call := self.workers[0].executor.awaited_call()):
            reports.insert(0, f"{self.name} is in {call[0]}:\n{call[1]()}")
        if len(workers) > _MOST_REPORTS:
            reports.append(f"and {len(workers) - _MOST_REPORTS} more")
        return reports


def _nothing() -> None:
    pass


def _awaited(executor: LocalExecutor, step: Step) -> Step:
    scope = executor.scope
    assert scope.awaiter is not None and inspect.isawaitable(step)
    try:
        return scope.awaiter.wait_for(step, scope)
    except Abandoned as abandoned:
        return abandoned
    except BaseException as error:
        return Failure.caught(error, scope.describe())


def _pop(queue: deque[Job]) -> Job | None:
    """Take the first job, if any. A look beforehand would race with other threads."""
    try:
        return queue.popleft()
    except IndexError:
        return None


def start_thread(thread: threading.Thread) -> None:
    """Start `thread`. The caller defers Ctrl-C, from before it records that there is one."""
    # Where threads inherit context variables, their values could keep the loader alive.
    contextvars.Context().run(thread.start)


class Session(Pool):
    """The pool as one schedule sees it. A new one begins only once the last is cancelled."""

    def __init__(self, pool: WorkerPool) -> None:
        self.is_cancelled = self.is_waiting = False
        self.patient_until = math.inf  # With no workers, a consumer's `wait` gives up then.
        self.wakeup = Wakeup()
        self.here: Worker | None = None  # the schedule's thread
        self._pool, pool.session = pool, self

    def submit(
        self, task: Task, worker: int | None = None, then: Callable[[Future], None] | None = None
    ) -> Future:
        job, pool = Job(task, self, worker, then), self._pool
        if (caller := pool.inline or (self.here if worker == HERE else None)) is not None:
            pool.run(caller, job)
        else:
            pool.put(job)
        return job.future

    def wait(self, is_ready: Callable[[], object], timeout: float | None = None) -> None:
        until = math.inf if timeout is None else time.perf_counter() + timeout
        self.is_waiting = True
        try:
            while self.is_cancelled or not is_ready():
                now = time.perf_counter()
                if self.is_cancelled or now >= self.patient_until:
                    raise Abandoned
                if now >= until:
                    return
                end = min(until, self.patient_until)
                self.wakeup.sleep(None if end == math.inf else end - now)
        finally:
            self.is_waiting = False

    def wake(self) -> None:
        self.wakeup.wake()

    def cancel(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            self.wake()
            self._pool.cancel()
