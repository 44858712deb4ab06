"""`Fetcher`: chunks from a function that every worker calls in a loop."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from dataworkers.batching.fixed import NoBatcher, UnplacedChunkBatcher
from dataworkers.core.checks import check_callable, check_flag
from dataworkers.core.limits import Limits
from dataworkers.core.ordering import ArrivalQueue
from dataworkers.core.position import Position
from dataworkers.core.protocols import (
    FETCH,
    Assignment,
    Batcher,
    Calls,
    Pipeline,
    Reader,
    Role,
    Room,
    Task,
)
from dataworkers.core.results import Abandoned, Fetched, Outcome
from dataworkers.core.scope import Scope, Stage
from dataworkers.core.state_format import Json
from dataworkers.environment.machine import usable_cores
from dataworkers.errors import EndOfData, StateError
from dataworkers.options import Options
from dataworkers.sources.batchers import check_chunk_options, pipeline_of_chunks
from dataworkers.sources.source import AfterBreak, Source
from dataworkers.work.chunks import as_batch, checked_chunk, skipped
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

    def __dataworkers_source__(self, options: Options) -> Source:
        return FetcherSource(options, self)


class FetcherSource(Source):
    kind = "fetcher"
    reopens = is_divisible = False
    after_break = AfterBreak.MORE_ROWS

    def __init__(self, options: Options, fetcher: Fetcher) -> None:
        # Each worker may have rows of its own, so the tuner could park none.
        defaults = {None: _DEFAULT_WORKERS, "auto": usable_cores()}
        count = defaults.get(options.stated_workers, options.workers)  # type: ignore[arg-type]
        super().__init__(
            dataclasses.replace(options, workers=count, stated_workers=count, tuned=False),
            fetcher.fn,
        )
        self.code.seeded, self.code.stateful = False, True  # its calls have no places to seed by
        # Even if the source never changes a chunk, a transform that works in place would.
        self._copy = fetcher.copy or options.transform is not None

    def check(self, options: Options) -> None:
        check_chunk_options(options)
        for name, is_given in (
            ("shuffle", options.shuffle),
            ("shard", options.world_size > 1),
            ("sampler", options.sampler is not None),
            ("batching", options.batching is not None),
        ):
            if is_given:
                raise ValueError(
                    f"a Fetcher's chunks have no fixed order, so {name} cannot apply; {_USE_CHUNKS}"
                )
        super().check(options)

    def identity(self) -> dict[str, Json]:
        raise StateError(
            "a Fetcher's chunks have no fixed order, so it has no state to save or load; "
            + _USE_CHUNKS
        )

    def open(self, position: Position, limits: Limits) -> Pipeline:
        options, epoch = self.options, position.began
        reader = FetcherReader(epoch, options.batch_size, self._copy, limits)
        batcher: Batcher = NoBatcher()
        if options.batch_size is not None:
            batcher = UnplacedChunkBatcher(epoch, options.batch_size, options.last, self._copy)
        # In order even with ordered=False, or one worker's rows could change places.
        return pipeline_of_chunks(reader, batcher, options, ordered=True, refetches=False)


class FetcherReader(Reader):
    """Each worker has calls of its own, until it retires."""

    personal = True

    def __init__(self, epoch: int, batch_size: int | None, copy: bool, limits: Limits) -> None:
        self.results = ArrivalQueue()
        self._epoch = epoch
        self._batch_size = batch_size
        self._copy = copy
        self._limits = limits
        self._calls: dict[int, int] = {}
        self._retired: set[int] = set()
        # After a restart, a new worker waits until the old one with its id has returned, so that
        # their chunks keep their order.
        self._calling: set[int] = set()
        self._backoff: dict[int, tuple[float, float]] = {}  # worker: the delay, and when it ends
        self._empty_chunks = 0

    @property
    def exhausted(self) -> bool:
        return len(self._retired) == self._limits.workers

    def has_task(self, role: Role, room: Room) -> bool:
        worker_id = role.worker_id
        if room[0] <= 0 or room[1] <= 0 or worker_id in self._retired or worker_id in self._calling:
            return False
        return worker_id not in self._backoff or self._backoff[worker_id][1] <= time.monotonic()

    def next_task(self, role: Role, room: Room, furthest: int) -> Assignment | None:
        if not self.has_task(role, room):
            return None
        worker_id = role.worker_id
        call = self._calls.get(worker_id, 0)
        self._calls[worker_id] = call + 1
        self._calling.add(worker_id)
        task = CallFetcher(self._epoch, worker_id, call, self._batch_size, self._copy)
        return Assignment(FETCH, task, self.results.issue())

    def accept(self, done: Assignment, outcome: Outcome, role: Role, seconds: float) -> int:
        worker_id = role.worker_id
        self._calling.discard(worker_id)
        if type(outcome) is Abandoned:  # no other worker can make this call, so its own does again
            self._calls[worker_id] -= 1
            outcome = Fetched([])
        outcome = Fetched.of_outcome(outcome)
        self.results.put(done.number, outcome)
        if outcome.entries:
            self._empty_chunks = 0
        elif outcome.ends:
            self._retired.add(worker_id)
        elif outcome.idle or self._empty_chunks >= _EMPTY_CHUNKS_BEFORE_BACKOFF:
            delay = self._backoff.get(worker_id, (_FIRST_BACKOFF / 2,))[0]
            delay = min(2 * delay, _LONGEST_BACKOFF)
            self._backoff[worker_id] = (delay, time.monotonic() + delay)
            return 0
        else:
            self._empty_chunks += 1
        self._backoff.pop(worker_id, None)
        return outcome.rows

    def delay(self, role: Role) -> float | None:
        if role.worker_id not in self._backoff or role.worker_id in self._calling:
            return None
        return max(0.0, self._backoff[role.worker_id][1] - time.monotonic())

    def resize(self, batch_size: int) -> None:
        self._batch_size = batch_size

    def continue_in(self, epoch: int) -> None:
        self._epoch = epoch


@dataclass(slots=True)
class CallFetcher(Task):
    epoch: int
    worker_id: int
    call: int
    batch_size: int | None
    copy: bool

    def describe(self) -> tuple[str, str]:
        return "chunk", f"a chunk on worker {self.worker_id}"

    def _begin(self, scope: Scope) -> None:
        scope.begin(self.epoch, _FETCH, (self.call,), (), "chunk", self.worker_id)

    def calls(self, code: UserCode, scope: Scope) -> Calls:
        self._begin(scope)
        call = partial(code.source, self.worker_id, self.batch_size)
        return Calls(lambda _: call(), (0,), repeatable=False, maps_none=False)

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        self._begin(scope)
        try:
            scope.check_fatal()
            try:
                value = code.retried(
                    scope, code.fetched, scope, code.source, self.worker_id, self.batch_size
                )
            except EndOfData:
                return Fetched([], ends=True)
            if value is None:
                return Fetched([], idle=True)
            scope.has_only_copy = True
            value = code.retried(scope, code.mapped, scope, value)
        except Exception as error:
            return skipped(error, scope, None)
        finally:
            scope.has_only_copy = False
        if self.batch_size is None:
            return as_batch(code, scope, value, self.copy, None)
        chunk = checked_chunk(code, value, self.copy)
        if chunk is None:
            return Fetched([])
        chunk.label = f"worker {self.worker_id}"
        return Fetched([(chunk, 0, chunk.rows)], 1, chunk.rows, chunk.nbytes)
