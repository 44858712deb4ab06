"""The one lock, and who waits for what."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from dataworkers.engine.window import FETCH, FINISH, READ, Ticket, Window
from dataworkers.messages import Abandoned, Failure, Fetched
from dataworkers.scope import Scope

# A thread sleeps on a bell of its own, outside the lock. Unlike Condition.wait, that is safe
# against Ctrl-C at any point, and ringing takes no lock, so a finaliser may do it. A spare ring
# is harmless: whoever wakes looks again.
Bell = SimpleQueue[None]


def sleep(bell: Bell, seconds: float | None) -> None:
    try:
        bell.get(True, seconds)
    except Empty:
        return


@dataclass(slots=True, eq=False)
class Seat:
    """The dispatcher's view of one worker."""

    scope: Scope
    bell: Bell
    dismissed: bool = False  # written without the lock, and always followed by a ring
    window: Window | None = None
    ticket: Ticket | None = None
    pause: float | None = None  # the longest to sleep, when there was no ticket


@dataclass(slots=True)
class Effort:
    """Totals of the workers' work."""

    fetched_rows: int = 0
    fetch_seconds: float = 0.0
    finish_seconds: float = 0.0
    empty_calls: int = 0  # of a Fetcher, since it last gave rows


class Dispatcher:
    """Hands tickets to workers, and wakes whoever can make progress.

    `lock` guards this object, its windows and their positions. Nobody blocks or runs user code
    while holding it. Whoever changes a window calls `wake` before letting go. The lock is
    reentrant only so that a signal handler which touches the loader cannot deadlock.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.effort = Effort()
        self.windows: tuple[Window, ...] = ()  # this epoch's, and perhaps the next one's
        self.seats: list[Seat] = []
        self._arriving: set[Seat] = set()  # still entering their worker_context
        self.failure: Failure | None = None  # of a worker, rather than of a job
        self.consumers: list[Bell] = []
        self._idle: list[Seat] = []

    def show(self, *windows: Window) -> None:
        """Work on these windows from now on, and abandon any others."""
        with self.lock:
            self.windows = windows
            for behind, window in zip((None, *windows), windows, strict=False):
                window.behind = behind
            for seat in self.seats:
                if seat.window is not None and seat.window not in windows:
                    seat.scope.abandoned = True
            self.wake_consumers()
            self.wake()

    def exchange(
        self, seat: Seat, outcome: Any, seconds: float, furthest: int = READ
    ) -> Ticket | None:
        """Settle the seat's ticket, if it has one, and give it the next, in one hold of the lock.

        A seat that would take any stage, and gets nothing, is rung when that changes.
        """
        worker_id = seat.scope.worker_id
        # Held until we return, so that a discarded window is not freed under the lock.
        window, ticket = seat.window, seat.ticket
        with self.lock:
            if window is not None and ticket is not None:
                self._settle(window, ticket, outcome, worker_id, seconds)
            elif seat in self._idle:
                self._idle.remove(seat)
            seat.window = seat.ticket = seat.pause = None
            if furthest >= FINISH and not seat.dismissed:
                seat.scope.abandoned = False
                for candidate in self.windows:
                    seat.ticket = candidate.take(worker_id, furthest)
                    if seat.ticket is not None:
                        seat.window = candidate
                        break
                    if not candidate.supply.exhausted:
                        seat.pause = candidate.pause(worker_id)
                        break
            self.wake()
            if seat.ticket is None and furthest == READ and not seat.dismissed:
                self._idle.append(seat)
            return seat.ticket

    def _settle(
        self, window: Window, ticket: Ticket, outcome: Any, worker_id: int, seconds: float
    ) -> None:
        effort = self.effort
        if ticket.stage == FINISH:
            effort.finish_seconds += seconds
        else:
            effort.fetch_seconds += seconds
        if outcome is Abandoned:
            window.retry(ticket)
            return
        if ticket.stage == FETCH and type(outcome) is Fetched:
            effort.fetched_rows += outcome.rows
            effort.empty_calls = effort.empty_calls + 1 if outcome.idle else 0
        window.settle(ticket, outcome, worker_id, seconds)

    def wake(self) -> None:
        """Ring the consumers if they can go on, and one worker, which will ring the next."""
        if self.consumers and self.windows and self.windows[0].has_outcome:
            self.wake_consumers()
        # The one that went idle last has the warmest cache.
        for seat in reversed(self._idle):
            if seat.dismissed:
                continue
            if self._has_work_for(seat):
                self._idle.remove(seat)
                seat.bell.put(None)
                return
            if not self.windows or not self.windows[0].supply.personal:
                return

    def _has_work_for(self, seat: Seat) -> bool:
        worker_id = seat.scope.worker_id
        for window in self.windows:
            if window.has_work(worker_id):
                return True
            if not window.supply.exhausted:
                # One that found no room sleeps untimed, and must learn how long to back off.
                return seat.pause is None and window.pause(worker_id) is not None
        return False

    def wake_consumers(self) -> None:
        for bell in self.consumers:
            bell.put(None)
        self.consumers.clear()

    def awaited(self) -> str | None:
        """The job that the next batch is waiting for, in words."""
        busy = [
            (seat.ticket.stage, seat.ticket.number, seat.scope.describe())
            for seat in self.seats
            if seat.ticket is not None and seat.window in self.windows[:1]
        ]
        return min(busy)[2] if busy else None

    @property
    def all_arrived(self) -> bool:
        return not self._arriving or all(seat.dismissed for seat in self._arriving)

    def enrol(self, seat: Seat) -> None:
        with self.lock:
            self.seats = [s for s in self.seats if s.ticket or not s.dismissed] + [seat]
            self._arriving.add(seat)

    def arrive(self, seat: Seat) -> None:
        with self.lock:
            self._arriving.discard(seat)
            self.wake_consumers()

    def leave(self, seat: Seat, failure: Failure | None = None) -> None:
        with self.lock:
            if failure is not None and not seat.dismissed and self.failure is None:
                self.failure = failure
            self._arriving.discard(seat)
            self.seats = [other for other in self.seats if other is not seat]
            self._idle = [other for other in self._idle if other is not seat]
            self.wake_consumers()
            self.wake()  # this seat may have been rung for work that it will not take
