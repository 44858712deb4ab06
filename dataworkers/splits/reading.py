"""The task that reads on in a shard or stream, whose iterator stays open on its worker."""

from __future__ import annotations

import abc
import itertools
import logging
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Abandoned, Failure, Skip
from dataworkers.core.retries import pause_for_retry
from dataworkers.core.scope import Reading, Scope
from dataworkers.environment.settings import Isolation
from dataworkers.errors import StateError
from dataworkers.splits.mapping import Inputs, Label, MapRecords
from dataworkers.splits.records import Mapped, Notice, Read, ReadTask, RecordRequest
from dataworkers.splits.supply import CHANGED
from dataworkers.work.tasks import drain
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")

_TURN_SECONDS = 0.02  # after this long it hands over what it has, and can notice a stop
_NUMBERS = range(ENDLESS)
# A checksum of every record would cost as much as parsing it. Those of the first few and then of
# every so many notice records that have moved, which is what would lose or repeat some.
_ALL_CHECKED_BELOW, CHECKED_EVERY = 64, 16


@dataclass(eq=False)
class ReadPass:
    """An open iterator, and how far it has been read."""

    iterator: Iterator[Any]
    isolation: Isolation
    checked_every: int
    would_wait: Callable[[], bool] | None = None  # for the next record, if that is known
    record: int = 0
    checksum: int = 0

    def close(self) -> None:
        try:
            self.isolation.run(getattr(self.iterator, "close", lambda: None))
        except Exception:
            log.exception("closing an unfinished shard failed")


class OpenShards:
    """One worker's passes, by the numbers of their streams."""

    def __init__(self, inputs: Inputs) -> None:
        self.passes: dict[int, ReadPass] = {}
        self._inputs = weakref.ref(inputs)
        inputs.open_shards.add(self)

    @classmethod
    def of(cls, code: UserCode, scope: Scope) -> OpenShards:
        known = scope.open_shards and scope.open_shards()
        if not isinstance(known, OpenShards):
            known = cls(code.source)
            scope.open_shards = weakref.ref(known)
        return known

    def keep_only(self, streams: frozenset[int]) -> None:
        for stream in self.passes.keys() - streams:
            self.passes.pop(stream).close()

    def close(self) -> None:
        self.keep_only(frozenset())
        if (inputs := self._inputs()) is not None:
            inputs.open_shards.discard(self)


class ReadRecords(ReadTask, abc.ABC):
    """A subclass says where its pass comes from."""

    gives_indices = False  # as a sampler does, whose records are then looked up in the source

    def __init__(self, label: Label, request: RecordRequest) -> None:
        self.label = label
        self.request = request
        # The reader may take from this while the task is blocked in a read.
        self._found: deque[tuple[int, Any, int] | Notice] = deque()
        self._stop = self._checksum = 0
        self._ended = False
        self._failure: Failure | None = None

    @abc.abstractmethod
    def pass_for(self, code: UserCode, scope: Scope, first: int) -> ReadPass:
        """One that has not gone beyond the record `first`."""

    def discard_pass(self, code: UserCode, scope: Scope) -> bool:
        """It has ended or failed. True if another can be had."""
        return False

    def stays_local(self, code: UserCode) -> bool:
        return self.request.is_local

    def describe(self) -> tuple[str, str]:
        return self.label.noun, f"{self.label.noun}s"

    @property
    def has_records(self) -> bool:
        return bool(self._found) and not isinstance(self._found[-1], Notice)

    def begin(self, code: UserCode, scope: Scope) -> None:
        self.label.begin(code, scope, _NUMBERS, _NUMBERS)

    def run(self, code: UserCode, scope: Scope) -> Read | Mapped:
        self._stop, self._ended, self._failure = 0, False, None
        self.begin(code, scope)
        try:
            self._read_with_retries(code, scope)
        finally:
            scope.reading = None
        if self.request.is_local:
            return Mapped({}, 0, 0)
        read = self.take(finished=True)
        if self.request.maps and isinstance(read.samples, MapRecords):
            read.samples.repeatable = True
            read.samples = read.samples.run(code, scope)
        return read

    @property
    def first_wanted(self) -> int:
        wants = self.request.wants
        return min(want.earlier[0] if want.earlier else want.start or 0 for want in wants)

    def _read_with_retries(self, code: UserCode, scope: Scope) -> None:
        wants, first = self.request.wants, self.first_wanted
        checks = {record: crc for want in wants for record, crc in want.checks.items()}
        failures, seen = 0, _BadRecords(self, code, scope, self._found.append)
        scope.reading = Reading(code.retries, seen.skip)
        while True:
            reached = self._stop
            try:
                current = self.pass_for(code, scope, max(first, reached))
                current.isolation.run(self._read, code, scope, current, checks, failures > 0)
                if self._ended:
                    self.discard_pass(code, scope)
                return
            except Abandoned:
                self.discard_pass(code, scope)
                raise
            except Exception as error:
                failures = 1 if self._stop > max(first, reached) else failures + 1
                can_reopen = self.discard_pass(code, scope)
                if not (can_reopen and pause_for_retry(scope, error, failures, code.retries)):
                    self.explain(code, error)
                    self._failure = Failure.caught(error, scope.describe())
                    return
                checks[self._stop - 1] = self._checksum
                seen.begin_again()

    def explain(self, code: UserCode, error: Exception) -> None:
        """Add a note of what was being read."""

    def _read(
        self,
        code: UserCode,
        scope: Scope,
        current: ReadPass,
        checks: dict[int, int],
        is_retry: bool,
    ) -> None:
        wants, found, floor, seeder = self.request.wants, self._found, self._stop, scope.seeder
        parts, left, every = wants[0].parts, self.request.count, current.checked_every
        starts = [ENDLESS] * parts
        for want in wants:
            starts[want.part] = ENDLESS if want.start is None else max(want.start, floor)
        earlier = {record for want in wants for record in want.earlier if record >= floor}
        last = max(earlier, default=-1) if min(starts) == ENDLESS else ENDLESS
        record, crc, clock = current.record, current.checksum, time.monotonic
        # A retry has to get past where it broke, or a server that always breaks would never fail.
        deadline = clock() + (ENDLESS if is_retry else _TURN_SECONDS)
        would_wait = None if is_retry else current.would_wait
        try:
            scope.row = record
            if seeder is not None:
                seeder.seed(scope, True)
            for value in current.iterator:
                if record < _ALL_CHECKED_BELOW or not record % every:
                    crc = checksum(value, crc)
                if record in checks and checks[record] != crc:
                    raise self._changed(f"its first {record + 1} records are not those of then")
                if record >= starts[record % parts] or record in earlier:
                    found.append((record, snapshot(value), crc))
                    left = 0 if is_retry else left - 1
                scope.row = record = record + 1
                if (
                    left <= 0
                    or record > last
                    or clock() > deadline
                    or (would_wait and would_wait())
                ):
                    return
                if seeder is not None:
                    seeder.seed(scope, True)
                if is_retry and scope.abandoned:
                    raise Abandoned
            if (known := max(checks, default=-1)) >= record:
                raise self._changed(f"it ends after {record} records, and had {known + 1} or more")
            self._ended = True
        finally:
            current.record, current.checksum = record, crc
            if record >= floor:
                self._stop, self._checksum = record, crc

    def _changed(self, how: str) -> StateError:
        return StateError(f"the data is not as it was when it was read before: {how}. {CHANGED}")

    def take(self, finished: bool) -> Read:
        if finished:
            items, self._found = list(self._found), deque()
        else:
            items = self._up_to_last_record()
        has_bad = Notice in set(map(type, items))
        bad = [item for item in items if isinstance(item, Notice)] if has_bad else []
        good = [item for item in items if not isinstance(item, Notice)] if bad else items
        records, values, checksums = zip(*good, strict=True) if good else ((), (), ())
        samples: MapRecords | Mapped = Mapped({}, 0, 0)
        if items:
            parts = self.request.wants[0].parts
            indices, given = (values, None) if self.gives_indices else (records, values)
            samples = MapRecords(self.label, parts, records, indices, given, checksums, bad, False)
        if not finished:
            return Read(records[-1] + 1, False, checksums[-1], samples)
        return Read(self._stop, self._ended, self._checksum, samples, self._failure)

    def _up_to_last_record(self) -> list[tuple[int, Any, int] | Notice]:
        items = list(itertools.islice(drain(self._found), len(self._found)))
        while isinstance(items[-1], Notice):
            self._found.appendleft(items.pop())
        return items


class _BadRecords:
    """Those that a format steps over. Each counts with the split of the record after it."""

    def __init__(
        self, task: ReadRecords, code: UserCode, scope: Scope, add: Callable[[Notice], None]
    ) -> None:
        self._starts = {want.part: want.start for want in task.request.wants}
        self._parts, self._visit = task.request.wants[0].parts, task.label.visit
        self._left, self._scope, self._add = code.max_skips, scope, add
        self._counts: dict[int, int] = {}  # before each record, in this pass
        self._reported: set[tuple[int, int]] = set()

    def skip(self, error: Exception) -> None:
        record = self._scope.row
        start = self._starts.get(record % self._parts)
        self._counts[record] = count = self._counts.get(record, 0) + 1
        if start is None or record < start or (record, count) in self._reported:
            return
        if not self._left:
            raise error
        self._left -= 1
        self._reported.add((record, count))
        failure = Failure.caught(error, self._scope.describe())
        self._add(Notice(self._visit, record, -1, Skip(None, record, failure)))

    def begin_again(self) -> None:
        self._counts.clear()
