"""Deals the files of a `Shards` to the splits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.results import Origin
from dataworkers.core.state_format import Json
from dataworkers.formats.problems import name_of
from dataworkers.formats.records import Span
from dataworkers.rows.blocks import Provenance, Visit
from dataworkers.rows.read_ahead import Access, Assignment, Deal, RecordRequest
from dataworkers.rows.reading import ReadShard, plain_name
from dataworkers.rows.schedule import DealTerms
from dataworkers.sources.corpus import WHOLE, Corpus

# No file is divided into smaller spans. States depend on it.
SPAN_BYTES = 2**23


def described(names: Sequence[Any]) -> str:
    """Describe a list of files for a state, by their count, the first name and a checksum."""
    crc = 0
    for name in names:
        crc = checksum(name, crc)
    first = names[0]  # It is shown unless it is a URL, which may hold a password.
    is_shown = isinstance(first, str) and "://" not in first
    return f"{len(names)}{f' from {first}' if is_shown else '':.200} with checksum {crc:08x}"


@dataclass(frozen=True)
class ShardRows:
    """The files of a `Shards`, as a source of rows for a schedule."""

    corpus: Corpus
    described: str
    _lengths: dict[int, int] = field(default_factory=dict)  # of the files that have been counted
    _latest: dict[Any, list[int]] = field(default_factory=dict)  # A loop may ask at every step.
    access = Access.IN_ORDER

    def identity(self) -> Json:
        corpus = self.corpus
        part: list[Json] = [list(selection) for selection in corpus.selections]
        part += [list(corpus.rows)] * (corpus.rows != WHOLE)
        return {"files": self.described, **({"part": part} if part else {})}

    def is_named_by(self, saved: Json) -> bool:
        """Whether an earlier release, which kept the files' whole paths, named it so."""
        corpus = self.corpus
        is_whole = not corpus.selections and corpus.rows == WHOLE
        return is_whole and saved == {"files": described(list(map(plain_name, corpus.files)))}

    def deal(self, terms: DealTerms) -> Deal:
        return _ShardDeal(self.corpus, terms)

    def count_rows(self, terms: DealTerms, splits: Iterable[int]) -> list[int] | None:
        """The rows of each of these splits in an epoch, if the files state them."""
        if self.corpus.selections or self.corpus.read is None:
            return None
        _, _, start, progress, *_ = terms
        key = (start.began, progress.splits, progress.divisions, splits := tuple(splits))
        if (counts := self._latest.get(key)) is not None:
            return counts
        deal, known = _ShardDeal(self.corpus, terms), self._lengths
        if not known and self.corpus.lengths([0]) is None:
            return None
        dealt = [list(deal.assignments(split)) for split in splits]
        shards = {one.visit.shard for own in dealt for one in own} - known.keys()
        if (lengths := self.corpus.lengths(shards)) is None:
            return None
        known |= zip(shards, lengths, strict=True)

        def rows_in(assignment: Assignment) -> int:
            visit, part, parts, _ = assignment
            low, high = visit.span or WHOLE
            return len(range(low + part, min(high, known[visit.shard]), parts))

        self._latest.clear()
        return self._latest.setdefault(key, [sum(map(rows_in, own)) for own in dealt])


class _ShardDeal(Deal):
    """Gives each split every `splits`-th file. If there are too few, splits share one.

    A large one is then divided into a span for each rank. Splits that are left to share a file or
    a span take its records in turn.
    """

    access = Access.IN_ORDER

    def __init__(self, corpus: Corpus, terms: DealTerms) -> None:
        options, _, start, progress, self._source, self._name = terms
        self._corpus, self._epoch, count = corpus, start.began, len(corpus.files)
        self._splits, self._steady_rounds = progress.splits, progress.steady_rounds
        # Of the splits that share a file, those that are so many apart belong to one rank.
        self._ranks = progress.divisions // math.gcd(progress.divisions, count)
        self._measure, self._count_before = cache(corpus.measure), cache(corpus.count_before)
        self._key = (options.seed, start.began, self._source)
        self._order = None
        if options.shuffle:
            self._order = Permutation(count, make_key(Use.ORDER, *self._key))

    def assignments(self, split: int) -> Iterator[Assignment]:
        for turn in itertools.count():
            if (assignment := self.assign(split, 0, turn)) is None:
                return
            yield assignment

    def assign(self, split: int, round: int, turn: int) -> Assignment | None:
        # A split that kept its shards would repeat small ones far more often than others come.
        split = (split + max(round - self._steady_rounds, 0)) % self._splits
        count, at = len(self._corpus.files), turn
        if turn >= (turns := len(range(split, count, self._splits)) or 1):
            return None
        if self._order is not None and round:
            key = make_key(Use.ROUND, *self._key, split, round)
            at = Permutation(turns, key).take(turn, turn + 1).item()
        place = split % count + at * self._splits
        shard = place if self._order is None else self._order.take(place, place + 1).item()
        sharers = len(range(split % count, self._splits, count))
        span, part, parts = self._divided(shard, split // count, sharers)
        return Assignment(self._visit(round, turn, shard, span), part, parts)

    def _divided(self, shard: int, part: int, parts: int) -> tuple[Span, int, int]:
        """The span for one of the splits that share a file, and its part of that."""
        low, high = self._corpus.span_of(shard)
        if (ranks := min(self._ranks, parts)) == 1 or self._corpus.read is None:
            return (low, high), part, parts
        extent = self._measure(shard)
        most = max(min(extent.pieces, extent.nbytes // SPAN_BYTES), 1)
        spans = max(n for n in range(1, min(ranks, most) + 1) if ranks % n == 0)
        # A span's size goes by the number of splits that it has.
        own, number = len(range(part % spans, parts, spans)), part % spans
        before = number * (parts // spans) + min(number, parts % spans)
        length = min(high, extent.length) - low
        stop = high if number + 1 == spans else low + length * (before + own) // parts
        return (low + length * before // parts, stop), part // spans, own

    def _visit(self, round: int, turn: int, shard: int, span: Span) -> Visit:
        file, start = self._corpus.files[shard], span[0]
        noun = f"shard {name_of(file) if isinstance(file, (str, Path)) else shard}"
        # Only a reading of all the text before it could tell a record's number in its file.
        is_text = start > 0 and self._measure(shard).schema is None
        noun += f", from MiB {start} on, record" if is_text else ", record"
        key = make_key(Use.SOURCE, self._source, round, shard, *[start] * (start > 0))
        visit = Visit(self._epoch, self._source, round, turn, shard, self._name, noun, key)
        return visit if span == WHOLE else visit._replace(span=span, first=0 if is_text else start)

    def fetch(self, request: RecordRequest) -> ReadShard:
        return ReadShard(request)

    def origin(self, provenance: Provenance, row: int) -> Origin:
        visit, index = provenance.visit, int(provenance.indices[row])
        if visit.span and visit.span[0] != visit.first:
            index += self._count_before(visit.shard, visit.span[0])
        return Origin(self._name, self._corpus.files[visit.shard], index)
