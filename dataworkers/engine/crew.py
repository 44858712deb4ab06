"""The workers: threads, or the consumer's own thread when there are none."""

from __future__ import annotations

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from dataworkers.engine.dispatcher import Bell, Dispatcher, Seat, sleep
from dataworkers.engine.interrupts import ctrl_c_deferred
from dataworkers.engine.runner import Runner
from dataworkers.engine.window import FINISH, READ
from dataworkers.errors import WorkerError
from dataworkers.messages import Abandoned, Failure
from dataworkers.scope import Scope, current
from dataworkers.work.recipe import Recipe

log = logging.getLogger("dataworkers")

_CPU_READING_INTERVAL = 0.005  # the thread's clock is a system call, too dear for every tiny job


def _seconds_until(deadline: float) -> float:
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def join_by(thread: threading.Thread, deadline: float) -> bool:
    """Whether `thread` ended by `deadline`."""
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_seconds_until(deadline))
    return not thread.is_alive()


class Worker:
    def __init__(self, name: str, runner: Runner) -> None:
        self.name = name
        self.runner = runner
        self.seat = Seat(runner.scope, Bell())
        self.cpu_seconds = 0.0

    def dismiss(self) -> None:
        """Takes no lock: a finaliser may call this on a thread that holds it."""
        self.seat.dismissed = self.seat.scope.abandoned = True
        self.runner.dismiss()
        self.seat.bell.put(None)

    def _exit(self) -> None:
        try:
            self.runner.exit()
        except (Exception, SystemExit):  # no consumer is left to raise it to
            log.exception("%s: leaving its worker_context failed", self.name)


class ThreadWorker(Worker):
    """While it sleeps it holds its crew weakly, and so holds no user object.

    A loader can then be collected even if its own functions refer to it, as methods often do.
    """

    def __init__(self, name: str, runner: Runner, crew: Crew) -> None:
        super().__init__(name, runner)
        self._crew = weakref.ref(crew)
        self._entered = False
        # A daemon, so that a worker that is stuck in user code cannot hold up the exit.
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def _run(self) -> None:
        current.scope = self.seat.scope
        try:
            while self._work():
                sleep(self.seat.bell, self.seat.pause)
        finally:
            self._exit()

    def _work(self) -> bool:
        """Run jobs until there is none. False if this worker is to end."""
        crew, seat = self._crew(), self.seat
        if crew is None:
            return False
        dispatcher, recipe, failure = crew.dispatcher, crew.recipe, None
        try:
            if not self._entered:
                self._entered = True
                failure = self.runner.enter(recipe)
                if failure is None:
                    dispatcher.arrive(seat)
            if failure is None:
                self._serve(dispatcher, recipe)
        except BaseException as error:
            failure = Failure.caught(error, f"{self.name} itself")
        if failure is None and not seat.dismissed:
            return True
        dispatcher.leave(seat, failure)
        return False

    def _serve(self, dispatcher: Dispatcher, recipe: Recipe) -> None:
        seat, exchange, run = self.seat, dispatcher.exchange, self.runner.run
        ticket = exchange(seat, None)
        read_at = seat.began + _CPU_READING_INTERVAL
        while ticket is not None:
            ticket = exchange(seat, run(ticket.job, recipe))
            if ticket is None or seat.began >= read_at:
                self.cpu_seconds = time.thread_time()
                read_at = seat.began + _CPU_READING_INTERVAL

    @property
    def alive(self) -> bool:
        return self.thread.is_alive()

    def join(self, deadline: float) -> None:
        join_by(self.thread, deadline)

    def report(self) -> str:
        """What it is doing, with its stack if it is busy."""
        if self.seat.idle or not self.alive:
            return f"{self.name} is idle"
        stack = self.runner.stack(self.thread.ident or 0)
        return f"{self.name} is in {self.seat.scope.describe()}:\n{stack}"


class InlineWorker(Worker):
    """With `workers=0`, a waiting consumer runs one job at a time itself."""

    def __init__(self, name: str, runner: Runner, entered: bool = False) -> None:
        super().__init__(name, runner)
        self.alive = False  # while a consumer is at work
        self._turn = threading.RLock()
        self._entered = entered

    def work(self, dispatcher: Dispatcher, recipe: Recipe, furthest: int = READ) -> bool:
        """Take one job as far towards the consumer as it goes. False if there was none."""
        if self.alive or not self._turn.acquire(False):
            return False  # another consumer is at it, and will ring when it is done
        outer, worked, began = current.scope, True, time.thread_time()
        try:
            self.alive, current.scope = True, self.seat.scope
            worked = self._work(dispatcher, recipe, furthest)
        finally:
            self.alive, current.scope = False, outer
            self._turn.release()
            self.cpu_seconds += time.thread_time() - began
            if self.seat.dismissed:
                self.dismiss()
            if worked and dispatcher.consumers:  # one of them may have found the turn taken
                with dispatcher.lock:
                    dispatcher.wake_consumers()
        return worked

    def _work(self, dispatcher: Dispatcher, recipe: Recipe, furthest: int) -> bool:
        seat = self.seat
        if not self._entered and not seat.dismissed:
            failure = _unless_interrupted(self.runner.enter(recipe))
            if failure is not None:
                dispatcher.leave(seat, failure)
                return True
            with ctrl_c_deferred():
                self._entered = True
                dispatcher.arrive(seat)
        try:
            ticket = dispatcher.exchange(seat, Abandoned, furthest)
            if ticket is None:
                return False
            while ticket is not None:
                outcome = _unless_interrupted(self.runner.run(ticket.job, recipe))
                ticket = dispatcher.exchange(seat, outcome, ticket.stage - 1)
        except KeyboardInterrupt:
            reading = seat.ticket is not None and seat.ticket.stage == READ
            dispatcher.exchange(seat, _broken_iterator(seat.scope) if reading else Abandoned, -1)
            raise
        return True

    def dismiss(self) -> None:
        super().dismiss()
        if self._turn.acquire(False):
            try:
                if not self.alive:
                    self._exit()
            finally:
                self._turn.release()

    def join(self, deadline: float) -> None:
        if self._turn.acquire(True, _seconds_until(deadline)):
            self._turn.release()
            self.dismiss()

    def report(self) -> str:
        doing = f"is in {self.seat.scope.describe()}" if self.alive else "is idle"
        return f"{self.name}, on a consumer's thread, {doing}"


def _unless_interrupted(outcome: Any) -> Any:
    if type(outcome) is Failure and isinstance(outcome.error, KeyboardInterrupt):
        raise outcome.error
    return outcome


def _broken_iterator(scope: Scope) -> Failure:
    error = WorkerError(
        f"Ctrl-C interrupted {scope.describe()}, and an iterator cannot go on after that; call "
        "loader.load_state_dict(loader.state_dict()) to replay it, or use workers=1"
    )
    return Failure(error, None, scope.describe())


class Crew:
    """The workers of one loader: those on duty, and those dismissed that have yet to end."""

    def __init__(self, name: str, recipe: Recipe, make_runner: Callable[[int], Runner]) -> None:
        self.dispatcher = Dispatcher()
        self.recipe = recipe
        self.inline: InlineWorker | None = None
        self._name = name
        self._make_runner = make_runner
        self._on_duty: list[ThreadWorker | InlineWorker] = []
        self._leaving: list[ThreadWorker | InlineWorker] = []
        self._earlier_cpu_seconds = 0.0

    def hire(self, count: int) -> None:
        """Bring the crew up to `count` threads, or with 0, to the one inline worker."""
        try:
            while (worker_id := len(self._on_duty)) < max(count, 1):
                name, runner = f"dataworkers-{self._name}-{worker_id}", self._make_runner(worker_id)
                worker = ThreadWorker(name, runner, self) if count else InlineWorker(name, runner)
                self._on_duty.append(worker)
                self.dispatcher.enrol(worker.seat)
                if isinstance(worker, InlineWorker):
                    self.inline = worker
                else:
                    with ctrl_c_deferred():
                        worker.thread.start()
        except BaseException:
            self.dismiss()
            raise

    def lend_a_hand(self) -> bool:
        """Make one batch on the caller's thread. It must need no user code."""
        helper = InlineWorker(self._name, Runner(Scope(-1, 0, 0)), entered=True)
        with ctrl_c_deferred():
            return helper.work(self.dispatcher, self.recipe, FINISH)

    def dismiss(self) -> None:
        self._earlier_cpu_seconds = self.cpu_seconds
        workers = self._on_duty
        self._leaving = [worker for worker in self._leaving if worker.alive] + workers
        for worker in workers:
            worker.dismiss()
        self._on_duty, self.inline = [], None

    def wait(self, deadline: float) -> list[str]:
        """Wait for the dismissed workers, and report on those that have not ended by then."""
        leaving = self._leaving
        try:
            for worker in leaving:
                worker.runner.give_up_at(math.inf)  # not before its stack has been taken
            for worker in leaving:
                worker.join(deadline)
            return [worker.report() for worker in leaving if worker.alive]
        finally:
            for worker in leaving:
                worker.runner.give_up_at(min(deadline, time.monotonic()))

    def report(self) -> list[str]:
        stuck = [worker for worker in self._leaving if worker.alive]
        return [worker.report() for worker in (*self._on_duty, *stuck)]

    @property
    def cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + sum(
            worker.cpu_seconds + worker.runner.remote_cpu_seconds() for worker in self._on_duty
        )
