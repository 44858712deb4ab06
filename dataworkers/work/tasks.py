"""Tasks that serve any source, and the one way in which a task is run."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from dataworkers.core.protocols import LocalTask, Task
from dataworkers.core.results import Abandoned, Entry, Failure, Fetched, Outcome
from dataworkers.core.scope import Scope
from dataworkers.work.user_code import FinishBatch, UserCode

T = TypeVar("T")

_LONGEST_GROUP_SECONDS = 0.01  # more than Python's switch interval, which may strike any group


def attempt(task: Task, code: UserCode, scope: Scope) -> Outcome | FinishBatch:
    try:
        return task.run(code, scope)
    except Abandoned:
        return Abandoned()
    except BaseException as error:
        return Failure.caught(error, scope.describe())


@dataclass(slots=True)
class Known(LocalTask):
    """A result that is already known, and that only needs its turn in the order."""

    entry: Entry

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        return Fetched([self.entry])


class TaskGroup(LocalTask):
    """Quick fetches of whole batches, which would each cost less than handing it over.

    Any of them may block after all. So the reader may take the results so far, and the fetches that
    have not begun, at any time. Both are held in deques, whose single operations need no lock.
    """

    def __init__(self, first_number: int, tasks: list[Task], most_bytes: int) -> None:
        self.waiting = deque(enumerate(tasks, first_number))
        self.finished: deque[tuple[int, Fetched]] = deque()
        self.deadline = time.perf_counter() + _LONGEST_GROUP_SECONDS
        self.rows = self.nbytes = 0
        self._most_bytes = most_bytes

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        for number, task in drain(self.waiting):
            outcome = attempt(task, code, scope)
            if type(outcome) is Abandoned:
                self.waiting.appendleft((number, task))
                break
            outcome = Fetched.of_outcome(outcome)
            self.add_result(code, number, outcome)
            if not outcome.rows or self.nbytes > self._most_bytes:
                break
            if time.perf_counter() > self.deadline:
                break
        return Fetched([])

    def add_result(self, code: UserCode, number: int, fetched: Fetched) -> None:
        code.moved(fetched)
        self.rows += fetched.rows
        self.nbytes += fetched.nbytes
        self.finished.append((number, fetched))


def drain(shared: deque[T]) -> Iterator[T]:
    """Take from a deque until it is empty, though another thread may take from it too."""
    try:
        while True:
            yield shared.popleft()
    except IndexError:
        return
