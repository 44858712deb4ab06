"""Workers that share a few threads, as their tasks mostly wait for async calls."""

from __future__ import annotations

import threading
import time
from collections import deque
from queue import SimpleQueue

from dataworkers.core.protocols import PreparingExecutor, Role
from dataworkers.core.results import Abandoned, Outcome
from dataworkers.core.scope import current
from dataworkers.engine.scheduler import Scheduler
from dataworkers.engine.workers import BackgroundWorker
from dataworkers.environment.threads import join_by, worker_thread
from dataworkers.work.tasks import drain
from dataworkers.work.user_code import UserCode


class SharedThreads:
    """Whichever is free gives a woken worker its step, so one that blocks holds up no other."""

    def __init__(self, name: str, threads: int, workers: int) -> None:
        self.workers: list[AsyncWorker] = []  # all are added before the threads start
        self.woken: SimpleQueue[int] = SimpleQueue()
        self.threads = [
            worker_thread(f"{name}-{number}", self._run) for number in range(min(threads, workers))
        ]
        # A token for each worker beyond the number of threads. A worker that ends takes one, and
        # once none is left, its thread ends with it.
        self._surplus = deque(range(workers - len(self.threads)))

    def _run(self) -> None:
        while not (self.workers[self.woken.get()].take_turn() and self._is_spare()):
            pass

    def _is_spare(self) -> bool:
        return next(drain(self._surplus), None) is None


class _Turn:
    """Wakes one worker. Like a thread's own `Wakeup`, it never waits."""

    def __init__(self, woken: SimpleQueue[int], number: int) -> None:
        self._woken, self._number = woken, number
        self.has_timer = False

    def wake(self) -> None:
        self._woken.put(self._number)

    def end_timer(self) -> None:
        self.has_timer = False
        self.wake()


class AsyncWorker(BackgroundWorker):
    executor: PreparingExecutor

    def __init__(
        self,
        name: str,
        role: Role,
        executor: PreparingExecutor,
        scheduler: Scheduler,
        code: UserCode,
        shared: SharedThreads,
    ) -> None:
        super().__init__(name, role, executor, scheduler, code)
        self.state.wakeup = self._turn = _Turn(shared.woken, len(shared.workers))
        shared.workers.append(self)
        self._threads = shared.threads
        self._stepping = threading.Lock()  # nobody waits for it
        self._is_due = self._ended = False
        self._turn.wake()

    def take_turn(self) -> bool:
        """True if it ends in this turn. If another thread is in its step, that makes one more."""
        self._is_due = True
        while self._is_due and not self._ended and self._stepping.acquire(False):
            try:
                self._is_due = False
                if not self._ended and self.executor.is_ready and self._step_ends_it():
                    return True
            finally:
                self._stepping.release()
        return False

    def _step_ends_it(self) -> bool:
        current.scope, began = self.state.scope, time.thread_time()
        self._thread_id = threading.get_ident()
        # One that is dismissed before its first step skips the worker_context, or each worker
        # would enter and leave it in turn.
        self._entered |= self.state.dismissed
        if not self._work():
            self.state.idle = False
            self._close_executor()
            self._ended = True
        elif self.state.delay is not None and not self._turn.has_timer:
            self._turn.has_timer = True
            self.executor.call_later(self.state.delay, self._turn.end_timer)
        self.cpu_seconds += time.thread_time() - began
        return self._ended

    def _run_tasks(self, scheduler: Scheduler, code: UserCode) -> None:
        """Finish the task whose calls have ended, and begin the next."""
        outcome: Outcome = Abandoned()
        if (prepared := self.state.assignment) is not None:
            outcome = self.executor.run(prepared.task, code)
        if (assignment := scheduler.exchange(self.state, outcome)) is not None:
            self.executor.prepare(assignment.task, code, self._turn.wake)

    def dismiss(self) -> None:
        super().dismiss()
        self._turn.wake()

    @property
    def alive(self) -> bool:
        return not self._ended and any(thread.is_alive() for thread in self._threads)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            join_by(thread, deadline)
