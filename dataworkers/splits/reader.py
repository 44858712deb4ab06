"""The reader of splits: it hands out batches to make while it can, and otherwise fetches."""

from __future__ import annotations

from dataworkers.core.ordering import ResultQueue
from dataworkers.core.protocols import FETCH, Assignment, Reader, Role, Room
from dataworkers.core.results import Abandoned, Outcome
from dataworkers.splits.assembler import Assembler
from dataworkers.splits.records import Deal
from dataworkers.splits.requests import Requests
from dataworkers.splits.step import Step
from dataworkers.splits.supply import Starved


class SplitReader(Reader):
    """The buffer's room bounds the batches. `Requests` bounds the samples before them."""

    personal = True

    def __init__(self, assembler: Assembler, requests: Requests, first: Deal) -> None:
        """Only the `first` deal can be one that the reading thread reads."""
        self.independent = first.independent
        self.results = ResultQueue()
        self._assembler = assembler
        self._requests = requests
        self._close = first.close
        self._next: Step | None = None
        self._retries: list[Assignment] = []
        self._advance()

    def _advance(self) -> None:
        assembler, needed = self._assembler, None
        if self._next is None and not assembler.ended:
            try:
                self._next = assembler.next_step()
            except Starved as starved:
                needed = starved.supply
        self._requests.follow(assembler.wanted, needed, assembler.lacking)

    @property
    def exhausted(self) -> bool:
        return self._assembler.ended and self._next is None

    def has_task(self, role: Role, room: Room) -> bool:
        if role.works and (self._retries or (self._next is not None and min(room) > 0)):
            return True
        return not self._assembler.ended and self._requests.has_task(role)

    def next_task(self, role: Role, room: Room, furthest: int) -> Assignment | None:
        if role.works and self._retries:
            return self._retries.pop()
        if role.works and self._next is not None and min(room) > 0:
            step, self._next = self._next, None
            self._advance()
            return Assignment(FETCH, step, self.results.issue())
        return None if self._assembler.ended else self._requests.next_task(role, furthest)

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        if not isinstance(done.task, Step):
            rows = self._requests.accept(done, outcome, seconds)
            self._advance()
            return rows
        if isinstance(outcome, Abandoned):
            self._retries.append(done)
        else:
            self.results.put(done.number, done.task.result(outcome))
        return 0

    def delay(self, role: Role) -> float | None:
        return self._requests.delay()

    @property
    def has_uncollected(self) -> bool:
        return self._next is None and self._requests.has_uncollected

    def collect(self) -> None:
        self._requests.collect()
        self._advance()

    def close(self) -> None:
        self._close()
