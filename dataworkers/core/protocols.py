"""How the engine sees the parts that it drives. docs/architecture.md defines the terms.

The engine calls a `Reader` and a `Batcher` only under its lock. So they need no lock of their own,
and must never block or run user code: whatever does either is a `Task`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dataworkers.core.ordering import ResultQueue
from dataworkers.core.results import Block, Failure, Outcome, Result
from dataworkers.core.scope import Scope

if TYPE_CHECKING:
    from dataworkers.work.user_code import FinishBatch, UserCode

FINISH, FETCH, READ = range(3)  # the phases of work, nearest to the consumer first

Room = tuple[int, int]  # the items and bytes that the buffer can still take; either may be negative


class Calls(NamedTuple):
    """A task's calls into the source. What each gives goes on to `map`."""

    fetch: Callable[[int], Any]  # makes the one for a row of the scope
    rows: Iterable[int]
    repeatable: bool = True  # whether nothing is lost if they are cancelled, and made again
    maps_none: bool = True  # or else None means that there is no item
    in_order: bool = True  # whether the rows after one that fails can be in no earlier batch
    only_waits: bool = False  # for calls that are made elsewhere; it is not mapped or counted


class Task(Protocol):
    """Work for one worker, which holds no lock meanwhile. It may block, and call user code."""

    __slots__ = ()

    def run(self, code: UserCode, scope: Scope) -> Result | FinishBatch:
        """Its result, or for a task that stays local, the user code that is left to run."""

    def stays_local(self, code: UserCode) -> bool:
        """Whether it runs in the loader's process on every back end. If not, it must pickle."""
        return False

    def describe(self) -> tuple[str, str]:
        """The noun for its items, and those items in words, for errors from another process."""
        return "item", "a batch"

    def calls(self, code: UserCode, scope: Scope) -> Calls | None:
        """Begin `scope` as `run` will, and list the calls that may be awaited ahead of that."""
        return None


class LocalTask(Task, Protocol):
    """A task that runs in the loader's process on every back end."""

    __slots__ = ()

    def stays_local(self, code: UserCode) -> bool:
        return True


@dataclass(slots=True)
class Assignment:
    """A task that a worker has been given."""

    phase: int
    task: Task
    number: int = 0  # of its result, or of its batch
    part: int | None = None  # if several workers share the fetch
    count: int = 1  # of the fetches, with consecutive numbers, if it is a group


class Role(NamedTuple):
    """What a worker may be given."""

    worker_id: int
    reads: bool = False  # the user's stream or sampler, which may be tied to one thread
    works: bool = True  # on anything else


class Reader(Protocol):
    """Hands out one epoch's fetches, and puts what they give into `results`."""

    results: ResultQueue
    personal: bool = False  # whether a task may be meant for one worker only
    independent: bool = False  # whether the next epoch can be read while a read of this one blocks

    @property
    def exhausted(self) -> bool:
        """Whether every fetch has been handed out."""

    def has_task(self, role: Role, room: Room) -> bool:
        """Whether `next_task` would give one."""

    def next_task(self, role: Role, room: Room, furthest: int) -> Assignment | None:
        """A task of no later phase than `furthest`. A new fetch needs some `room`."""

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        """Take the outcome of a task, and say how many rows it fetched."""

    @property
    def has_uncollected(self) -> bool:
        return False

    def collect(self) -> None:
        """Take the results that running tasks already have, as the consumer is waiting."""
        return

    def delay(self, role: Role) -> float | None:
        """In how many seconds time alone will make a task available, if it will."""
        return None

    def resize(self, batch_size: int) -> None:
        """The batch size has changed, for a source that cannot fetch its rows again."""
        return

    def continue_in(self, epoch: int) -> None:
        """What has not been delivered now belongs to this epoch."""
        return

    def close(self) -> None:
        """Free the user's iterator. Called without the lock, on the thread that read it."""
        return


class Batcher(Protocol):
    """Decides which fetched rows make which batch. It moves references, and copies no rows.

    `add` and `end` may raise `BatchError` or `StateError`, which then ends the epoch.
    """

    ended: bool = False

    def add(self, block: Block, start: int, stop: int) -> None: ...

    def cut(self) -> Task | None:
        """The task that makes the next batch, or None until more is added."""

    def skip(self, place: int | None) -> None:
        """The item at this place will never come."""
        return

    def end(self) -> None:
        """Nothing more will come."""
        self.ended = True

    @property
    def dropped_rows(self) -> int:
        return 0

    def resize(self, batch_size: int, withdrawn: list[Task]) -> None:
        """Cut the rows of these undelivered batches again, and all later ones, to another size."""
        return

    def continue_in(self, epoch: int) -> None:
        """What has not been delivered now belongs to this epoch."""
        return


@dataclass(slots=True)
class Pipeline:
    """What a source gives the engine for one epoch."""

    reader: Reader
    batcher: Batcher
    ordered: bool  # whether batches are delivered in the order in which they were cut
    items_per_batch: int = 1  # how many fetched items take the room of one batch
    chunk_room: int = 0  # if set, a batch keeps the room of the chunks it used, up to this many
    resizable: bool = False  # whether undelivered batches keep their rows, to be cut again


class Usage(NamedTuple):
    """What some workers have used and done."""

    cpu_seconds: float = 0.0
    calls: int = 0  # into the source, with those that are still running
    process_ids: tuple[int, ...] = ()  # of those that are alive on this machine

    def plus(self, other: Usage) -> Usage:
        return Usage(*map(operator.add, self, other))


class Executor(Protocol):
    """Runs one worker's tasks. It keeps no user object, or an idle worker would keep it alive."""

    @property
    def scope(self) -> Scope: ...

    def enter(self, code: UserCode) -> Failure | None:
        """Enter the `worker_context`."""

    def run(self, task: Task, code: UserCode) -> Outcome:
        """It raises nothing that the task raises, but returns that as a `Failure`."""

    def close(self) -> None:
        """Leave the `worker_context`."""

    # Any thread may call the rest.

    def stack(self, thread_id: int) -> str:
        """Where the task in hand has got to."""

    def remote_usage(self) -> Usage:
        """Of the processes or the event loop that work for it."""

    def dismiss(self) -> None:
        """The worker has been told to end. A finaliser may call this, so it takes no lock."""

    def give_up_at(self, deadline: float) -> None:
        """End the task in hand by force at `deadline`, if that can be done."""


class PreparingExecutor(Executor, Protocol):
    """Does a task's waiting before it runs, so that the worker's thread is free meanwhile."""

    def prepare(self, task: Task, code: UserCode, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called on any thread, once `run` would no longer wait."""

    @property
    def is_ready(self) -> bool: ...

    def call_later(self, seconds: float, function: Callable[[], None]) -> None: ...
