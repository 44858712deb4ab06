"""Deals the items of an indexed source, or of `Chunks`, to splits."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataworkers.core.permutation import Permutation, Use, make_key
from dataworkers.core.results import Origin
from dataworkers.sources.source import Dealer, DealTerms
from dataworkers.splits.mapping import Label, MapRecords
from dataworkers.splits.records import Deal, Pointer, Read, RecordRequest, Visit, Want


@dataclass
class IndexDealer(Dealer):
    data: Any

    def length(self) -> int:
        return len(self.data)

    def deal(self, terms: DealTerms) -> Deal:
        return IndexDeal(terms, len(self.data), MapRecords)


class IndexDeal(Deal):
    """A record is a place in the epoch's order. Each split has every `splits`-th one."""

    pinned = False
    noun = "item"

    def __init__(self, terms: DealTerms, length: int, task: type[MapRecords]) -> None:
        options, position, splits, source, name = terms
        self._epoch, self._splits, self._length = position.began, splits, length
        self._task = task
        self._source, self._name = source, name
        self._noun = self.noun if name is None else f"source {name!r}, {self.noun}"
        self._key = (options.seed, self._epoch, *([] if name is None else [source]))
        self._order = None
        if options.shuffle:
            self._order = Permutation(length, make_key(Use.ORDER, *self._key))
        self._repeats: dict[int, tuple[int, Permutation]] = {}  # each split's round and its order

    def turns(self, split: int) -> int:
        return int(split < self._length)

    def share(self, split: int) -> float:
        return len(range(split, self._length, self._splits))

    def want(self, split: int, round: int, turn: int) -> Want:
        return Want(Visit(self._source, round, 0, 0), split, self._splits, 0)

    def read(self, request: RecordRequest) -> Read:
        (want,), count = request.wants, request.count
        records = want.earlier[:count]
        if want.start is not None:
            own = range(want.part, self._length, want.parts)
            first = bisect.bisect_left(own, want.start)
            records += own[first : first + count - len(records)]
        stop = records[-1] + 1 if records else self._length
        is_first = self._name is None and not want.visit.round  # it draws as it does without splits
        key = 0 if is_first else make_key(Use.SOURCE, *want.visit)
        label = Label(self._epoch, want.visit, self._noun, key)
        indices = self._indices(want.visit.round, records)
        task = self._task(label, self._splits, records, indices, None, [0] * len(records))
        return Read(stop, stop - 1 + want.parts >= self._length, 0, task)

    def _indices(self, round: int, records: Sequence[int]) -> Sequence[int]:
        if self._order is None or not records:
            return records
        places, split = np.array(records, np.int64), records[0] % self._splits
        if round:  # the split keeps its own items, in a new order
            if self._repeats.get(split, (0,))[0] != round:
                count = len(range(split, self._length, self._splits))
                key = make_key(Use.ROUND, *self._key, split, round)
                self._repeats[split] = (round, Permutation(count, key))
            places = self._repeats[split][1].at(places // self._splits) * self._splits + split
        indices: list[int] = self._order.at(places).tolist()
        return indices

    def origin(self, index: int, pointer: Pointer) -> Origin:
        return Origin(self._name, None, index)

    def describe(self, visit: Visit, record: int) -> str:
        return f"{self._noun} {self._indices(visit.round, [record])[0]}"
