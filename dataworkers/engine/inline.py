"""With `workers=0`, the consumer's own thread is the worker."""

from __future__ import annotations

import threading
import time

from dataworkers.core.protocols import READ, Assignment, Executor, Role
from dataworkers.core.results import Failure, Outcome
from dataworkers.core.scope import current
from dataworkers.engine.scheduler import Scheduler
from dataworkers.engine.workers import NO_OUTCOME, Worker
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.threads import seconds_until
from dataworkers.errors import WorkerError
from dataworkers.work.user_code import UserCode


class InlineWorker(Worker):
    """A waiting consumer runs one task at a time itself."""

    def __init__(
        self, name: str, executor: Executor, entered: bool = False, works: bool = True
    ) -> None:
        """Unless it `works`, it only reads the user's stream or sampler."""
        super().__init__(name, Role(0, reads=True, works=works), executor)
        self._turn = threading.RLock()
        self._at_work = False
        self._entered = entered

    @property
    def alive(self) -> bool:
        return self._at_work

    def work(self, scheduler: Scheduler, code: UserCode, furthest: int = READ) -> bool:
        """Take one task as far towards the consumer as it goes. False if there was none."""
        if self._at_work:
            return False  # another consumer is at it, and will wake this one when it is done
        outer, worked, began = current.scope, True, time.thread_time()
        try:
            if not self._turn.acquire(False):
                return False
        except KeyboardInterrupt:  # it struck as `acquire` returned
            release_leaked(self._turn)
            raise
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
        try:
            assignment = self._exchange(scheduler, NO_OUTCOME, furthest)
            if assignment is None:
                return False
            while assignment is not None:
                outcome = self.executor.run(assignment.task, code)
                if type(outcome) is Failure and isinstance(outcome.error, KeyboardInterrupt):
                    raise outcome.error
                assignment = self._exchange(scheduler, outcome, assignment.phase - 1)
        except KeyboardInterrupt:
            self._give_up_task(scheduler)
            raise
        return True

    def _exchange(self, scheduler: Scheduler, outcome: Outcome, furthest: int) -> Assignment | None:
        return scheduler.exchange(self.state, outcome, furthest)

    def _give_up_task(self, scheduler: Scheduler) -> None:
        """Ctrl-C may have left the buffer half changed, so the consumer goes on with a new one."""
        scheduler.withdraw(self.state)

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


class CarefulInlineWorker(InlineWorker):
    """For a buffer that cannot be made again, and so must stay whole. Deferring Ctrl-C is slow."""

    def _exchange(self, scheduler: Scheduler, outcome: Outcome, furthest: int) -> Assignment | None:
        with ctrl_c_deferred():
            return super()._exchange(scheduler, outcome, furthest)

    def _give_up_task(self, scheduler: Scheduler) -> None:
        outcome: Outcome = NO_OUTCOME
        if (assignment := self.state.assignment) is not None and assignment.phase == READ:
            where = self.state.scope.describe()
            error = WorkerError(
                f"Ctrl-C interrupted {where}, and an iterator cannot go on after that; call "
                "loader.load_state_dict(loader.state_dict()) to replay it, or use a worker"
            )
            outcome = Failure(error, None, where)
        self._exchange(scheduler, outcome, -1)
