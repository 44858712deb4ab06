"""`Chunks`: numbered blocks of rows."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from dataworkers.assembly.chunk import read_chunk
from dataworkers.core.batched import Batched
from dataworkers.core.checks import check_callable, check_flag
from dataworkers.core.position import ENDLESS
from dataworkers.core.results import Origin
from dataworkers.core.state_format import Json
from dataworkers.errors import EndOfData
from dataworkers.options import Options, parse_count
from dataworkers.rows.blocks import Provenance
from dataworkers.rows.cutter import ChunkTerms
from dataworkers.rows.deals import IndexDeal
from dataworkers.rows.mapping import FetchChunks, as_list
from dataworkers.rows.read_ahead import Access, Deal, RecordRequest
from dataworkers.rows.schedule import DealTerms, RowSchedule
from dataworkers.sources.pipeline import Pipeline, code_for
from dataworkers.work.tasks import Task


@dataclass(frozen=True)
class Chunks:
    """Numbered chunks from `fn(index)`, such as files, row groups or pages.

    The data ends after `count` chunks, or at the first index for which `fn` raises `EndOfData`.
    `copy=False` promises that `fn` never changes an array that it has returned.
    """

    fn: Callable[[int], Any]
    count: int | None = None
    _: KW_ONLY
    copy: bool = True

    def __post_init__(self) -> None:
        check_callable("Chunks' fn", self.fn, "index")
        check_flag("copy", self.copy)
        object.__setattr__(self, "count", parse_count("count", self.count, 0))

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        code, weak = code_for(options, [self.fn])
        count, is_dealt = self.count, _is_dealt(options)
        schedule = RowSchedule(
            weak,
            [_ChunkRows(count, self.copy)],
            may_grow=is_dealt and options.sharded,
            is_plain=not is_dealt,
            chunks=ChunkTerms(self.copy),
            count=count,
        )
        return Pipeline(options, code, schedule, lambda: count, check_more=partial(_check, count))


@dataclass(frozen=True)
class ChunkReader:
    """Gives the rows of a chunk as samples, so that chunks can stand for shards in a `Mix`."""

    fn: Callable[[int], Any]

    @property
    def __dataworkers_wrapped__(self) -> object:
        return self.fn

    def __call__(self, index: int) -> list[Any] | Awaitable[list[Any]]:
        try:
            value = self.fn(index)
        except EndOfData:
            return []
        return _awaited_rows(value) if inspect.isawaitable(value) else _rows_in(value)


async def _awaited_rows(value: Awaitable[Any]) -> list[Any]:
    try:
        return _rows_in(await value)
    except EndOfData:
        return []


def _rows_in(value: Any) -> list[Any]:
    if (chunk := read_chunk(value, 0, True, None)) is None:
        return []
    return list(map(chunk.layout.structure.build, map(list, zip(*chunk.fields, strict=True))))


def _is_dealt(options: Options) -> bool:
    return bool(options.splits or options.even)


def check_chunk_options(options: Options, can_be_dealt: bool) -> None:
    if options.sequences or options.pooled_buckets:
        raise ValueError(
            "Buckets, Lanes and Pack take one sequence from each sample, but this source gives "
            "chunks; use an indexed source or a generator function"
        )
    if type(options.map) is Batched:
        raise ValueError("map gets a whole chunk from this source already; leave out dw.batched")
    if options.collate is not None:
        raise ValueError("collate joins samples, but this source gives chunks; use transform")
    if not can_be_dealt and _is_dealt(options):
        option = "splits" if options.splits else 'last="even"'
        raise ValueError(
            f"{option} needs data that can be dealt to the ranks and read again, such as "
            "dw.Shards or dw.Chunks with a count; leave it out"
        )


def _check(count: int | None, options: Options) -> None:
    check_chunk_options(options, count is not None)
    if options.shuffle and count is None:
        raise ValueError(
            "shuffle needs to know how many chunks there are: use dw.Chunks(fn, count)"
        )
    if options.shuffle_buffer and options.batch_size is None and not _is_dealt(options):
        raise ValueError("shuffle=N mixes the rows of chunks, so it needs a batch_size")


@dataclass(frozen=True)
class _ChunkRows:
    count: int | None
    copy: bool
    access = Access.BY_INDEX

    def identity(self) -> Json:
        return {"chunks": self.count}

    def deal(self, terms: DealTerms) -> Deal:
        return _ChunkDeal(terms, self)


class _ChunkDeal(IndexDeal):
    noun = "chunk"

    def __init__(self, terms: DealTerms, chunks: _ChunkRows) -> None:
        super().__init__(terms, ENDLESS if chunks.count is None else chunks.count)
        self._in_rows, self._copy = terms.options.batch_size is not None, chunks.copy
        self._promised = chunks.count if terms.options.shuffle else None

    def fetch(self, request: RecordRequest) -> Task:
        records, indices = as_list(request.records), as_list(self.indices_of(request))
        in_rows = [self._in_rows or record in request.partial for record in records]
        return FetchChunks(request.visit, records, indices, in_rows, self._copy, self._promised)

    def origin(self, provenance: Provenance, row: int) -> Origin:
        return Origin(None, int(provenance.indices[row]), provenance.key(row)[2])
