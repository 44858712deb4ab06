"""Workers that take turns on a few threads, as their tasks mostly wait for async calls."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from queue import Empty, SimpleQueue

from dataworkers.core.protocols import PreparingExecutor, Role
from dataworkers.core.results import Abandoned, Failure, Outcome
from dataworkers.core.scope import current
from dataworkers.engine.lifetime import join_by, live_threads
from dataworkers.engine.scheduler import Scheduler
from dataworkers.engine.workers import Worker
from dataworkers.work.user_code import UserCode


class SharedThread:
    """Gives each of its workers a step whenever that is woken, and ends when they all have."""

    def __init__(self, name: str) -> None:
        self.workers: list[AsyncWorker | None] = []  # all are added before it starts
        self.woken: SimpleQueue[int] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def _run(self) -> None:
        live_threads.add(self.thread)
        try:
            self._serve_workers()
        except Abandoned:  # the interpreter is exiting, and has waited long enough
            pass
        finally:
            live_threads.discard(self.thread)

    def _serve_workers(self) -> None:
        left = len(self.workers)
        due = dict.fromkeys(range(left), 0.0)  # when each needs a step though nobody wakes it
        while left:
            number = self._next_turn(due)
            if (worker := self.workers[number]) is None:
                continue
            if not worker.step():
                self.workers[number], left = None, left - 1
            elif worker.state.delay is not None:
                due[number] = time.monotonic() + worker.state.delay

    def _next_turn(self, due: dict[int, float]) -> int:
        number = min(due, key=due.__getitem__, default=None)
        seconds = None if number is None else due[number] - time.monotonic()
        if seconds is None or seconds > 0:
            with contextlib.suppress(Empty):
                number = self.woken.get(True, seconds)
        assert number is not None
        due.pop(number, None)
        return number


class _Turn:
    """Wakes one worker of a shared thread. Like a worker's own queue, it takes no lock."""

    def __init__(self, woken: SimpleQueue[int], number: int) -> None:
        self._woken, self._number = woken, number

    def put(self, item: None = None) -> None:
        self._woken.put(self._number)


class AsyncWorker(Worker):
    """Between steps it holds the scheduler and the code weakly, as a `ThreadWorker` does."""

    executor: PreparingExecutor

    def __init__(
        self,
        name: str,
        role: Role,
        executor: PreparingExecutor,
        scheduler: Scheduler,
        code: UserCode,
        shared: SharedThread,
    ) -> None:
        super().__init__(name, role, executor)
        self.state.wakeup = self._turn = _Turn(shared.woken, len(shared.workers))
        shared.workers.append(self)
        self._thread = shared.thread
        self._scheduler, self._code = weakref.ref(scheduler), weakref.ref(code)
        self._entered = self._ended = False

    def step(self) -> bool:
        """Finish the task whose calls have ended, and begin the next. False if it has ended."""
        if not self.executor.is_ready:
            return True
        current.scope, began = self.state.scope, time.thread_time()
        if not self._work():
            self.state.idle = False
            self._close_executor()
            self._ended = True
        self.cpu_seconds += time.thread_time() - began
        return not self._ended

    def _work(self) -> bool:
        scheduler, code, failure = self._scheduler(), self._code(), None
        if scheduler is None or code is None:
            return False
        try:
            if not self._entered and not self.state.dismissed:
                self._entered = True
                if (failure := self.executor.enter(code)) is None:
                    scheduler.worker_started(self.state)
            if failure is None and self._begin_next_task(scheduler, code):
                return True
        except BaseException as error:
            failure = Failure.caught(error, f"{self.name} itself")
        if failure is None and not self.state.dismissed:
            return True
        scheduler.remove_worker(self.state, failure)
        return False

    def _begin_next_task(self, scheduler: Scheduler, code: UserCode) -> bool:
        outcome: Outcome = Abandoned()
        if (prepared := self.state.assignment) is not None:
            outcome = self.executor.run(prepared.task, code)
        if (assignment := scheduler.exchange(self.state, outcome)) is not None:
            self.executor.prepare(assignment.task, code, self._turn.put)
        return assignment is not None

    def dismiss(self) -> None:
        super().dismiss()
        self._turn.put()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._ended

    def join(self, deadline: float) -> None:
        join_by(self._thread, deadline)

    def report(self) -> str:
        if self.state.idle:
            return f"{self.name} is idle"
        stack = self.executor.stack(self._thread.ident or 0)
        return f"{self.name} is in {self.state.scope.describe()}:\n{stack}"
