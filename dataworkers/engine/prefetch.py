"""Runs a schedule into a bounded queue, and delivers from that.

    schedule -> tasks in the pool -> entries -> consumer

It cannot deadlock, as room is taken before a task is given out, and every task has one outcome.
Only delivery moves the position, so a state is what the consumer has, whatever the workers do.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from dataworkers.assembly.copies import snapshot
from dataworkers.core.budget import Budget
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position, Progress
from dataworkers.core.results import Abandoned, Batch, Ending, Failure, Notes, Skip
from dataworkers.core.scope import current
from dataworkers.core.unfit import Doubts
from dataworkers.engine.pool import Session, Worker, WorkerPool, start_thread
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.threads import WorkerThread
from dataworkers.errors import StateError
from dataworkers.executors.local import LocalExecutor
from dataworkers.stats import Counters, record_of
from dataworkers.work.batches import Batches, Work
from dataworkers.work.tasks import HERE, Future, Task
from dataworkers.work.user_code import UserCode

_MOST_LISTED_SKIPS = 100
_AS_USUAL = contextlib.nullcontext()


class NextEpoch(NamedTuple):
    """Stands between two epochs that are read ahead as one."""

    ending: Ending
    start: Position


@dataclass(slots=True, eq=False)
class Entry:
    """A task's place in the queue, from when it is given out until its batches are delivered."""

    count: int = 0
    progress: Callable[[Any, int], Progress] | None = None
    annotate: Callable[[Batch, int], None] | None = None
    weight: int = 1
    in_order: bool = True
    batches: list[Any] = field(default_factory=list)  # so far; None once delivered
    nbytes: int = 0
    is_made: bool = True  # whether no more batches will come
    rest: Task | None = None  # makes the others, and waits for room
    ending: Ending | None = None  # after its batches
    taken: int = 0  # These four are the consumer's.
    skips: int = 0
    dropped_rows: int = 0
    is_released: bool = False


class Head(NamedTuple):
    """The entry being delivered. It is replaced whole, so Ctrl-C cannot leave it half changed."""

    position: Position  # before the entry
    entry: Entry
    freed: int  # the bytes of all earlier entries


class Terms(NamedTuple):
    """What the consumer's side needs of its loader."""

    max_skips: int
    doubts: Doubts
    counters: Counters


class Prefetcher:
    """Keeps a queue of batches full, and gives them to consumers.

    One thread steps the schedule, or with no workers the consumer does.

    `_lock` is the consumers', and guards only the taking of a batch. `_arrivals` guards two counts.
    """

    def __init__(
        self,
        begin: Callable[[Session], Iterator[Work | Ending | NextEpoch]],
        start: Position,
        pool: WorkerPool,
        limits: Limits,
        code: UserCode,
        terms: Terms,
    ) -> None:
        self.session = Session(pool)
        self._pool, self._limits, self._terms = pool, limits, terms
        self._code, self._moves = weakref.ref(code), code.mover is not None
        self._lock, self._arrivals = threading.RLock(), threading.RLock()
        self._entries: deque[Entry] = deque()
        self._head = Head(start, Entry(is_released=True), 0)
        self._unfinished = self._arrived_bytes = 0
        self._epoch_starts: deque[Position] = deque()  # of those after the present one
        self._has_ended = self._is_closed = False
        self._skips: deque[Skip] = deque(maxlen=_MOST_LISTED_SKIPS)  # the latest of this epoch
        self._forgetting = Budget()
        self._work = begin(self.session)

    def start(self) -> None:
        pool = self._pool
        if pool.inline is None:
            here = Worker(f"{pool.name}-schedule", LocalExecutor(pool.new_scope()), enters=False)
            here.thread = WorkerThread(
                here.name, partial(_feed, weakref.ref(self), self.session, here)
            )
            self.session.here = here
            pool.add_other(here)
            start_thread(here.thread)

    # The schedule's side

    def fill(self) -> None:
        """Step the schedule while there is room."""
        while not self._has_ended and not self.session.is_cancelled and self._has_room():
            self.step()

    def _has_room(self) -> bool:
        limits, unfinished, entries = self._limits, self._unfinished, len(self._entries)
        if limits.stated_batches:
            entries = sum(entry.weight for entry in self._entries.copy())
        entries += not self._head.entry.is_released
        limits.room, limits.queued_bytes = max(limits.tasks - entries, 1), self.nbytes
        if len(self._epoch_starts) > 1:
            return False
        if not entries:
            return True
        if entries - unfinished >= limits.tasks or self.nbytes >= limits.nbytes:
            return False
        # One more task than workers spares each a wait for this thread.
        cost = limits.batch_cost
        has_spare = (
            cost.units
            and entries < limits.tasks
            and self.nbytes + unfinished * cost.bytes_of_each < limits.nbytes / 2
        )
        return unfinished < limits.workers * (1 + bool(has_spare))

    @property
    def nbytes(self) -> int:
        head = self._head
        return self._arrived_bytes - head.freed - head.entry.nbytes * head.entry.is_released

    def step(self) -> None:
        if self._has_ended:
            return
        if self._forgetting.is_due:
            self._forget()
        try:
            work = next(self._work, None)
        except Exception as error:
            work = Ending(Notes(), Failure.caught(error, "planning the batches"))
        if work is None:
            self._has_ended = True
        elif type(work) is Work:
            self._give_out(work)
        else:
            ending, start = work if isinstance(work, NextEpoch) else (work, None)
            self._epoch_starts += [start] if start else []
            entry = Entry(weight=0, ending=ending, is_released=True)  # type: ignore[arg-type]
            self._entries.append(entry)
            self._pool.consumers.wake()

    def _forget(self) -> None:
        """Free what a log holds only because it had not been delivered."""
        if (code := self._code()) is None or not code.logs:
            return
        head = self._head
        if not head.entry.taken:  # A loaded progress does not know which items are read together.
            return
        with self._forgetting:  # It leaves out the freeing, whose cost no delay would save.
            position = _after(head.position, head.entry)
            before = position.progress.first_needed if position.progress else 0
        if before and (log := code.logs.get(position.closing)):
            log.forget(before)

    def _give_out(self, work: Work) -> None:
        task, progress, annotate, weight, in_order = work
        entry = Entry(task.count, progress, annotate, weight, in_order, is_made=False)
        if annotate is None and not self._moves:
            entry.batches = task.made
        self._entries.append(entry)
        self._submit(entry, task, None if task.calls_users else HERE)

    def _submit(self, entry: Entry, task: Task, worker: int | None = None) -> None:
        with self._arrivals:
            self._unfinished += 1
        self.session.submit(task, worker, partial(self._arrived, entry))

    def _arrived(self, entry: Entry, future: Future) -> None:
        """Put a task's batches into its entry. It runs on the thread that ran the task."""
        made = future.outcome
        if self.session.is_cancelled or (isinstance(made, Abandoned) and self._pool.inline):
            return
        if isinstance(made, Abandoned):
            made = Failure.caught(made, "a task")
        if isinstance(made, Failure):
            made = Batches([], ending=Ending(Notes(), made))
        assert isinstance(made, Batches)
        if made.made is not entry.batches:
            for number, batch in enumerate(made.made, len(entry.batches)) if entry.annotate else ():
                entry.annotate(batch, number)  # type: ignore[misc]
            entry.batches += made.made
        self._limits.batch_cost.note(len(made.made), future.seconds, made.nbytes)
        with self._arrivals:
            entry.nbytes += made.nbytes
            self._arrived_bytes += made.nbytes
            self._unfinished -= 1
        if made.rest is None:
            entry.ending, entry.annotate, entry.is_made = made.ending, None, True
            self._has_ended |= made.ending is not None
        elif self.nbytes < self._limits.nbytes:
            self._submit(entry, made.rest)
        else:
            entry.rest = made.rest
        self._pool.consumers.wake()
        if not self.session.is_waiting:
            self.session.wake()

    # The consumer's side. Ctrl-C may strike it between any two calls, and must lose nothing.

    @property
    def position(self) -> Position:
        return _after(*self._head[:2])

    @property
    def has_batch(self) -> bool:
        """Whether a batch seems to be ready. It takes no lock, so it is only a hint."""
        entry = self._head.entry
        try:
            return entry.taken < len(entry.batches) or bool(self._entries[0].batches)
        except IndexError:
            return False

    def position_after_failed_batch(self) -> Position:
        position, entry, _ = self._head
        if entry.progress is None:
            return self.position
        return self.position._replace(progress=entry.progress(position.progress, entry.taken + 1))

    def take(self, peeks: bool) -> Batch | Ending | list[Skip] | None:
        """The next batch or the ending, or first the skips before it, which the caller must log."""
        with self._lock:
            head = self._head
            entry = head.entry
            if entry.taken == len(entry.batches) or self._is_closed:
                if self._is_closed or not self._move_on():
                    return None
                head = self._head
                if (entry := head.entry).taken == len(entry.batches):
                    return self._conclude(entry)
            batch: Batch = entry.batches[number := entry.taken]
            if peeks:
                copy = replace(batch, value=snapshot(batch.value), epoch=head.position.epoch)
                copy.step = head.position.step + number
                copy.total_step = head.position.earlier_steps + copy.step
                return copy
            if batch.notes is not None and (outcome := self._take_notes(batch.notes)):
                return outcome
            if number + 1 == entry.count:
                entry.is_released = True
                self.session.wakeup.wake()
            position, counters = head.position, self._terms.counters
            # Python runs signal handlers only around calls, so Ctrl-C cannot split what follows.
            batch.epoch, batch.step = position.epoch, position.step + number
            batch.total_step = position.earlier_steps + batch.step
            entry.taken, entry.batches[number] = number + 1, None
            counters.batches += 1
            counters.rows += batch.rows
            if (notes := batch.notes) is not None:
                entry.skips += notes.skip_count
                entry.dropped_rows += notes.dropped_rows
            return batch

    def _move_on(self) -> bool:
        """Make the head an entry that has a batch or an ending to give. False if there is none."""
        position, entry, freed = self._head
        is_made = entry.is_made  # It is read first, as the last batches are added before it is set.
        if entry.taken < len(entry.batches) or (is_made and entry.ending is not None):
            return True
        if not is_made:
            if entry.rest is not None:
                with ctrl_c_deferred():
                    rest, entry.rest = entry.rest, None
                    self._submit(entry, rest)
            return False
        entries = self._entries
        if entries and entries[0] is entry:  # Ctrl-C struck as it became the head.
            entries.popleft()
        if not entries or not (entries[0].batches or entries[0].is_made or self._bring_forward()):
            return False
        self._head = Head(_after(position, entry), entries[0], freed + entry.nbytes)
        entries.popleft()
        return self._move_on()

    def _bring_forward(self) -> bool:
        """Put first an entry that is ready, if the order is free."""
        if self._entries[0].in_order:
            return False
        for entry in self._entries.copy():
            if entry.in_order:
                break
            if entry.is_made:
                with ctrl_c_deferred():
                    self._entries.remove(entry)
                    self._entries.appendleft(entry)
                return True
        return False

    def _take_notes(self, notes: Notes) -> Ending | list[Skip] | None:
        if notes.is_counted:
            return None
        if (failure := self._excess(notes.skips)) is not None:
            return Ending(Notes(), failure)
        return self._count(notes)

    def _count(self, notes: Notes) -> list[Skip] | None:
        """Return the skips to be logged, or once that is done, add the notes to the stats."""
        if notes.skips and not notes.are_logged:
            notes.are_logged = True
            return notes.skips
        with ctrl_c_deferred() if notes.skips else _AS_USUAL:
            counters, epoch = self._terms.counters, self._head.position.epoch
            notes.is_counted, notes.skip_count = True, len(notes.skips)
            counters.add(notes)
            counters.skipped += [record_of(skip, epoch) for skip in notes.skips]
            self._skips += notes.skips
        return None

    def _excess(self, skips: list[Skip]) -> Failure | None:
        """The failure of the first of these that cannot be stepped over."""
        most, doubts, _ = self._terms
        left = most - self._head.position.skips - self._head.entry.skips
        for number, skip in enumerate(skips):
            # A StateError is of all the data, and not of one item.
            if isinstance(skip.failure.error, StateError) or doubts.of_skip(skip.failure):
                return skip.failure
            if number >= left:
                earlier = [*self._skips, *skips[:number]][-_MOST_LISTED_SKIPS:]
                lines = [f"{own.failure.where}: {own.failure.summary}" for own in earlier]
                if unlisted := most - len(lines):
                    lines.insert(0, f"{unlisted} earlier in the epoch")
                heading = f"This is one more failure than max_skips={most}. Before it:"
                return skip.failure._replace(remark="\n  ".join([heading, *lines]))
        return None

    def _conclude(self, entry: Entry) -> Ending | list[Skip] | None:
        ending = entry.ending
        assert ending is not None
        skips = [] if ending.notes.is_counted else ending.notes.skips
        if (failure := self._excess(skips) or ending.failure) is not None:
            return Ending(Notes(), failure)
        if self._pool.starting:  # A worker_context may yet fail, which must not be missed.
            return None
        return (not ending.notes.is_counted and self._count(ending.notes)) or ending

    @property
    def next_epoch(self) -> Position | None:
        """Once an epoch has ended, the start of the next if that is being read ahead."""
        return self._epoch_starts[0] if self._epoch_starts else None

    def enter_next_epoch(self) -> None:
        with self._lock:
            self._head = Head(
                self._epoch_starts.popleft(), Entry(is_released=True), self._head.freed
            )
            self._skips.clear()
        self.session.wake()

    def close(self) -> Position:
        """Deliver no more, and drop the work ahead."""
        with self._lock:
            self._is_closed = True
        self.session.cancel()
        return self.position

    def release_leaked_lock(self) -> None:
        release_leaked(self._lock)

    def ready_batches(self) -> int:
        entries = {self._head.entry, *self._entries.copy()}
        return sum(len(entry.batches) - entry.taken for entry in entries)


def _after(position: Position, entry: Entry) -> Position:
    """Where the loader stands with as much of that entry as has been taken."""
    if not (taken := entry.taken) or entry.progress is None:
        return position
    return position._replace(
        step=position.step + taken,
        skips=position.skips + entry.skips,
        dropped_rows=position.dropped_rows + entry.dropped_rows,
        progress=entry.progress(position.progress, taken),
    )


def _feed(prefetcher: weakref.ref[Prefetcher], session: Session, here: Worker) -> None:
    """Run the schedule's thread. Asleep, it holds no batch, which could refer to the loader."""
    current.scope = here.executor.scope
    with contextlib.suppress(Abandoned):
        while not session.is_cancelled and (own := prefetcher()) is not None:
            own.fill()
            del own
            here.cpu_seconds = time.thread_time()
            session.wakeup.sleep(None)
