"""One epoch's work in flight: its bounds, its order, its end and its failure.

    supply -> fetch tickets -> grouper -> batch tickets -> consumer

A window never blocks and runs no user code; the dispatcher's lock guards all of it. It cannot
deadlock, because:

- room is checked before a fetch starts, and every ticket gets exactly one outcome, so the next
  ticket in order is always running or done;
- rows that wait for the rest of their batch take no room;
- a worker fetches only when no batch can be cut, so a fetch that blocks strands no rows.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.engine.supply import FetcherSupply, PlanSupply, Read
from dataworkers.errors import BatchError, StateError
from dataworkers.messages import (
    Batch,
    Dropped,
    Empty,
    Failure,
    Fetched,
    Grouper,
    Planned,
    Skip,
)
from dataworkers.position import Position

FINISH, FETCH, READ = range(3)  # the stages, nearest to the consumer first


@dataclass(slots=True)
class Bounds:
    batches: int
    nbytes: int
    workers: int


class Rules(NamedTuple):
    ordered_fetches: bool
    ordered_batches: bool
    max_skips: int
    unit: int  # the items that take the room of one batch
    weigh: Callable[[int], int] | None  # a batch's room, from the items it used; None is one unit
    keeps_inputs: bool  # so that undelivered batches can be cut again


@dataclass(slots=True)
class Ticket:
    stage: int
    job: Any
    number: int = 0
    room: int = 0
    nbytes: int = 0
    notices: list[Skip | Empty] | None = None  # they count once this batch is delivered
    outcome: Any = None


class End(NamedTuple):
    dropped_rows: int


class Line:
    """Gives back what was put in, by ticket number or else by arrival."""

    __slots__ = ("_arrived", "_ordered", "issued", "served", "waiting")

    def __init__(self, ordered: bool) -> None:
        self._ordered = ordered
        self._arrived = self.issued = self.served = 0
        self.waiting: dict[int, Any] = {}

    def put(self, number: int, value: Any) -> None:
        self.waiting[number if self._ordered else self._arrived] = value
        self._arrived += 1

    def pop(self) -> Any:
        value = self.waiting.pop(self.served, None)
        if value is not None:
            self.served += 1
        return value


class Window:
    def __init__(
        self,
        supply: PlanSupply | FetcherSupply,
        grouper: Grouper,
        position: Position,
        rules: Rules,
        bounds: Bounds,
    ) -> None:
        self.supply = supply
        self.position = position
        self.rules = rules
        self.room_used = 0  # in items, by what has been fetched and not delivered
        self.nbytes = 0
        self.behind: Window | None = None  # the epoch before, while this one starts early
        self.grouper = grouper
        self._bounds = bounds
        self._fetches = Line(rules.ordered_fetches)
        self._batches = Line(rules.ordered_batches)
        self._undelivered: dict[int, Ticket] = {}
        self._retries: list[Ticket] = []
        self._entries: deque[Any] = deque()  # of the fetch that the grouper is being fed
        self._items_fed = 0  # since the last cut
        self._notices: list[Skip | Empty] = []
        self._skips: list[Skip] = []
        self._earlier_skips = position.skips
        self._dropped_rows = 0
        self._may_cut = False
        self._ending: End | Failure | None = None  # comes after every batch that can be cut
        self._halted = False  # the consumer has been given a failure

    # The workers' side

    def has_work(self, worker_id: int) -> bool:
        """Whether `take` would get anywhere."""
        if self._halted:
            return False
        if self._retries:
            return True
        if self._may_cut:
            return self._room_to_cut()
        if self._ending is not None:
            return False
        fetches = self._fetches
        if self._entries or fetches.served in fetches.waiting:
            return True
        if self.supply.exhausted:
            return fetches.served == fetches.issued
        return self._room_to_fetch() and self.supply.offers(worker_id)

    def take(self, worker_id: int, furthest: int) -> Ticket | None:
        """The most urgent job, of a stage no further from the consumer than `furthest`."""
        if self._halted:
            return None
        if self._retries:
            return self._retries.pop()
        ticket = self._next_batch()
        if ticket is not None or self._may_cut or self._ending is not None:
            return ticket
        if furthest < (READ if self.supply.needs_reading else FETCH):
            return None
        if not (self._room_to_fetch() and self.supply.offers(worker_id)):
            return None
        job = self.supply.take(worker_id, self.position.done.prefix)
        if type(job) is Read:
            return Ticket(READ, job)
        self._fetches.issued += 1
        return Ticket(FETCH, job, self._fetches.issued - 1)

    def pause(self, worker_id: int) -> float | None:
        """How soon a worker that got nothing should ask again unprompted."""
        pause = self.supply.pause(worker_id)
        if pause is None or self._halted or self._ending or self._may_cut:
            return None
        return pause if self._room_to_fetch() else None

    def settle(self, ticket: Ticket, outcome: Any, worker_id: int, seconds: float) -> None:
        if ticket.stage == FINISH:
            if self._undelivered.get(ticket.number) is ticket:  # or else it has been cut again
                self._finished(ticket, outcome)
        elif ticket.stage == FETCH:
            if type(outcome) is Failure:
                outcome = Fetched([outcome])
            self.supply.fetched(worker_id, outcome, seconds)
            if self.rules.ordered_fetches:  # even an outcome with no rows has to wait somewhere
                outcome.items = outcome.items or 1
            self.room_used += outcome.items
            self.nbytes += outcome.nbytes
            self._fetches.put(ticket.number, outcome)
        else:
            self.supply.planned(outcome)
            if type(outcome) is Planned and outcome.bookmark is not None:
                self.position.bookmarks.append(outcome.bookmark)

    def retry(self, ticket: Ticket) -> None:
        self._retries.append(ticket)

    def _room_to_fetch(self) -> bool:
        used, nbytes = self.room_used, self.nbytes
        if self.behind is not None:
            used, nbytes = used + self.behind.room_used, nbytes + self.behind.nbytes
        return used < self._bounds.batches * self.rules.unit and nbytes < self._bounds.nbytes

    def _room_to_cut(self) -> bool:
        """A large chunk may make any number of batches, and `transform` may enlarge them."""
        if len(self._undelivered) < self._bounds.workers:
            return True
        if self.rules.weigh is None and len(self._undelivered) >= self._bounds.batches:
            return False
        return self.nbytes < self._bounds.nbytes

    def _next_batch(self) -> Ticket | None:
        """Feed the grouper until it cuts a batch that needs a worker."""
        while True:
            if self._may_cut:
                if not self._room_to_cut():
                    return None
                cut = self.grouper.cut()
                if cut is None:
                    self._may_cut = False
                elif type(cut) is Batch:
                    self._finished(self._issue(None), cut)
                else:
                    return self._issue(cut)
            elif self._ending is not None:
                return None
            elif self._entries:
                self._feed(self._entries.popleft())
            elif (fetched := self._fetches.pop()) is not None:
                self.room_used -= fetched.items
                self.nbytes -= fetched.nbytes
                self._items_fed += fetched.items
                self._entries += fetched.entries
                if fetched.ends and self.rules.ordered_fetches:
                    self._end()  # later fetches only probed past the end
            elif self._fetches.served == self._fetches.issued and self.supply.exhausted:
                self._end()
            else:
                return None

    def _feed(self, entry: Any) -> None:
        kind = type(entry)
        if kind is Failure:
            self._ending = entry
        elif kind is Skip:
            if self._earlier_skips + len(self._skips) < self.rules.max_skips:
                self._skips.append(entry)
                self._notices.append(entry)
                self.grouper.skip(entry.place)
            else:
                self._ending = entry.failure._replace(remark=self._list_skips())
        elif kind is Empty:
            self._notices.append(entry)
        elif kind is Dropped:
            self._dropped_rows += entry.rows
        else:
            try:
                self._may_cut = True
                self.grouper.add(entry)
            except (BatchError, StateError) as error:
                self._ending = Failure.caught(error, "joining rows")

    def _list_skips(self) -> str:
        if not self.rules.max_skips:
            return ""
        lines = [f"{s.failure.where}: {s.failure.error!r}" for s in self._skips[-100:]]
        if unlisted := self.rules.max_skips - len(lines):
            lines.insert(0, f"{unlisted} earlier in the epoch")
        heading = f"This is one more failure than max_skips={self.rules.max_skips}. Before it:"
        return "\n  ".join([heading, *lines])

    def _end(self) -> None:
        try:
            self.grouper.end()
            self._ending = End(0)
        except StateError as error:
            self._ending = Failure.caught(error, "joining rows")
        self._may_cut = True

    def _issue(self, job: Any) -> Ticket:
        rules = self.rules
        room = rules.unit if rules.weigh is None else rules.weigh(self._items_fed)
        ticket = Ticket(FINISH, job, self._batches.issued, room)
        self._batches.issued += 1
        self._undelivered[ticket.number] = ticket
        self.room_used += room
        self._items_fed = 0
        if self._notices:
            ticket.notices, self._notices = self._notices, []
        return ticket

    def _finished(self, ticket: Ticket, outcome: Batch | Failure) -> None:
        ticket.outcome = outcome
        if type(outcome) is Batch:
            ticket.nbytes = outcome.nbytes
            if self.rules.keeps_inputs:
                ticket.nbytes += ticket.job.input_bytes()
            else:
                ticket.job = None
            self.nbytes += ticket.nbytes
        self._batches.put(ticket.number, ticket)

    # The consumer's side

    @property
    def has_outcome(self) -> bool:
        """Whether `pop` would give something."""
        return self._batches.served in self._batches.waiting or self.at_ending

    @property
    def at_ending(self) -> bool:
        return self._ending is not None and not (self._may_cut or self._undelivered)

    @property
    def ready_batches(self) -> int:
        return len(self._batches.waiting)

    def pop(self, skipped: list[Skip]) -> Batch | End | Failure | None:
        """Deliver the next outcome and move the position. Skips on the way go into `skipped`.

        A failure is handed over, not kept: once raised, its traceback refers to the loader,
        which the workers must not keep alive.
        """
        ticket: Ticket | None = self._batches.pop()
        outcome: Batch | End | Failure
        if ticket is not None:
            del self._undelivered[ticket.number]
            self.room_used -= ticket.room
            self.nbytes -= ticket.nbytes
            outcome, ticket.outcome = ticket.outcome, None
            if type(outcome) is Batch:
                if ticket.notices:
                    self._note(ticket.notices, skipped)
                if outcome.coverage is not None:
                    self.position.adopt(outcome.coverage)
                outcome.epoch, outcome.step = self.position.epoch, self.position.step
                self.position.step += 1
                return outcome
        elif self._ending is None or not self.at_ending:
            return None
        elif type(self._ending) is End:
            self._note(self._notices, skipped)
            return End(self._dropped_rows + self.grouper.dropped_rows)
        else:
            outcome, self._ending = self._ending, None
        self._halted = True
        return outcome

    def _note(self, notices: list[Skip | Empty], skipped: list[Skip]) -> None:
        for notice in notices:
            if notice.place is not None:
                self.position.done.add(notice.place, notice.place + 1)
            if type(notice) is Skip:
                self.position.skips += 1
                skipped.append(notice)

    def recall(self) -> list[Any]:
        """Withdraw every undelivered batch, and give back their jobs in order."""
        tickets = list(self._undelivered.values())
        self._undelivered.clear()
        self._retries = [ticket for ticket in self._retries if ticket.stage != FINISH]
        self._batches = Line(self.rules.ordered_batches)
        self._notices[:0] = [notice for ticket in tickets for notice in ticket.notices or ()]
        self.room_used -= sum(ticket.room for ticket in tickets)
        self.nbytes -= sum(ticket.nbytes for ticket in tickets)
        self._items_fed += sum(ticket.room for ticket in tickets)
        self._may_cut = True
        return [ticket.job for ticket in tickets]

    def go_on(self, position: Position) -> None:
        """Carry what is left after a failure into another epoch."""
        self.position = position
        self._skips, self._earlier_skips = [], 0
        self._halted = False
