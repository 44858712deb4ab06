"""`Shards`: the records of many files, read where they lie."""

from __future__ import annotations

import inspect
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from pathlib import Path
from typing import Any

from dataworkers.assembly import tables
from dataworkers.assembly.checksums import checksum
from dataworkers.core.checks import check_callable
from dataworkers.core.functions import is_async
from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.protocols import Calls
from dataworkers.core.results import Origin, add_note
from dataworkers.core.scope import Scope
from dataworkers.core.state_format import Json
from dataworkers.environment.settings import Isolation
from dataworkers.formats.listing import list_files
from dataworkers.formats.problems import name_of
from dataworkers.options import Options
from dataworkers.sources.source import Dealer, DealTerms, Source
from dataworkers.sources.split_source import SplitSource
from dataworkers.splits.mapping import Label
from dataworkers.splits.reading import CHECKED_EVERY, OpenShards, ReadPass, ReadRecords
from dataworkers.splits.records import Deal, Pointer, RecordRequest, Visit, Want
from dataworkers.work.user_code import UserCode

_MOST_SKIPPED_AT_ONCE = 256  # records, on the way to where a resume goes on


class Shards:
    """The records that `read(file)` yields for each of `files`, read in parallel.

    `files` is a list of anything, or a glob or a folder, whose matches are taken in sorted order.
    `shuffle=True` permutes the files each epoch, and `shuffle=N` also mixes their samples.
    """

    def __init__(
        self, files: Sequence[Any] | str | os.PathLike[str], read: Callable[[Any], Any]
    ) -> None:
        check_callable("Shards' read", read, "file")
        if isinstance(files, (str, os.PathLike)):
            files = list_files(files)
        elif not isinstance(files, Sequence) or isinstance(files, bytes):
            # A set or `Path.glob` may have another order on each rank, which would lose samples.
            raise TypeError(
                f"files must be a list, a glob or a folder, not {type(files).__name__}; "
                "pass sorted(files)"
            )
        if not files:
            raise ValueError("files is empty; Shards needs at least one")
        self.files = tuple(files)
        self.read = read
        # Taken now, since reading may change an object that stands for a file.
        crc = 0
        for file in self.files:
            crc = checksum(_plain(file), crc)
        first = _plain(self.files[0])  # but not a URL, which may hold a password
        shown = f" from {first}" if isinstance(first, str) and "://" not in first else ""
        self._described = f"{len(self.files)}{shown:.200} with checksum {crc:08x}"

    def __dataworkers_source__(self, options: Options) -> Source:
        return SplitSource(options, [ShardDealer(self)])


class ShardDealer(Dealer):
    pins_workers = True
    advice = "Each split reads one shard at a time, so more workers may also need more splits."

    def __init__(self, shards: Shards) -> None:
        self.data: Shards = shards

    @property
    def fetching_code(self) -> Any:
        return self.data.read

    def warning(self, options: Options, splits: int) -> str | None:
        count = len(self.data.files)
        if not options.shuffle or options.shuffle_buffer or count > splits:
            return None
        return (
            f"shuffle=True only permutes whole files, and all {count} are read side by side, so "
            "their records keep their order; give a buffer's size, as in shuffle=10_000"
        )

    def identity(self) -> Json:
        return {"files": self.data._described}

    def deal(self, terms: DealTerms) -> Deal:
        return ShardDeal(self.data.files, terms)


class ShardDeal(Deal):
    """Each split has every `splits`-th file. Too few are shared, by taking records in turn."""

    pinned = True

    def __init__(self, files: Sequence[Any], terms: DealTerms) -> None:
        options, epoch, source = terms.options, terms.position.began, terms.source
        self._files, self._epoch, self._splits = files, epoch, terms.splits
        self._source, self._name = source, terms.name
        self._key = (options.seed, epoch, source)
        self._order = None
        if options.shuffle:
            self._order = Permutation(len(files), make_key(Use.ORDER, *self._key))

    def turns(self, split: int) -> int:
        return len(range(split, len(self._files), self._splits)) or 1

    def share(self, split: int) -> float:
        count = len(self._files)
        return self.turns(split) / len(range(split % count, self._splits, count))

    def want(self, split: int, round: int, turn: int) -> Want:
        count, at = len(self._files), turn
        if self._order is not None and round:  # the split keeps its own files, in a new order
            key = make_key(Use.ROUND, *self._key, split, round)
            at = Permutation(self.turns(split), key).take(turn, turn + 1).item()
        place = split % count + at * self._splits
        shard = place if self._order is None else self._order.take(place, place + 1).item()
        parts = len(range(split % count, self._splits, count))
        return Want(Visit(self._source, round, turn, shard), split // count, parts, 0)

    def read(self, request: RecordRequest) -> ReadShard:
        visit = request.wants[0].visit
        key = make_key(Use.SOURCE, visit.source, visit.round, visit.shard)
        return ReadShard(Label(self._epoch, visit, self._noun(visit), key), request)

    def _noun(self, visit: Visit) -> str:
        """The `repr` of another object may be slow, and this runs under the scheduler's lock."""
        file = self._files[visit.shard]
        return f"shard {name_of(file) if isinstance(file, (str, Path)) else visit.shard}, record"

    def origin(self, index: int, pointer: Pointer) -> Origin:
        return Origin(self._name, self._files[pointer[0].shard], index)

    def describe(self, visit: Visit, record: int) -> str:
        return f"{self._noun(visit)} {record}"


class ReadShard(ReadRecords):
    def calls(self, code: UserCode, scope: Scope) -> Calls | None:
        if not is_async(code.source.data[self.label.visit.source].read):
            return None
        self.begin(code, scope)
        current = self.pass_for(code, scope, self.first_wanted)
        skipped = min(self.first_wanted - current.record, _MOST_SKIPPED_AT_ONCE)
        read_on = partial(current.iterator.read_on, skipped + self.request.count)  # type: ignore[attr-defined]
        return Calls(lambda _: read_on(), (current.record,), only_waits=True)

    def pass_for(self, code: UserCode, scope: Scope, first: int) -> ReadPass:
        shards, stream = OpenShards.of(code, scope), self.request.stream
        known = shards.passes.get(stream)
        if known is not None and known.record <= first:
            shards.keep_only(self.request.open_streams)
            return known
        shards.keep_only(self.request.open_streams - {stream})
        scope.row = 0
        scope.restart_draws()
        visit = self.label.visit
        shards.passes[stream] = _open(code.source.data[visit.source], visit.shard, scope)
        return shards.passes[stream]

    def discard_pass(self, code: UserCode, scope: Scope) -> bool:
        OpenShards.of(code, scope).keep_only(self.request.open_streams - {self.request.stream})
        return True

    def explain(self, code: UserCode, error: Exception) -> None:
        visit = self.label.visit
        file = _plain(code.source.data[visit.source].files[visit.shard])
        shown = name_of(file) if isinstance(file, str) else file
        add_note(error, f"while reading the shard {shown!r:.500}")
        if isinstance(error, FileNotFoundError) and isinstance(shown, str) and "*" in shown:
            add_note(error, "a glob in a list is not expanded; give it to Shards as a string")


def _open(shards: Shards, number: int, scope: Scope) -> ReadPass:
    read, isolation = partial(shards.read, shards.files[number]), Isolation(own_variables=True)
    if not is_async(shards.read):
        return ReadPass(_records(read), isolation, CHECKED_EVERY)
    from dataworkers.splits.async_records import AsyncRecords

    records = AsyncRecords(partial(_awaited_records, read), scope)
    return ReadPass(records, isolation, CHECKED_EVERY, records.would_wait)


def _records(read: Callable[[], Any]) -> Iterator[Any]:
    yield from _checked(read())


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


def _plain(file: Any) -> Any:
    """A path is the same file whether it is a `str` or a `Path`."""
    return os.fspath(file) if isinstance(file, os.PathLike) else file
