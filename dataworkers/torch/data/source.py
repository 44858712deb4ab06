"""The engine's source for a DataLoader whose iterator decides which worker does what, and when."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from dataworkers.core.limits import Limits
from dataworkers.core.ordering import ResultQueue
from dataworkers.core.position import Position
from dataworkers.core.protocols import Assignment, Pipeline, Reader, Role, Room
from dataworkers.core.results import Abandoned, Fetched, Outcome
from dataworkers.options import Options
from dataworkers.sources.batchers import pipeline_of_batches, queue_for
from dataworkers.sources.source import Source
from dataworkers.torch.data.worker import WorkerSetup

# One for each worker. The iterator appends to them without the lock, which a deque allows.
Inboxes = Sequence[deque[Assignment]]


class RequestSource(Source):
    """It has one endless epoch, as the iterator knows when its own requests are all answered."""

    kind = "torch.data DataLoader"

    def __init__(self, options: Options, setup: WorkerSetup, inboxes: Inboxes) -> None:
        super().__init__(options, setup)
        self.code.seeded = False  # each worker seeds itself once, as torch's do
        self._inboxes = inboxes

    def used_up(self) -> str | None:
        return "DataLoader's pass"

    def open(self, position: Position, limits: Limits) -> Pipeline:
        reader = _InboxReader(self._inboxes, queue_for(self.options))
        return pipeline_of_batches(reader, self.options)


class _InboxReader(Reader):
    """It never asks for room, since the iterator makes a request only when it takes a reply."""

    personal = True
    exhausted = False

    def __init__(self, inboxes: Inboxes, results: ResultQueue) -> None:
        self.results = results
        self._inboxes = inboxes

    def has_task(self, role: Role, room: Room) -> bool:
        return bool(self._inboxes[role.worker_id])

    def next_task(self, role: Role, room: Room, furthest: int) -> Assignment | None:
        if not (inbox := self._inboxes[role.worker_id]):
            return None
        self.results.issued = max(self.results.issued, inbox[0].number + 1)
        return inbox.popleft()

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        if type(outcome) is Abandoned:
            self._inboxes[role.worker_id].appendleft(done)
            return 0
        fetched = Fetched.of_outcome(outcome)
        self.results.put(done.number, fetched)
        return fetched.rows
