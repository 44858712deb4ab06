"""Tasks, and what a schedule asks of the pool that runs them."""

from __future__ import annotations

import abc
import enum
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from dataworkers.core.position import Position
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Answer, Scope
from dataworkers.streams.log import StreamLog, Wanted
from dataworkers.work.user_code import UserCode

# These stand for a worker's id: the reader of the user's stream, and the schedule's own thread.
READER, HERE = -1, -2


class Phase(enum.Enum):
    """What a task does. Those that assemble batches go before all others."""

    READ = "read"
    FETCH = "fetch"
    ASSEMBLE = "assemble"


class Result:
    """What a task gives, unless it fails."""

    rows: int = 0  # that it has fetched

    @property
    def is_idle(self) -> bool:
        """Whether a `Fetcher` had nothing yet."""
        return False


class Task(abc.ABC):
    """Work for one worker. It may block, and finds the user's objects in `code`."""

    __slots__ = ()
    phase: ClassVar[Phase] = Phase.FETCH
    is_repeatable: ClassVar[bool] = True  # If not, it is never given up once it has begun.

    @abc.abstractmethod
    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        """Do the work. Return its result, or a task that goes on with it, maybe after an await."""

    def stays_local(self, code: UserCode) -> bool:
        """Whether it runs in the loader's process on every back end. If not, it must pickle."""
        return False

    def describe(self) -> tuple[str, str]:
        """The noun for its items, and those items in words, for errors from another process."""
        return "item", "a batch"


Outcome = Result | Failure | Abandoned


@dataclass(slots=True, eq=False)
class Future:
    outcome: Outcome | None = None
    seconds: float = 0.0  # for which workers ran its task


class Pool(Protocol):
    """Runs one schedule's tasks. With no workers, `submit` runs each at once."""

    is_cancelled: bool  # It is set before the next schedule begins, which does not wait for this.

    def submit(
        self, task: Task, worker: int | None = None, then: Callable[[Future], None] | None = None
    ) -> Future:
        """Have a worker run it, by default any. `then` is called once, on any thread."""

    def wait(self, is_ready: Callable[[], object], timeout: float | None = None) -> None:
        """Block until `is_ready`, which is asked whenever a task ends or `wake` is called.

        Raises:
            Abandoned: If the schedule's work is no longer wanted.
        """

    def wake(self) -> None: ...


def attempt(task: Task, code: UserCode, scope: Scope) -> Outcome | Task | Awaitable[Task]:
    try:
        return task.run(code, scope)
    except Abandoned:
        return Abandoned()
    except BaseException as error:
        return Failure.caught(error, scope.describe())


def awaited(task: Task, scope: Scope, fetch: Callable[[int], Any]) -> Awaitable[Task]:
    """Make the async calls for the rows of `scope`, and then run `task` with their answers."""
    assert scope.awaiter is not None
    return _answered(task, scope.awaiter.gather(scope, fetch))


async def _answered(task: Task, answers: Awaitable[list[Answer]]) -> Task:
    return _WithAnswers(task, await answers)


@dataclass(slots=True)
class _WithAnswers(Task):
    task: Task
    answers: list[Answer]

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        try:
            scope.answers = self.answers
            return self.task.run(code, scope)
        finally:
            scope.answers = None


def log_of(code: UserCode, start: Position, wanted: Wanted, on_workers: bool) -> StreamLog:
    """Return the stream's log for this epoch, as a weak proxy, since it holds user objects."""
    assert code.stream is not None
    if start.closing not in code.logs:
        code.stream.used_up = code.stream.one_shot
        # A cancelled schedule may get here late, and must not replace the next one's log.
        code.logs.setdefault(start.closing, StreamLog(code.stream, start, wanted, on_workers))
    log: StreamLog = weakref.proxy(code.logs[start.closing])
    return log


@dataclass(slots=True)
class ReadStream(Task):
    """Fills the log of a stream or sampler up to `stop`."""

    log: StreamLog
    stop: int
    counts_rows: bool = False  # It counts them for the stats if no other task will.
    phase = Phase.READ

    def stays_local(self, code: UserCode) -> bool:
        return True

    def run(self, code: UserCode, scope: Scope) -> Result:
        result, before = Result(), self.log.kept
        self.log.read_on(scope, self.stop)
        result.rows = (self.log.kept - before) * self.counts_rows
        return result
