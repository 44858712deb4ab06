"""Where a window's fetch jobs come from. Used only under the dispatcher's lock."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.core.position import Ranges
from dataworkers.core.results import Failure, Fetched, Hints, Job, Plan, Planned, Ready
from dataworkers.core.scope import Scope
from dataworkers.engine.seat import Seat
from dataworkers.work.samples import FetchBatch, FetchSamples, GatherRun

_WORTH_A_CROSSING = 0.001  # seconds of work beside which handing it to a thread costs little
_ROWS_BEFORE_TRUST = 32
_LARGEST_RUN = 2**23  # bytes; one batch that is kept holds on to its whole run
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.001, 0.1
_EMPTY_CHUNKS_BEFORE_BACKOFF = 1000


@dataclass(slots=True)
class Bounds:
    batches: int
    nbytes: int
    workers: int


@dataclass(slots=True)
class Turn:
    """The right to read a plan. Windows share one if their plans touch the same user object."""

    taken: bool = False


@dataclass(slots=True)
class Pace:
    """What a row has lately cost to fetch. It carries over from epoch to epoch."""

    rows: int = 0
    seconds_per_row: float = 0.0
    bytes_per_row: float = 0.0


class Read(NamedTuple):
    """The job of asking a plan for more jobs."""

    plan: Plan
    hints: Hints

    def run(self, recipe: Any, scope: Scope) -> Planned:
        return self.plan.read(scope, self.hints)


class PlanSupply:
    """Jobs from a plan, which any worker may take."""

    personal = False

    def __init__(self, plan: Plan, turn: Turn, pace: Pace, divisible: bool = False) -> None:
        self.plan = plan
        self.exhausted = False
        self._turn = turn
        self._pace = pace
        self._divisible = divisible
        self._jobs: deque[Job] = deque()
        self._taken = 0
        self._last_read = False
        # What has been read from the user's iterator and not yet fetched, by the job's number.
        self._unfetched: dict[int, tuple[int, int]] = {}
        self.unfetched_items = self.unfetched_bytes = 0

    def offers(self, worker_id: int) -> bool:
        return bool(self._jobs)

    def take(self, worker_id: int) -> Job | None:
        if not self._jobs:
            return None
        job = self._jobs.popleft()
        self._taken += 1
        self.exhausted = self._last_read and not self._jobs
        return job

    def wants_reading(self, seat: Seat, workers: int, has_spare_room: bool) -> bool:
        """Whether this seat should ask the plan for more jobs."""
        if self._last_read or self._turn.taken:
            return False
        if self.plan.cheap:  # it is read early, to see its end come
            return seat.works and len(self._jobs) < workers
        if not seat.reads:
            return False
        if not self._jobs and len(self._unfetched) < workers:
            return True
        # A read may block, which must not strand jobs that no other worker could take.
        return has_spare_room and (workers > 1 or not seat.works)

    def reading(self, delivered: Ranges) -> Read:
        self._turn.taken = True
        grain = 1
        if self._pace.rows >= _ROWS_BEFORE_TRUST:
            grain += int(_WORTH_A_CROSSING / (self._pace.seconds_per_row + 1e-7))
        return Read(self.plan, Hints(delivered.prefix, grain))

    def parts(self, job: Any, workers: int) -> int:
        """Among how many workers to split the job just taken.

        Only slow jobs near either end of an epoch are split: there, workers would stand idle.
        """
        from_an_end = min(self._taken, len(self._jobs) + 1 if self._last_read else workers)
        if from_an_end >= workers or not self._divisible or type(job) is Ready:
            return 1
        rows, pace = len(job.indices), self._pace
        worthwhile = int(rows * pace.seconds_per_row / _WORTH_A_CROSSING) if pace.rows else rows
        return min(-(-workers // from_an_end), rows, worthwhile)

    def planned(self, outcome: Planned | Failure) -> None:
        self._turn.taken = False
        if isinstance(outcome, Failure):
            outcome = Planned([Ready(Fetched([outcome]))], True)
        if not self._last_read:
            if not self.plan.cheap:
                self._reserve(outcome)
            self._jobs += outcome.jobs
            self._last_read = outcome.last
            self.exhausted = self._last_read and not self._jobs

    def _reserve(self, planned: Planned) -> None:
        nbytes = planned.nbytes
        for number, job in enumerate(planned.jobs, self._taken + len(self._jobs)):
            items = len(job.indices) if type(job) is FetchSamples else 1
            self._unfetched[number] = (items, nbytes)
            self.unfetched_items += items
            self.unfetched_bytes += nbytes
            nbytes = 0

    def fetched(self, number: int, worker_id: int, outcome: Fetched, seconds: float) -> None:
        if self._unfetched:
            items, nbytes = self._unfetched.pop(number)
            self.unfetched_items -= items
            self.unfetched_bytes -= nbytes
        if outcome.ends:
            self._jobs.clear()
            self._last_read = self.exhausted = True
        elif outcome.rows:
            pace = self._pace
            change = seconds / outcome.rows - pace.seconds_per_row
            pace.seconds_per_row += change / 4 if pace.rows else change
            pace.bytes_per_row = outcome.nbytes / outcome.rows
            pace.rows += outcome.rows

    def pause(self, worker_id: int) -> float | None:
        return None


class GatherSupply(PlanSupply):
    """Bundles whole batches of `Arrays`, each of which may cost less than handing it over."""

    def __init__(self, plan: Plan, turn: Turn, pace: Pace, bounds: Bounds) -> None:
        super().__init__(plan, turn, pace)
        self._bounds = bounds

    def take(self, worker_id: int) -> Job | None:
        job, pace, bounds = super().take(worker_id), self._pace, self._bounds
        if type(job) is not FetchBatch or len(job.indices) != job.slots or not pace.rows:
            return job
        rows, run = len(job.indices), [job]
        most = min(
            bounds.batches // (2 * bounds.workers),
            _WORTH_A_CROSSING / (rows * pace.seconds_per_row + 1e-7),
            min(_LARGEST_RUN, bounds.nbytes // bounds.batches) / (rows * pace.bytes_per_row + 1),
        )
        while len(run) + 1 <= most and self._jobs:
            other = self._jobs[0]
            if type(other) is not FetchBatch or not len(other.indices) == other.slots == rows:
                break
            super().take(worker_id)
            run.append(other)
        return GatherRun(run) if len(run) > 1 else job


class FetcherSupply:
    """Calls of a `Fetcher`: each worker has its own, until it retires."""

    personal = True

    def __init__(self, make_call: Callable[[int], Job], workers: int) -> None:
        self.make_call = make_call
        self.workers = workers
        self._calls: dict[int, int] = {}
        self._retired: set[int] = set()
        # After a restart, a worker waits for its namesake's last call, to keep their order.
        self._calling: set[int] = set()
        self._backoff: dict[int, tuple[float, float]] = {}  # worker: the delay, and when it ends
        self._empty_chunks = 0

    @property
    def exhausted(self) -> bool:
        return len(self._retired) == self.workers

    def offers(self, worker_id: int) -> bool:
        if worker_id in self._retired or worker_id in self._calling:
            return False
        return worker_id not in self._backoff or self._backoff[worker_id][1] <= time.monotonic()

    def take(self, worker_id: int) -> Job | None:
        if not self.offers(worker_id):
            return None
        call = self._calls.get(worker_id, 0)
        self._calls[worker_id] = call + 1
        self._calling.add(worker_id)
        return self.make_call(call)

    def fetched(self, number: int, worker_id: int, outcome: Fetched, seconds: float) -> None:
        self._calling.discard(worker_id)
        if outcome.entries:
            self._empty_chunks = 0
        elif outcome.ends:
            self._retired.add(worker_id)
        elif outcome.idle or self._empty_chunks >= _EMPTY_CHUNKS_BEFORE_BACKOFF:
            delay = self._backoff.get(worker_id, (_FIRST_BACKOFF / 2,))[0]
            delay = min(2 * delay, _LONGEST_BACKOFF)
            self._backoff[worker_id] = (delay, time.monotonic() + delay)
            return
        else:
            self._empty_chunks += 1
        if self._backoff:
            self._backoff.pop(worker_id, None)

    def pause(self, worker_id: int) -> float | None:
        """How long until this worker should ask again, if it is backing off."""
        if worker_id not in self._backoff or worker_id in self._calling:
            return None
        return max(0.0, self._backoff[worker_id][1] - time.monotonic())
