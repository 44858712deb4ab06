"""The task that turns records into rows: the fetch by index, `map`, a copy and a measure."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.checksums import record_checksum
from dataworkers.assembly.chunk import Chunk
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.batching import fields
from dataworkers.core.results import Abandoned, Broken, Failure, Skip
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.errors import BatchError, EndOfData
from dataworkers.rows.blocks import Notice, Numbers, Provenance, Values, Visit
from dataworkers.work.tasks import Result, Task, awaited
from dataworkers.work.user_code import Mapped, UserCode

_SIZED = 8  # samples of each task, from which the bytes of all are estimated


class Form(enum.Enum):
    """What the stages are given for each row."""

    RECORDS = enum.auto()  # as they were read, since `map` runs as their batch is made
    SAMPLES = enum.auto()  # after `map`, or as columns if there is none
    MEASURED = enum.auto()  # each with its length, if it has one
    TOKENS = enum.auto()  # each with its length, which it must have


class Piece(NamedTuple):
    """Some rows of one visit, in the order of reading."""

    values: Values
    provenance: Provenance
    has_notices: bool = False


@dataclass(slots=True)
class Fetched(Result):
    pieces: list[Piece] = field(default_factory=list)
    has_ended: bool = False  # whether the visit has no more records
    failure: Failure | None = None  # which stands after the pieces
    checksum: int | None = None  # of a shard, up to the last record that was asked for
    rows: int = 0
    nbytes: int = 0

    def add(self, piece: Piece) -> None:
        values = piece.values
        if type(values) is list:
            some = values[:: len(values) // _SIZED + 1]
            sizes = [size_of(value) for value in some if type(value) is not Notice]
            self.nbytes += sum(sizes) * len(values) // (len(sizes) or 1)
        else:
            self.nbytes += values.nbytes
        self.rows += len(values)
        self.pieces += [piece] * bool(len(values))


@dataclass(slots=True)
class MapRecords(Task):
    records: Piece  # With None for its values, they are looked up by their indices.
    form: Form
    read: Fetched = field(default_factory=Fetched)  # says what comes after them
    together: int = 0  # So many go into one call of `__getitems__`.

    def stays_local(self, code: UserCode) -> bool:
        return self.records.values is not None and code.map is None and self.form is Form.SAMPLES

    def describe(self) -> tuple[str, str]:
        provenance = self.records.provenance
        return provenance.visit.noun, name_items(provenance.visit.noun, provenance.indices)

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        values, given, _ = self.records
        records, indices = given.records, as_list(given.indices)
        source = code.source[given.visit.source] if values is None else values
        keys: Sequence[Any] = indices if values is None else range(len(values))
        given.visit.begin(scope, records, indices)
        if scope.awaiter and scope.answers is None and (values is None or code.awaits_map):
            return awaited(self, scope, lambda row: _wanted(source[keys[row]]))
        rows = _Rows(self.form, code)
        mapped = Mapped(code, scope, source, values is not None and not code.keeps_rows)
        step = self.together or len(keys)
        result = Fetched([], self.read.has_ended, self.read.failure, self.read.checksum)
        try:
            for first in range(0, len(keys), step):
                if self.together:
                    given.visit.begin(scope, records[first:][:step], indices[first:][:step])
                    mapped.source, keys = code.lookup(scope, source)  # type: ignore[assignment]
                for scope.row, key in enumerate(keys):
                    if scope.abandoned:
                        raise Abandoned
                    if values is not None and type(values[key]) is Notice:
                        rows.add(values[key], scope.row, -1)
                    else:
                        rows.add_record(mapped, key, first + scope.row)
        except Broken as broken:
            result.failure = broken.failure
        except Exception as error:
            result.failure = Failure.caught(error, scope.describe())
        result.add(rows.piece(given))
        return result


def _wanted(record: Any) -> Any:
    """A bad record has nothing to await."""
    if type(record) is Notice:
        raise EndOfData
    return record


def as_list(numbers: Numbers) -> Sequence[int]:
    """User code gets Python's numbers."""
    return numbers.tolist() if isinstance(numbers, np.ndarray) else numbers


class _Rows:
    """Collects what one task's records become."""

    def __init__(self, form: Form, code: UserCode) -> None:
        self._form, self._code = form, code
        self._is_measured = form in (Form.MEASURED, Form.TOKENS)
        self._values: list[Any] = []
        self._rows: list[int] = []  # of the records
        self._outputs: list[int] = []
        self._skips_left, self._has_notices = code.max_skips, False

    def add(self, value: Any, row: int, output: int) -> None:
        self._values.append(value)
        self._rows.append(row)
        self._outputs.append(output)
        self._has_notices |= type(value) is Notice

    def add_record(self, mapped: Mapped, key: Any, row: int) -> None:
        code, scope = self._code, mapped.scope
        scope.stage = Stage.FETCH
        try:
            if code.map_yields:  # A generator may fail halfway, and is then tried again whole.
                samples = code.retried(scope, _outputs, mapped, key)
            elif mapped.private and code.map is None:
                samples = [mapped.source[key]]
            else:
                samples = [snapshot(mapped[key])]
        except Exception as error:
            skip = Skip(scope.index, Failure.caught(error, scope.describe()))
            if code.max_skips:
                self.add(Notice(skip), row, 0)
            if (left := self._skips_left) <= 0:
                raise Broken(skip.failure) from None
            self._skips_left = left - 1
            return
        if self._is_measured:
            samples = [self._measured(sample, scope.indices[scope.row]) for sample in samples]
        for output, sample in enumerate(samples):
            self.add(sample, row, output)

    def _measured(self, sample: Any, index: int) -> Any:
        sized = self._code.collator.measure(sample, index)
        if sized is not None and sized.length is None and self._form is Form.TOKENS:
            cause = fields.no_sequence(index, sample)
            raise BatchError(f'by="tokens" counts a sample\'s length, but {cause}')
        return Notice(None) if sized is None else sized

    def piece(self, given: Provenance) -> Piece:
        rows, outputs = np.array(self._rows, np.int64), np.array(self._outputs, np.int64)
        if given.outputs is not None:  # Several bad records may stand before a good one.
            outputs = np.where(outputs < 0, np.asarray(given.outputs)[rows], outputs)
        records, indices = np.asarray(given.records)[rows], np.asarray(given.indices)[rows]
        checksums = None if given.checksums is None else np.asarray(given.checksums)[rows]
        provenance = Provenance(given.visit, records, indices, checksums, outputs)
        return Piece(self._values, provenance, self._has_notices)


def _outputs(mapped: Mapped, key: Any) -> list[Any]:
    samples = mapped[key]
    mapped.scope.stage = Stage.MAP
    return list(map(snapshot, samples))


@dataclass(slots=True)
class FetchChunks(Task):
    """Calls the function of `Chunks`. A chunk is a record, and its rows are the outputs."""

    visit: Visit
    records: Sequence[int]
    indices: Sequence[int]
    in_rows: Sequence[bool]  # If not, a chunk is one row, as it is delivered whole.
    copy: bool
    promised: int | None  # the count, if the order relies on it, so that no chunk may end the data

    def describe(self) -> tuple[str, str]:
        return "chunk", name_items("chunk", self.indices)

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        function, result, skips = code.source[self.visit.source], Fetched(), 0
        self.visit.begin(scope, self.records, self.indices)
        if scope.awaiter is not None and scope.answers is None:
            return awaited(self, scope, lambda row: function(self.indices[row]))
        try:
            for scope.row, index in enumerate(self.indices):
                if scope.abandoned:
                    raise Abandoned
                try:
                    code.begin_item(scope)
                    try:
                        value = code.retried(scope, code.fetched, scope, function, index)
                    except EndOfData:
                        result.has_ended = True
                        break
                    crc = record_checksum(value) if self.in_rows[scope.row] else 0
                    value = code.retried(scope, code.mapped, scope, value)
                except Exception as error:
                    if not code.max_skips:
                        raise
                    skip = Skip(index, Failure.caught(error, scope.describe()))
                    result.add(Piece([Notice(skip)], self._provenance(scope.row, 1, 0), True))
                    if (skips := skips + 1) > code.max_skips:
                        raise Broken(skip.failure) from None
                else:
                    self._add(code, result, scope.row, value, crc)
            if result.has_ended and self.promised is not None:
                raise ValueError(
                    f"chunk {scope.index} raised EndOfData, but count={self.promised} says that it "
                    "exists; give the true count"
                )
        except Broken as broken:
            result.failure = broken.failure
        except Exception as error:
            result.failure = Failure.caught(error, scope.describe())
        return result

    def _add(self, code: UserCode, result: Fetched, row: int, value: Any, crc: int) -> None:
        if value is None:
            raise BatchError(
                f"chunk {self.indices[row]} is None; return its rows (there may be none), or raise "
                "dw.EndOfData"
            )
        values = chunk_rows(code, value, self.in_rows[row], self.copy, self.indices[row])
        result.add(Piece(values, self._provenance(row, len(values), crc)))

    def _provenance(self, row: int, count: int, crc: int) -> Provenance:
        same = partial(Repeated, count=count)
        record, index = self.records[row], self.indices[row]
        return Provenance(self.visit, same(record), same(index), same(crc), range(count))


def chunk_rows(code: UserCode, value: Any, in_rows: bool, copy: bool, label: int | str) -> Values:
    if not in_rows:
        return [snapshot(value) if copy else value]
    chunk: Chunk | None = code.chunk_of(value, copy)
    if chunk is None:
        return []
    chunk.label = label
    return chunk


class Repeated(Sequence[int]):
    """One number for each of many rows."""

    __slots__ = ("_count", "_number")

    def __init__(self, number: int, count: int) -> None:
        self._number, self._count = number, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: Any) -> Any:
        return self._number

    def __array__(self, *_: object, **__: object) -> Any:
        return np.full(self._count, self._number)
