"""The reader of every source whose fetches can be listed in an order, by a `Plan`."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dataworkers.core.limits import Limits
from dataworkers.core.ordering import ResultQueue
from dataworkers.core.position import Position
from dataworkers.core.protocols import FETCH, READ, Assignment, LocalTask, Reader, Role, Room, Task
from dataworkers.core.results import Abandoned, Attempts, Failure, Fetched, Outcome, Planned
from dataworkers.core.scope import Scope
from dataworkers.work.samples import FetchItems
from dataworkers.work.tasks import Known, TaskGroup, drain
from dataworkers.work.user_code import UserCode

_WORTHWHILE_SECONDS = 0.001  # of work, beside which handing it to a thread costs little
_ROWS_BEFORE_TRUST = 32
_COPIED_PER_SECOND = 2**30  # bytes, into fresh memory, as the samples of a shared fetch are
_MOST_PARALLEL_GROUPS = 16  # more threads than this gain nothing on such quick work
_LARGEST_GROUP = 2**22  # bytes; one batch that is kept may hold on to its whole group


class Hints(NamedTuple):
    """What a plan is told each time that it is asked for more."""

    delivered: int  # every place before this one has been delivered
    grain: float  # how many items make a task worth handing to another thread


class Plan(Protocol):
    """Lists an epoch's fetches. One worker reads it at a time, with no lock held."""

    runs_user_code: bool  # if so, only the thread of `Source.read_by` reads it

    def read(self, scope: Scope, hints: Hints) -> Planned:
        """Some more tasks, each of which gives a `Fetched`. What it raises ends the epoch."""

    def resize(self, delivered: int, batch_size: int) -> None:
        """From this place on, batches have another size. Called under the scheduler's lock."""
        return

    def close(self) -> None:
        """It will not be read again. Called on the thread that read it, if that is still there."""
        return


@dataclass(slots=True)
class Turn:
    """The right to read a plan. Epochs share one if their plans touch the same user object."""

    taken: bool = False


@dataclass(slots=True)
class ReadPlan(LocalTask):
    plan: Plan
    hints: Hints

    def run(self, code: UserCode, scope: Scope) -> Planned:
        return self.plan.read(scope, self.hints)


@dataclass(slots=True)
class _SharedFetch:
    """A fetch that several workers share. The last to finish its part queues the join."""

    task: FetchItems
    parts: list[Outcome | None]
    seconds: float = 0.0

    def join(self) -> Task:
        failure = next((part for part in self.parts if type(part) is Failure), None)
        attempts = [part for part in self.parts if type(part) is Attempts]
        return self.task.joined(attempts) if failure is None else Known(failure)


class PlanReader(Reader):
    def __init__(
        self,
        plan: Plan,
        results: ResultQueue,
        position: Position,
        limits: Limits,
        *,
        turn: Turn | None = None,
        shares_fetches: bool = False,
        group: type[TaskGroup] | None = None,
    ) -> None:
        """
        Args:
            turn: Shared with other epochs' readers, if a plan may be left inside the user's object.
            shares_fetches: Whether several workers may share a slow fetch.
            group: Makes one task of several quick ones. Each of those must give a whole batch.
        """
        self.results = results
        self.independent = turn is None
        self.plan = plan
        self._position = position
        self._limits = limits
        self.turn = turn or Turn()
        self._shares_fetches = shares_fetches
        self._make_group = group
        self._tasks: deque[Task] = deque()
        self._planned_all = False
        self._rows_per_fetch = 0
        # These already have their numbers, so the consumer may be waiting for them.
        self._urgent: deque[Assignment] = deque()
        self._shared: dict[int, _SharedFetch] = {}
        self._groups: dict[int, TaskGroup] = {}
        self._given_back: dict[int, Task] = {}  # by groups that did not get to them
        # The room for what has been read from the user's iterator and not yet fetched, by number.
        self._unfetched: dict[int, Room] = {}
        self._unfetched_items = self._unfetched_bytes = 0

    @property
    def exhausted(self) -> bool:
        return self._planned_all and not self._tasks

    # Handing out

    def has_task(self, role: Role, room: Room) -> bool:
        if role.works and (self._urgent or (self._given_back and self._may_take_back(room))):
            return True
        if room[0] <= 0 or room[1] <= 0:
            return False
        return (role.works and bool(self._tasks)) or self._should_read(role, room)

    def next_task(self, role: Role, room: Room, furthest: int) -> Assignment | None:
        if role.works and self._urgent and self._urgent[0].phase <= furthest:
            return self._urgent.popleft()
        if role.works and self._given_back and self._may_take_back(room):
            number = min(self._given_back)
            self.results.items -= 1
            return Assignment(FETCH, self._given_back.pop(number), number)
        if room[0] <= 0 or room[1] <= 0:
            return None
        if furthest == READ and self._should_read(role, room):
            return self._read()
        if not role.works or not self._tasks:
            return None
        if self._make_group is not None and (count := self._group_size(room)) > 1:
            number = self.results.issue(count)
            tasks = [self._tasks.popleft() for _ in range(count)]
            group = self._groups[number] = self._make_group(number, tasks, self._group_bytes())
            self.results.items += count  # reserved, as the bound allows a worker only one batch
            return Assignment(FETCH, group, number, count=count)
        task, number = self._tasks.popleft(), self.results.issue()
        if self._shares_fetches and self._limits.workers > 1 and isinstance(task, FetchItems):
            return self._share(task, number)
        return Assignment(FETCH, task, number)

    def _may_take_back(self, room: Room) -> bool:
        """Whether there are bytes to run a fetch that a group gave back. It kept its item's room.

        If it is next in order, the bytes of later results do not count, or it would never run.
        """
        is_next = self.results.taken in self._given_back
        return room[1] + (self.results.nbytes if is_next else 0) > 0

    def _should_read(self, role: Role, room: Room) -> bool:
        workers = self._limits.workers
        if self._planned_all or self.turn.taken:
            return False
        if not self.plan.runs_user_code:  # it is read early, to see its end come
            return role.works and len(self._tasks) < workers
        if not role.reads:
            return False
        if not self._tasks and len(self._unfetched) < workers:
            return True
        has_spare_room = self._unfetched_items < room[0] and self._unfetched_bytes < room[1]
        # A read may block, which must not hold up tasks that no other worker could take.
        return has_spare_room and (workers > 1 or not role.works)

    def _read(self) -> Assignment:
        self.turn.taken = True
        pace = self._limits.pace
        is_known = pace.rows >= _ROWS_BEFORE_TRUST
        grain = _WORTHWHILE_SECONDS / (pace.seconds_per_row + 1e-7) if is_known else 0.0
        return Assignment(READ, ReadPlan(self.plan, Hints(self._position.done.prefix, grain)))

    def _group_size(self, room: Room) -> int:
        limits, pace, rows = self._limits, self._limits.pace, self._rows_per_fetch
        if not rows:
            return 1
        # At least two share the buffer, so that one is fetched while another is consumed.
        groups = min(max(limits.workers, 2), _MOST_PARALLEL_GROUPS)
        most = min(
            limits.batches // groups,
            _WORTHWHILE_SECONDS / (rows * pace.seconds_per_row + 1e-7),
            self._group_bytes() / (rows * pace.bytes_per_row + 1),
        )
        return min(int(most), room[0], len(self._tasks))

    def _group_bytes(self) -> int:
        return min(_LARGEST_GROUP, self._limits.nbytes // self._limits.batches)

    def _share(self, task: FetchItems, number: int) -> Assignment:
        """Only slow fetches near either end of an epoch are split: there, workers would idle."""
        workers, pace, rows = self._limits.workers, self._limits.pace, len(task.indices)
        from_an_end = min(number + 1, len(self._tasks) + 1 if self._planned_all else workers)
        gain = pace.seconds_per_row - pace.bytes_per_row / _COPIED_PER_SECOND
        worthwhile = int(rows * gain / _WORTHWHILE_SECONDS) if pace.rows else rows
        count = min(-(-workers // from_an_end), rows, worthwhile)
        if count < 2:
            return Assignment(FETCH, task, number)
        self._shared[number] = _SharedFetch(task, [None] * count)
        parts = [Assignment(FETCH, part, number, n) for n, part in enumerate(task.split(count))]
        self._urgent += parts[1:]
        return parts[0]

    # Taking back

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        if self._groups and self._groups.get(done.number) is done.task:
            return self._accept_group(done.number, outcome, seconds)
        if type(outcome) is Abandoned:
            self._urgent.appendleft(done)
        elif done.phase == READ:
            self._accept_plan(outcome)
        elif done.part is not None:
            shared = self._shared[done.number]
            shared.parts[done.part] = outcome
            shared.seconds += seconds
            if all(part is not None for part in shared.parts):
                self._urgent.appendleft(Assignment(FETCH, shared.join(), done.number))
        else:
            fetched = Fetched.of_outcome(outcome)
            if done.number in self._shared:
                seconds += self._shared.pop(done.number).seconds
            if fetched.rows:
                self._rows_per_fetch = fetched.rows
                self._limits.pace.note(fetched.rows, fetched.nbytes, seconds)
            self._accept_fetched(done.number, fetched)
            return fetched.rows
        return 0

    def _accept_plan(self, outcome: Outcome) -> None:
        self.turn.taken = False
        planned = Planned([Known(outcome)], True) if type(outcome) is Failure else outcome
        assert type(planned) is Planned
        self._position.bookmarks += planned.bookmarks
        if self._planned_all:
            return
        if self.plan.runs_user_code and planned.tasks:
            number = self.results.issued + len(self._tasks)
            self._unfetched[number] = (planned.items, planned.nbytes)
            self._unfetched_items += planned.items
            self._unfetched_bytes += planned.nbytes
        self._tasks += planned.tasks
        self._planned_all = planned.last

    def _accept_fetched(self, number: int, fetched: Fetched) -> None:
        if number in self._unfetched:
            items, nbytes = self._unfetched.pop(number)
            self._unfetched_items -= items
            self._unfetched_bytes -= nbytes
        if fetched.ends:
            self._tasks.clear()
            self._planned_all = True
        self.results.put(number, fetched)

    def _accept_group(self, number: int, outcome: Outcome, seconds: float) -> int:
        group = self._groups.pop(number)
        if type(outcome) is Failure:  # its tasks' are in their results, so this is the engine's own
            raise outcome.error
        self._collect_from(group, take_waiting=True)
        if group.rows:
            self._limits.pace.note(group.rows, group.nbytes, seconds)
        return group.rows

    @property
    def has_uncollected(self) -> bool:
        now, groups = time.perf_counter(), self._groups.values()
        return any(group.finished or (group.waiting and now > group.deadline) for group in groups)

    def collect(self) -> None:
        now = time.perf_counter()
        for group in self._groups.values():
            self._collect_from(group, take_waiting=now > group.deadline)

    def _collect_from(self, group: TaskGroup, take_waiting: bool) -> None:
        self.results.items -= len(finished := list(drain(group.finished)))
        for number, fetched in finished:
            self.results.put(number, fetched)
        if take_waiting:
            self._given_back.update(drain(group.waiting))

    def resize(self, batch_size: int) -> None:
        self.plan.resize(self._position.done.prefix, batch_size)

    def close(self) -> None:
        self.plan.close()
