"""A worker: a thread, or the consumer's own thread when there are none."""

from __future__ import annotations

import abc
import logging
import threading
import time
import weakref
from collections import deque

from dataworkers.core.protocols import READ, Executor, Role
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import current
from dataworkers.engine.lifetime import join_by, live_threads, seconds_until
from dataworkers.engine.records import Wakeup, WorkerState, sleep
from dataworkers.engine.scheduler import Scheduler
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.errors import WorkerError
from dataworkers.work.tasks import drain
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")

_CPU_READING_INTERVAL = 0.005  # the thread's clock is a system call, too slow for every tiny task
_NO_OUTCOME = Abandoned()


class Worker(abc.ABC):
    def __init__(self, name: str, role: Role, executor: Executor) -> None:
        self.name = name
        self.executor = executor
        self.state = WorkerState(role, executor.scope)
        self.cpu_seconds = 0.0

    @property
    @abc.abstractmethod
    def alive(self) -> bool: ...

    @abc.abstractmethod
    def join(self, deadline: float) -> None: ...

    @abc.abstractmethod
    def report(self) -> str:
        """What it is doing, for a timeout or a slow stop."""

    def dismiss(self) -> None:
        """It takes no lock, as a finaliser may call this on a thread that holds it."""
        self.state.dismissed = self.state.scope.abandoned = True
        self.executor.dismiss()

    def _close_executor(self) -> None:
        try:
            self.executor.close()
        except (Exception, SystemExit):  # no consumer is left to raise it to
            log.exception("%s: leaving its worker_context failed", self.name)


class BackgroundWorker(Worker):
    """While it sleeps it holds the scheduler and the code weakly, and so holds no user object.

    A loader can then be collected even if its own functions refer to it, as methods often do.
    """

    def __init__(
        self, name: str, role: Role, executor: Executor, scheduler: Scheduler, code: UserCode
    ) -> None:
        super().__init__(name, role, executor)
        self._scheduler, self._code = weakref.ref(scheduler), weakref.ref(code)
        self._entered = False
        self._thread_id = 0

    def _work(self) -> bool:
        """Do what there is to do for now. False if this worker is to end."""
        scheduler, code, failure = self._scheduler(), self._code(), None
        if scheduler is None or code is None:
            return False
        try:
            if not self._entered:
                self._entered = True
                failure = self.executor.enter(code) if self.state.role.works else None
                if failure is None:
                    scheduler.worker_started(self.state)
            if failure is None:
                self._run_tasks(scheduler, code)
        except BaseException as error:
            failure = Failure.caught(error, f"{self.name} itself")
        if failure is None and (self.state.assignment or not self.state.dismissed):
            return True
        scheduler.remove_worker(self.state, failure)
        return False

    @abc.abstractmethod
    def _run_tasks(self, scheduler: Scheduler, code: UserCode) -> None: ...

    def report(self) -> str:
        if self.state.idle or not self.alive:
            return f"{self.name} is idle"
        stack = self.executor.stack(self._thread_id)
        return f"{self.name} is in {self.state.scope.describe()}:\n{stack}"


class ThreadWorker(BackgroundWorker):
    def __init__(
        self, name: str, role: Role, executor: Executor, scheduler: Scheduler, code: UserCode
    ) -> None:
        super().__init__(name, role, executor, scheduler, code)
        self.state.wakeup = self._wakeup = Wakeup()
        self.to_wake: deque[WorkerState] = deque()  # those dismissed with it that still sleep
        # A daemon, so that a worker that is stuck in user code cannot hold up the exit.
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def _run(self) -> None:
        current.scope, self._thread_id = self.state.scope, threading.get_ident()
        live_threads.add(self.thread)
        try:
            self._work_until_dismissed()
        except Abandoned:  # the interpreter is exiting, and has waited long enough
            pass
        finally:
            live_threads.discard(self.thread)

    def _work_until_dismissed(self) -> None:
        try:
            while self._work():
                self._close_readers()
                sleep(self._wakeup, self.state.delay)
        finally:
            self.state.idle = False
            wake_next(self.to_wake)  # first, as what follows is user code
            self._close_readers()
            self._close_executor()

    def _close_readers(self) -> None:
        while self.state.to_close:
            self.state.to_close[0]()
            self.state.to_close.popleft()
            self.state.wakeup.put(None)  # it was given no task meanwhile

    def _run_tasks(self, scheduler: Scheduler, code: UserCode) -> None:
        state, exchange, run = self.state, scheduler.exchange, self.executor.run
        assignment = exchange(state, _NO_OUTCOME)
        read_at = state.began + _CPU_READING_INTERVAL
        while assignment is not None:
            assignment = exchange(state, run(assignment.task, code))
            if assignment is None or state.began >= read_at:
                self.cpu_seconds = time.thread_time()
                read_at = state.began + _CPU_READING_INTERVAL

    @property
    def alive(self) -> bool:
        return self.thread.is_alive()

    def join(self, deadline: float) -> None:
        join_by(self.thread, deadline)


def wake_next(sleeping: deque[WorkerState]) -> None:
    """Dismissed workers wake each other in turn.

    Thousands that woke at once would keep the thread that stops them waiting for the GIL.
    """
    for state in drain(sleeping):
        # One that is busy may be stuck in user code, and one that has left wakes nobody.
        will_wake_next = state.idle and not state.to_close
        state.wakeup.put(None)
        if will_wake_next:
            return


class InlineWorker(Worker):
    """With `workers=0`, a waiting consumer runs one task at a time itself."""

    def __init__(self, name: str, executor: Executor, entered: bool = False) -> None:
        super().__init__(name, Role(0, reads=True), executor)
        self._turn = threading.RLock()
        self._at_work = False
        self._entered = entered

    @property
    def alive(self) -> bool:
        return self._at_work

    def work(self, scheduler: Scheduler, code: UserCode, furthest: int = READ) -> bool:
        """Take one task as far towards the consumer as it goes. False if there was none."""
        if self._at_work or not self._turn.acquire(False):
            return False  # another consumer is at it, and will wake this one when it is done
        outer, worked, began = current.scope, True, time.thread_time()
        try:
            self._at_work, current.scope = True, self.state.scope
            if not self._entered and not self.state.dismissed:
                self._enter(scheduler, code)
            if self._entered:
                worked = self._run_tasks(scheduler, code, furthest)
        finally:
            self._at_work, current.scope = False, outer
            self._turn.release()
            self.cpu_seconds += time.thread_time() - began
            if self.state.dismissed:
                self.dismiss()
            if worked:
                scheduler.wake_consumers()
        return worked

    def _enter(self, scheduler: Scheduler, code: UserCode) -> None:
        failure = self.executor.enter(code)
        if failure is None:
            with ctrl_c_deferred():
                self._entered = True
                scheduler.worker_started(self.state)
        elif isinstance(failure.error, KeyboardInterrupt):
            raise failure.error
        else:
            scheduler.remove_worker(self.state, failure)

    def _run_tasks(self, scheduler: Scheduler, code: UserCode, furthest: int) -> bool:
        state = self.state
        try:
            assignment = scheduler.exchange(state, _NO_OUTCOME, furthest)
            if assignment is None:
                return False
            while assignment is not None:
                outcome = self.executor.run(assignment.task, code)
                if type(outcome) is Failure and isinstance(outcome.error, KeyboardInterrupt):
                    raise outcome.error
                assignment = scheduler.exchange(state, outcome, assignment.phase - 1)
        except KeyboardInterrupt:
            reading = state.assignment is not None and state.assignment.phase == READ
            scheduler.exchange(state, self._broken_iterator() if reading else _NO_OUTCOME, -1)
            raise
        return True

    def _broken_iterator(self) -> Failure:
        where = self.state.scope.describe()
        error = WorkerError(
            f"Ctrl-C interrupted {where}, and an iterator cannot go on after that; call "
            "loader.load_state_dict(loader.state_dict()) to replay it, or use workers=1"
        )
        return Failure(error, None, where)

    def dismiss(self) -> None:
        super().dismiss()
        if self._turn.acquire(False):
            try:
                if not self._at_work:
                    self._close_executor()
            finally:
                self._turn.release()

    def join(self, deadline: float) -> None:
        if self._turn.acquire(True, seconds_until(deadline)):
            self._turn.release()
            self.dismiss()

    def report(self) -> str:
        doing = f"is in {self.state.scope.describe()}" if self._at_work else "is idle"
        return f"{self.name}, on a consumer's thread, {doing}"
