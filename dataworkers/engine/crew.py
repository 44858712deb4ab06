"""The workers: threads, or the consumer's own thread when there are none."""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from contextlib import ExitStack
from typing import Any

from dataworkers.engine.dispatcher import Bell, Dispatcher, Seat, sleep
from dataworkers.engine.window import FINISH, READ, Ticket
from dataworkers.errors import WorkerError
from dataworkers.messages import Abandoned, Failure
from dataworkers.options import Options
from dataworkers.scope import Scope, Stage, current

log = logging.getLogger("dataworkers")


def _seconds_until(deadline: float) -> float:
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def join_by(thread: threading.Thread, deadline: float) -> bool:
    """Whether `thread` ended by `deadline`."""
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_seconds_until(deadline))
    return not thread.is_alive()


class Worker:
    """Refers to the dispatcher but never to the loader, so that a dropped loader is collected."""

    def __init__(
        self, worker_id: int, dispatcher: Dispatcher, options: Options, recipe: Any
    ) -> None:
        self.seat = Seat(Scope(worker_id, options.seed, options.rank), Bell())
        self.name = f"dataworkers-{options.name}-{worker_id}"
        self._dispatcher = dispatcher
        self._recipe = recipe
        self._worker_context = options.worker_context
        self._resources = ExitStack()

    def dismiss(self) -> None:
        """Takes no lock: a finaliser may call this on a thread that holds it."""
        self.seat.dismissed = self.seat.scope.abandoned = True
        self.seat.bell.put(None)

    def _enter(self) -> None:
        scope = self.seat.scope
        if self._worker_context is not None:
            scope.resource = self._resources.enter_context(self._worker_context(scope.worker_id))
        self._dispatcher.arrive(self.seat)

    def _exit(self) -> None:
        self.seat.scope.stage = Stage.WORKER_CONTEXT
        try:
            self._resources.close()
        except (Exception, SystemExit):  # no consumer is left to raise it to
            log.exception("%s: leaving its worker_context failed", self.name)

    def _attempt(self, ticket: Ticket) -> Any:
        scope = self.seat.scope
        try:
            return ticket.job.run(self._recipe, scope)
        except Abandoned:
            return Abandoned
        except BaseException as error:
            return Failure.caught(error, scope.describe())


class ThreadWorker(Worker):
    def start(self) -> None:
        # A daemon, so that a worker that is stuck in user code cannot hold up the exit.
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._dispatcher.enrol(self.seat)
        try:
            self._thread.start()
        except RuntimeError:  # the system has no more threads
            self._dispatcher.leave(self.seat)
            raise

    def _run(self) -> None:
        current.scope = self.seat.scope
        failure = None
        try:
            self._enter()
            self._serve()
        except BaseException as error:
            failure = Failure.caught(error, self.seat.scope.describe())
        finally:
            self._dispatcher.leave(self.seat, failure)
            self._exit()

    def _serve(self) -> None:
        seat, exchange, clock = self.seat, self._dispatcher.exchange, time.perf_counter
        outcome, seconds = None, 0.0
        while True:
            ticket = exchange(seat, outcome, seconds)
            outcome = None  # a sleeping worker keeps no batch alive
            if ticket is not None:
                began = clock()
                outcome = self._attempt(ticket)
                seconds = clock() - began
            elif seat.dismissed:
                return
            else:
                sleep(seat.bell, seat.pause)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def join(self, deadline: float) -> None:
        join_by(self._thread, deadline)

    def report(self) -> str:
        """What it is doing, with its stack if that is user code."""
        seat = self.seat
        if seat.ticket is None and seat.scope.stage is not Stage.WORKER_CONTEXT:
            return f"{self.name} is idle"
        frame = sys._current_frames().get(self._thread.ident or 0)
        if frame is None or frame.f_code is sleep.__code__:
            return f"{self.name} is idle"
        stack = "".join(traceback.format_stack(frame, 16)).rstrip()
        return f"{self.name} is in {seat.scope.describe()}:\n{stack}"


class InlineWorker(Worker):
    """With `workers=0`, a waiting consumer runs one job at a time itself."""

    def start(self) -> None:
        self._turn = threading.RLock()
        self._entered = self._working = False
        self._dispatcher.enrol(self.seat)

    def work(self) -> bool:
        """Take one fetch as far towards the consumer as it goes. False if there was no job."""
        if self._working or not self._turn.acquire(False):
            return False  # another consumer is at it, and will ring when it is done
        outer, current.scope = current.scope, self.seat.scope
        worked = True
        try:
            self._working = True
            worked = self._work()
        finally:
            self._working = False
            current.scope = outer
            self._turn.release()
            if self.seat.dismissed:
                self.dismiss()
            if worked:  # another consumer may have found the turn taken
                with self._dispatcher.lock:
                    self._dispatcher.wake_consumers()
        return worked

    def _work(self) -> bool:
        dispatcher, seat = self._dispatcher, self.seat
        if not self._entered and not seat.dismissed:
            try:
                self._enter()
            except (Exception, SystemExit) as error:
                dispatcher.leave(seat, Failure.caught(error, seat.scope.describe()))
                return True
            self._entered = True
        ticket = dispatcher.exchange(seat, None, 0.0)
        if ticket is None:
            return False
        try:
            while ticket is not None:
                began = time.perf_counter()
                outcome = self._attempt(ticket)
                if type(outcome) is Failure and isinstance(outcome.error, KeyboardInterrupt):
                    raise outcome.error
                ticket = dispatcher.exchange(
                    seat, outcome, time.perf_counter() - began, ticket.stage - 1
                )
        except KeyboardInterrupt:
            reading = seat.ticket is not None and seat.ticket.stage == READ
            outcome = _interrupted(seat.scope.describe()) if reading else Abandoned
            dispatcher.exchange(seat, outcome, 0.0, FINISH - 1)
            raise
        return True

    def dismiss(self) -> None:
        super().dismiss()
        if self._turn.acquire(False):
            try:
                if not self._working:
                    self._exit()
            finally:
                self._turn.release()

    @property
    def alive(self) -> bool:
        return self._working

    def join(self, deadline: float) -> None:
        if self._turn.acquire(True, _seconds_until(deadline)):
            self._turn.release()
            self.dismiss()
        self._dispatcher.leave(self.seat)

    def report(self) -> str:
        doing = f"is in {self.seat.scope.describe()}" if self._working else "is idle"
        return f"{self.name}, on a consumer's thread, {doing}"


def _interrupted(where: str) -> Failure:
    error = WorkerError(
        f"Ctrl-C interrupted {where}, and an iterator cannot go on after that; call "
        "loader.load_state_dict(loader.state_dict()) to replay it, or use workers=1"
    )
    return Failure(error, None, where)


class Crew:
    """The workers of one loader: those on duty, and those dismissed that have yet to end."""

    def __init__(self, dispatcher: Dispatcher, options: Options, recipe: Any) -> None:
        self.on_duty: list[ThreadWorker | InlineWorker] = []
        self.inline: InlineWorker | None = None
        self._leaving: list[ThreadWorker | InlineWorker] = []
        self._dispatcher = dispatcher
        self._options = options
        self._recipe = recipe

    def hire(self, count: int) -> None:
        """Bring the crew up to `count` threads, or with 0, to the one inline worker."""
        kind = ThreadWorker if count else InlineWorker
        while len(self.on_duty) < max(count, 1):
            worker = kind(len(self.on_duty), self._dispatcher, self._options, self._recipe)
            self.on_duty.append(worker)
            if isinstance(worker, InlineWorker):
                self.inline = worker
            try:
                worker.start()
            except BaseException:
                self.dismiss()
                raise

    def dismiss(self) -> None:
        workers, self.on_duty, self.inline = self.on_duty, [], None
        self._leaving = [worker for worker in self._leaving if worker.alive] + workers
        for worker in workers:
            worker.dismiss()

    def wait(self, deadline: float) -> list[str]:
        """Wait for the dismissed workers, and report on those that have not ended by then."""
        leaving = self._leaving
        for worker in leaving:
            worker.join(deadline)
        return [worker.report() for worker in leaving if worker.alive]

    def report(self) -> list[str]:
        stuck = [worker for worker in self._leaving if worker.alive]
        return [worker.report() for worker in (*self.on_duty, *stuck)]
