"""The first stage: one round of one split through one source, without what was delivered.

Its mark holds the `round`, the edges of the keys that are `done`, and `checks`: for some records,
the turn, the number, the checksum and, if it was delivered in part, how many rows it has.
"""

from __future__ import annotations

import bisect
import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from dataworkers.assembly.chunk import Chunk, LayoutCheck
from dataworkers.core.position import BEFORE, ENDLESS, FIRST_KEY, Key, Ranges
from dataworkers.core.results import Broken
from dataworkers.errors import StateError
from dataworkers.rows.blocks import Block, Notice, Provenance, Sample, Visit, row_numbers
from dataworkers.rows.mapping import Form
from dataworkers.rows.queue import Mark, Run
from dataworkers.rows.read_ahead import Access, Assignment, Dealt, ReadAhead, ShardPart, ShardReader
from dataworkers.rows.stream_reader import StreamReader

CHANGED = (
    "Resume from the same data, with a source and a map that depend only on their input, the epoch "
    "and dw.rng()"
)

_place = itemgetter(0, 1)


class Remainder:
    """What is left of a round, from its mark. `held` samples are fetched again though `done`."""

    def __init__(self, mark: Mark, held: Mapping[Key, Any], is_checked: bool) -> None:
        """`held` gives the checksum of each one's record."""
        self.mark, self.held = mark, dict(held)
        self.round: int = mark.get("round", 0)
        self.done: Ranges[Key] = Ranges(map(tuple, mark.get("done", ())))
        self.checks: list[Sequence[Any]] = mark.get("checks", [])
        held_checks = [[*key[:2], crc, 0] for key, crc in held.items()]
        self._checks = sorted([*held_checks, *self.checks] if is_checked else [], key=_place)
        self._held_turns = {key[0] for key in held}

    def turns(self) -> Iterable[int]:
        """Yield the turns in which something is left to read."""
        first = self.done.first_gap(FIRST_KEY)[0]
        yield from sorted(turn for turn in self._held_turns if turn < first)
        yield from range(first, ENDLESS)

    def member(self, turn: int) -> ShardPart:
        whole, partial = [], set()
        for low, high in self.done.spans():
            if low[0] <= turn <= high[0]:
                start = low[1] + (low[2] > BEFORE) if low[0] == turn else 0
                whole.append((start, high[1] if high[0] == turn else ENDLESS))
                partial |= {key[1] for key in (low, high) if key[0] == turn and key[2] > BEFORE}
        wanted = Ranges[int]().plus(Ranges[int]().plus(whole).gaps(0, ENDLESS))
        wanted = wanted.plus((key[1], key[1] + 1) for key in self.held if key[0] == turn)
        checks = {c[1]: c[2] for c in self._checks if c[0] == turn and c[2] is not None}
        return ShardPart(Ranges[int]().plus(wanted.gaps(0, ENDLESS)), checks, frozenset(partial))

    def verify(self, block: Block, provenance: Provenance) -> None:
        begun = {(turn, record) for turn, record, _, count in self.checks if count}
        if begun and type(block.values) is list:
            for value, row in zip(block.values, row_numbers(block.ids).tolist(), strict=True):
                turn, record, output = provenance.key(row)
                if type(value) is Notice and value.skip and output >= 0 and (turn, record) in begun:
                    raise Broken(value.skip.failure)  # Half a record cannot be skipped.
        low = bisect.bisect_left(self._checks, provenance.key(0)[:2], key=_place)
        high = bisect.bisect_right(self._checks, provenance.key(-1)[:2], key=_place)
        for _, record, crc, count in self._checks[low:high]:
            if rows := provenance.rows_of(record):
                if count and count != len(rows):
                    raise changed(provenance, rows[0], f"had {count} rows, and has {len(rows)}")
                if None not in (crc, own := provenance.checksum(rows[-1])) and crc != own:
                    raise changed(provenance, rows[0], "is not as it was")

    def undelivered(self, block: Block, provenance: Provenance) -> Block:
        edges, turn = self.done.edges, provenance.visit.turn
        if not edges or edges[-1] <= provenance.key(0):
            return block
        # Keys become single numbers, counted from the first record here.
        first, last, rows = int(provenance.records[0]), 2**30, row_numbers(block.ids)
        outputs = 0 if provenance.outputs is None else np.asarray(provenance.outputs)[rows]
        keys = ((np.asarray(provenance.records)[rows] - first) << 32) + outputs
        limits = [
            (min(max(record - first if at == turn else (at - turn) * last, -1), last) << 32)
            + output
            for at, record, output in edges
        ]
        is_done = np.searchsorted(np.maximum.accumulate(limits), keys, "right") % 2
        return block.take(np.flatnonzero(is_done == 0)) if is_done.any() else block


def changed(provenance: Provenance, row: int, how: str) -> StateError:
    record = f"{provenance.visit.noun} {provenance.indices[row]}"
    return StateError(f"{record}, which had not all been delivered, {how}. {CHANGED}")


class SourceReaders:
    """Opens one source's shards for a rank's splits, once for all those that share one."""

    def __init__(
        self, ahead: ReadAhead, remainders: Mapping[int, Remainder], layouts: LayoutCheck
    ) -> None:
        self.ahead = ahead
        self.layouts = layouts
        self.remainders = remainders  # by split, as the epoch was resumed
        self._unopened = {split: own.round for split, own in remainders.items()}  # its next round
        self._promised: dict[tuple[int, int], tuple[ShardReader, ShardPart]] = {}
        self._first_shards: tuple[int, dict[object, dict[int, int]]] = -1, {}

    def open(
        self, split: int, assignment: Assignment, member: ShardPart
    ) -> tuple[ShardReader, ShardPart]:
        deal, (visit, part, parts, _) = self.ahead.deal, assignment
        members = {part: member}
        is_shared = parts > 1 and deal.access is not Access.BY_INDEX
        is_shared &= visit.round >= self._unopened.get(split, ENDLESS)
        if is_shared:
            self._unopened[split] = visit.round + 1
        if known := self._promised.pop((split, visit.round), None):
            return known
        sharers = {}
        for other, own_part in self._sharing(visit).items() if is_shared else ():
            if self._unopened[other] <= visit.round and (other, visit.round) not in self._promised:
                left = self.remainders[other]
                left = left if left.round == visit.round else Remainder({}, {}, False)
                members[own_part] = sharers[other] = left.member(0)
        kind = StreamReader if deal.access is Access.STREAM else ShardReader
        reader = kind(self.ahead, assignment, members)
        self._promised |= {(other, visit.round): (reader, own) for other, own in sharers.items()}
        reader.ask_ahead()
        return reader, member

    def _sharing(self, visit: Visit) -> dict[int, int]:
        """The splits that begin that round with that span of a shard, and the part of each."""
        if self._first_shards[0] != visit.round:
            self._first_shards = visit.round, defaultdict(dict)
            for split in self.remainders:
                if own := self.ahead.deal.assign(split, visit.round, 0):
                    self._first_shards[1][own.visit.shard, own.visit.span][split] = own.part
        return self._first_shards[1][visit.shard, visit.span]


class Reader:
    def __init__(self, source: SourceReaders, split: int, left: Remainder, in_order: bool) -> None:
        self._source, self._split, self._left, self._in_order = source, split, left, in_order
        self._is_measured = source.ahead.form in (Form.MEASURED, Form.TOKENS)
        self._done, self._checks = left.done, left.checks
        self._turns = iter(left.turns())
        self._runs: deque[Run] = deque()
        self._restored: dict[Key, Sample | Notice] = {}
        self._assignment: Assignment | None = None
        self._open_next()

    def _open_next(self) -> None:
        turn = next(self._turns)
        self._assignment = self._source.ahead.deal.assign(self._split, self._left.round, turn)
        if self._assignment is not None:
            member = self._left.member(turn)
            self._shard, self._member = self._source.open(self._split, self._assignment, member)

    def read(self, need: int) -> Run | None:
        while not self._runs and self._assignment is not None:
            self._read_on(need)
        return self._runs.popleft() if self._runs else None

    def restore(self) -> dict[Key, Sample | Notice]:
        """Fetch the held samples again."""
        held = self._left.held
        for key in sorted(held):
            while key not in self._restored:
                if self._assignment is None or self._has_passed(key):
                    raise StateError(
                        f"record {key[1]}, which had not been delivered, is gone. {CHANGED}"
                    )
                self._read_on(len(held) - len(self._restored))
        restored, self._restored, self._left.held = self._restored, {}, {}
        return restored

    def _has_passed(self, key: Key) -> bool:
        with contextlib.suppress(IndexError):
            provenance, row = next(self._runs[-1].block.sources())
            return self._in_order and provenance.key(row) > key
        return False

    def _read_on(self, need: int) -> None:
        assignment = self._assignment
        assert assignment is not None
        in_order = self._in_order or bool(self._left.held)
        if (dealt := self._shard.next(assignment.part, need, in_order)) is not None:
            self._accept(dealt)
        elif (record := self._member.left_at) is not None:
            rest = ShardPart(self._member.unwanted.plus([(0, record)]), {})
            self._shard, self._member = self._source.open(self._split, assignment, rest)
        else:
            self._open_next()

    def _accept(self, dealt: Dealt) -> None:
        block, since = dealt.block, FIRST_KEY if self._in_order else (0, dealt.since, BEFORE)
        if block is None:
            if not self._in_order:
                self._done = self._done.plus([(since, (0, dealt.until, BEFORE))])
            return
        (provenance,) = block.provenances.values()
        self._left.verify(block, provenance)
        if type(block.values) is Chunk:
            self._source.layouts.apply(block.values)
        if self._is_measured:
            block = Block(self._samples_in(block, provenance), block.ids, block.provenances)
        block = self._left.undelivered(block, provenance)
        if len(block):
            before = self._left.round, self._done, self._checks, since
            span = self._source.ahead.group * self._shard.parts
            mark = partial(_mark, *before, span, provenance, block.ids)
            self._runs.append(Run(block, mark))
            if not self._in_order:
                after = mark(len(block))
                self._done, self._checks = Ranges(after["done"]), after["checks"]

    def _samples_in(self, block: Block, provenance: Provenance) -> list[Any]:
        rows, held = row_numbers(block.ids).tolist(), self._left.held
        samples = [
            sized
            if type(sized) is Notice
            else Sample(sized[0], sized[1] or 0, 0, sized[1] or 0, provenance, row)
            for sized, row in zip(block.values, rows, strict=True)
        ]
        for sample, row in zip(samples, rows, strict=True) if held else ():
            if (key := provenance.key(row)) in held:
                self._restored[key] = sample
        return samples


def _mark(
    round: int,
    done: Ranges[Key],
    checks: Sequence[Sequence[Any]],
    since: Key,
    span: int,
    provenance: Provenance,
    ids: np.ndarray[Any, Any],
    count: int,
) -> Mark:
    row = int(row_numbers(ids[count - 1]))
    (turn, record, _), after = provenance.key(row), provenance.key_after(row)
    crc = provenance.checksum(row)
    rows = len(provenance.rows_of(record)) if after[1] == record else 0
    later = [check for check in checks if tuple(check[:2]) > (turn, record)]
    own = [[turn, record, crc, rows]] if rows or crc is not None else []
    first = provenance.rows_of(record - record % (span or 1)).start
    if provenance.records[first] < record and (crc := provenance.checksum(first)) is not None:
        # A resume reads a whole group again, and can seek only to a record that is checked.
        own.insert(0, [turn, int(provenance.records[first]), crc, 0])
    return {"round": round, "done": done.plus([(since, after)]).edges, "checks": own + later}
