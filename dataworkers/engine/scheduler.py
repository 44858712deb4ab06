"""The one lock, and who waits for what."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Container
from dataclasses import dataclass
from queue import Empty
from typing import Any

from dataworkers.core.results import Abandoned, Failure, Fetched
from dataworkers.engine.buffer import FINISH, READ, Ticket, Window
from dataworkers.engine.seat import Bell, Seat
from dataworkers.engine.supply import PlanSupply
from dataworkers.engine.timeline import Timeline

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()


def sleep(bell: Bell, seconds: float | None) -> None:
    try:
        bell.get(True, seconds)
    except Empty:
        return


@dataclass(slots=True)
class Effort:
    """Totals of the workers' work."""

    jobs: int = 0
    fetched_rows: int = 0
    seconds: float = 0.0
    finish_seconds: float = 0.0  # the part of `seconds` that went into making batches
    empty_calls: int = 0  # of a Fetcher, since it last gave rows


class Dispatcher:
    """Hands tickets to workers, and wakes whoever can make progress.

    `lock` guards this object, its windows and their positions. Nobody blocks or runs user code
    while holding it. Whoever changes a window calls `wake` before letting go. The lock is
    reentrant only so that a signal handler which touches the loader does not wait for
    its own thread.

    `crowd` is only a hint: how many threads on the two busiest paths hold the lock or wait for it.
    Others `give_way` rather than queue. A thread that queued would own the lock while it waited
    for the GIL, and all would take turns that way from then on, at several switches a batch.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.crowd = 0
        self.effort = Effort()
        self.timeline: Timeline | None = None
        self.windows: tuple[Window, ...] = ()  # this epoch's, and perhaps the next one's
        self.seats: dict[Seat, None] = {}  # an ordered set, as is `_idle`
        self.failure: Failure | None = None  # of a worker, rather than of a job
        self.consumers: list[Bell] = []
        self._active = sys.maxsize  # workers with lower ids get tickets, and the rest are parked
        self._arriving: set[Seat] = set()  # still entering their worker_context
        self._idle: dict[Seat, None] = {}
        self._reader: Seat | None = None
        self._readers: dict[Window, Seat] = {}  # of the passes that have been begun

    def show(self, *windows: Window) -> None:
        """Hand out the tickets of these windows from now on."""
        with self.lock:
            self.windows = windows
            for behind, window in zip((None, *windows), windows, strict=False):
                window.behind = behind
            self.wake_consumers()
            self.wake()

    def abandon_all_but(self, kept: Container[Window | None]) -> None:
        with self.lock:
            for seat in self.seats:
                if seat.window is not None and seat.window not in kept:
                    seat.scope.abandoned = True
        self.close_passes(kept)

    def close_passes(self, kept: Container[Window | None] = ()) -> None:
        """Have each pass closed by the thread that read it. A finaliser may call this."""
        for window, seat in self._readers.copy().items():
            if window in kept:
                continue
            self._readers.pop(window, None)
            if seat in self.seats:
                assert isinstance(window.supply, PlanSupply)
                seat.to_close.append(window.supply.plan.close)
                seat.bell.put(None)

    def is_reading_in_vain(self, seat: Seat, kept: Container[Window | None]) -> bool:
        with self.lock:
            return seat.ticket is not None and seat.window not in kept

    def set_active(self, count: int) -> None:
        with self.lock:
            self._active = count
            for seat in self.seats:
                self._ring(seat)

    def exchange(self, seat: Seat, outcome: Any, furthest: int = READ) -> Ticket | None:
        """Settle the seat's ticket, if it has one, and give it the next, in one hold of the lock.

        A seat that would take any stage, and gets nothing, is rung when that changes.
        """
        # Held until we return, as freeing a window or a job's samples may run user code.
        window, done = seat.window, seat.ticket
        _job = done and done.job
        now = time.perf_counter()
        if self.crowd:
            self.give_way()
        self.crowd += HAS_GIL
        try:
            with self.lock:
                if window is not None and done is not None:
                    self._settle(seat, window, done, outcome, now)
                elif seat.idle:
                    self._rouse(seat)
                return self._assign(seat, furthest, now)
        finally:
            self.crowd -= HAS_GIL

    def give_way(self) -> None:
        for _ in range(20):
            time.sleep(0)
            if not self.crowd:
                return

    def _settle(self, seat: Seat, window: Window, done: Ticket, outcome: Any, now: float) -> None:
        worker_id = seat.scope.worker_id
        effort, seconds = self.effort, now - seat.began
        effort.jobs += 1
        effort.seconds += seconds
        if type(outcome) is Fetched:
            effort.fetched_rows += outcome.rows
            effort.empty_calls = effort.empty_calls + 1 if outcome.idle else 0
        elif done.stage == FINISH:
            effort.finish_seconds += seconds
        if self.timeline is not None:
            self.timeline.job(
                f"worker {worker_id}" if seat.works else "reader", done, seat.began, now
            )
        if outcome is Abandoned:
            window.retry(done)
        else:
            window.settle(done, outcome, worker_id, seconds)

    def _assign(self, seat: Seat, furthest: int, now: float) -> Ticket | None:
        scope, worker_id = seat.scope, seat.scope.worker_id
        ticket = seat.window = seat.pause = None
        free = not seat.dismissed and not seat.to_close
        if furthest >= FINISH and free and worker_id < self._active:
            if scope.abandoned:
                scope.abandoned = False
            for candidate in self.windows:
                ticket = candidate.take(seat, furthest)
                if ticket is not None:
                    seat.window, seat.began = candidate, now
                    if seat is self._reader and ticket.stage == READ:
                        self._readers[candidate] = seat
                    break
                if not candidate.supply.exhausted:
                    seat.pause = candidate.pause(worker_id)
                    break
        seat.ticket = ticket
        if self.consumers or self._idle or self._reader:
            self.wake()
        if ticket is None and furthest == READ and not seat.dismissed:
            seat.idle = True
            if worker_id < self._active and seat.works:
                self._idle[seat] = None
        return ticket

    def wake(self) -> None:
        """Ring the consumers if they can go on, and one worker, which will ring the next."""
        if not self.windows:
            return
        first = self.windows[0]
        if self.consumers and (first.turn in first.ready or first.at_ending):
            self.wake_consumers()
        reader = self._reader
        if reader is not None and reader.idle and self._wants_reading(reader):
            self._ring(reader)
        # The one that went idle last has the warmest cache.
        for seat in reversed(self._idle):
            if seat.dismissed:
                continue
            if self._has_work_for(seat):
                self._ring(seat)
                return
            if not first.supply.personal:
                return

    def _ring(self, seat: Seat) -> None:
        seat.bell.put(None)  # first, so that an interrupt cannot leave it unlisted and asleep
        self._rouse(seat)

    def _rouse(self, seat: Seat) -> None:
        seat.idle = False
        self._idle.pop(seat, None)

    def _wants_reading(self, seat: Seat) -> bool:
        for window in self.windows:
            if not window.supply.exhausted:
                return window.wants_reading(seat)
        return False

    def _has_work_for(self, seat: Seat) -> bool:
        worker_id = seat.scope.worker_id
        for window in self.windows:
            if window.has_work(seat):
                return True
            if not window.supply.exhausted:
                # One that found no room sleeps untimed, and must learn how long to back off.
                return seat.pause is None and window.pause(worker_id) is not None
        return False

    def wake_consumers(self) -> None:
        for bell in self.consumers:
            bell.put(None)
        self.consumers.clear()

    def awaited(self) -> str:
        """What the next batch is waiting for, in words."""
        with self.lock:
            if self.effort.empty_calls:
                return f"a Fetcher that has returned None {self.effort.empty_calls} times"
            busy = [
                (
                    seat.ticket.stage,
                    seat.ticket.number,
                    seat.ticket.part or 0,
                    seat.scope.describe(),
                )
                for seat in self.seats
                if seat.ticket is not None and seat.window in self.windows[:1]
            ]
            return min(busy)[-1] if busy else "rows" if self.all_arrived else "a worker to start"

    @property
    def all_arrived(self) -> bool:
        return all(seat.dismissed for seat in self._arriving)

    def enrol(self, seat: Seat, is_reader: bool) -> None:
        """`is_reader` is for the thread that reads the user's stream or sampler."""
        with self.lock:
            self.seats[seat] = None
            self._arriving.add(seat)
            if is_reader:
                self._reader = seat

    def forget_dismissed(self) -> None:
        with self.lock:
            self.seats = {s: None for s in self.seats if s.ticket or not s.dismissed}
            self._arriving = {s for s in self._arriving if not s.dismissed}
            self._idle = {s: None for s in self._idle if not s.dismissed}

    def arrive(self, seat: Seat) -> None:
        with self.lock:
            self._arriving.discard(seat)
            self.wake_consumers()

    def leave(self, seat: Seat, failure: Failure | None = None) -> None:
        with self.lock:
            if failure is not None and not seat.dismissed and self.failure is None:
                self.failure = failure
            self._arriving.discard(seat)
            self.seats.pop(seat, None)
            self._rouse(seat)
            self.wake_consumers()
            self.wake()  # this seat may have been rung for work that it will not take
