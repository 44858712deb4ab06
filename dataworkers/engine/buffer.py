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
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.core.position import Position
from dataworkers.core.results import Batch, Dropped, Empty, Failure, Fetched, Grouper, Planned, Skip
from dataworkers.engine.lines import Line
from dataworkers.engine.seat import Seat
from dataworkers.engine.supply import Bounds, FetcherSupply, PlanSupply
from dataworkers.errors import BatchError, StateError

FINISH, FETCH, READ = range(3)  # the stages, nearest to the consumer first


@dataclass(slots=True)
class Rules:
    ordered_batches: bool
    max_skips: int
    unit: int = 1  # the fetched items that take the room of one batch
    chunk_room: int = 0  # if set, a batch keeps the room of the chunks it used, up to this many
    keeps_inputs: bool = False  # so that undelivered batches can be cut again


@dataclass(slots=True)
class Split:
    """A fetch that several workers share. The last to finish its part queues the join."""

    job: Any
    results: list[Any]
    running: int
    seconds: float = 0.0


@dataclass(slots=True)
class Ticket:
    stage: int
    job: Any
    number: int = 0
    room: int = 0
    nbytes: int = 0
    notices: list[Skip | Empty] | None = None  # they count once this batch is delivered
    logged: bool = False
    outcome: Any = None
    split: Split | None = None
    part: int | None = None


class End(NamedTuple):
    dropped_rows: int


class Window:
    def __init__(
        self,
        supply: PlanSupply | FetcherSupply,
        fetches: Line,
        grouper: Grouper,
        position: Position,
        rules: Rules,
        bounds: Bounds,
    ) -> None:
        self.supply = supply
        self.grouper = grouper
        self.position = position
        self.rules = rules
        self.room_used = 0  # in items, by what has been fetched and not delivered
        self.nbytes = 0
        self.behind: Window | None = None  # the epoch before, while this one starts early
        self.recalled = False
        self.ready: dict[int, Ticket] = {}  # by turn
        self.turn = 0  # the consumer's next
        self._bounds = bounds
        self._fetches = fetches
        self._batches_issued = 0
        self._undelivered: dict[int, Ticket] = {}
        self._urgent: deque[Ticket] = deque()  # retries, and the parts and joins of splits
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

    def wants_reading(self, seat: Seat) -> bool:
        supply = self.supply
        if self._halted or self._ending is not None or not isinstance(supply, PlanSupply):
            return False
        if self._may_cut and seat.works:
            return False
        spare = seat.reads and self._room_to_fetch(supply.unfetched_items, supply.unfetched_bytes)
        return supply.wants_reading(seat, self._bounds.workers, spare) and self._room_to_fetch()

    def has_work(self, seat: Seat) -> bool:
        """Whether `take` would get anywhere."""
        if self._halted or not seat.works:
            return self.wants_reading(seat)
        if self._urgent:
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
        if self.supply.offers(seat.scope.worker_id):
            return self._room_to_fetch()
        return self.wants_reading(seat)

    def take(self, seat: Seat, furthest: int) -> Ticket | None:
        """The most urgent job, of a stage no further from the consumer than `furthest`."""
        if self._halted:
            return None
        if not seat.works:
            return self._reading(seat)
        if self._urgent and self._urgent[0].stage <= furthest:
            return self._urgent.popleft()
        ticket = self._next_batch()
        if ticket is not None or self._may_cut or self._ending is not None:
            return ticket
        if furthest == FINISH or not self._room_to_fetch():
            return None
        supply, workers = self.supply, self._bounds.workers
        if furthest == READ and (ticket := self._reading(seat)) is not None:
            return ticket
        job = supply.take(seat.scope.worker_id)
        if job is None:
            return None
        number = self._fetches.issued
        self._fetches.issued = number + 1
        if workers > 1 and type(supply) is PlanSupply and (parts := supply.parts(job, workers)) > 1:
            return self._split(job, number, parts)
        return Ticket(FETCH, job, number)

    def _reading(self, seat: Seat) -> Ticket | None:
        if not self.wants_reading(seat):
            return None
        assert isinstance(self.supply, PlanSupply)
        return Ticket(READ, self.supply.reading(self.position.done))

    def _split(self, job: Any, number: int, count: int) -> Ticket:
        split = Split(job, [None] * count, count)
        for index, part in enumerate(job.split(count)):
            self._urgent.append(Ticket(FETCH, part, number, split=split, part=index))
        return self._urgent.popleft()

    def pause(self, worker_id: int) -> float | None:
        """How soon a worker that got nothing should ask again unprompted."""
        pause = self.supply.pause(worker_id)
        if pause is None or self._halted or self._ending or self._may_cut:
            return None
        return pause if self._room_to_fetch() else None

    def settle(self, ticket: Ticket, outcome: Any, worker_id: int, seconds: float) -> None:
        if ticket.stage == FETCH:
            if (split := ticket.split) is not None:
                seconds = split.seconds = split.seconds + seconds
                if ticket.part is not None:
                    split.results[ticket.part] = outcome
                    split.running -= 1
                    if not split.running:
                        join = split.job.joined(split.results)
                        self._urgent.appendleft(Ticket(FETCH, join, ticket.number, split=split))
                    return
            if type(outcome) is Failure:
                outcome = Fetched([outcome])
            self.supply.fetched(ticket.number, worker_id, outcome, seconds)
            self._fetches.put(ticket.number, outcome)
            self.room_used += outcome.items
            self.nbytes += outcome.nbytes
        elif ticket.stage == FINISH:
            if self._undelivered.get(ticket.number) is ticket:  # or else it has been cut again
                self._finished(ticket, outcome)
        else:
            assert isinstance(self.supply, PlanSupply)
            self.supply.planned(outcome)
            if type(outcome) is Planned:
                self.position.bookmarks += outcome.bookmarks

    def retry(self, ticket: Ticket) -> None:
        self._urgent.appendleft(ticket)

    def _room_to_fetch(self, more_items: int = 0, more_bytes: int = 0) -> bool:
        used, nbytes = self.room_used + more_items, self.nbytes + more_bytes
        if self.behind is not None:
            used, nbytes = used + self.behind.room_used, nbytes + self.behind.nbytes
        return used < self._bounds.batches * self.rules.unit and nbytes < self._bounds.nbytes

    def _room_to_cut(self) -> bool:
        """A large chunk may make any number of batches, and `transform` may enlarge them."""
        batches, bounds = len(self._undelivered), self._bounds
        if batches < bounds.workers:
            return True
        return self.nbytes < bounds.nbytes and (
            self.rules.chunk_room > 0 or batches < bounds.batches
        )

    def _next_batch(self) -> Ticket | None:
        """Feed the grouper until it cuts a batch."""
        fetches, entries = self._fetches, self._entries
        while True:
            if self._may_cut:
                if not self._room_to_cut():
                    return None
                job = self.grouper.cut()
                if job is not None:
                    return self._issue(job)
                self._may_cut = False
            if self._ending is not None:
                return None
            if entries:
                self._feed(entries.popleft())
            elif fetches.served in fetches.waiting:
                fetched = fetches.waiting.pop(fetches.served)
                fetches.served += 1
                self.room_used -= fetched.items
                self.nbytes -= fetched.nbytes
                self._items_fed += fetched.items
                entries += fetched.entries
                if fetched.ends and fetches.ends_in_turn:
                    self._end()  # later fetches only probed past the end
            elif fetches.served == fetches.issued and self.supply.exhausted:
                self._end()
            else:
                return None

    def _feed(self, entry: Any) -> None:
        kind = type(entry)
        if kind is Batch:
            self._finished(self._issue(None), entry)
        elif kind is tuple:
            try:
                self._may_cut = True
                self.grouper.add(entry)
            except (BatchError, StateError) as error:
                self._ending = Failure.caught(error, "joining rows")
        elif kind is Failure:
            self._ending = entry
        elif kind is Empty:
            self._notices.append(entry)
        elif kind is Dropped:
            self._dropped_rows += entry.rows
        elif self._earlier_skips + len(self._skips) < self.rules.max_skips:
            self._skips.append(entry)
            self._notices.append(entry)
            self.grouper.skip(entry.place)
            self._may_cut = True
        else:
            self._ending = entry.failure._replace(remark=self._list_skips())

    def _list_skips(self) -> str:
        if not self.rules.max_skips:
            return ""
        lines = [f"{s.failure.where}: {s.failure.summary}" for s in self._skips[-100:]]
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
        room, most, number = self._items_fed, self.rules.chunk_room, self._batches_issued
        if room > most or not most:
            room = most or self.rules.unit
        ticket = self._undelivered[number] = Ticket(FINISH, job, number, room)
        self._batches_issued = number + 1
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
                ticket.nbytes *= 2  # its own rows, and the same again in the pieces
            else:
                ticket.job = None
            self.nbytes += ticket.nbytes
        ordered = self.rules.ordered_batches
        self.ready[ticket.number if ordered else self.turn + len(self.ready)] = ticket

    # The consumer's side

    @property
    def at_ending(self) -> bool:
        return self._ending is not None and not (self._may_cut or self._undelivered)

    def release(self, ticket: Ticket, skipped: list[Skip]) -> None:
        """Free the room of the ticket whose turn it is. Doing so again changes nothing."""
        self.room_used -= ticket.room
        self.nbytes -= ticket.nbytes
        ticket.room = ticket.nbytes = 0
        self._undelivered.pop(ticket.number, None)
        if ticket.notices and type(ticket.outcome) is Batch:
            self._note(ticket.notices, skipped)

    def deliver(self, ticket: Ticket) -> Any:
        """Hand over a released ticket's outcome, and move the position.

        A failure is not kept: once raised, its traceback refers to the loader.
        """
        outcome, position = ticket.outcome, self.position
        if type(outcome) is not Batch:
            self._halted = True
        else:
            position.catch_up()
            # Python runs signal handlers only around calls, so Ctrl-C cannot split what follows.
            outcome.epoch, outcome.step = position.epoch, position.step
            position.step += 1
            position.latest = outcome.coverage
        del self.ready[self.turn]
        self.turn += 1
        ticket.outcome = None
        return outcome

    def ending(self, skipped: list[Skip]) -> End | Failure:
        """How the epoch ends, once it is `at_ending`."""
        ending = self._ending
        assert ending is not None
        if isinstance(ending, End):
            self._note(self._notices, skipped)
            self.position.catch_up()
            return End(self._dropped_rows + self.position.dropped_rows + self.grouper.dropped_rows)
        self._ending, self._halted = None, True
        return ending

    def _note(self, notices: list[Skip | Empty], skipped: list[Skip]) -> None:
        while notices:  # each is counted once, wherever Ctrl-C strikes
            notice = notices[0]
            if notice.place is not None:
                self.position.done.add(notice.place, notice.place + 1)
            counts = isinstance(notice, Skip)
            del notices[0]
            if counts:
                self.position.skips += 1
                skipped.append(notice)  # type: ignore[arg-type]

    def recall(self) -> list[Any]:
        """Withdraw every undelivered batch, and give back their jobs in order."""
        waiting = {ticket.number: ticket for ticket in self.ready.values()} | self._undelivered
        tickets = [waiting[number] for number in sorted(waiting)]
        self._undelivered.clear()
        self.ready.clear()
        self._batches_issued = self.turn = 0
        self._urgent = deque(ticket for ticket in self._urgent if ticket.stage != FINISH)
        self._notices[:0] = [notice for ticket in tickets for notice in ticket.notices or ()]
        self.room_used -= sum(ticket.room for ticket in tickets)
        self.nbytes -= sum(ticket.nbytes for ticket in tickets)
        self._items_fed += sum(ticket.room for ticket in tickets)
        self._may_cut = self.recalled = True
        return [ticket.job for ticket in tickets]

    def go_on(self, position: Position) -> None:
        """Carry what is left after a failure into another epoch."""
        self.position = position
        self._skips, self._earlier_skips = [], 0
        self._halted = False
