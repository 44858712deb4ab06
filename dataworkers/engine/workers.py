"""What every worker has, and the usual kind: a thread."""

from __future__ import annotations

import abc
import logging
import threading
import time
import weakref
from collections import deque

from dataworkers.core.protocols import Executor, Role
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import current
from dataworkers.engine.records import WorkerState
from dataworkers.engine.scheduler import Scheduler
from dataworkers.environment.threads import join_by, worker_thread
from dataworkers.environment.wakeup import Wakeup
from dataworkers.work.tasks import drain
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")

_CPU_READING_INTERVAL = 0.005  # the thread's clock is a system call, too slow for every tiny task
NO_OUTCOME = Abandoned()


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
        self.thread = worker_thread(name, self._run)

    def _run(self) -> None:
        current.scope, self._thread_id = self.state.scope, threading.get_ident()
        try:
            while self._work():
                self._close_readers()
                self._wakeup.sleep(self.state.delay)
        finally:
            self.state.idle = False
            wake_next(self.to_wake)  # first, as what follows is user code
            self._close_readers()
            self._close_executor()

    def _close_readers(self) -> None:
        while self.state.to_close:
            self.state.to_close[0]()
            self.state.to_close.popleft()
            self.state.wakeup.wake()  # it was given no task meanwhile

    def _run_tasks(self, scheduler: Scheduler, code: UserCode) -> None:
        state, exchange, run = self.state, scheduler.exchange, self.executor.run
        assignment = exchange(state, NO_OUTCOME)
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
        state.wakeup.wake()
        if will_wake_next:
            return
