"""One epoch's work in flight: its bounds, its order, its end and its failure.

    reader -> fetch tasks -> results -> batcher -> finish tasks -> slots -> consumer

A buffer knows nothing of threads, never blocks and runs no user code. It cannot deadlock, because:

- room is checked before a fetch starts, and every task gets exactly one outcome, so the next one
  in order is always running or done;
- rows that wait for the rest of their batch take no room;
- a worker fetches only when no batch can be cut, so a fetch that blocks holds up no earlier rows.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import FINISH, Assignment, Pipeline, Role, Room, Task
from dataworkers.core.results import Abandoned, Batch, Dropped, Empty, Entry, Failure, Outcome, Skip
from dataworkers.core.unfit import Doubts
from dataworkers.errors import BatchError, StateError
from dataworkers.stats import Skipped, record_of

_MOST_LISTED_SKIPS = 100


class End(NamedTuple):
    dropped_rows: int


@dataclass(slots=True)
class Slot:
    """A batch's place in the buffer, from when its rows are chosen until it is delivered."""

    number: int
    task: Task | None
    items: int  # the room that it takes
    notices: list[Skip | Empty] | None  # they count once this batch is delivered
    nbytes: int = 0
    outcome: Batch | Failure | None = None


class EpochBuffer:
    def __init__(
        self, pipeline: Pipeline, position: Position, limits: Limits, max_skips: int, doubts: Doubts
    ) -> None:
        self.reader = pipeline.reader
        self.position = position
        self.earlier: EpochBuffer | None = None  # the epoch before, while this one starts early
        self.was_resized = False
        self._pipeline = pipeline
        self._results = pipeline.reader.results
        self._batcher = pipeline.batcher
        self._limits = limits
        self._max_skips = max_skips
        self._doubts = doubts
        self._items = self._nbytes = 0  # of the slots
        self._slots_issued = 0
        self._undelivered: dict[int, Slot] = {}  # by number
        self._ready: dict[int, Slot] = {}  # by turn
        self._turn = 0  # the consumer's next
        self._retries: deque[Assignment] = deque()
        self._entries: deque[Entry] = deque()  # of the result that the batcher is being fed
        self._items_fed = 0  # since the last cut
        self._may_cut = False
        self._notices: list[Skip | Empty] = []  # for the next slot
        self._logged: object = None  # the notices that the consumer has been shown
        self._skips: list[Skip] = []
        self._earlier_skips = position.skips
        self._dropped_rows = 0
        self._ending: End | Failure | None = None  # comes after every batch that can be cut
        self._failed = False  # the consumer has been given a failure

    @property
    def ready_batches(self) -> int:
        return len(self._ready)

    @property
    def nbytes(self) -> int:
        return self._nbytes + self._results.nbytes

    def _room(self) -> Room:
        items, nbytes = self._items + self._results.items, self._nbytes + self._results.nbytes
        if (earlier := self.earlier) is not None:
            items, nbytes = items + earlier._items + earlier._results.items, nbytes + earlier.nbytes
        limits = self._limits
        return limits.batches * self._pipeline.items_per_batch - items, limits.nbytes - nbytes

    def _has_room_to_cut(self) -> bool:
        """A large chunk may make any number of batches, and `transform` may enlarge them."""
        batches, limits = len(self._undelivered), self._limits
        if batches < limits.workers:
            return True
        has_free_slot = self._pipeline.chunk_room > 0 or batches < limits.batches
        return has_free_slot and self._nbytes + self._results.nbytes < limits.nbytes

    # The workers' side

    def has_work(self, role: Role) -> bool:
        """Whether `assign` would get anywhere."""
        if self._failed:
            return False
        if role.works and self._retries:
            return True
        if role.works and self._may_cut:
            return self._has_room_to_cut()
        if self._ending is not None:
            return False
        if role.works and (self._entries or self._results.has_next or self._has_run_dry()):
            return True
        return self.reader.has_task(role, self._room())

    def assign(self, role: Role, furthest: int) -> Assignment | None:
        """The most urgent task, of a phase no further from the consumer than `furthest`."""
        if self._failed:
            return None
        if role.works:
            assignment = self._retries.popleft() if self._retries else self._next_batch()
            if assignment is not None or self._may_cut:
                return assignment
        if self._ending is not None or furthest == FINISH:
            return None
        return self.reader.next_task(role, self._room(), furthest)

    def delay(self, role: Role) -> float | None:
        """How soon a worker that got nothing should ask again unprompted."""
        delay = self.reader.delay(role)
        if delay is None or self._failed or self._ending is not None or self._may_cut:
            return None
        return delay if min(self._room()) > 0 else None

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        """Take the outcome of a task, and say how many rows it fetched."""
        if done.phase != FINISH:
            return self.reader.accept(done, outcome, role, seconds)
        slot = self._undelivered.get(done.number)
        if slot is not None and slot.task is done.task:  # or else its rows have been cut again
            if type(outcome) is Abandoned:
                self._retries.appendleft(done)
            else:
                assert isinstance(outcome, (Batch, Failure))
                self._fill(slot, outcome)
        return 0

    def collect(self) -> None:
        """Make ready the batches that a worker has finished, though it is still busy."""
        self.reader.collect()
        if (cut := self._next_batch()) is not None:
            self._retries.append(cut)

    def _has_run_dry(self) -> bool:
        results = self._results
        return results.ended or (results.taken == results.issued and self.reader.exhausted)

    def _next_batch(self) -> Assignment | None:
        """Feed the batcher until it cuts a batch."""
        results, entries = self._results, self._entries
        while True:
            if self._may_cut:
                if not self._has_room_to_cut():
                    return None
                task = self._batcher.cut()
                if task is not None:
                    return Assignment(FINISH, task, self._new_slot(task).number)
                self._may_cut = False
            if self._ending is not None:
                return None
            if entries:
                self._feed(entries.popleft())
            elif results.ended or results.taken == results.issued:
                if not results.ended and not self.reader.exhausted:
                    return None
                self._end()
            elif (fetched := results.pop()) is not None:
                self._items_fed += fetched.items
                entries += fetched.entries
            else:
                return None

    def _feed(self, entry: Entry) -> None:
        if type(entry) is Batch:
            self._fill(self._new_slot(None), entry)
        elif type(entry) is tuple:
            try:
                self._may_cut = True
                self._batcher.add(*entry)
            except (BatchError, StateError) as error:
                self._ending = Failure.caught(error, "joining rows")
        elif isinstance(entry, Failure):
            self._ending = entry
        elif isinstance(entry, Empty):
            self._notices.append(entry)
        elif isinstance(entry, Dropped):
            self._dropped_rows += entry.rows
        elif isinstance(entry, Skip):
            self._skip(entry)

    def _skip(self, skip: Skip) -> None:
        # A StateError is of all the data, and not of one item.
        if isinstance(skip.failure.error, StateError) or self._doubts.of_skip(skip.failure):
            self._ending = skip.failure
            return
        if self._earlier_skips + len(self._skips) >= self._max_skips:
            self._ending = skip.failure._replace(remark=self._describe_skips())
            return
        self._skips.append(skip)
        self._notices.append(skip)
        self._batcher.skip(skip.place)
        self._may_cut = True

    def _describe_skips(self) -> str:
        if not self._max_skips:
            return ""
        failures = [skip.failure for skip in self._skips[-_MOST_LISTED_SKIPS:]]
        lines = [f"{failure.where}: {failure.summary}" for failure in failures]
        if unlisted := self._max_skips - len(lines):
            lines.insert(0, f"{unlisted} earlier in the epoch")
        heading = f"This is one more failure than max_skips={self._max_skips}. Before it:"
        return "\n  ".join([heading, *lines])

    def _end(self) -> None:
        try:
            self._batcher.end()
            self._ending = End(0)
        except StateError as error:
            self._ending = Failure.caught(error, "joining rows")
        self._may_cut = True

    def _new_slot(self, task: Task | None) -> Slot:
        items, most, number = self._items_fed, self._pipeline.chunk_room, self._slots_issued
        if items > most or not most:
            items = most or self._pipeline.items_per_batch
        slot = self._undelivered[number] = Slot(number, task, items, None)
        self._slots_issued = number + 1
        self._items += items
        self._items_fed = 0
        if self._notices:
            slot.notices, self._notices = self._notices, []
        return slot

    def _fill(self, slot: Slot, outcome: Batch | Failure) -> None:
        slot.outcome = outcome
        if type(outcome) is Batch:
            slot.nbytes = outcome.nbytes or 0
            if self._pipeline.resizable:
                slot.nbytes *= 2  # its own rows, and the same again in its task
            else:
                slot.task = None
            self._nbytes += slot.nbytes
        turn = slot.number if self._pipeline.ordered else self._turn + len(self._ready)
        self._ready[turn] = slot

    # The consumer's side. Ctrl-C may strike it between any two calls, and must lose nothing.

    def next_slot(self) -> Slot | None:
        return self._ready.get(self._turn)

    @property
    def at_ending(self) -> bool:
        return self._ending is not None and not (self._may_cut or self._undelivered)

    @property
    def has_outcome(self) -> bool:
        return self._turn in self._ready or self.at_ending

    def unlogged_skips(self, slot: Slot | None) -> list[Skip]:
        """Those before this slot, or with None before the end. Each is given only once."""
        notices = self._notices if slot is None else slot.notices
        if notices is self._logged or (slot is None and not isinstance(self._ending, End)):
            return []
        self._logged = notices
        return [notice for notice in notices or () if isinstance(notice, Skip)]

    def release(self, slot: Slot, skipped: deque[Skipped]) -> None:
        """Free the room of the next slot, and count its skips. Doing so again changes nothing."""
        self._items -= slot.items
        self._nbytes -= slot.nbytes
        slot.items = slot.nbytes = 0
        self._undelivered.pop(slot.number, None)
        if slot.notices and type(slot.outcome) is Batch:
            self._count(slot.notices, skipped)

    def deliver(self, slot: Slot) -> Batch | Failure:
        """Hand over a released slot's outcome, and move the position."""
        outcome, position = slot.outcome, self.position
        assert outcome is not None
        if type(outcome) is Batch:
            position.catch_up()
            # Python runs signal handlers only around calls, so Ctrl-C cannot split what follows.
            outcome.epoch, outcome.step = position.epoch, position.step
            outcome.total_step = position.earlier_steps + position.step
            position.step += 1
            position.latest = outcome.coverage
        else:
            self._failed = True
        del self._ready[self._turn]
        self._turn += 1
        slot.outcome = None  # once raised, a failure's traceback refers to the loader
        return outcome

    def conclude(self, skipped: deque[Skipped]) -> End | Failure:
        """How the epoch ends, once it is `at_ending`."""
        ending = self._ending
        assert ending is not None
        if isinstance(ending, Failure):
            self._ending, self._failed = None, True
            return ending
        self._count(self._notices, skipped)
        self.position.catch_up()
        return End(self._dropped_rows + self.position.dropped_rows + self._batcher.dropped_rows)

    def _count(self, notices: list[Skip | Empty], skipped: deque[Skipped]) -> None:
        position = self.position
        while notices:  # each is counted once, wherever Ctrl-C strikes
            notice = notices[0]
            if notice.place is not None:
                position.done.add(notice.place, notice.place + 1)
            record = record_of(notice, position.epoch) if isinstance(notice, Skip) else None
            del notices[0]
            if record is not None:
                position.skips += 1
                skipped.append(record)

    # Changes, for a source whose rows cannot be fetched again

    def resize(self, batch_size: int | None) -> None:
        """Withdraw every undelivered batch, and have its rows cut again."""
        if batch_size is None or not self._pipeline.resizable:
            raise ValueError(
                "batch_size cannot change in the middle of this epoch: the rows of a Fetcher or "
                "stream cannot be fetched again, and batches that went through collate or "
                "transform, or batch_size=None, cannot be cut again; assign it between epochs, or "
                "after set_epoch"
            )
        self.position.catch_up()
        by_number = {slot.number: slot for slot in self._ready.values()} | self._undelivered
        slots = [by_number[number] for number in sorted(by_number)]
        self._undelivered.clear()
        self._ready.clear()
        self._retries.clear()
        self._slots_issued = self._turn = 0
        self._notices[:0] = [notice for slot in slots for notice in slot.notices or ()]
        self._items_fed += self._items
        self._items = self._nbytes = 0
        self._may_cut = self.was_resized = True
        if not self._pipeline.chunk_room:
            self._pipeline.items_per_batch = batch_size
        self._batcher.resize(batch_size, [slot.task for slot in slots if slot.task is not None])
        self.reader.resize(batch_size)

    def continue_in(self, position: Position) -> None:
        """Carry what is left, also after a failure, into another epoch."""
        self.position = position
        self._skips, self._earlier_skips, self._failed = [], 0, False
        self.reader.continue_in(position.began)
        self._batcher.continue_in(position.began)
