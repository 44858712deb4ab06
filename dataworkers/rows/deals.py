"""Deals the items of an indexed source, or of a stream, to splits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.position import ENDLESS, Checksum
from dataworkers.core.results import Origin
from dataworkers.core.state_format import Json
from dataworkers.rows.blocks import Numbers, Provenance, Visit
from dataworkers.rows.mapping import MapRecords, Piece
from dataworkers.rows.read_ahead import Access, Assignment, Deal, RecordRequest
from dataworkers.rows.schedule import DealTerms
from dataworkers.rows.stream_reader import StreamDeal
from dataworkers.streams.log import Wanted
from dataworkers.work.tasks import Task, log_of


@dataclass(frozen=True)
class IndexedRows:
    length: Callable[[], int]
    access = Access.BY_INDEX

    def identity(self) -> Json:
        return {"length": self.length()}

    def deal(self, terms: DealTerms) -> Deal:
        return IndexDeal(terms, self.length())


class IndexDeal(Deal):
    """Deals each split every `splits`-th place of the epoch's order, as its records."""

    access = Access.BY_INDEX
    noun = "item"

    def __init__(self, terms: DealTerms, length: int) -> None:
        options, _, start, progress, source, name = terms
        self._splits, self._length = progress.splits, length
        noun = self.noun if name is None else f"source {name!r}, {self.noun}"
        self._visit = Visit(start.began, source, name=name, noun=noun)
        self._key = (options.seed, start.began, *([] if name is None else [source]))
        self.index_at: Callable[[NDArray[np.int64]], NDArray[np.int64]] | None = None
        if options.shuffle and length < ENDLESS:
            self.index_at = Permutation(length, make_key(Use.ORDER, *self._key)).at
        self._repeats: dict[int, tuple[int, Permutation]] = {}  # each part's round and its order

    def assign(self, split: int, round: int, turn: int) -> Assignment | None:
        if turn:
            return None
        is_first = self._visit.name is None and not round  # It draws as it does without splits.
        key = 0 if is_first else make_key(Use.SOURCE, self._visit.source, round, 0, 0)
        # With too few items for all splits, those that have none take their turns in later rounds.
        part = (split + round) % self._splits if self._length < self._splits else split
        return Assignment(
            self._visit._replace(round=round, key=key), part, self._splits, self._length
        )

    def fetch(self, request: RecordRequest) -> Task:
        provenance = Provenance(request.visit, request.records, self.indices_of(request))
        piece = Piece(None, provenance)
        return MapRecords(piece, request.form, together=self.together, parts=request.parts)

    def indices_of(self, request: RecordRequest) -> Numbers:
        if self.index_at is None:
            return request.records
        places, round, splits = np.asarray(request.records), request.visit.round, self._splits
        if round:  # The split keeps its own items, in a new order.
            part = int(places[0]) % splits
            if self._repeats.get(part, (0,))[0] != round:
                count = len(range(part, self._length, splits))
                key = make_key(Use.ROUND, *self._key, part, round)
                self._repeats[part] = (round, Permutation(count, key))
            places = self._repeats[part][1].at(places // splits) * splits + part
        return self.index_at(places)

    def origin(self, provenance: Provenance, row: int) -> Origin:
        return Origin(self._visit.name, None, int(provenance.indices[row]))


@dataclass(frozen=True)
class StreamRows:
    """The items of `code.stream`, or with a `length` those of the source at its indices."""

    length: Callable[[], int] | None = None
    access = Access.STREAM

    def identity(self) -> Json:
        return {"length": self.length and self.length()}

    def deal(self, terms: DealTerms) -> Deal:
        options, code, start, progress, *_ = terms
        marks = list(map(progress.mark_of, progress.own))
        checks = [check[1:3] for mark in marks for check in mark.get("checks", ())]
        checks += [(held[3], held[5]) for mark in marks for held in mark.get("held", ())]
        known = [Checksum(record + 1, crc) for record, crc in checks if crc is not None]
        wanted = Wanted(
            progress.first_needed, progress.splits, progress.own, known * start.is_checked
        )
        log = log_of(code, start, wanted, options.workers > 0)
        is_sampler = self.length is not None
        deal = StreamDeal(log, start.began, progress.splits, is_sampler, code.map is not None)
        deal.may_drop = code.map_yields and not is_sampler
        return deal
