"""`Chunks`: numbered blocks of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.chunk import Chunk, build, join
from dataworkers.batching.fixed import ChunkBatcher, LayoutCheck, NoBatcher
from dataworkers.batching.pool import Pool, PoolBatcher
from dataworkers.core.checks import check_callable, check_flag
from dataworkers.core.limits import Limits
from dataworkers.core.ordering import ArrivalQueue, ProbingQueue, ResultQueue
from dataworkers.core.permutation import Use, make_key
from dataworkers.core.position import ENDLESS, Position
from dataworkers.core.protocols import Batcher, Calls, Pipeline, Task
from dataworkers.core.results import Coverage, Empty, Failure, Fetched
from dataworkers.core.scope import Scope, Stage
from dataworkers.core.state_format import Json
from dataworkers.errors import BatchError, EndOfData, StateError
from dataworkers.options import Options, parse_count
from dataworkers.sources.batchers import check_chunk_options, pipeline_of_chunks
from dataworkers.sources.chunk_deal import ChunkDealer
from dataworkers.sources.order_plan import OrderPlan
from dataworkers.sources.orders import Order, seeded_order
from dataworkers.sources.plan_reader import PlanReader
from dataworkers.sources.source import Dealer, Source, steps_for
from dataworkers.work.chunks import as_batch, checked_chunk, skipped
from dataworkers.work.user_code import UserCode


@dataclass(frozen=True)
class Chunks:
    """Numbered chunks from `fn(index)`, such as files, row groups or pages.

    The data ends after `count` chunks, or at the first index for which `fn` raises `EndOfData`.
    `copy=False` promises that `fn` never changes an array that it has returned.
    """

    fn: Callable[[int], Any]
    count: int | None = None
    _: KW_ONLY
    copy: bool = True

    def __post_init__(self) -> None:
        check_callable("Chunks' fn", self.fn, "index")
        check_flag("copy", self.copy)
        object.__setattr__(self, "count", parse_count("count", self.count, 0))

    def __dataworkers_source__(self, options: Options) -> Source:
        return ChunkSource(options, self)


class ChunkSource(Source):
    kind = "chunks"
    refetches = True

    def __init__(self, options: Options, chunks: Chunks) -> None:
        super().__init__(options, chunks.fn)
        self._count = chunks.count
        # Even if the source never changes a chunk, a transform that works in place would.
        self._copy = chunks.copy or options.transform is not None
        # An epoch that is opened again is still held to its first chunk's layout.
        self._checks: WeakKeyDictionary[Position, LayoutCheck] = WeakKeyDictionary()

    def dealer(self) -> Dealer | None:
        if self._count is None or not (self.options.splits or self.options.even):
            return None
        return ChunkDealer(self.code.source, self._count)

    def check(self, options: Options) -> None:
        check_chunk_options(options)
        if options.shuffle and self._count is None:
            raise ValueError(
                "shuffle needs to know how many chunks there are: use dw.Chunks(fn, count)"
            )
        super().check(options)
        if options.shuffle_buffer and options.batch_size is None:
            raise ValueError("shuffle=N mixes the rows of chunks, so it needs a batch_size")

    def length(self) -> int | None:
        return self._count

    def steps(self, position: Position) -> int:
        if self._count is None or self.options.batch_size:
            return super().steps(position)
        if self.options.max_skips:
            raise TypeError("this loader has no len(): with max_skips it depends on what fails")
        return steps_for(self._count, self.options)

    def upgrade_identity(self, stored: Mapping[str, Json]) -> Mapping[str, Json]:
        """The first release stored the name of a user's subclass. Its states have no "chunks"."""
        is_own = "chunks" not in stored and stored.get("source") not in ("indexed", "stream")
        return {**stored, "source": self.kind} if is_own else stored

    def open(self, position: Position, limits: Limits) -> Pipeline:
        options = self.options
        position.length = self._count
        start = position.copy()
        order = seeded_order(options, start, ENDLESS if self._count is None else self._count)
        # A pool that was left half delivered can only be made again in order.
        ordered = options.ordered or position.carry is not None
        results = (
            ResultQueue() if ordered else ArrivalQueue() if options.shuffle else ProbingQueue()
        )
        plan = OrderPlan(self._fetches(options, order, start), order, start)
        reader = PlanReader(plan, results, position, limits)
        batcher = self._batcher(position, ordered)
        return pipeline_of_chunks(reader, batcher, options, ordered, refetches=True)

    def _fetches(self, options: Options, order: Order, position: Position) -> Iterator[Task]:
        """Fetch every `world_size`-th chunk, unless it has been delivered."""
        count, copy = self._count if options.shuffle else None, self._copy
        rules = _Rules(position.began, options.batch_size is not None, copy, count, position.loaded)
        for place in (place for gap in position.done.gaps() for place in range(*gap)):
            at = place * options.world_size + options.rank
            if order.reach(at + 1) <= at:
                return
            remainder = None
            if place in position.parts:
                rows, delivered = position.parts[place]
                remainder = (rows, list(delivered.gaps(rows)))
            index = order.take(at, at + 1).item()
            yield FetchChunk(rules, place, at, index, remainder, position.chunks.get(place))

    def _batcher(self, position: Position, ordered: bool) -> Batcher:
        options, epoch = self.options, position.began
        if options.batch_size is None:
            return NoBatcher()
        check = self._checks.setdefault(position, LayoutCheck())
        batcher = ChunkBatcher(epoch, options.batch_size, options.last, self._copy, check)
        if not options.shuffle_buffer:
            return batcher
        key = partial(make_key, Use.POOL, options.seed, epoch, options.rank)
        make_pool = partial(Pool, key=key, repeatable=ordered)
        delivered = position.carry if isinstance(position.carry, int) else 0
        return PoolBatcher(batcher, check, options.shuffle_buffer, make_pool, delivered)


@dataclass(frozen=True, slots=True)
class _Rules:
    """What all the fetches of an epoch share."""

    epoch: int
    rebatched: bool
    copy: bool
    promised_count: int | None  # if the order relies on it, so that no chunk may end the data
    loaded: bool  # whether the position is from a saved state


@dataclass(slots=True)
class FetchChunk(Task):
    rules: _Rules
    place: int  # among this rank's
    global_place: int
    index: int
    remainder: tuple[int, list[tuple[int, int]]] | None  # its rows, and those not yet delivered
    expected: int | None  # its checksum, when part of it was delivered

    def describe(self) -> tuple[str, str]:
        return "chunk", f"chunk {self.index}"

    def _begin(self, scope: Scope) -> None:
        scope.begin(self.rules.epoch, Stage.FETCH, (self.global_place,), (self.index,), "chunk")

    def calls(self, code: UserCode, scope: Scope) -> Calls:
        self._begin(scope)
        return Calls(lambda _: code.source(self.index), (0,))

    def run(self, code: UserCode, scope: Scope) -> Fetched:
        rules = self.rules
        self._begin(scope)
        try:
            code.begin_item(scope, refetchable=False)
            try:
                value = code.retried(scope, code.fetched, scope, code.source, self.index)
            except EndOfData:
                return self._end(scope)
            crc = _checksum(value) if rules.rebatched or self.expected is not None else 0
            value = code.retried(scope, code.mapped, scope, value)
        except Exception as error:
            return skipped(error, scope, self.place)
        if value is None:
            raise BatchError(
                f"chunk {self.index} is None; return its rows (there may be none), or raise "
                "dw.EndOfData"
            )
        if not rules.rebatched and self.remainder is None:
            whole = Coverage([(self.place, self.place + 1)])
            return as_batch(code, scope, value, rules.copy, whole)
        chunk = checked_chunk(code, value, rules.copy)
        gaps = self._undelivered_rows(code, 0 if chunk is None else chunk.rows, crc)
        if chunk is None:
            return Fetched([Empty(self.place)])
        chunk.place, chunk.label, chunk.checksum = self.place, self.index, crc
        if rules.rebatched:
            return Fetched([(chunk, *gap) for gap in gaps], 1, chunk.rows, chunk.nbytes)
        return self._rest_as_batch(code, scope, chunk, gaps)

    def _end(self, scope: Scope) -> Fetched:
        if self.rules.promised_count is None:
            return Fetched([], ends=True)
        error = ValueError(
            f"chunk {self.index} raised EndOfData, but count={self.rules.promised_count} says "
            "that it exists; give the true count"
        )
        return Fetched([Failure.caught(error, scope.describe())])

    def _undelivered_rows(self, code: UserCode, rows: int, crc: int) -> list[tuple[int, int]]:
        saved_rows, gaps = self.remainder or (rows, [(0, rows)])
        if rows != saved_rows:
            raise StateError(
                f"chunk {self.index} had {saved_rows} rows when part of it was delivered, and has "
                f"{rows} now; resume from the same data"
            )
        if self.expected not in (None, crc):
            changed = f"chunk {self.index} is not as it was when part of it was delivered"
            fix = "make it depend only on its index, the epoch and dw.rng()"
            if self.rules.loaded:
                raise StateError(f"{changed}; resume from the same data, and {fix}")
            code.alerts.warn("chunk", f"{changed}, so rows may be repeated or missed; {fix}")
        return gaps

    def _rest_as_batch(
        self, code: UserCode, scope: Scope, chunk: Chunk, gaps: list[tuple[int, int]]
    ) -> Fetched:
        coverage = Coverage()
        for gap in gaps:
            chunk.cover(*gap, coverage)
        rest = join(chunk.layout, [chunk.select(*gap) for gap in gaps])
        value = build(chunk.layout, rest, [chunk.traits])
        return as_batch(code, scope, value, self.rules.copy, coverage)


def _checksum(chunk: Any) -> int:
    try:
        return checksum(chunk)
    except RecursionError:  # it contains itself, which is refused once its fields are listed
        return 0
