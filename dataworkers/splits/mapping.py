"""The task that turns records into samples: `map`, a copy, and a measure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.core.protocols import Calls, Task
from dataworkers.core.results import Abandoned, Dropped, Failure, Skip
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.splits.gauges import Gauge
from dataworkers.splits.records import Entry, Mapped, Notice, Visit
from dataworkers.work.user_code import UserCode

_SIZED = 8  # samples of each task, from which the bytes of all are estimated


@dataclass(eq=False)
class Inputs:
    """What the splits' tasks find as `code.source`."""

    data: Sequence[Any]  # of each source
    names: Sequence[str]  # of the sources in a Mix
    expands: bool
    gauge: Gauge | None
    open_shards: set[object] = field(default_factory=set)  # which the workers hold only weakly

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "open_shards": set()}


class Label(NamedTuple):
    """What names a visit's records in errors, and keys their draws."""

    epoch: int
    visit: Visit
    noun: str
    key: int

    def begin(self, code: UserCode, scope: Scope, places: Sequence[int], at: Sequence[int]) -> None:
        scope.begin(self.epoch, Stage.FETCH, places, at, self.noun, self.key)
        scope.source = code.source.names[self.visit.source] if code.source.names else None


@dataclass(slots=True)
class MapRecords(Task):
    label: Label
    parts: int
    records: Sequence[int]
    indices: Sequence[int]
    values: Sequence[Any] | None  # private copies; with None they are looked up by index
    checksums: Sequence[int]
    bad_records: Sequence[Notice] = ()
    repeatable: bool = True  # whether the values will be had afresh if it is run again

    def stays_local(self, code: UserCode) -> bool:
        return self.values is not None and code.map is None

    def describe(self) -> tuple[str, str]:
        return self.label.noun, name_items(self.label.noun, self.indices)

    def calls(self, code: UserCode, scope: Scope) -> Calls | None:
        if self.values is not None and not code.awaits_map:
            return None
        self.label.begin(code, scope, self.records, self.indices)
        of_one_split = len({record % self.parts for record in self.records}) == 1
        return Calls(partial(self.record_at, code), range(len(self.records)), in_order=of_one_split)

    def record_at(self, code: UserCode, row: int) -> Any:
        if self.values is not None:
            return self.values[row]
        return code.source.data[self.label.visit.source][self.indices[row]]

    def run(self, code: UserCode, scope: Scope) -> Mapped:
        self.label.begin(code, scope, self.records, self.indices)
        visit = self.label.visit
        entries: list[Entry] = []
        if self.values is not None and code.map is None and code.source.gauge is None:
            rows = zip(self.values, self.records, self.checksums, strict=True)
            entries = [(value, 0, at, (visit, at, 0, 1, crc)) for value, at, crc in rows]
            nbytes = _estimate([size_of(value) for value in _some(self.values)], len(entries))
        else:
            sizes: list[int] = []
            sized = set(_some(range(len(self.records))))
            for scope.row in range(len(self.records)):
                if scope.abandoned and self.repeatable:
                    raise Abandoned
                self._add(code, scope, entries, sizes if scope.row in sized else None)
            nbytes = _estimate(sizes, len(self.records))
        if self.bad_records:
            entries = sorted([*self.bad_records, *entries], key=_record_of)
        by_part: dict[int, list[Entry]] = {0: entries} if self.parts == 1 else {}
        for entry in entries if self.parts > 1 else ():
            by_part.setdefault(_record_of(entry) % self.parts, []).append(entry)
        return Mapped(by_part, len(self.records), nbytes)

    def _add(
        self, code: UserCode, scope: Scope, entries: list[Entry], sizes: list[int] | None
    ) -> None:
        visit, record, index = self.label.visit, self.records[scope.row], self.indices[scope.row]
        try:
            code.begin_item(scope, self.repeatable)
            samples, crc = code.retried(scope, self.samples_of, code, scope)
        except Exception as error:
            skip = Skip(None, index, Failure.caught(error, scope.describe()))
            entries.append(Notice(visit, record, 0, skip))
            return
        if sizes is not None:
            sizes.append(self.size_of(samples))
        gauge = code.source.gauge
        for output, sample in enumerate(samples):
            try:
                measured = (sample, 0) if gauge is None else gauge(sample, index)
            except Exception as error:
                entries.append(
                    Notice(visit, record, output, Failure.caught(error, scope.describe()))
                )
                return
            if measured is None:
                entries.append(Notice(visit, record, output, Dropped(1)))
            else:
                pointer = (visit, record, output, len(samples), crc)
                entries.append((measured[0], measured[1], index, pointer))

    def samples_of(self, code: UserCode, scope: Scope) -> tuple[Sequence[Any], int]:
        """Private copies of what the record in hand becomes, and that record's checksum."""
        row = scope.row
        if self.values is None:
            made = code.mapped(scope, code.fetched(scope, self.record_at, code, row))
        elif code.map is None:
            return [self.values[row]], self.checksums[row]
        else:  # `map` may have changed its record before it failed, so each try gets a copy
            made = code.mapped(scope, self.values[row], private=not code.retries)
        samples = list(map(snapshot, made)) if code.source.expands else [snapshot(made)]
        return samples, self.checksums[row]

    def size_of(self, samples: Sequence[Any]) -> int:
        return sum(map(size_of, samples))


def _some(values: Sequence[Any]) -> Sequence[Any]:
    return values[:: len(values) // _SIZED + 1]


def _estimate(sizes: list[int], count: int) -> int:
    return sum(sizes) * count // (len(sizes) or 1)


def _record_of(entry: Entry) -> int:
    return entry.record if isinstance(entry, Notice) else entry[3][1]
