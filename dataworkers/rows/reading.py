"""The task that reads on in a shard, whose iterator stays open on its worker."""

from __future__ import annotations

import bisect
import copy
import inspect
import logging
import os
import threading
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dataworkers.assembly import tables
from dataworkers.assembly.checksums import record_checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.records import samples_of_rows
from dataworkers.assembly.table_rows import TableRows
from dataworkers.batching.pad import pads_by_itself
from dataworkers.core.functions import is_async
from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Abandoned, Failure, Skip, add_note
from dataworkers.core.retries import retrying
from dataworkers.core.scope import Reading, Scope
from dataworkers.environment.settings import Isolation
from dataworkers.errors import StateError
from dataworkers.formats.problems import name_of
from dataworkers.formats.records import RecordBlock, Records
from dataworkers.rows.blocks import Notice, Provenance, Values, Visit, join_values, rows_of
from dataworkers.rows.mapping import Fetched, Form, MapRecords, Piece, as_list
from dataworkers.rows.read_ahead import RecordRequest
from dataworkers.rows.reader import CHANGED
from dataworkers.work.tasks import Result, Task
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")
_NUMBERS = range(ENDLESS)
_MOST_SKIPPED_AT_ONCE = 256  # records of an async `read`, on the way to where a resume goes on


class OpenShard:
    """An open iterator, and how far it has been read."""

    def __init__(self, source: Any, visit: Visit, scope: Scope) -> None:
        corpus = source.corpus
        read = partial(source.read, corpus.address(visit.shard))
        self._keeps = partial(corpus.kept, visit.shard) if corpus.selections else None
        if corpus.read is not None:  # Its blocks say which records are kept.
            read, self._keeps = partial(corpus.open, visit.shard, visit.span), None
        self.record = 0  # the next one's number
        self.bad: list[int] = []  # for each bad record so far, the number of the good one after it
        self.checksum: int | None = None  # up to there
        self.has_ended = False
        self.failure: Failure | None = None
        self.isolation = Isolation(own_variables=True)
        self.iterator: Any = None
        self._read = read
        self._blocks: Iterator[RecordBlock] | None = None  # if it is one of our formats
        self._block: RecordBlock | None = None
        if is_async(source.read):
            from dataworkers.rows.async_records import AsyncRecords

            self.iterator = AsyncRecords(partial(_awaited_records, read), scope)

    def read(self, scope: Scope, first: int, stop: int, wanted: Any, into: _Found) -> None:
        """Read up to the record `stop`. `first` is the first that is wanted or checked."""
        if self.iterator is None:
            if scope.seeder is not None:
                scope.seeder.seed(scope, True)
            self.iterator = iter(_checked(self._read()))
            if type(self.iterator) is Records and self._keeps is None:
                self._blocks = self.iterator.blocks(first, into.checks.get(first))
        if self._blocks is None:
            self._read_singly(scope, stop, wanted, into)
        else:
            self._read_blocks(self._blocks, scope, stop, wanted, into)

    def _read_singly(self, scope: Scope, stop: int, wanted: Any, into: _Found) -> None:
        is_wanted = (wanted if type(wanted) is range else set(wanted)).__contains__
        checks, iterator, crc = into.checks, self.iterator, self.checksum or 0
        add, may_pause = into.singles.append, into.may_pause and hasattr(iterator, "would_wait")
        while (record := self.record) < stop:
            if scope.abandoned:
                raise Abandoned
            if may_pause and iterator.would_wait:
                return
            scope.row = record
            if scope.seeder is not None:
                scope.seeder.seed(scope, True)
            if (value := next(iterator, self)) is self:
                self.has_ended = True
                return
            self.checksum = crc = record_checksum(value, crc)
            if record in checks:
                into.check(record, crc)
            if is_wanted(record) and (self._keeps is None or self._keeps(record, [value])[0]):
                add((snapshot(value), record, crc))
            self.record = record + 1

    def _read_blocks(
        self, blocks: Iterator[RecordBlock], scope: Scope, stop: int, wanted: Any, into: _Found
    ) -> None:
        while self.record < stop:
            if scope.abandoned:
                raise Abandoned
            scope.row, block = self.record, self._block
            if block is None or self.record >= block.first + len(block.records):
                self._block = None
                if (block := next(blocks, None)) is None:
                    self.has_ended = True
                    return
            self._block, (first, values, checksums, _, kept) = block, block
            start, end = max(self.record, first), min(stop, first + len(values))
            for record in into.checks:
                if start <= record < end:
                    into.check(record, int(checksums[record - first]))
            own = wanted[bisect.bisect_left(wanted, start) : bisect.bisect_left(wanted, end)]
            if kept is not None:
                own = _array(own)[kept[_array(own) - first]]
            rows = slice(start - first, end - first)
            # A slice of a table would take all of it along to another process.
            is_free = type(values) is list or into.is_local or len(own) == len(values)
            if len(own) and len(own) == end - start and is_free:
                into.add(values[rows], own, np.asarray(checksums[rows]))
            elif len(own):
                picked = _array(own) - first
                into.add(rows_of(values, picked), own, np.asarray(checksums)[picked])
            checksum = int(checksums[end - first - 1]) if end > first else None
            self.record, self.checksum = end, checksum

    def close(self) -> None:
        try:
            self.isolation.run(getattr(self.iterator, "close", lambda: None))
        except Exception:
            log.exception("closing an unfinished shard failed")
        self.iterator = self._blocks = self._block = None


class OpenShards:
    """The shards that one worker has open, by the numbers of their readers."""

    def __init__(self, code: UserCode) -> None:
        self.shards: dict[int, OpenShard] = {}
        self.generation = -1  # of the schedule that opened them
        self._code = weakref.ref(code)
        code.open_shards.add(self)

    @classmethod
    def of(cls, code: UserCode, scope: Scope) -> OpenShards:
        known = scope.open_shards and scope.open_shards()
        if not isinstance(known, OpenShards):
            scope.open_shards = weakref.ref(known := cls(code))
        return known

    def discard(self, readers: Sequence[int]) -> None:
        for reader in self.shards.keys() & set(readers) if readers else ():
            self.shards.pop(reader).close()

    def close(self) -> None:
        self.discard(list(self.shards))
        if (code := self._code()) is not None:
            code.open_shards.discard(self)


class _Found:
    """What one task has read so far, over all its tries."""

    def __init__(self, request: RecordRequest, code: UserCode) -> None:
        self.checks = dict(request.checks)
        self.is_local = not code.memory.is_shared
        self.singles: list[tuple[Any, int, int]] = []  # a value, its record and its checksum
        self.reached = 0  # No earlier record is still wanted.
        self.shard: OpenShard
        self.scope: Scope
        self.may_pause = True  # for an async `read`, unless that is being tried again
        self._wanted, self._max_skips = request.records, code.max_skips
        self._parts: list[tuple[Values, Any, Any]] = []  # values, with their records and checksums
        self._lock = threading.Lock()  # guards these two
        self._taken, self._is_finished = 0, False
        self._skips: dict[int, tuple[int, Skip]] = {}  # by the index, with the record after it

    def add(self, values: Values, records: Any, checksums: Any) -> None:
        self._parts.append((values, records, checksums))

    @property
    def is_bulk(self) -> bool:
        return bool(self._parts)

    def take_early(self) -> _Found | None:
        """Take what has been read one by one so far, but for the last record, on any thread."""
        with self._lock:
            early = [own for own in self.singles[self._taken :] if own[1] < self._wanted[-1]]
            if (
                self._is_finished
                or self._skips
                or not early
                or early[-1][1] < max(self.checks, default=0)
            ):
                return None
            self._taken += len(early)
        twin = copy.copy(self)
        twin.singles, twin._taken, twin._parts, twin._skips = early, 0, [], {}
        return twin

    def check(self, record: int, crc: int) -> None:
        if self.checks[record] != crc:
            raise _changed(f"its first {record + 1} records have changed")

    def skip(self, error: Exception) -> None:
        """Step over a format's bad record, which counts with the split of the record after it."""
        shard, scope = self.shard, self.scope
        record, index = shard.record, shard.record + len(shard.bad)
        if record >= self.reached and record in self._wanted:
            if self._max_skips:
                self._skips[index] = record, Skip(index, Failure.caught(error, scope.describe()))
            if not self._max_skips or len(self._skips) > self._max_skips:
                raise error
        shard.bad.append(record)
        scope.indices = range(len(shard.bad), ENDLESS)

    def pieces(
        self, request: RecordRequest, convert: Callable[[Any], list[Any]] | None
    ) -> Iterator[Piece]:
        """Yield the rows as one piece, or with no `convert`, as one piece for each table."""
        with self._lock:
            self._is_finished, singles = True, self.singles[self._taken :]
        found = self._parts + [tuple(map(list, zip(*singles, strict=True)))] * bool(singles)
        if convert is None and not self._skips and found and type(found[0][0]) is not list:
            for table, records, checksums in found:
                yield Piece(TableRows.of(table), self._provenance(request, records, checksums))
        elif found or self._skips:
            yield self._piece(request, found, convert or _python_rows)

    def _provenance(self, request: RecordRequest, records: Any, checksums: Any) -> Provenance:
        indices = records = _array(records)
        if (bad := self.shard.bad) or request.visit.first:
            indices = records + np.searchsorted(bad, records, "right") + request.visit.first
        return Provenance(request.visit, records, indices, checksums)

    def _piece(self, request: RecordRequest, found: Any, convert: Callable[[Any], Values]) -> Piece:
        values = join_values(
            [[], *(own if type(own) is list else convert(own) for own, _, _ in found)]
        )
        records, checksums = (
            np.concatenate([_array([]), *(_array(part[n]) for part in found)]) for n in (1, 2)
        )
        provenance, notices = self._provenance(request, records, checksums), self._skips.items()
        if not notices:
            return Piece(values, provenance)
        at = np.searchsorted(records, [record for _, (record, _) in notices])
        for row, (_, (_, skip)) in reversed(list(zip(at.tolist(), notices, strict=True))):
            values.insert(row, Notice(skip))
        provenance = Provenance(
            request.visit,
            np.insert(records, at, [record for _, (record, _) in notices]),
            np.insert(provenance.indices, at, list(self._skips)),
            np.insert(checksums, at, 0),
            # They come before the record's own rows, in the order of their indices.
            np.insert(0 * records, at, [index - record - 2**30 for index, (record, _) in notices]),
        )
        return Piece(values, provenance)


def _array(numbers: Any) -> Any:
    if type(numbers) is range:
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return np.asarray(numbers, np.int64)


def _changed(how: str) -> StateError:
    return StateError(f"the data is not as it was when it was read before: {how}. {CHANGED}")


@dataclass(slots=True)
class ReadShard(Task):
    request: RecordRequest
    found: _Found | None = None  # while it runs

    def so_far(self) -> tuple[int, Task] | None:
        """Return where the read stands and a task for the records before, as it may block."""
        if (found := self.found) is None or (early := found.take_early()) is None:
            return None
        return early.singles[-1][1] + 1, _TakeEarly(self, early)

    def describe(self) -> tuple[str, str]:
        return self.request.visit.noun, f"{self.request.visit.noun}s"

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        request, shards = self.request, OpenShards.of(code, scope)
        if shards.generation != request.generation:
            shards.discard(list(shards.shards))
        shards.generation = request.generation
        shards.discard(request.closes)
        request.visit.begin(scope, _NUMBERS, _NUMBERS)
        found = self.found = self.found or _Found(request, code)
        shard = found.shard = self._shard(
            code, scope, shards, max(int(request.records[0]), found.reached)
        )
        found.scope, scope.reading = scope, Reading(code.retries, found.skip)
        try:
            if not shard.has_ended and shard.failure is None:
                retrying(
                    scope,
                    code.retries,
                    partial(self._read, code, scope, shards, found),
                    lambda: found.reached,
                )
        except Exception as error:
            _explain(error, code.source[request.visit.source].files[request.visit.shard])
            found.shard.failure = Failure.caught(error, scope.describe())
            shards.shards[request.reader] = found.shard
        finally:
            scope.reading = None
        shard = found.shard
        if not (shard.has_ended or shard.failure or shard.record > request.records[-1]):
            found.reached = max(found.reached, shard.record)
            return self._awaited(shard)  # Its thread is free meanwhile.
        self.found = None
        result = Fetched(
            [], shard.has_ended, shard.failure, None if shard.has_ended else shard.checksum
        )
        rows = self.rows_of(code, found, result)
        is_next = isinstance(rows, MapRecords) and (request.maps or code.map is None)
        return rows.run(code, scope) if is_next else rows  # type: ignore[union-attr]

    def _shard(self, code: UserCode, scope: Scope, shards: OpenShards, first: int) -> OpenShard:
        """Return the open shard, which is opened anew if it has passed the record `first`."""
        request, shard = self.request, shards.shards.get(self.request.reader)
        if shard is None or shard.record > first:
            shards.discard([request.reader])
            scope.row = 0
            scope.restart_draws()
            source = code.source[request.visit.source]
            shard = shards.shards[request.reader] = OpenShard(source, request.visit, scope)
        scope.indices = range(request.visit.first + len(shard.bad), ENDLESS)
        return shard

    async def _awaited(self, shard: OpenShard) -> Task:
        first, last = max(int(self.request.records[0]), shard.record), int(self.request.records[-1])
        await shard.iterator.read_on(
            min(first - shard.record, _MOST_SKIPPED_AT_ONCE) + last + 1 - first
        )
        return self

    def _read(self, code: UserCode, scope: Scope, shards: OpenShards, found: _Found) -> None:
        wanted: Any = as_list(self.request.records)
        stop, wanted = wanted[-1] + 1, wanted[bisect.bisect_left(wanted, found.reached) :]
        shard = found.shard = self._shard(code, scope, shards, wanted[0] if wanted else stop)
        try:
            shard.isolation.run(
                shard.read, scope, min([*wanted[:1], *found.checks, stop]), stop, wanted, found
            )
        except BaseException:
            if shard.record > found.reached and shard.checksum is not None:
                found.reached, found.checks[shard.record - 1] = shard.record, shard.checksum
            found.may_pause = False
            shards.discard([self.request.reader])
            raise
        if shard.has_ended:
            shard.close()
            if (known := max(found.checks, default=-1)) >= shard.record:
                raise _changed(f"it ends after {shard.record} records, and had {known + 1} or more")

    def rows_of(self, code: UserCode, found: _Found, result: Fetched) -> Fetched | MapRecords:
        form = self.request.form
        is_users = code.map is not None or code.parts.get("batching") is not None
        is_users |= code.collate is not None and not pads_by_itself(code.collate)
        is_plain = form is Form.SAMPLES and code.collate is None and code.collator.axes == 0
        convert = _python_rows if is_users else None if is_plain else samples_of_rows
        result.is_bulk = found.is_bulk and (form is Form.RECORDS or code.map is None)
        for piece in found.pieces(self.request, convert):
            if form is not Form.RECORDS and (form is not Form.SAMPLES or code.map is not None):
                return MapRecords(piece, form, result, parts=self.request.parts)
            result.add(piece)
        return result


@dataclass(slots=True)
class _TakeEarly(Task):
    read: ReadShard
    found: _Found

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        return self.read.rows_of(code, self.found, Fetched())


def _python_rows(table: Any) -> list[Any]:
    return table.to_pylist()  # type: ignore[no-any-return]


def _explain(error: Exception, file: Any) -> None:
    file = plain_name(file)
    shown = name_of(file) if isinstance(file, str) else file
    add_note(error, f"while reading the shard {shown!r:.500}")
    if isinstance(error, FileNotFoundError) and isinstance(shown, str) and "*" in shown:
        add_note(error, "a glob in a list is not expanded; give it to Shards as a string")


def plain_name(file: Any) -> Any:
    """Turn a `Path` into a `str`, so that both name the same file."""
    return os.fspath(file) if isinstance(file, os.PathLike) else file


async def _awaited_records(read: Callable[[], Any]) -> AsyncGenerator[Any, None]:
    given = read()
    records = await given if inspect.isawaitable(given) else given
    if not isinstance(records, AsyncIterable):
        for record in _checked(records):
            yield record
        return
    try:
        async for record in records:
            yield record
    finally:
        if inspect.isasyncgen(records):
            await records.aclose()


def _checked(records: Any) -> Iterable[Any]:
    if isinstance(records, (str, bytes, Mapping)):  # these would give letters or keys
        raise TypeError(f"read must yield samples, not return {type(records).__name__}")
    if isinstance(records, AsyncIterable) or inspect.isawaitable(records):
        raise TypeError("read gave something async; write read itself with `async def`")
    if tables.is_frame(records):  # these would give their columns
        raise TypeError(
            f"read must yield samples, not return {type(records).__name__}; return its rows, as by "
            'to_dict("records") or to_pylist(), or give whole tables to dw.Chunks'
        )
    return records  # type: ignore[no-any-return]
