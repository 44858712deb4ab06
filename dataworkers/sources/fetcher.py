"""`Fetcher`: chunks from a function that every worker calls in a loop."""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NoReturn

from dataworkers.assembly.chunk import Chunk, LayoutCheck, count_rows
from dataworkers.core.checks import check_callable, check_flag
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position, Progress
from dataworkers.core.results import Abandoned, Broken, Ending, Failure, Skip
from dataworkers.core.scope import Scope, Stage
from dataworkers.core.unfit import Doubts
from dataworkers.environment.machine import usable_cores
from dataworkers.errors import EndOfData, StateError
from dataworkers.options import Options
from dataworkers.rows.blocks import Block, Notice, Provenance, Values, Visit
from dataworkers.rows.cutter import ChunkTerms, CutterTerms, RowCutter
from dataworkers.rows.mapping import Repeated, chunk_rows
from dataworkers.rows.notices import Notices
from dataworkers.rows.queue import LazyMark, Mark, RowQueue, Run
from dataworkers.rows.schedule import cut_epoch
from dataworkers.sources.chunks import check_chunk_options
from dataworkers.sources.pipeline import Pipeline, code_for
from dataworkers.work.batches import Work
from dataworkers.work.tasks import Future, Pool, Result, Task, awaited
from dataworkers.work.user_code import UserCode

_FETCH = Stage.FETCH
_DEFAULT_WORKERS = 2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.001, 0.1
_EMPTY_CHUNKS_BEFORE_BACKOFF = 1000
_USE_CHUNKS = "number them and use dw.Chunks(fn, count)"


@dataclass(frozen=True)
class Fetcher:
    """Chunks from `fn(worker_id, batch_size)`, which every worker calls in a loop.

    `batch_size` is only a hint: return any number of rows, or None for "nothing yet". A worker
    retires by raising `EndOfData`, and the data ends when all have. Each worker's chunks keep
    their order. `copy=False` promises that `fn` never changes an array that it has returned.
    """

    fn: Callable[[int, Any], Any]
    _: KW_ONLY
    copy: bool = True

    def __post_init__(self) -> None:
        check_callable("Fetcher's fn", self.fn, "worker_id", "batch_size")
        check_flag("copy", self.copy)

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        # Each worker may have rows of its own, so the tuner could park none.
        defaults = {None: _DEFAULT_WORKERS, "auto": usable_cores()}
        count = defaults.get(options.stated_workers, options.workers)  # type: ignore[arg-type]
        options = dataclasses.replace(options, workers=count, stated_workers=count, tuned=False)
        code, weak = code_for(options, [self.fn])
        code.seeded, code.stateful, code.keeps_rows = False, True, True  # Its calls have no places.
        schedule = FetcherSchedule(weak, self.copy)
        return Pipeline(options, code, schedule, drop_failure=schedule.drop_failure)


@dataclass(frozen=True)
class _Delivered(Progress):
    """How far a Fetcher's rows have been delivered: up to `row` of the chunk with this number."""

    chunk: int = 0
    row: int = 0

    @property
    def first_needed(self) -> int:
        return self.chunk


@dataclass(frozen=True)
class FetcherSchedule:
    """Cuts batches from a Fetcher's chunks, in the order in which they come."""

    code: UserCode  # a weak proxy
    copy: bool

    def check(self, options: Options) -> None:
        for name, is_given in (
            ("shuffle", options.shuffle),
            ("shard", options.world_size > 1),
            ("sampler", options.sampler is not None),
            ("batching", options.buckets or options.index_lists is not None),
        ):
            if is_given:
                raise ValueError(
                    f"a Fetcher's chunks have no fixed order, so {name} cannot apply; {_USE_CHUNKS}"
                )
        check_chunk_options(options, can_be_dealt=False)

    def steps(self, options: Options, position: Position) -> int:
        raise TypeError("this loader has no len(): its rows are not known until they are read")

    def _refuse_state(self, *_: object) -> NoReturn:
        raise StateError(
            "a Fetcher's chunks have no fixed order, so it has no state to save or load; "
            + _USE_CHUNKS
        )

    identity = save = load = _refuse_state

    def drop_failure(self, failure: Failure) -> bool:
        return any(
            log.drop(failure) for log in self.code.logs.values() if isinstance(log, _CallLog)
        )

    def batches(
        self, options: Options, start: Position, pool: Pool, limits: Limits
    ) -> Iterator[Work | Ending]:
        log = self.code.logs.setdefault(start.closing, _CallLog())
        assert isinstance(log, _CallLog)
        call = _CallFetcher(start.began, options.batch_size, self.copy)
        reader = _ChunkReader(log, call, pool, limits, self.code, start.progress)
        notices = Notices(options.max_skips, Doubts())
        rows = RowQueue(notices.without(reader.read, None), {})
        terms = CutterTerms(start.began, options.last, notices, None)
        cutter = RowCutter(
            terms, rows, options.batch_size, maps=False, chunks=ChunkTerms(self.copy)
        )
        return cut_epoch(cutter, start, lambda _: limits.batches_in_task, _progress_of)


def _progress_of(mark: LazyMark) -> Progress:
    return _Delivered(**mark())


class _CallLog:
    """The chunks that have come and are not yet delivered, and each worker's place.

    It outlives a stop, as the calls cannot be made again. `lock` guards it.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.chunks: dict[int, Values | Failure] = {}  # in the order in which they came
        self.count = self.forgotten = self.empty_chunks = 0
        self.calls: dict[int, int] = {}  # how many each worker has made
        self.retired: set[int] = set()
        # After a restart, a new worker waits until the old one with its id has returned, so that
        # their chunks keep their order.
        self.calling: set[int] = set()
        self.backoff: dict[int, tuple[float, float]] = {}  # each worker's delay, and when it ends
        self.layouts = LayoutCheck()
        # It gives a function of the worker and the rows, for as long as a schedule reads here.
        self.on_arrival: Callable[[], Callable[[int, int], None] | None] = lambda: None

    def forget(self, before: int) -> None:
        with self.lock:
            freed = [self.chunks.pop(number, None) for number in range(self.forgotten, before)]
            self.forgotten += len(freed)

    def drop(self, failure: Failure) -> bool:
        """Empty the chunk that holds this failure, and say whether there was one."""
        with self.lock:
            for number, chunk in self.chunks.items():
                if type(chunk) is list and chunk and type(chunk[0]) is Notice:
                    chunk = chunk[0].skip and chunk[0].skip.failure
                if type(chunk) is Failure and chunk.error is failure.error:
                    self.chunks[number] = []
                    return True
        return False

    def accept(self, worker: int, future: Future) -> None:
        """Record the outcome of a worker's call, and tell the schedule that reads here."""
        outcome, rows = future.outcome, 0
        with self.lock:
            self.calling.discard(worker)
            delay, _ = self.backoff.pop(worker, (_FIRST_BACKOFF / 2, 0))
            if isinstance(outcome, Failure) or (isinstance(outcome, _Answer) and outcome.values):
                self.chunks[self.count] = chunk = getattr(outcome, "values", outcome)
                self.count, self.empty_chunks = self.count + 1, 0
                rows = len(chunk) if type(chunk) is Chunk else 2**30
            elif not isinstance(outcome, _Answer):
                # The call was never made, so this worker makes it later.
                self.calls[worker] -= 1
            elif outcome.has_ended:
                self.retired.add(worker)
            elif outcome.is_idle or self.empty_chunks >= _EMPTY_CHUNKS_BEFORE_BACKOFF:
                delay = min(2 * delay, _LONGEST_BACKOFF)
                self.backoff[worker] = (delay, time.monotonic() + delay)
            else:
                self.empty_chunks += 1
            on_arrival = self.on_arrival()
        if on_arrival is not None:
            on_arrival(worker, rows)


class _ChunkReader:
    """The stage that gives the log's chunks, and keeps the workers calling while it needs more."""

    def __init__(
        self,
        log: _CallLog,
        call: _CallFetcher,
        pool: Pool,
        limits: Limits,
        code: UserCode,
        start: Progress | None,
    ) -> None:
        self._log, self._call, self._pool, self._limits = log, call, pool, limits
        self._code, self._has_news = code, False
        # A worker that is blocked in a call cannot finish a batch of the rows before.
        self._keeps_calling = code.transform is None and code.mover is None
        start = start if isinstance(start, _Delivered) else _Delivered()
        self._chunk, self._row = start.chunk, start.row
        self._lacking = 0  # rows, while it waits
        self._spare = 0  # how many more calls may follow on others, to save waking this thread
        with log.lock:
            if pool.is_cancelled:  # The next schedule may be waiting for arrivals already.
                raise Abandoned
            log.on_arrival = weakref.WeakMethod(self._arrived)
        if not limits.workers:  # Ctrl-C may have struck as a call began or ended.
            log.calling.clear()

    def read(self, need: int) -> Run | None:
        log = self._log
        while True:
            workers = range(max(count := self._limits.workers, 1))
            self._has_news = False  # This comes before the looks, or news after one would be lost.
            has_ended = log.retired.issuperset(workers)
            if self._chunk < log.count:
                if run := self._next_run():
                    return run
            elif has_ended:
                return None
            else:
                self._lacking, self._spare = need, (self._limits.demand - 1) * self._keeps_calling
                for worker in workers:
                    self._ask(worker, unless_unread=not self._keeps_calling)
                with log.lock:
                    ends = [end for n, (_, end) in log.backoff.items() if n not in log.calling]
                timeout = max(min(ends) - time.monotonic(), 0) if ends else None
                self._pool.wait(partial(self._may_go_on, count), timeout)

    def _may_go_on(self, workers: int) -> bool:
        return self._has_news or self._chunk < self._log.count or self._limits.workers != workers

    def _next_run(self) -> Run | None:
        number, row, values = self._chunk, self._row, self._log.chunks[self._chunk]
        if isinstance(values, Failure):
            raise Broken(values)
        self._chunk, self._row = number + 1, 0
        if (
            type(values) is list
            and values
            and self._call.batch_size
            and type(values[0]) is not Notice
        ):
            # It came before there was a batch size.
            values = self._log.chunks[number] = chunk_rows(
                self._code, values[0], True, False, "a worker"
            )
        if row >= len(values):
            return None
        if type(values) is Chunk:
            self._log.layouts.apply(values)
        same = Repeated(-1, len(values))
        block = Block.fetched(values, Provenance(Visit(self._call.epoch), same, same))
        return Run(block.slice(row, len(values)), partial(_mark, number, row, len(values)))

    def _ask(self, worker: int, unless_unread: bool = False) -> None:
        log = self._log
        with log.lock:
            if unless_unread and self._chunk < log.count:  # That chunk may complete the batch.
                return
            is_resting = worker in log.backoff and log.backoff[worker][1] > time.monotonic()
            if is_resting or worker in log.retired or worker in log.calling:
                return
            log.calling.add(worker)
            log.calls[worker] = number = log.calls.get(worker, 0) + 1
        call = _CallFetcher(
            self._call.epoch, self._call.batch_size, self._call.copy, worker, number - 1
        )
        self._pool.submit(call, worker, partial(log.accept, worker))

    def _arrived(self, worker: int, rows: int) -> None:
        """Keep a worker calling, or wake the schedule, as one of its calls ends.

        It runs on that worker's thread.
        """
        with self._log.lock:
            self._lacking -= rows
            self._spare -= self._lacking <= 0
        if rows and self._limits.workers and (self._lacking > 0 or self._spare >= 0):
            self._ask(worker)
        if self._lacking <= 0 or not rows:
            self._has_news = True
            self._pool.wake()


def _mark(chunk: int, first: int, rows: int, count: int) -> Mark:
    return {"chunk": chunk, "row": first + count} if first + count < rows else {"chunk": chunk + 1}


@dataclass(slots=True)
class _Answer(Result):
    values: Values | None = None  # None for "nothing yet"
    has_ended: bool = False
    rows: int = 0

    @property
    def is_idle(self) -> bool:
        return self.values is None and not self.has_ended


@dataclass(slots=True)
class _CallFetcher(Task):
    epoch: int
    batch_size: int | None
    copy: bool
    worker_id: int = 0
    call: int = 0
    is_repeatable = False

    def describe(self) -> tuple[str, str]:
        return "chunk", f"a chunk on worker {self.worker_id}"

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        scope.begin(self.epoch, _FETCH, (self.call,), (), "chunk", self.worker_id)
        scope.worker_id, call = self.worker_id, (code.source[0], self.worker_id, self.batch_size)
        if scope.awaiter is not None and scope.answers is None:
            return awaited(self, scope, lambda _: call[0](*call[1:]))
        try:
            scope.check_fatal()
            try:
                value = code.retried(scope, code.fetched, scope, *call)
            except EndOfData:
                return _Answer(has_ended=True)
            if value is None:
                return _Answer()
            scope.has_only_copy = True
            value = code.retried(scope, code.mapped, scope, value)
        except Exception as error:
            if not code.max_skips:
                raise
            return _Answer([Notice(Skip(None, Failure.caught(error, scope.describe())))])
        finally:
            scope.has_only_copy = False
        in_rows = self.batch_size is not None
        values = chunk_rows(code, value, in_rows, self.copy, f"worker {self.worker_id}")
        rows = len(values) if in_rows else count_rows(value, code.collator.axes)
        return _Answer(values, rows=rows)
