"""The task that turns records into rows: the fetch by index, `map`, a copy and a measure."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.checksums import record_checksum
from dataworkers.assembly.chunk import Chunk
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.batching import fields
from dataworkers.core.batched import GROUP, Batched, list_from
from dataworkers.core.results import Abandoned, Broken, Failure, Skip, add_note
from dataworkers.core.scope import Scope, Stage, name_items
from dataworkers.errors import BatchError, EndOfData
from dataworkers.rows.blocks import Notice, Numbers, Provenance, Values, Visit
from dataworkers.work.tasks import Result, Task, awaited
from dataworkers.work.user_code import UserCode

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


@dataclass(slots=True)
class Fetched(Result):
    pieces: list[Piece] = field(default_factory=list)
    has_ended: bool = False  # whether the visit has no more records
    failure: Failure | None = None  # which stands after the pieces
    checksum: int | None = None  # of a shard, up to the last record that was asked for
    is_bulk: bool = False  # whether they came in blocks, and no code of the user's ran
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
        if len(values):
            self.pieces.append(piece)


@dataclass(slots=True)
class MapRecords(Task):
    """Turns each record into a sample, a `Notice`, or if `map` yields, a list of samples."""

    records: Piece  # With None for its values, they are looked up by their indices.
    form: Form
    read: Fetched = field(default_factory=Fetched)  # says what comes after them
    together: int = 0  # So many go into one call of `__getitems__`.
    parts: int = 1  # So many splits take the records of their visit in turn.

    def stays_local(self, code: UserCode) -> bool:
        return self.records.values is not None and code.map is None and self.form is Form.SAMPLES

    def describe(self) -> tuple[str, str]:
        provenance = self.records.provenance
        return provenance.visit.noun, name_items(provenance.visit.noun, provenance.indices)

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        values, given = self.records
        indices = as_list(given.indices)
        source = code.source[given.visit.source] if values is None else values
        keys: Sequence[Any] = indices if values is None else range(len(values))
        given.visit.begin(scope, given.records, indices)
        if scope.awaiter and scope.answers is None and (values is None or code.awaits_map):
            return awaited(self, scope, lambda row: _wanted(source[keys[row]]))
        result, made = replace(self.read, pieces=[], rows=0, nbytes=0), list[Any]()
        if self.together:
            results = self._looked_up_together(code, scope, source, indices)
        else:
            results = self._one_by_one(code, scope, source, keys)
        if type(code.map) is Batched:
            results = _in_groups(code, scope, results, as_list(given.records), self.parts)
        if self.form in (Form.MEASURED, Form.TOKENS):
            results = _measured(code, scope, results, self.form)
        try:
            made.extend(results)  # It keeps those that come before a failure.
        except Broken as broken:
            result.failure = broken.failure
        except Exception as error:
            result.failure = Failure.caught(error, scope.describe())
        result.add(_piece_of(made, given, code.map_yields))
        return result

    def _looked_up_together(
        self, code: UserCode, scope: Scope, source: Any, indices: Sequence[int]
    ) -> Iterator[Any]:
        given = self.records.provenance
        for first in range(0, len(indices), self.together):
            own = slice(first, first + self.together)
            given.visit.begin(scope, given.records[own], indices[own])
            yield from self._one_by_one(code, scope, *code.lookup(scope, source))

    def _one_by_one(
        self, code: UserCode, scope: Scope, source: Any, keys: Iterable[Any]
    ) -> Iterator[Any]:
        values, maps = self.records.values, code.map is not None and type(code.map) is not Batched
        is_private = values is not None and not code.keeps_rows
        if is_private and not maps:
            for scope.row, value in enumerate(values):
                yield value
            return
        mapped, skips = code.mapped_source(scope, source, is_private, maps), 0
        yields = maps and code.map_yields
        for scope.row, key in enumerate(keys):
            if scope.abandoned:
                raise Abandoned
            try:
                if values is not None and type(values[key]) is Notice:
                    result = values[key]
                elif yields:  # A generator may fail halfway, and is then tried again whole.
                    result = code.retried(scope, _outputs, scope, mapped, key)
                else:
                    result = snapshot(mapped[key])
            except Exception as error:
                result, skips = _notice_of(error, code, scope), skips + 1
            yield result
            if skips > code.max_skips:
                raise Broken(result.skip.failure)


def _wanted(record: Any) -> Any:
    """Pass a record on to an async `map`. A bad one raises, as it has nothing to await."""
    if type(record) is Notice:
        raise EndOfData
    return record


def as_list(numbers: Numbers) -> Sequence[int]:
    """Turn an array into a list, so that user code gets Python's numbers."""
    return numbers.tolist() if isinstance(numbers, np.ndarray) else numbers


def _notice_of(error: Exception, code: UserCode, scope: Scope) -> Notice:
    failure = Failure.caught(error, scope.describe())
    if not code.max_skips:
        raise Broken(failure) from None
    scope.stage = Stage.FETCH
    return Notice(Skip(scope.index, failure))


def _outputs(scope: Scope, mapped: Any, key: Any) -> list[Any]:
    samples = mapped[key]
    scope.stage = Stage.MAP
    outputs = list(map(snapshot, samples))
    scope.stage = Stage.FETCH
    return outputs


def _in_groups(
    code: UserCode, scope: Scope, fetched: Iterator[Any], records: Sequence[int], parts: int
) -> Iterator[Any]:
    """Map records in groups that go by their numbers, and so are the same in any run."""
    for _, own in itertools.groupby(range(len(records)), lambda n: records[n] // (GROUP * parts)):
        values = dict(zip(own, fetched, strict=False))
        groups: dict[int, dict[int, Any]] = defaultdict(dict)
        for row, value in values.items():
            if type(value) is not Notice:
                groups[records[row] % parts][row] = value
        deadly = {
            records[row] % parts
            for row in (values if scope.fatal else ())
            if list_from(scope.indices[row]) in scope.fatal
        }
        for part, group in groups.items():
            values |= (_mapped_singly if part in deadly else _mapped_group)(code, scope, group)
        for scope.row, value in values.items():
            yield value


def _mapped_group(code: UserCode, scope: Scope, group: dict[int, Any]) -> dict[int, Any]:
    if scope.abandoned:
        raise Abandoned
    scope.row, is_private = next(iter(group)), not (code.retries or code.max_skips)
    try:
        code.begin_item(scope, Stage.MAP)
        samples = code.retried(scope, code.mapped, scope, list(group.values()), is_private)
    except BatchError:
        raise
    except Exception as error:
        if not code.max_skips:
            add_note(error, f"dw.batched gave it {len(group)} records, from the one named below")
        if not code.max_skips or len(group) == 1:
            return {scope.row: _notice_of(error, code, scope)}
        return _mapped_singly(code, scope, group)
    pairs = zip(group, samples, strict=True)
    return {row: [] if sample is None else [snapshot(sample)] for row, sample in pairs}


def _mapped_singly(code: UserCode, scope: Scope, group: dict[int, Any]) -> dict[int, Any]:
    """Map a group that has failed one record at a time, to find those to blame."""
    scope.restart_draws()
    return {row: _mapped_group(code, scope, {row: group[row]})[row] for row in group}


def _measured(code: UserCode, scope: Scope, results: Iterator[Any], form: Form) -> Iterator[Any]:
    def measured(sample: Any) -> Any:
        sized = code.collator.measure(sample, index := scope.indices[scope.row])
        if sized is not None and sized.length is None and form is Form.TOKENS:
            cause = fields.no_sequence(index, sample)
            raise BatchError(f'by="tokens" counts a sample\'s length, but {cause}')
        return Notice(None) if sized is None else sized

    for result in results:
        if type(result) is not Notice:
            result = list(map(measured, result)) if code.map_yields else measured(result)
        yield result


def _piece_of(results: list[Any], given: Provenance, are_lists: bool) -> Piece:
    """The rows of the first records of `given`."""
    rows, outputs = np.arange(len(results)), np.zeros(len(results), np.int64)
    if are_lists:
        # A notice with no skip stands for an item that an earlier run has dropped.
        lists = [[own] * bool(own.skip) if type(own) is Notice else own for own in results]
        counts = np.array(list(map(len, lists)), np.int64)
        results, rows = list(itertools.chain.from_iterable(lists)), rows.repeat(counts)
        outputs = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    records, indices = np.asarray(given.records)[rows], np.asarray(given.indices)[rows]
    checksums = None if given.checksums is None else np.asarray(given.checksums)[rows]
    # Several bad records may stand before a good one, and each has an output below 0.
    outputs += 0 if given.outputs is None else np.asarray(given.outputs)[rows]
    return Piece(results, Provenance(given.visit, records, indices, checksums, outputs))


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
                    result.add(Piece([Notice(skip)], self._provenance(scope.row, 1, 0)))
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
