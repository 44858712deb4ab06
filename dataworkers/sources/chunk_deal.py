"""Deals `Chunks` to splits. A chunk is a record, and each of its rows a sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.core.results import Origin
from dataworkers.core.scope import Scope
from dataworkers.core.state_format import Json
from dataworkers.errors import BatchError
from dataworkers.options import Options
from dataworkers.sources.batchers import check_chunk_options
from dataworkers.sources.index_deal import IndexDeal
from dataworkers.sources.source import Dealer, DealTerms
from dataworkers.splits.mapping import MapRecords
from dataworkers.splits.records import Deal, Pointer
from dataworkers.work.chunks import checked_chunk
from dataworkers.work.user_code import UserCode


@dataclass
class ChunkDealer(Dealer):
    data: Callable[[int], Any]
    count: int
    in_chunks = True

    def check(self, options: Options) -> None:
        check_chunk_options(options)

    def identity(self) -> Json:
        return {"chunks": self.count}

    def deal(self, terms: DealTerms) -> Deal:
        task = MapChunksToRows if terms.options.batch_size else MapChunks
        return ChunkDeal(terms, self.count, task)


class ChunkDeal(IndexDeal):
    noun = "chunk"

    def origin(self, index: int, pointer: Pointer) -> Origin:
        return Origin(None, index, pointer[2])


class MapChunks(MapRecords):
    def record_at(self, code: UserCode, row: int) -> Any:
        return code.source.data[0](self.indices[row])

    def samples_of(self, code: UserCode, scope: Scope) -> tuple[Sequence[Any], int]:
        value = code.fetched(scope, self.record_at, code, scope.row)
        crc = checksum(value)
        if (value := code.mapped(scope, value)) is None:
            raise BatchError(f"{scope.describe()} gave None; return its rows (there may be none)")
        return self.rows_of(code, value), crc

    def rows_of(self, code: UserCode, value: Any) -> Sequence[Any]:
        return [snapshot(value)]


class MapChunksToRows(MapChunks):
    def rows_of(self, code: UserCode, value: Any) -> Sequence[Any]:
        chunk = checked_chunk(code, value, copy=True)
        return [] if chunk is None else [chunk] * chunk.rows

    def size_of(self, samples: Sequence[Any]) -> int:
        return samples[0].nbytes if samples else 0
