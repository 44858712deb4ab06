"""Where a window's fetch jobs come from. Used only under the dispatcher's lock."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.messages import Failure, Fetched, Hints, Job, Plan, Planned, Ready
from dataworkers.scope import Scope

_WORTH_A_CROSSING = 0.001  # seconds of work beside which handing it to a thread costs little
_ITEMS_BEFORE_TRUST = 32
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.001, 0.1


@dataclass(slots=True)
class Turn:
    """The right to read a plan. Windows share one if their plans touch the same user object."""

    taken: bool = False


class Read(NamedTuple):
    """The job of asking a plan for more jobs."""

    plan: Plan
    hints: Hints

    def run(self, recipe: Any, scope: Scope) -> Planned:
        return self.plan.read(scope, self.hints)


class PlanSupply:
    """Jobs from a plan, which any worker may take."""

    personal = False

    def __init__(self, plan: Plan, turn: Turn) -> None:
        self.plan = plan
        self._turn = turn
        self._jobs: deque[Job] = deque()
        self._last_read = False
        self._items = 0
        self._seconds_per_item = 0.0

    @property
    def exhausted(self) -> bool:
        return self._last_read and not self._jobs

    @property
    def needs_reading(self) -> bool:
        return not self._jobs

    def offers(self, worker_id: int) -> bool:
        return bool(self._jobs) or not (self._last_read or self._turn.taken)

    def take(self, worker_id: int, delivered: int) -> Job:
        if self._jobs:
            return self._jobs.popleft()
        self._turn.taken = True
        grain = 1
        if self._items >= _ITEMS_BEFORE_TRUST:
            grain += int(_WORTH_A_CROSSING / (self._seconds_per_item + 1e-7))
        return Read(self.plan, Hints(delivered, grain))

    def planned(self, outcome: Planned | Failure) -> None:
        self._turn.taken = False
        if isinstance(outcome, Failure):
            outcome = Planned([Ready(Fetched([outcome]))], True)
        if not self._last_read:
            self._jobs += outcome.jobs
            self._last_read = outcome.last

    def fetched(self, worker_id: int, outcome: Fetched, seconds: float) -> None:
        if outcome.ends:
            self._jobs.clear()
            self._last_read = True
        elif outcome.items:
            self._items += outcome.items
            self._seconds_per_item += (seconds / outcome.items - self._seconds_per_item) / 4

    def pause(self, worker_id: int) -> float | None:
        return None


class FetcherSupply:
    """Calls of a `Fetcher`: each worker has its own, until it retires."""

    personal = True
    needs_reading = False

    def __init__(self, make_call: Callable[[int], Job], workers: int) -> None:
        self.make_call = make_call
        self.workers = workers
        self._calls: dict[int, int] = {}
        self._retired: set[int] = set()
        # After a restart, a worker waits for its namesake's last call, to keep their order.
        self._calling: set[int] = set()
        self._backoff: dict[int, tuple[float, float]] = {}  # worker: the delay, and when it ends

    @property
    def exhausted(self) -> bool:
        return len(self._retired) == self.workers

    def offers(self, worker_id: int) -> bool:
        if worker_id in self._retired or worker_id in self._calling:
            return False
        return worker_id not in self._backoff or self._backoff[worker_id][1] <= time.monotonic()

    def take(self, worker_id: int, delivered: int) -> Job:
        call = self._calls.get(worker_id, 0)
        self._calls[worker_id] = call + 1
        self._calling.add(worker_id)
        return self.make_call(call)

    def planned(self, outcome: Planned | Failure) -> None:
        raise AssertionError("a Fetcher has no plan to read")

    def fetched(self, worker_id: int, outcome: Fetched, seconds: float) -> None:
        self._calling.discard(worker_id)
        delay = self._backoff.pop(worker_id, (_FIRST_BACKOFF / 2,))[0]
        if outcome.idle:
            delay = min(2 * delay, _LONGEST_BACKOFF)
            self._backoff[worker_id] = (delay, time.monotonic() + delay)
        elif outcome.ends:
            self._retired.add(worker_id)

    def pause(self, worker_id: int) -> float | None:
        """How long until this worker should ask again, if it is backing off."""
        if worker_id not in self._backoff or worker_id in self._calling:
            return None
        return max(0.0, self._backoff[worker_id][1] - time.monotonic())
