"""Random data whose every token names its origin, and that is slow, flaky or deadly to read."""

from __future__ import annotations

import asyncio
import gzip
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import dataworkers as dw

Record = tuple[int, int, int]  # its source, shard and number
TOKEN = 2**32 - 1  # the bits of a value that name its token. Those above hold a draw.
MOST_RANKS = 6
NOTES = ["plain", 'a "quote"', "two,\nlines", '"\n"']  # which CSV has to quote
_chance = random.SystemRandom().random  # faults must not repeat when the same call is made again


class Damaged(Exception):
    pass


def _first_token(record: Record) -> int:
    source, shard, number = record
    return (source + 1) << 24 | shard << 16 | number << 8


def _record_of(row: Record | dict[str, Any]) -> Record:
    if not isinstance(row, dict):
        return row
    return (row["id"] >> 24) - 1, row["id"] >> 16 & 255, row["id"] >> 8 & 255


@dataclass(frozen=True)
class Corpus:
    """The first source has no bad or filtered record, so that every rank has rows."""

    sizes: tuple[tuple[int, ...], ...]  # of each source's shards
    seed: int
    longest: int
    expands: bool
    has_bad_records: bool
    bad_records_kill: bool
    flakiness: float  # the chance that a call raises an error that passes
    is_slow: bool

    def records(self, source: int) -> list[Record]:
        sizes = enumerate(self.sizes[source])
        return [(source, shard, number) for shard, size in sizes for number in range(size)]

    def samples(self, record: Record) -> list[range] | None:
        """The tokens of each that it becomes, or None if it is bad."""
        source, first = record[0], _first_token(record)
        luck = hash((self.seed, *record)) >> 8
        if self.has_bad_records and source and not luck % 23:
            return None
        count = (luck >> 8) % 3 + (not source) if self.expands else 1
        starts = range(first, first + 64 * count, 64)
        return [range(at, at + 1 + (luck >> 16 ^ at >> 6) % self.longest) for at in starts]

    def tokens(self) -> Counter[int]:
        records = [record for source in range(len(self.sizes)) for record in self.records(source)]
        return Counter(t for each in records for sample in self.samples(each) or () for t in sample)

    def _delay(self) -> float:
        if _chance() < self.flakiness:
            raise ConnectionResetError("the store hung up")
        return _chance() / 1000 if self.is_slow and _chance() < 0.1 else 0

    def wait(self) -> None:
        if delay := self._delay():
            time.sleep(delay)

    async def wait_async(self) -> None:
        await asyncio.sleep(self._delay())

    # Reading

    def read(self, file: Any) -> Iterator[Record]:
        for record in self._in_shard(file):
            self.wait()
            yield record

    async def read_async(self, file: Any) -> AsyncIterator[Record]:
        for record in self._in_shard(file):
            await self.wait_async()
            yield record

    def _in_shard(self, file: Any) -> Iterator[Any]:
        if isinstance(file, Path):
            return map(_record_of, dw.formats.jsonl(file))
        return (record for record in self.records(file[0]) if record[1] == file[1])

    def write(self, source: int, shard: int, folder: Path, suffix: str) -> Path:
        path = folder / f"{source}-{shard}{suffix}"
        records = self._in_shard((source, shard))
        rows = [{"id": _first_token(each), "note": NOTES[each[2] % 4]} for each in records]
        if suffix == ".parquet":
            pa.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
        elif suffix == ".csv":
            pa.csv.write_csv(pa.Table.from_pylist(rows), path)
        else:
            lines = "\n".join(map(json.dumps, rows)).encode()
            path.write_bytes(gzip.compress(lines) if suffix.endswith(".gz") else lines)
        return path

    def chunk(self, shard: int) -> Any:
        self.wait()
        return np.array([self.samples((0, shard, n))[0][0] for n in range(self.sizes[0][shard])])

    async def chunk_async(self, shard: int) -> Any:
        await asyncio.sleep(0)
        return self.chunk(shard)

    # Mapping

    def _made_of(self, record: Record) -> list[Any]:
        if (samples := self.samples(_record_of(record))) is None:
            if self.bad_records_kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise Damaged(record)
        return [self.with_draw(np.array(sample)) for sample in samples]

    def with_draw(self, tokens: Any) -> Any:
        tokens += int(dw.rng().integers(1000)) << 32  # in place, which must not reach a cache
        self.wait()  # after the draw, which a retry must make again
        return tokens

    def expand(self, record: Record) -> Iterator[Any]:
        yield from self._made_of(record)

    async def expand_async(self, record: Record) -> AsyncIterator[Any]:
        for sample in self._made_of(record):
            await self.wait_async()
            yield sample

    def convert(self, record: Record) -> Any:
        return self._made_of(record)[0]

    def convert_all(self, records: list[Record]) -> list[Any]:
        return list(map(self.convert, records))

    async def convert_async(self, record: Record) -> Any:
        await self.wait_async()
        return self.convert(record)


class Indexed:
    def __init__(self, corpus: Corpus, source: int) -> None:
        self.corpus, self.records = corpus, corpus.records(source)

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        self.corpus.wait()
        return self.records[index]


class AsyncIndexed(Indexed):
    async def __getitem__(self, index: int) -> Any:
        await self.corpus.wait_async()
        return self.records[index]
