"""The workers: threads, or the consumer's own thread when there are none."""

from __future__ import annotations

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container
from typing import Any

from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Scope, current
from dataworkers.engine.buffer import FINISH, READ, Window
from dataworkers.engine.interrupts import ctrl_c_deferred
from dataworkers.engine.scheduler import Dispatcher, sleep
from dataworkers.engine.seat import Bell, Seat
from dataworkers.errors import WorkerError
from dataworkers.executors.local import ReaderRunner, Runner
from dataworkers.options import Options
from dataworkers.work.user_code import Recipe

log = logging.getLogger("dataworkers")

_CPU_READING_INTERVAL = 0.005  # the thread's clock is a system call, too dear for every tiny job
_MANY_WORKERS = 64
_MOST_REPORTS = 8  # listing a stack takes longer the more threads there are

live_threads: set[threading.Thread] = set()  # of every loader, also of those that were dropped


def _seconds_until(deadline: float) -> float:
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def wake_next(sleeping: deque[Seat]) -> None:
    """Dismissed workers wake each other in turn.

    Thousands that woke at once would keep the thread that stops them waiting for the GIL.
    """
    while True:
        try:
            seat = sleeping.popleft()
        except IndexError:
            return
        # One that is busy may be stuck in user code, and one that has left wakes nobody.
        will_wake_next = seat.idle and not seat.to_close
        seat.bell.put(None)
        if will_wake_next:
            return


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
        self.to_wake: deque[Seat] = deque()  # those that were dismissed with it, and still sleep
        # A daemon, so that a worker that is stuck in user code cannot hold up the exit.
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)

    def _run(self) -> None:
        current.scope = self.seat.scope
        live_threads.add(self.thread)
        try:
            self._serve_until_dismissed()
        except Abandoned:  # the interpreter is exiting, and has waited long enough
            pass
        finally:
            live_threads.discard(self.thread)

    def _serve_until_dismissed(self) -> None:
        try:
            while self._work():
                self._close_passes()
                sleep(self.seat.bell, self.seat.pause)
        finally:
            self.seat.idle = False
            wake_next(self.to_wake)  # first, as what follows is user code
            self._close_passes()
            self._exit()

    def _close_passes(self) -> None:
        while self.seat.to_close:
            self.seat.to_close[0]()
            self.seat.to_close.popleft()
            self.seat.bell.put(None)  # it was given no job meanwhile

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
        self.seat.reads = True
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


def _reports(workers: list[ThreadWorker | InlineWorker]) -> list[str]:
    """Those that have been busy for longest come first."""
    workers = sorted(workers, key=lambda worker: (worker.seat.idle, worker.seat.began))
    reports = [worker.report() for worker in workers[:_MOST_REPORTS]]
    return reports + [f"and {len(workers) - len(reports)} more"] * (len(workers) > len(reports))


class Crew:
    """The workers of one loader: those on duty, and those dismissed that have yet to end."""

    def __init__(
        self, options: Options, recipe: Recipe, make_runner: Callable[[int], Runner]
    ) -> None:
        self.dispatcher = Dispatcher()
        self.recipe = recipe
        self.inline: InlineWorker | None = None
        self._name = options.name
        self._options = options
        self._make_runner = make_runner
        self._on_duty: list[ThreadWorker | InlineWorker] = []
        self._reader: ThreadWorker | None = None  # if it has a thread of its own
        self._leaving: list[ThreadWorker | InlineWorker] = []
        self._earlier_cpu_seconds = 0.0
        # A stop must not wait while another thread starts thousands of workers.
        self.waiting_stops: set[object] = set()

    def hire(self, count: int) -> None:
        """Bring the crew up to `count` threads, or with 0, to the one inline worker."""
        options, prefix = self._options, f"dataworkers-{self._name}"
        if not self._on_duty:
            self.dispatcher.forget_dismissed()
        try:
            while (worker_id := len(self._on_duty)) < max(count, 1) and not self.waiting_stops:
                name, runner = f"{prefix}-{worker_id}", self._make_runner(worker_id)
                if count:
                    worker = ThreadWorker(name, runner, self)
                    worker.seat.reads = (
                        options.iterates and not options.has_own_reader and not worker_id
                    )
                    self._on_duty.append(worker)
                    self._start(worker)
                else:
                    self.inline = InlineWorker(name, runner)
                    self._on_duty.append(self.inline)
                    self.dispatcher.enrol(self.inline.seat, is_reader=False)
            if options.has_own_reader and self._reader is None:
                runner = ReaderRunner(Scope(0, options.seed, options.rank))
                reader = self._reader = ThreadWorker(f"{prefix}-reader", runner, self)
                reader.seat.reads, reader.seat.works = True, False
                self._start(reader)
        except BaseException:
            self.dismiss()
            raise

    @property
    def many_are_leaving(self) -> bool:
        return sum(worker.alive for worker in self._leaving) > _MANY_WORKERS

    def _start(self, worker: ThreadWorker) -> None:
        self.dispatcher.enrol(worker.seat, worker.seat.reads)
        with ctrl_c_deferred():
            worker.thread.start()

    def replace_busy_reader(self, kept: Container[Window | None]) -> None:
        """An abandoned pass may block for good, which must not hold up one that is independent."""
        reader = self._reader
        if reader is not None and self.dispatcher.is_reading_in_vain(reader.seat, kept):
            self._leaving = [*(worker for worker in self._leaving if worker.alive), reader]
            self._earlier_cpu_seconds += reader.cpu_seconds
            self._reader = None
            reader.dismiss()
            reader.seat.bell.put(None)

    @property
    def _everyone(self) -> list[ThreadWorker | InlineWorker]:
        return self._on_duty if self._reader is None else [*self._on_duty, self._reader]

    def lend_a_hand(self) -> bool:
        """Make one batch on the caller's thread. It must need no user code."""
        helper = InlineWorker(self._name, Runner(Scope(-1, 0, 0)), entered=True)
        with ctrl_c_deferred():
            return helper.work(self.dispatcher, self.recipe, FINISH)

    def dismiss(self) -> None:
        self._earlier_cpu_seconds = self.cpu_seconds
        workers = self._everyone
        self._leaving = [worker for worker in self._leaving if worker.alive] + workers
        sleeping: deque[Seat] = deque()
        for worker in workers:
            if isinstance(worker, ThreadWorker):
                worker.to_wake = sleeping
        for worker in workers:
            worker.dismiss()
        sleeping += [worker.seat for worker in workers]  # only now that none would sleep again
        wake_next(sleeping)
        self._on_duty, self._reader, self.inline = [], None, None

    def wait(self, deadline: float) -> list[str]:
        """Wait for the dismissed workers, and report on those that have not ended by then."""
        leaving = self._leaving
        try:
            for worker in leaving:
                worker.runner.give_up_at(math.inf)  # not before its stack has been taken
            for worker in leaving:
                worker.join(deadline)
            return _reports([worker for worker in leaving if worker.alive])
        finally:
            for worker in leaving:
                worker.runner.give_up_at(min(deadline, time.monotonic()))

    def report(self) -> list[str]:
        stuck = [worker for worker in self._leaving if worker.alive]
        return _reports([*self._everyone, *stuck])

    @property
    def cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + sum(
            worker.cpu_seconds + worker.runner.remote_cpu_seconds() for worker in self._everyone
        )
