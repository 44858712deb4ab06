"""Takes a stream's items from its log as they come, and has workers map them."""

from __future__ import annotations

import bisect
from typing import Any

from dataworkers.assembly.sizes import size_of
from dataworkers.core.results import Abandoned, Failure, Origin
from dataworkers.rows.blocks import Notice, Provenance, Visit
from dataworkers.rows.mapping import Fetched, Form, MapRecords, Piece, as_list
from dataworkers.rows.read_ahead import (
    PATIENCE,
    Access,
    Assignment,
    Deal,
    Pending,
    ReadAhead,
    RecordRequest,
    ShardPart,
    ShardReader,
)
from dataworkers.streams.log import StreamLog
from dataworkers.work.tasks import READER, Future, ReadStream

_MOST_LAG, _MOST_LAG_BYTES = 2**20, 2**30


class StreamDeal(Deal):
    """Deals each split every `splits`-th item. Those of a sampler are looked up in the source."""

    access = Access.STREAM
    may_drop = False  # whether `map` may give no sample for one of its items

    def __init__(
        self, log: StreamLog, epoch: int, splits: int, is_sampler: bool, maps: bool
    ) -> None:
        self.log, self.is_sampler, self.maps = log, is_sampler, maps or is_sampler
        self._visit, self._splits = Visit(epoch), splits

    def assign(self, split: int, round: int, turn: int) -> Assignment | None:
        return None if turn else Assignment(self._visit, split, self._splits)

    def fetch(self, request: RecordRequest) -> MapRecords:
        records, log = as_list(request.records), self.log
        items = list(map(log.items.__getitem__, records))
        checksums = list(map(log.checksums.__getitem__, records))
        indices = items if self.is_sampler else records
        provenance = Provenance(self._visit, records, indices, checksums)
        piece = Piece(None if self.is_sampler else items, provenance)
        return MapRecords(piece, request.form, together=self.together, parts=self._splits)

    def origin(self, provenance: Provenance, row: int) -> Origin:
        return Origin(None, None, int(provenance.indices[row]))


class StreamReader(ShardReader):
    """Reads from a log. A request waits for that with no future, and then goes to a worker."""

    def __init__(
        self, ahead: ReadAhead, assignment: Assignment, members: dict[int, ShardPart]
    ) -> None:
        assert isinstance(ahead.deal, StreamDeal)
        # A larger group than before cannot begin earlier than the log.
        super().__init__(ahead, assignment, members, ahead.deal.log.forgotten)
        self._stream, self._log = ahead.deal, ahead.deal.log
        self._needs_worker = ahead.form is not Form.RECORDS and (
            ahead.deal.maps or ahead.form is not Form.SAMPLES
        )
        self._checks = {}  # The log has them.
        self._reads: dict[Pending, Future] = {}
        self._dropped_bytes = 0

    def _submit(self, pending: Pending) -> None:
        if self._log.stop >= (stop := int(pending.records[-1]) + 1):  # The reader may be blocked.
            self._pass_on(pending, Future())
        else:
            task = ReadStream(self._log, stop, not self._needs_worker)
            self._reads[pending] = self._ahead.pool.submit(task, READER)

    def _wait(self, in_order: bool) -> None:
        def has_news() -> object:
            read = next(iter(self._reads.values()), None)
            return (read is not None and read.outcome is not None) or self._ready(in_order)

        self._ahead.pool.wait(has_news, PATIENCE if self._reads else None)
        # The stream may wait for a batch that its earlier items would complete.
        if (
            self._reads
            and not has_news()
            and (early := self._split_off(next(iter(self._reads)), self._log.stop))
        ):
            self._pass_on(early, Future())
        self._pass_on_finished()

    def _pass_on_finished(self) -> None:
        for pending, read in list(self._reads.items()):
            if read.outcome is None:
                break
            del self._reads[pending]
            self._pass_on(pending, read)

    def ask_ahead(self) -> None:
        self._pass_on_finished()
        super().ask_ahead()

    def _pass_on(self, pending: Pending, read: Future) -> None:
        if isinstance(read.outcome, (Failure, Abandoned)):
            pending.future = read
            return
        log, ahead, fetched = self._log, self._ahead, Fetched()
        records: Any = pending.records
        if (count := bisect.bisect_left(records, log.stop)) < len(records):
            if not log.has_ended:
                raise Abandoned
            fetched.has_ended, fetched.failure = True, log.failure
        pending.future = Future(fetched, read.seconds)
        if count:
            task = self._stream.fetch(RecordRequest(self._visit, records[:count], ahead.form, {}))
            task.read = fetched
            if self._needs_worker:
                pending.future = ahead.pool.submit(task)
            else:
                fetched.add(task.records)

    def _deal(self, pending: Pending) -> None:
        """Free the items that `map` dropped once they add up, though a restart would map them."""
        super()._deal(pending)
        fetched, items = pending.future and pending.future.outcome, self._log.items
        if type(fetched) is not Fetched or fetched.failure or not self._stream.may_drop:
            return
        span = self._ahead.group * self.parts or 1
        kept = {
            int(record) // span for piece in fetched.pieces for record in piece.provenance.records
        }
        dropped = [n for n in as_list(pending.records) if n // span not in kept and n in items]
        self._dropped_bytes += len(dropped) and len(dropped) * size_of(items[dropped[0]])
        if self._dropped_bytes > self._ahead.limits.nbytes / 2:
            items |= dict.fromkeys(dropped, Notice(None))

    def _most_lag(self) -> float:
        ahead = self._ahead
        most_bytes = max(ahead.limits.nbytes, _MOST_LAG_BYTES)
        return min(_MOST_LAG, most_bytes / (ahead.cost.bytes_of_each + 1)) + ahead.reserve

    def _leave_behind(self, part: int) -> None:
        """Fail, as a stream cannot be opened again for the split that lags."""
        error = MemoryError(
            "this rank's splits take the stream's items in turn, and one is so far behind another "
            "that too much is held for it; use as many splits as ranks, or dw.Shards"
        )
        self._failure = Failure.caught(error, "reading a stream for several splits")
