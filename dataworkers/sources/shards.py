"""`Shards`: the records of many files, read where they lie."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.core.checks import check_callable
from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.results import Origin
from dataworkers.core.state_format import Json
from dataworkers.formats.listing import list_files
from dataworkers.formats.problems import name_of
from dataworkers.options import Options
from dataworkers.rows.blocks import Provenance, Visit
from dataworkers.rows.read_ahead import Access, Assignment, Deal, Request
from dataworkers.rows.reading import ReadShard, plain_name
from dataworkers.rows.schedule import DealTerms, RowSchedule
from dataworkers.sources.pipeline import Pipeline, code_for

ADVICE = "Each split reads one shard at a time, so more workers may also need more splits."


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
            crc = checksum(plain_name(file), crc)
        first = plain_name(self.files[0])  # but not a URL, which may hold a password
        shown = f" from {first}" if isinstance(first, str) and "://" not in first else ""
        self.described = f"{len(self.files)}{shown:.200} with checksum {crc:08x}"

    def __dataworkers_source__(self, options: Options) -> Pipeline:
        options = replace(options, tuned=False)  # Parking a worker would reopen its shards.
        code, weak = code_for(options, [self])
        schedule = RowSchedule(weak, [ShardRows(self.files, self.described)], may_grow=True)
        return Pipeline(options, code, schedule, fetching=[self.read], advice=ADVICE)


@dataclass(frozen=True)
class ShardRows:
    files: Sequence[Any]
    described: str
    access = Access.IN_ORDER

    def identity(self) -> Json:
        return {"files": self.described}

    def deal(self, terms: DealTerms) -> Deal:
        return _ShardDeal(self.files, terms)


class _ShardDeal(Deal):
    """Each split has every `splits`-th file. Too few are shared, by taking records in turn."""

    access = Access.IN_ORDER

    def __init__(self, files: Sequence[Any], terms: DealTerms) -> None:
        options, _, start, progress, self._source, self._name = terms
        self._files, self._epoch = files, start.began
        self._splits, self._steady_rounds = progress.splits, progress.steady_rounds
        self.is_sparse = len(files) < progress.splits
        self._key = (options.seed, start.began, self._source)
        self._order = None
        if options.shuffle:
            self._order = Permutation(len(files), make_key(Use.ORDER, *self._key))

    def assign(self, split: int, round: int, turn: int) -> Assignment | None:
        # A split that kept its shards would repeat small ones far more often than others come.
        split = (split + max(round - self._steady_rounds, 0)) % self._splits
        count, at = len(self._files), turn
        if turn >= (turns := len(range(split, count, self._splits)) or 1):
            return None
        if self._order is not None and round:
            key = make_key(Use.ROUND, *self._key, split, round)
            at = Permutation(turns, key).take(turn, turn + 1).item()
        place = split % count + at * self._splits
        shard = place if self._order is None else self._order.take(place, place + 1).item()
        file, key = self._files[shard], make_key(Use.SOURCE, self._source, round, shard)
        noun = f"shard {name_of(file) if isinstance(file, (str, Path)) else shard}, record"
        visit = Visit(self._epoch, self._source, round, turn, shard, self._name, noun, key)
        return Assignment(visit, split // count, len(range(split % count, self._splits, count)))

    def fetch(self, request: Request) -> ReadShard:
        return ReadShard(request)

    def origin(self, provenance: Provenance, row: int) -> Origin:
        return Origin(self._name, self._files[provenance.visit.shard], int(provenance.indices[row]))
