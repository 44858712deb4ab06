"""Asks workers for a shard's records before they are needed, and deals them to its splits."""

from __future__ import annotations

import bisect
import enum
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from dataworkers.assembly.table_rows import TableRows
from dataworkers.core.limits import Cost, Limits
from dataworkers.core.position import ENDLESS, Ranges
from dataworkers.core.results import Abandoned, Broken, Failure, Origin
from dataworkers.rows.blocks import Block, Notice, Numbers, Provenance, Visit
from dataworkers.rows.mapping import Fetched, Form, Piece
from dataworkers.work.tasks import HERE, Future, Pool, Task

# A split that shares a shard and is so many rows behind another reads on by itself.
_MOST_LAG = 8192
PATIENCE = 0.05  # seconds after which a read may be blocked, so that its records are taken early
_reader_numbers = itertools.count()
# A request costs as much as dozens of cheap records, so those that come in blocks are asked for so.
_ROWS_OF_COLUMNS, _RECORDS_IN_BULK, _RECORDS_AT_FIRST = 32768, 2048, 256
_TASKS_FOR_ANY_WORKERS = 256


class Access(enum.Enum):
    """How the records of a source can be had."""

    BY_INDEX = enum.auto()  # any of them, by any worker
    IN_ORDER = enum.auto()  # by the one worker that keeps their shard open
    STREAM = enum.auto()  # from the log that the reading thread fills


class Assignment(NamedTuple):
    """A split has those records of a visit whose number leaves the remainder `part`."""

    visit: Visit
    part: int
    parts: int
    length: int = ENDLESS  # of all parts together, if that is known


class RecordRequest(NamedTuple):
    visit: Visit
    records: Numbers  # in rising order
    form: Form
    checks: dict[int, int]  # what the running checksum of a shard must be at some records
    partial: frozenset[int] = frozenset()  # records of which some rows were delivered
    reader: int = 0  # It is the same in all requests that one open iterator serves.
    closes: Sequence[int] = ()  # readers on the same worker that are no longer needed
    generation: int = 0  # Readers of any other are no longer needed either.
    maps: bool = True  # whether the worker that reads them also maps them
    parts: int = 1  # as in its `Assignment`


class Deal(Protocol):
    """How one source's records are dealt to the splits in one epoch. It runs no user code."""

    access: Access
    together: int = 0  # So many records go into one call of `__getitems__`, if it has that.

    def assign(self, split: int, round: int, turn: int) -> Assignment | None:
        """What that split reads in that turn, or None if its round has no more."""

    def fetch(self, request: RecordRequest) -> Task:
        """A task that gives those records as `Fetched`."""

    def origin(self, provenance: Provenance, row: int) -> Origin: ...


class WorkerShards:
    """Which worker has which shards open, over all of a schedule's sources."""

    def __init__(self, workers: int) -> None:
        self.generation = next(_reader_numbers)
        self.closes: dict[int, list[int]] = {}  # readers of whose end each worker is yet to learn
        self._loads = np.zeros(max(workers, 1), np.int64)

    def open(self) -> int:
        """Choose the worker for another shard: the one that has the fewest open."""
        self._loads[worker := int(self._loads.argmin())] += 1
        return worker

    def close(self, worker: int, reader: int) -> None:
        self._loads[worker] -= 1
        self.closes.setdefault(worker, []).append(reader)


@dataclass(eq=False)
class ReadAhead:
    """What all the readers of one source on one rank share."""

    deal: Deal
    pool: Pool
    limits: Limits
    workers: WorkerShards
    form: Form
    readers: int  # about how many there are at once, over all sources
    batch_records: int  # about how many records make a batch
    sources: int = 1
    pending_records: int = 0
    used_records: int = 0
    used_rows: int = 0  # that those gave
    reserve: int = 0  # rows that a split takes at once, to fill a window or a pool
    window: int = 0  # those of them that it takes however large they are
    group: int = 0  # So many of a split's records are always asked for together.
    is_exact: bool = False  # whether only what is needed now is asked for
    is_async: bool = False
    has_short_shards: bool = False  # whether the latest one ended within its first request
    # They are held weakly, as a cycle would keep their rows in memory after a stop.
    open: WeakKeyDictionary[ShardReader, None] = field(default_factory=WeakKeyDictionary)

    def __post_init__(self) -> None:
        self.cost, self.count, self.has_columns, self.is_bulk = Cost(), 1, False, False

    @property
    def depth(self) -> int:
        """How many requests each reader keeps ahead."""
        limits = self.limits
        if self.is_async and self.deal.access is Access.IN_ORDER:
            return 1
        is_careful = limits.stated_batches or not self.cost.units
        depth = -(-(max(limits.workers, 1) if is_careful else limits.tasks) // self.readers)
        # One worker reads a shard, so more would only help others to map its records.
        return min(depth, 2) if self.is_bulk else depth

    @property
    def is_last_in_buffer(self) -> bool:
        """Whether the batch in hand fills a stated `buffer_batches`, which splits may exceed."""
        return bool(self.limits.stated_batches) and self.limits.room == self.readers == 1

    @property
    def most_records(self) -> float:
        """How many records one reader may hold within its share of the buffer's bytes."""
        return self.limits.nbytes / 2 / self.readers / (self.cost.bytes_of_each + 1)

    def count_for_reserve(self, reserve: int) -> int:
        """How many records to ask for at a time, of a reserve that is all needed at once.

        It makes just enough tasks for the workers, whose number may grow unless they read shards.
        """
        tasks = self.limits.tasks
        if self.deal.access is not Access.IN_ORDER:
            tasks = max(tasks, _TASKS_FOR_ANY_WORKERS)
        share = reserve / math.ceil(tasks / len(self.open))
        return self.limits.units_that_fit(self.cost, share, self.readers * self.depth)

    def records_for(self, rows: int) -> int:
        """How many records are likely to give so many rows, but no more than that."""
        if not self.used_records:
            return 1
        return min(rows, math.ceil(rows * self.used_records / max(self.used_rows, 1)))

    def has_room(self, count: int) -> bool:
        """Whether so many more records fit in the buffer, beside the batches that are there."""
        nbytes = (self.pending_records + count) * self.cost.bytes_of_each
        return nbytes * self.sources <= self.limits.nbytes - self.limits.queued_bytes

    def note(self, records: int, seconds: float, fetched: Fetched) -> None:
        """Learn what records cost. All readers ask for more once that allows far larger tasks."""
        limits, before = self.limits, self.count
        records = min(records, fetched.rows) if fetched.has_ended else records
        self.is_bulk |= fetched.is_bulk
        self.cost.note(records, 0 if self.is_bulk else seconds, fetched.nbytes)
        self.has_columns |= any(type(piece.values) is TableRows for piece in fetched.pieces)
        most = max(self.batch_records * limits.demand, self.reserve)
        if not limits.stated_batches and self.deal.access is Access.IN_ORDER:
            most = max(most, _RECORDS_IN_BULK if self.is_bulk else 256)
        most = _ROWS_OF_COLUMNS if self.has_columns else most
        self.count = limits.units_in_task(self.cost, most, self.readers * self.depth)
        if self.count >= 4 * before and not self.is_last_in_buffer:
            for reader in list(self.open):
                reader.ask_ahead()


@dataclass(slots=True, eq=False)
class Pending:
    records: Numbers
    since: int  # the record after those of the request before
    future: Future | None = None
    # While it is being read on a thread: the next record, and a task that gives those before.
    so_far: Callable[[], tuple[int, Task] | None] | None = None


class Dealt(NamedTuple):
    """One split's rows of a piece."""

    block: Block | None  # None if a whole request gave no row
    since: int  # as of its request, whose records end before `until`
    until: int


@dataclass(slots=True, eq=False)
class ShardPart:
    """One split's share of a shard."""

    unwanted: Ranges[int]  # records
    checks: dict[int, int]
    partial: frozenset[int] = frozenset()
    backlog: deque[Dealt] = field(default_factory=deque)
    rows: int = 0  # in the backlog
    left_at: int | None = None  # the record from which it must read on by itself


class ShardReader:
    """One reading of one shard, for all the splits of this rank that have a part of it."""

    def __init__(
        self,
        ahead: ReadAhead,
        assignment: Assignment,
        members: dict[int, ShardPart],
        first: int = 0,
    ) -> None:
        """`members` are by their parts. No record before `first` is read."""
        self._ahead, self._members = ahead, members
        self._visit, _, self.parts, self._length = assignment
        self._checks = {r: crc for member in members.values() for r, crc in member.checks.items()}
        self._partial = frozenset[int]().union(*(member.partial for member in members.values()))
        self._pending: list[Pending] = []
        self._pending_records = 0
        self._next = first  # No earlier record is left to ask for.
        # This heap has each part's next record, so that a request need not visit every part.
        self._upcoming: list[tuple[int, int]] = []
        for part in members:
            self._line_up(part, first)
        self._settled = 0  # No earlier record is left to come.
        self._has_asked_all = False
        self._failure: Failure | None = None
        self._furthest = -1  # the last record that has given rows
        self._number = next(_reader_numbers)
        self._worker = ahead.workers.open() if ahead.deal.access is Access.IN_ORDER else None
        ahead.open[self] = None

    # Asking

    def ask_ahead(self) -> None:
        ahead = self._ahead
        if ahead.is_exact or not ahead.limits.workers or self._has_asked_all:
            return
        # A source that a mix seldom draws on is not read far ahead.
        depth, reserve = ahead.depth, ahead.reserve * len(self._members)
        count = (
            ahead.count if ahead.cost.units else max(ahead.window * len(self._members) // depth, 1)
        )
        if not ahead.has_columns:
            least = _RECORDS_AT_FIRST if ahead.is_bulk else 1  # Those are parsed already.
            count = min(count, max(ahead.used_records // len(ahead.open) // depth, reserve, least))
        most, for_reserve = (
            ahead.most_records * len(self._members),
            ahead.count_for_reserve(reserve),
        )
        while len(self._pending) < depth or self._may_reserve(reserve):
            if len(self._pending) >= depth:
                count = max(count, min(for_reserve, reserve - self._pending_records))
            # Each reader has one request before any has more than its share.
            is_in_share = not self._pending or self._pending_records + count <= most
            if not (is_in_share and ahead.has_room(count) and self._ask(count)):
                break

    def _may_reserve(self, reserve: int) -> bool:
        ahead = self._ahead
        is_serial = ahead.is_async and ahead.deal.access is Access.IN_ORDER
        if is_serial or (ahead.has_short_shards and not self._settled):
            return False
        return bool(ahead.cost.units) and self._pending_records < reserve

    def _ask(self, count: int) -> bool:
        """Request about so many records. False if there are none left."""
        records = self._wanted(count) if not self._has_asked_all else ()
        if not len(records):
            self._has_asked_all = True
            return False
        pending = Pending(records, self._next)
        self._pending.append(pending)
        self._count(len(records))
        self._next = int(records[-1]) + 1
        self._submit(pending)
        return True

    def _count(self, records: int) -> None:
        self._pending_records += records
        self._ahead.pending_records += records

    def _submit(self, pending: Pending) -> None:
        ahead, worker = self._ahead, self._worker
        request = RecordRequest(
            self._visit,
            pending.records,
            ahead.form,
            dict(self._checks),
            self._partial,
            self._number,
            ahead.workers.closes.pop(worker or 0, ()),
            ahead.workers.generation,
            len(ahead.open) >= ahead.limits.workers,  # If not, the others can help with `map`.
            self.parts,
        )
        task = ahead.deal.fetch(request)
        pending.so_far = None if ahead.group else getattr(task, "so_far", None)
        pending.future = ahead.pool.submit(task, worker)

    def _line_up(self, part: int, first: int) -> None:
        """Note the first record that a part wants from `first` on, if there is one."""
        gaps = self._members[part].unwanted.gaps(first, self._length)
        if span := next(filter(None, self._spans(part, gaps)), None):
            heapq.heappush(self._upcoming, (span.start, part))

    def _spans(self, part: int, bounds: Iterable[tuple[int, int]]) -> Iterator[range]:
        return (range(low + (part - low) % self.parts, high, self.parts) for low, high in bounds)

    def _wanted(self, count: int) -> Numbers:
        upcoming, parts = self._upcoming, self.parts
        if not upcoming:
            return ()
        start = upcoming[0][0]
        stop = start + max(count * parts // len(upcoming), 1)
        if self._checks and not self._next and self._ahead.deal.access is not Access.BY_INDEX:
            # Nothing may be delivered before all that was read last time has been checked. The
            # last of that may be wanted no more, so the request takes in the next of its part.
            stop = max(stop, max(self._checks) + parts + 1)
        groups = None
        if (step := self._ahead.group * parts) > parts:
            # The user's code must be given the same groups after a resume.
            stop += -stop % step
            groups = [(max(start - start % step, self._next), min(stop, self._length))]
        spans: list[range] = []
        while upcoming and upcoming[0][0] < stop:
            _, part = heapq.heappop(upcoming)
            gaps = self._members[part].unwanted.gaps(start, min(stop, self._length))
            spans += filter(None, self._spans(part, groups or gaps))
            self._line_up(part, stop)
        if len(spans) == 1:
            return spans[0]
        total, last = sum(map(len, spans)), max(span[-1] for span in spans)
        if total == last + 1 - (start := min(span.start for span in spans)):
            return range(start, last + 1)
        return np.sort(np.concatenate([np.arange(s.start, s.stop, parts) for s in spans]))

    # Taking

    def next(self, part: int, need: int, in_order: bool) -> Dealt | None:
        """That split's next rows. None if there are no more, or if it has been left behind."""
        member, ahead = self._members[part], self._ahead
        if ahead.reserve:  # A window of the default size is known only now.
            ahead.reserve = max(ahead.reserve, need)
        while not member.backlog:
            if member.left_at is not None:
                return None
            if self._failure is not None:
                raise Broken(self._failure)
            # The records of the other parts lie between those that this one needs.
            rows = max(need - 1, 0) * len(self._upcoming) + 1
            count = ahead.records_for(rows) if ahead.is_exact else ahead.count
            if not self._pending and not self._ask(count):
                self._close()
                return None
            is_last = ahead.is_last_in_buffer  # If so, no request may take this one's place.
            if ahead.limits.stated_batches:
                self.ask_ahead()
            self._deal(self._arrival(in_order))
            if self._failure is None and not is_last:
                self.ask_ahead()
        dealt = member.backlog.popleft()
        member.rows -= len(dealt.block or ())
        return dealt

    def _arrival(self, in_order: bool) -> Pending:
        """Wait for the next request, or for any that neither ends nor fails the shard."""
        while (pending := self._ready(in_order)) is None:
            self._wait(in_order)
        self._pending.remove(pending)
        return pending

    def _wait(self, in_order: bool) -> None:
        head, pool = self._pending[0], self._ahead.pool
        pool.wait(lambda: self._ready(in_order), PATIENCE if head.so_far else None)
        found = head.so_far() if head.so_far and not self._ready(in_order) else None
        if found and (early := self._split_off(head, found[0])):
            early.future = pool.submit(found[1], HERE)

    def _split_off(self, pending: Pending, stop: int) -> Pending | None:
        """Make a request of its own of the records before `stop`, if that is some of them."""
        records: Any = pending.records
        stop -= stop % (self._ahead.group * self.parts or 1)
        if not 0 < (count := bisect.bisect_left(records, stop)) < len(records):
            return None
        early = Pending(records[:count], pending.since)
        pending.records, pending.since = records[count:], stop
        self._pending.insert(self._pending.index(pending), early)
        return early

    def _ready(self, in_order: bool) -> Pending | None:
        for number, pending in enumerate(self._pending):
            outcome = pending.future and pending.future.outcome
            if outcome is not None and (not number or _may_overtake(outcome)):
                return pending
            if in_order:
                break
        return None

    def _deal(self, pending: Pending) -> None:
        assert pending.future is not None
        fetched, until = pending.future.outcome, int(pending.records[-1]) + 1
        if isinstance(fetched, Abandoned):
            raise fetched
        if isinstance(fetched, Failure):
            fetched = Fetched(failure=fetched)
        assert isinstance(fetched, Fetched)
        self._count(-len(pending.records))
        self._ahead.used_records += len(pending.records)
        self._ahead.has_short_shards = fetched.has_ended and not self._settled
        self._settled, self._failure = until, fetched.failure
        self._ahead.note(len(pending.records), pending.future.seconds, fetched)
        if fetched.checksum is not None:  # in case another worker has to open the shard again
            self._checks = {until - 1: fetched.checksum}
        served = {part for p in fetched.pieces for part in self._hand_out(p, pending.since, until)}
        # Only now, as a split that is left behind reads on from the end of the whole request.
        may_part = len(self._members) > 1 and self._failure is None  # None may pass a failure.
        lagging = [p for p in served if may_part and self._members[p].rows > self._most_lag()]
        for part in lagging:
            self._leave_behind(part)
        is_deserted = lagging and all(own.left_at is not None for own in self._members.values())
        if not fetched.pieces and len(self._members) == 1:
            next(iter(self._members.values())).backlog.append(Dealt(None, pending.since, until))
        if fetched.has_ended and self._furthest >= until:
            self._failure = Failure.caught(ValueError(_ROWS_AFTER_THE_END), "joining rows")
        self._furthest = max(self._furthest, until - 1 if fetched.pieces else -1)
        if fetched.has_ended or self._failure is not None or is_deserted:
            self._has_asked_all = True
            self._pending.clear()
            self._count(-self._pending_records)
            self._close()

    def _hand_out(self, piece: Piece, since: int, until: int) -> Iterator[int]:
        """Add a piece's rows to the backlogs, and yield the parts that got some."""
        block, members = Block.fetched(piece.values, piece.provenance), self._members
        self._ahead.used_rows += len(block)
        shares = {next(iter(members)): block}
        if len(members) > 1:
            parts = np.asarray(piece.provenance.records) % self.parts
            order = np.argsort(parts.astype(np.uint16), kind="stable")
            block, parts = block.take(order), parts[order]
            starts = np.flatnonzero(np.diff(parts, prepend=-1)).tolist()
            edges = itertools.pairwise([*starts, len(parts)])
            shares = {int(parts[start]): block.slice(start, stop) for start, stop in edges}
        for part, own in shares.items():
            if len(own) and (member := members[part]).left_at is None:
                member.backlog.append(Dealt(own, since, until))
                member.rows += len(own)
                yield part

    def _most_lag(self) -> float:
        ahead = self._ahead
        return min(_MOST_LAG + ahead.count, 2 * ahead.most_records) + 2 * ahead.reserve

    def _leave_behind(self, part: int) -> None:
        self._members[part].left_at = self._settled
        self._upcoming = sorted(entry for entry in self._upcoming if entry[1] != part)

    def _close(self) -> None:
        ahead = self._ahead
        if self in ahead.open and self._worker is not None:
            ahead.workers.close(self._worker, self._number)
        ahead.open.pop(self, None)


def _may_overtake(fetched: object) -> bool:
    """Whether a result may come early. An error may not, as it may be of a chunk past the end."""
    if type(fetched) is not Fetched or fetched.has_ended or fetched.failure:
        return False
    lists = (piece.values for piece in fetched.pieces if type(piece.values) is list)
    return not any(Notice in map(type, values) for values in lists)


_ROWS_AFTER_THE_END = (
    "a chunk raised EndOfData, but a later one has rows, which ordered=False had already let "
    "through; raise it for every chunk past the end, and give a missing chunk no rows instead"
)
