"""Deals a stream, or a sampler's indices, to splits: as one shard, read by one thread."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from itertools import repeat, starmap, takewhile
from typing import Any

from dataworkers.core.results import Origin
from dataworkers.core.scope import Scope
from dataworkers.hazards.ranks import check_same_on_every_rank
from dataworkers.options import Options
from dataworkers.sources.cursor import Cursor
from dataworkers.sources.iteration import END, Stream
from dataworkers.sources.orders import checked_index
from dataworkers.sources.source import AfterBreak, Dealer, DealTerms, ReadBy
from dataworkers.splits.mapping import Label
from dataworkers.splits.reading import ReadPass, ReadRecords
from dataworkers.splits.records import Deal, Pointer, RecordRequest, Visit, Want
from dataworkers.work.user_code import UserCode

_VISIT = Visit(0, 0, 0, 0)


def check_stream(stream: Stream, options: Options) -> None:
    """Refuse a shuffle with no buffer, and a stream or sampler that differs by rank."""
    if options.shuffle and not options.shuffle_buffer:
        raise ValueError(
            f"the {stream.role} gives the order, which only a buffer can shuffle: give its size, "
            "as in shuffle=1000"
        )
    if options.world_size > 1:
        check_same_on_every_rank(stream.origin, stream.role)


class StreamDealer(Dealer):
    refetches = False
    stream: Stream

    def __init__(self, stream: Stream, read_by: ReadBy, dataset: Any = None) -> None:
        """With a `dataset`, the stream gives indices into that."""
        self.data, self.read_by = dataset, read_by
        self.follows_sampler = dataset is not None
        self.after_break = AfterBreak.SAME_ITERATOR if stream.one_shot else AfterBreak.NEXT_EPOCH
        self.stream = stream

    def check(self, options: Options) -> None:
        check_stream(self.stream, options)
        if options.prefetch_next_epoch:
            raise ValueError(
                f"with splits, a {self.stream.role} is read for one epoch at a time; leave out "
                "prefetch_next_epoch"
            )

    def length(self) -> int | None:
        return None if self.data is None else len(self.data)

    def deal(self, terms: DealTerms) -> Deal:
        self.stream.used_up = self.stream.one_shot
        return StreamDeal(self.stream, terms, self.length())


class StreamDeal(Deal):
    pinned = by_reading_thread = True

    def __init__(self, stream: Stream, terms: DealTerms, length: int | None) -> None:
        self.length = length  # of the dataset, if the stream gives indices
        self._stream, self._start, self._splits = stream, terms.position.copy(), terms.splits
        self._on_workers = terms.options.workers > 0
        self.independent = stream.is_function
        self._cursor: Cursor | None = None
        self._open: tuple[int, ReadPass] | None = None

    def turns(self, split: int) -> int:
        return 1

    def want(self, split: int, round: int, turn: int) -> Want:
        return Want(_VISIT, split, self._splits, 0)

    def read(self, request: RecordRequest) -> ReadStream:
        return ReadStream(Label(self._start.began, _VISIT, "item", 0), request, self)

    def pass_of(self, stream: int) -> ReadPass:
        if self._open is None or self._open[0] != stream:
            self.close()
            isolation = self._stream.isolation(self._start.began, self._on_workers)
            cursor = self._cursor = Cursor(self._stream, self._start, isolation, None)
            # Not `iter(cursor.next, END)`, which compares each item with `==`.
            items: Iterator[Any] = starmap(cursor.next, repeat(()))
            items = takewhile(partial(operator.is_not, END), items)
            if self.length is not None:
                items = map(partial(checked_index, "sampler", self.length), items)
            self._open = (stream, ReadPass(items, isolation, checked_every=1))
        return self._open[1]

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()

    def origin(self, index: int, pointer: Pointer) -> Origin:
        return Origin(None, None, index)

    def describe(self, visit: Visit, record: int) -> str:
        return f"item {record} of the {self._stream.role}"


class ReadStream(ReadRecords):
    def __init__(self, label: Label, request: RecordRequest, deal: StreamDeal) -> None:
        super().__init__(label, request)
        self._deal, self.gives_indices = deal, deal.length is not None

    def pass_for(self, code: UserCode, scope: Scope, first: int) -> ReadPass:
        return self._deal.pass_of(self.request.stream)
