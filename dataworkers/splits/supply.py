"""One source's samples for one split: what to ask for next, and what has come."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from dataworkers.core.results import Dropped, Failure, Skip
from dataworkers.errors import StateError
from dataworkers.splits.records import (
    Broken,
    Deal,
    Entry,
    Notice,
    Pointer,
    Read,
    Sample,
    Want,
)

Key = tuple[int, int, int, int]  # a round, turn, record and output, in the order of reading

CHANGED = (
    "Resume from the same data, with a read and a map that depend only on their input, the epoch "
    "and dw.rng()"
)


def key_of(pointer: Pointer) -> Key:
    return pointer[0].round, pointer[0].turn, pointer[1], pointer[2]


class SavedSupplyPlace(NamedTuple):
    """How far a supply had been taken, as a state holds it."""

    round: int = 0
    at_end: bool = False
    last: tuple[int, int, int, int] | None = None  # its turn, record, output and outputs
    checks: Iterable[tuple[int, int, int, int]] = ()  # a round, turn and record, and its checksum


@dataclass(slots=True, eq=False)
class Lot:
    """The place in line of one request's samples."""

    entries: list[Entry] | None = None  # until they have come
    nbytes: int = 0
    ends_round: bool = False


class Starved(Exception):
    """The next sample has not been fetched yet. Nothing has changed, so ask again later."""

    def __init__(self, supply: Supply) -> None:
        self.supply = supply


class Supply:
    def __init__(
        self, deal: Deal, split: int, repeats: bool, notices: list[Skip | Dropped]
    ) -> None:
        """What is stepped over on the way to a sample is added to `notices`."""
        self.deal = deal
        self.round = 0
        self.at_end = False  # of the round
        self.last: Pointer | None = None  # of the latest sample of this round
        self.want: Want | None = None
        self.lots: deque[Lot] = deque()
        self.rows = self.nbytes = 0  # in the lots
        self.pending = 0  # lots that have not been filled
        # Samples that its buffers have yet to take in before they give any. All splits fetch these
        # side by side, though they are asked for them one after another.
        self.reserve = 0
        self._split = split
        self._repeats = repeats
        self._notices = notices
        self._entries: deque[Entry] = deque()
        self._later_wants: deque[Want] = deque()
        self._missing: set[Key] = set()
        self._furthest: Key = (0, 0, 0, 0)  # of those
        self._delivered: tuple[float, ...] = ()  # the key up to which samples were taken before
        self._outputs: dict[Key, int] = {}  # of a record that was taken in part
        self._checks: dict[tuple[int, int, int], int] = {}
        self._had_samples = False
        self.restored: dict[Key, Sample] = {}
        self.passed: list[Sample] = []  # fetched again beside those, but delivered before

    # Asking

    def begin(self, saved: SavedSupplyPlace, held: Iterable[Key]) -> None:
        """Go on from `saved`, after fetching again the samples that were `held` undelivered."""
        self.round, self.at_end, self._missing = saved.round, saved.at_end, set(held)
        self._checks = {(round, turn, record): crc for round, turn, record, crc in saved.checks}
        self._had_samples = bool(saved.round or saved.at_end)
        turn, record = 0, -1
        self._delivered = (self.round, math.inf if self.at_end else -1)
        if saved.last is not None and not self.at_end:
            turn, record, output, outputs = saved.last
            self._delivered = key = (self.round, turn, record, output)
            visit = self.deal.want(self._split, self.round, turn).visit
            self.last = (visit, record, output, outputs, self._checks[self.round, turn, record])
            if output + 1 < outputs:
                self._missing.add(key)
                self._outputs[key] = outputs
        wants: dict[tuple[int, int], Want] = {}
        for round, earlier_turn, earlier in sorted({key[:3] for key in self._missing}):
            if (round, earlier_turn) not in wants:
                want = self.deal.want(self._split, round, earlier_turn)
                wants[round, earlier_turn] = replace(want, start=None)
            wants[round, earlier_turn].earlier.append(earlier)
        if not self.deal.turns(self._split):
            self.at_end = True
        elif not self.at_end:
            whole = self.deal.want(self._split, self.round, turn)
            wants.setdefault((self.round, turn), whole).start = record + 1
        elif self._repeats:
            wants[self.round + 1, 0] = self.deal.want(self._split, self.round + 1, 0)
        for (round, turn, record), crc in self._checks.items():
            if (round, turn) in wants:
                wants[round, turn].checks[record] = crc
        self._furthest = max(self._missing, default=self._furthest)
        self._later_wants = deque(wants.values())
        self.want = self._later_wants.popleft() if wants else None

    def advance(self, read: Read) -> Lot:
        """The records up to `read.stop` are on their way, and will go into the lot."""
        want, lot = self.want, Lot()
        assert want is not None
        self.lots.append(lot)
        self.pending += 1
        earlier = [record for record in want.earlier if record >= read.stop]
        if not read.ended and (earlier or want.start is not None):
            start = None if want.start is None else max(want.start, read.stop)
            checks = {record: crc for record, crc in want.checks.items() if record >= read.stop}
            checks.setdefault(read.stop - 1, read.checksum)  # in case it has to be opened again
            self.want = Want(want.visit, want.part, want.parts, start, earlier, checks)
        elif want.start is None:
            self.want = self._later_wants.popleft() if self._later_wants else None
        elif (turn := want.visit.turn + 1) < self.deal.turns(self._split):
            self.want = self.deal.want(self._split, want.visit.round, turn)
        else:
            self.lots.append(Lot([], ends_round=True))
            following = want.visit.round + 1
            self.want = self.deal.want(self._split, following, 0) if self._repeats else None
        return lot

    def fill(self, lot: Lot, entries: list[Entry], nbytes: int) -> None:
        lot.entries, lot.nbytes = entries, nbytes
        self.pending -= 1
        self.rows += len(entries)
        self.nbytes += nbytes
        if not entries:
            self.lots.remove(lot)

    def fail(self, failure: Failure) -> None:
        """Nothing more can be read."""
        if self.want is not None:
            self.lots.append(Lot([Notice(self.want.visit, 0, -1, failure)]))
            self.want = None

    @property
    def in_hand(self) -> int:
        """The lots that count against asking for another."""
        return self.pending if self.rows < self.reserve else len(self.lots)

    @property
    def is_restoring(self) -> bool:
        return bool(self._missing)

    # Taking

    def next(self) -> Sample | None:
        """The next sample of this round, or None at its end."""
        entries = self._entries
        while entries or self._open_lot():
            entry = entries.popleft()
            if type(entry) is not Notice:
                self.last = entry[3]  # type: ignore[assignment]
                return entry  # type: ignore[return-value]
            if isinstance(entry.what, Failure):
                raise Broken(entry.what)
            self._notices.append(entry.what)
        return None

    @property
    def has_had_samples(self) -> bool:
        return self._had_samples or self.last is not None

    def next_round(self) -> None:
        self.round, self.last, self._had_samples = self.round + 1, None, True
        self.at_end = not self.deal.turns(self._split)

    def _open_lot(self) -> bool:
        """False at the end of the round."""
        if self.at_end and not self._missing:
            return False
        if not self.lots and self.want is None:
            return False
        if not self.lots or (entries := self.lots[0].entries) is None:
            raise Starved(self)
        lot = self.lots.popleft()
        self.rows -= len(entries)
        self.reserve -= len(entries)
        self.nbytes -= lot.nbytes
        self.at_end |= lot.ends_round
        self._entries += entries
        return not lot.ends_round

    def restore(self) -> None:
        """Put the samples that were held into `restored`, and pass those that were delivered."""
        while self._missing:
            if not self._entries and not self._open_lot():
                raise self._changed(min(self._missing), "is gone")
            self._match(self._entries.popleft())
        while self._entries and _key_of_entry(self._entries[0]) <= self._delivered:
            self._match(self._entries.popleft())

    def _match(self, entry: Entry) -> None:
        key = _key_of_entry(entry)
        if isinstance(entry, Notice):
            if isinstance(entry.what, Failure):
                raise Broken(entry.what)
            if isinstance(entry.what, Skip) and entry.output >= 0:  # it did not fail before
                raise Broken(entry.what.failure)
        elif key in self._missing:
            *_, outputs, crc = entry[3]
            if self._checks.get(key[:3], crc) != crc:
                raise self._changed(key, "is not as it was")
            if self._outputs.get(key, outputs) != outputs:
                raise self._changed(key, f"gave {self._outputs[key]} samples, and gives {outputs}")
            self._missing.remove(key)
            self.restored[key] = entry
        elif self._missing and key > self._furthest:
            raise self._changed(min(self._missing), "is gone")
        else:
            self.passed.append(entry)

    def _changed(self, key: Key, how: str) -> StateError:
        visit = self.deal.want(self._split, *key[:2]).visit
        return StateError(
            f"{self.deal.describe(visit, key[2])}, which had not all been delivered, {how}. "
            f"{CHANGED}"
        )


def _key_of_entry(entry: Entry) -> Key:
    if isinstance(entry, Notice):
        return entry.visit.round, entry.visit.turn, entry.record, entry.output
    return key_of(entry[3])
