"""Decides which worker fetches for which supply, and how much at a time."""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from dataworkers.core.limits import Limits
from dataworkers.core.protocols import FETCH, READ, Assignment, Role
from dataworkers.core.results import Abandoned, Failure, Outcome
from dataworkers.options import Options
from dataworkers.splits.records import Deal, Mapped, Notice, Read, ReadTask, RecordRequest, Want
from dataworkers.splits.supply import Lot, Supply

_TASK_SECONDS, _MOST_RECORDS, _MOST_BYTES = 0.03, 256, 2**21  # of one request, for each split
_OVERDUE = 0.05  # seconds after which a read may be blocked, so that its records are taken from it
_PATIENCE = 2.0  # seconds that a shard waits for the worker whose turn it is to open one
# A split that shares a shard and is this far behind the others opens it for itself.
_MOST_LAG = 8192
_MOST_STREAM_ROWS, _MOST_STREAM_BYTES = 2**20, 2**30
_MOST_SCANNED = 256  # supplies for each task, or an epoch would take quadratic time
_stream_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class _OpenShard:
    deal: Deal
    worker_id: int
    members: list[Supply]
    number: int = field(default_factory=lambda: next(_stream_numbers))
    task: ReadTask | None = None
    began: float = 0.0


@dataclass(slots=True, eq=False)
class _PendingLots:
    """Records that have their places in line, and have yet to become samples."""

    deal: Deal
    lots: list[tuple[Supply, Want, Lot]]


class Requests:
    def __init__(self, options: Options, limits: Limits, buffer_slots: int) -> None:
        self.needed: Supply | None = None  # the one that the next batch waits for
        self._needed_since = 0.0
        self._supplies: Sequence[Supply] = ()
        self._places: dict[Supply, int] = {}  # in `_supplies`
        self._latest = 0  # the place of the one that was last asked for
        self._sharers: dict[tuple[Deal, int], list[Supply]] = {}  # of each shard that has several
        # What to fetch next, by the worker that must do it. Kept, as every idle worker asks.
        self._short: dict[int | None, list[Supply]] | None = None
        self._options = options
        self._limits = limits
        self._most_lag = _MOST_LAG + buffer_slots
        self._counts: dict[Deal, int] = {}  # of the records in each one's next request
        self._shards: dict[Supply, _OpenShard] = {}
        self._at_once: Counter[Deal] = Counter()  # how many shards are read side by side
        self._loads: Counter[tuple[Deal, int]] = Counter()  # how many of those a worker has
        self._open: Counter[Deal] = Counter()  # exceeds `_at_once` if splits stop sharing one
        self._shares_out = True  # until a shard has waited `_PATIENCE` for its worker
        self._lacking = 1
        self._running: dict[int, _OpenShard | _PendingLots] = {}
        self._to_map: deque[Assignment] = deque()
        self._numbers = itertools.count()

    def follow(self, supplies: Sequence[Supply], needed: Supply | None, lacking: int) -> None:
        self._lacking, self._short = lacking, None
        if supplies is not self._supplies:
            self._supplies = supplies
            self._places = {supply: place for place, supply in enumerate(supplies)}
            self._latest, self._sharers = 0, {}
            for supply in supplies:
                if (want := supply.want) and want.parts > 1:  # then it reads no other shard
                    self._sharers.setdefault((supply.deal, want.visit.shard), []).append(supply)
            visits = {(s.deal, s.want.visit.shard) for s in supplies if s.want is not None}
            self._at_once = Counter(deal for deal, _ in visits)
            for supply, shard in list(self._shards.items()):
                if shard.task is None and supply not in self._places:
                    self._leave(supply)
        if needed is not self.needed:
            self.needed, self._needed_since = needed, time.monotonic()

    # Handing out

    def has_task(self, role: Role) -> bool:
        return (role.works and bool(self._to_map)) or self._choose(role) is not None

    def next_task(self, role: Role, furthest: int) -> Assignment | None:
        if role.works and self._to_map:
            return self._to_map.popleft()
        supply = self._choose(role)
        if supply is None or (supply.deal.by_reading_thread and furthest < READ):
            return None
        deal, number = supply.deal, next(self._numbers)
        self._latest, self._short = self._places[supply], None
        if not deal.pinned:
            read = deal.read(self._request([supply], -1, role))
            assert isinstance(read, Read) and not isinstance(read.samples, Mapped)
            self._running[number] = self._reserve_lots([supply], read)
            return Assignment(FETCH, read.samples, number)
        shard = self._running[number] = self._shard_for(supply, role)
        task = deal.read(self._request(shard.members, shard.number, role))
        assert not isinstance(task, Read)
        shard.task, shard.began = task, time.monotonic()
        return Assignment(READ if deal.by_reading_thread else FETCH, task, number)

    def delay(self) -> float | None:
        needed = self.needed
        if needed is None or not needed.deal.pinned or needed in self._shards or needed.lots:
            return None
        return max(self._needed_since + _PATIENCE - time.monotonic(), _OVERDUE)

    def _choose(self, role: Role) -> Supply | None:
        """The one that is waited for, or else the one with least in hand."""
        needed = self.needed
        if needed and not needed.lots and needed.want and self._may_read(needed, role):
            return needed
        if self._short is None:
            self._short = self._find_short()
        chosen = None
        for owner in (role.worker_id, None):
            for supply in self._short.get(owner, ()):
                if (not chosen or supply.in_hand < chosen.in_hand) and self._may_read(supply, role):
                    chosen = supply
        return chosen

    def _find_short(self) -> dict[int | None, list[Supply]]:
        """Of those that the same workers may read, only the one with least in hand matters."""
        supplies, workers = self._supplies, self._limits.workers
        enough = 2 + workers // (len(supplies) or 1)
        if len(supplies) > _MOST_SCANNED:  # they take turns, so these are the next to be needed
            ahead = supplies[self._latest : self._latest + _MOST_SCANNED]
            supplies = [*ahead, *supplies[: _MOST_SCANNED - len(ahead)]]
        least: dict[tuple[int | None, Deal], Supply] = {}
        for supply in supplies:
            if supply.want is None or (lots := supply.in_hand) >= enough:
                continue
            if (shard := self._shards.get(supply)) is None or shard.task is None:
                key = (None if shard is None else shard.worker_id, supply.deal)
                if key not in least or lots < least[key].in_hand:
                    least[key] = supply
        short: dict[int | None, list[Supply]] = {}
        for (owner, deal), supply in least.items():
            is_owned = owner is not None and owner < workers and not deal.by_reading_thread
            short.setdefault(owner if is_owned else None, []).append(supply)
        return short

    def _may_read(self, supply: Supply, role: Role) -> bool:
        deal, shard = supply.deal, self._shards.get(supply)
        if not (role.reads if deal.by_reading_thread else role.works):
            return False
        if supply is not self.needed and self._is_alone(deal, role):
            return False
        if shard is not None:
            is_own = shard.worker_id == role.worker_id or shard.worker_id >= self._limits.workers
            return shard.task is None and (is_own or deal.by_reading_thread)
        if not deal.pinned or deal.by_reading_thread or not self._shares_out:
            return True
        # The first worker to start must not take every shard.
        to_share = max(self._at_once[deal], self._open[deal] + 1)
        has_room = self._loads[deal, role.worker_id] * self._limits.workers < to_share
        return has_room or (supply is self.needed and self._is_out_of_patience())

    def _is_alone(self, deal: Deal, role: Role) -> bool:
        """Whether a read that blocked would hold up batches that could be made meanwhile."""
        workers = self._options.workers
        return not workers or (workers == 1 and role.works and deal.by_reading_thread)

    def _is_out_of_patience(self) -> bool:
        return time.monotonic() > self._needed_since + _PATIENCE

    def _shard_for(self, supply: Supply, role: Role) -> _OpenShard:
        """Splits that want parts of one shard have it read once, while they keep together."""
        assert supply.want is not None
        if (shard := self._shards.get(supply)) is None:
            members = [
                other
                for other in self._sharers.get((supply.deal, supply.want.visit.shard), [supply])
                if other.want
                and other.want.visit == supply.want.visit
                and other not in self._shards
            ]
            shard = _OpenShard(supply.deal, role.worker_id, members)
            self._shards.update(dict.fromkeys(members, shard))
            self._open[shard.deal] += 1
            self._shares_out &= not (supply is self.needed and self._is_out_of_patience())
        else:
            self._loads[shard.deal, shard.worker_id] -= 1
        shard.worker_id = role.worker_id
        self._loads[shard.deal, shard.worker_id] += 1
        most_bytes = self._limits.nbytes // len(self._supplies)
        for other in shard.members.copy():
            lags = other.rows > self._most_lag or other.nbytes > most_bytes
            if lags and other is not supply and not shard.deal.by_reading_thread:
                self._leave(other)
        return shard

    def _leave(self, supply: Supply) -> None:
        shard = self._shards.pop(supply)
        shard.members.remove(supply)
        if not shard.members:
            self._loads[shard.deal, shard.worker_id] -= 1
            self._open[shard.deal] -= 1

    def _request(self, supplies: Sequence[Supply], stream: int, role: Role) -> RecordRequest:
        options, deal = self._options, supplies[0].deal
        is_local = options.on_threads or not options.workers or deal.by_reading_thread
        # Records cross between processes twice if they are mapped apart, but then all can help.
        has_idle_workers = options.map is not None and self._at_once[deal] < self._limits.workers
        count = self._counts.setdefault(deal, 1) * len(supplies)
        if deal.by_reading_thread and self._is_alone(deal, role):
            count = min(count, self._lacking)  # a stream may wait for the consumer
        return RecordRequest(
            [supply.want for supply in supplies if supply.want is not None],
            count,
            is_local,
            not is_local and not has_idle_workers,
            stream,
            frozenset(s.number for s in self._shards.values() if s.worker_id == role.worker_id),
        )

    # Taking back

    def accept(self, done: Assignment, outcome: Outcome, seconds: float) -> int:
        """Says how many samples have come."""
        running, self._short = self._running[done.number], None
        if isinstance(running, _PendingLots) and isinstance(outcome, Abandoned):
            self._to_map.appendleft(done)
            return 0
        del self._running[done.number]
        if isinstance(running, _PendingLots):
            assert isinstance(outcome, (Mapped, Failure))
            return self._fill(running, outcome, seconds)
        task, running.task = running.task, None
        assert task is not None
        read = task.take(finished=True) if task.request.is_local else outcome
        rows, failure = 0, outcome if isinstance(outcome, Failure) else None
        if isinstance(read, Read) and running.members:  # `collect` may have served them all
            rows, failure = self._accept_read(running, read, seconds), failure or read.failure
        if running.deal.by_reading_thread:
            failure = failure or self._check_lag(running)
        if failure is not None:
            for supply in running.members.copy():
                supply.fail(failure)
                self._leave(supply)
        return rows

    def _check_lag(self, stream: _OpenShard) -> Failure | None:
        """A stream cannot be opened twice, so what one split is behind by has to be held."""
        most_bytes = max(self._limits.nbytes, _MOST_STREAM_BYTES)
        if len(stream.members) < 2 or all(
            s.rows < _MOST_STREAM_ROWS and s.nbytes < most_bytes for s in stream.members
        ):
            return None
        error = MemoryError(
            "this rank's splits take the stream's items in turn, and one is so far behind another "
            "that too much is held for it; use as many splits as ranks, or dw.Shards"
        )
        return Failure.caught(error, "reading a stream for several splits")

    def _accept_read(self, shard: _OpenShard, read: Read, seconds: float) -> int:
        pending = self._reserve_lots(shard.members, read)
        for supply, want, _ in pending.lots:
            if supply.want is None or supply.want.visit != want.visit:
                self._leave(supply)
        if isinstance(read.samples, Mapped):
            return self._fill(pending, read.samples, seconds)
        self._running[number := next(self._numbers)] = pending
        self._to_map.append(Assignment(FETCH, read.samples, number))
        return 0

    def _reserve_lots(self, supplies: Sequence[Supply], read: Read) -> _PendingLots:
        wanting = [(supply, supply.want) for supply in supplies if supply.want is not None]
        return _PendingLots(supplies[0].deal, [(s, want, s.advance(read)) for s, want in wanting])

    def _fill(self, pending: _PendingLots, mapped: Mapped | Failure, seconds: float) -> int:
        if isinstance(mapped, Failure):
            for supply, want, lot in pending.lots:
                supply.fill(lot, [Notice(want.visit, 0, -1, mapped)], 0)
            return 0
        rows = sum(map(len, mapped.entries.values()))
        for supply, want, lot in pending.lots:
            entries = mapped.entries.get(want.part, [])
            supply.fill(lot, entries, mapped.nbytes * len(entries) // (rows or 1))
        if mapped.records:
            self._fit_count(pending, mapped, seconds)
        return rows

    def _fit_count(self, pending: _PendingLots, mapped: Mapped, seconds: float) -> None:
        """Enough records to make a task worth its cost, within the buffer's bounds."""
        options, limits = self._options, self._limits
        lots = 3 * len(self._supplies) + limits.workers  # that may be held at once
        most = min(
            2 * self._counts[pending.deal],
            _MOST_RECORDS,
            _TASK_SECONDS * mapped.records / (seconds + 1e-9) / len(pending.lots),
            min(_MOST_BYTES, limits.nbytes / lots) * mapped.records / (mapped.nbytes + 1),
        )
        if options.buffer_batches:
            most = min(most, options.buffer_batches * options.block_size / lots)
        self._counts[pending.deal] = max(int(most), 1)

    def _overdue(self) -> list[_OpenShard]:
        since = time.monotonic() - _OVERDUE
        shards = [shard for shard in self._running.values() if isinstance(shard, _OpenShard)]
        return [
            s for s in shards if s.began < since and s.task and s.task.has_records and s.members
        ]

    @property
    def has_uncollected(self) -> bool:
        return bool(self._overdue())

    def collect(self) -> None:
        """Take what blocked reads have so far."""
        self._short = None
        for shard in self._overdue():
            assert shard.task is not None
            self._accept_read(shard, shard.task.take(finished=False), 0.0)
