"""A split between two batches: as it is noted while running, and as a state holds it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataworkers.core.state_format import Json
from dataworkers.splits.mixer import MixerMark
from dataworkers.splits.records import Pointer
from dataworkers.splits.shuffle import BufferMark
from dataworkers.splits.supply import Key, SavedSupplyPlace, key_of


class SupplyMark(NamedTuple):
    round: int
    at_end: bool
    last: Pointer | None
    buffer: BufferMark | None


Held = tuple[Pointer, int, int, int]  # pointer, length, steps delivered, lane or -1


class SplitMark(NamedTuple):
    """Cheap enough to take at every batch. It refers to no sample."""

    epoch: int
    supplies: Sequence[SupplyMark]
    mixer: MixerMark | None
    held: Sequence[Held]

    def to_json(self) -> Mapping[str, Json]:
        held = [[pointer[0].source, *key_of(pointer), *rest] for pointer, *rest in self.held]
        stored: dict[str, Json] = {
            "epoch": self.epoch,
            "sources": [self._supply(number) for number in range(len(self.supplies))],
            "mixer": self.mixer,
            "held": held,
        }
        return stored

    def _supply(self, source: int) -> Mapping[str, Json]:
        round, at_end, last, buffer = self.supplies[source]
        buffered = [] if buffer is None else buffer.pointers()
        held = [pointer for pointer, *_ in self.held if pointer[0].source == source]
        last = None if at_end else last
        # Checksums are cumulative, so each visit needs only that of its last record.
        latest = {key_of(p)[:2]: p for p in sorted([*buffered, *held], key=key_of)}
        checked = {*latest.values(), *filter(None, [last])}
        return {
            "round": round,
            "at_end": at_end,
            "last": last and [last[0].turn, *last[1:4]],
            "checks": sorted([*key_of(pointer)[:3], pointer[4]] for pointer in checked),
            "drawn": 0 if buffer is None else buffer.drawn,
            "buffer": [number for pointer in buffered for number in key_of(pointer)[1:]],
        }


class SavedSupply(NamedTuple):
    bookmark: SavedSupplyPlace = SavedSupplyPlace()
    drawn: int = 0
    buffer: Sequence[Key] = ()


class SavedPiece(NamedTuple):
    source: int
    key: Key
    length: int
    start: int
    lane: int


@dataclass(frozen=True)
class SavedSplit:
    """What `SplitMark.to_json` gave. With only an epoch, the split has not begun."""

    stored: Mapping[str, Any]

    @property
    def epoch(self) -> int:
        return int(self.stored["epoch"])

    def to_json(self) -> Mapping[str, Json]:
        return self.stored

    def supply(self, source: int) -> SavedSupply:
        if "sources" not in self.stored:
            return SavedSupply()
        own = self.stored["sources"][source]
        bookmark = SavedSupplyPlace(own["round"], own["at_end"], own["last"], own["checks"])
        flat = own["buffer"]  # a buffer drains before the next round, so all are of this one
        keys = zip([own["round"]] * (len(flat) // 3), *(flat[n::3] for n in range(3)), strict=True)
        return SavedSupply(bookmark, own["drawn"], list(keys))

    def mixer(self) -> MixerMark:
        return MixerMark(*self.stored.get("mixer") or ())

    def held(self) -> list[SavedPiece]:
        return [
            SavedPiece(row[0], tuple(row[1:5]), *row[5:]) for row in self.stored.get("held", ())
        ]
