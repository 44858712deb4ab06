"""How much work a loader may have in flight, and how much of it makes one task."""

from __future__ import annotations

from dataclasses import dataclass

_TASK_BYTES = 2**22
_MOST_DOUBLINGS = 8


@dataclass(slots=True)
class Cost:
    """What a unit of work, such as a batch or a record, has lately cost."""

    units: float = 0.0  # These are sums, in which earlier tasks count ever less.
    seconds: float = 0.0
    nbytes: float = 0.0

    def note(self, units: int, seconds: float, nbytes: int) -> None:
        if units:
            self.units = 0.75 * self.units + units
            self.seconds = 0.75 * self.seconds + seconds
            self.nbytes = 0.75 * self.nbytes + nbytes

    @property
    def bytes_of_each(self) -> float:
        return self.nbytes / self.units if self.units else 0.0


class Limits:
    """The bounds on one loader's work ahead, and what that work has lately cost.

    Any thread may read it. Its costs are estimates, so a lost update does no harm.
    """

    def __init__(self, workers: int, stated_batches: int | None, nbytes: int, local: bool) -> None:
        """The workers are `local` if they are threads, which are handed a task more cheaply."""
        self.workers = workers
        self.stated_batches = stated_batches
        self.nbytes = nbytes
        self.task_seconds = 0.004 if local else 0.01
        self.first_worker_reads = False  # the user's stream, besides its other tasks
        self.batch_cost = Cost()
        self.room = 1  # for how many more tasks, as the schedule is asked for the next
        self.queued_bytes = 0  # of the batches that were waiting then
        self.waits = 0  # how often the consumer has found no batch ready

    @property
    def tasks(self) -> int:
        """How many may be made ahead of the consumer."""
        return self.stated_batches or max(4 * self.workers, 8)

    @property
    def demand(self) -> int:
        """How many batches' work one task may be. It grows while the consumer keeps waiting."""
        if self.stated_batches or not self.workers:
            return 1
        return 1 << min(max(self.waits - 2, 0), _MOST_DOUBLINGS)

    def units_in_task(self, cost: Cost, most: int, tasks: int) -> int:
        """Enough to be worth handing over, if so many `tasks` share half of the buffer's bytes."""
        if not cost.units:
            return 1
        in_time = self.task_seconds * cost.units / (cost.seconds + 1e-9)
        return self.units_that_fit(cost, min(most, in_time), tasks)

    def units_that_fit(self, cost: Cost, most: float, tasks: int) -> int:
        """As `units_in_task`, however long they take."""
        in_memory = min(_TASK_BYTES, self.nbytes / 2 / tasks) / (cost.bytes_of_each + 1)
        return max(int(min(most, in_memory)), 1)

    @property
    def batches_in_task(self) -> int:
        return self.units_in_task(self.batch_cost, self.demand, self.tasks)
