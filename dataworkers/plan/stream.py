"""The plan of a stream, which can only be made by reading it: shard, shuffle, skip, hand out."""

from __future__ import annotations

import time
from typing import Any

from dataworkers.assembly import nest
from dataworkers.errors import StateError
from dataworkers.messages import Failure, Fetched, Hints, Job, Planned, Ready
from dataworkers.options import Options
from dataworkers.permutation import Permutation, Use, make_key, random_words
from dataworkers.plan.cursor import END, Cursor
from dataworkers.position import Position
from dataworkers.scope import Scope, Stage
from dataworkers.sources import Stream
from dataworkers.work.samples import FetchSamples

_TURN_SECONDS = 0.002  # after this long a reader hands over what it has, and can notice a stop

Item = tuple[int, Any]  # a position in the source, and what stood there


class ShuffleBuffer:
    """Each new item pushes out a random one of the `capacity` before it."""

    def __init__(self, capacity: int, *key: int) -> None:
        self._capacity = capacity
        self._key = key
        self._items: list[Item] = []
        self._slots: list[int] = []
        self._drawn = 0
        self._draining = False

    def swap(self, item: Item) -> Item | None:
        if len(self._items) < self._capacity:
            self._items.append(item)
            return None
        if not self._slots:
            key = make_key(Use.BUFFER_SLOTS, *self._key)
            self._slots = random_words(key, self._drawn, self._drawn + 1024).tolist()
            self._drawn += 1024
        slot = self._slots.pop() % self._capacity
        item, self._items[slot] = self._items[slot], item
        return item

    def drain(self) -> Item | None:
        if not self._draining:
            count = len(self._items)
            order = Permutation(count, make_key(Use.BUFFER_REST, *self._key)).take(0, count)
            self._items = [self._items[slot] for slot in order.tolist()]
            self._draining = True
        return self._items.pop() if self._items else None


class StreamPlan:
    """Places count this rank's items as they leave the shuffle buffer."""

    cheap = False

    def __init__(self, options: Options, stream: Stream, position: Position) -> None:
        self._cursor = Cursor(stream, position, seeks=not options.shuffle_buffer)
        self._epoch = position.began
        self._rank, self._world = options.rank, options.world_size
        self._done = position.done
        self._done_end = max((stop for _, stop in position.done.spans()), default=0)
        self._buffer = None
        if options.shuffle_buffer:
            self._buffer = ShuffleBuffer(
                options.shuffle_buffer, options.seed, self._epoch, self._rank
            )
        self._place = self._cursor.bookmark.place if self._cursor.bookmark else 0
        self._index = (self._place - 1) * self._world + self._rank + 1 if self._place else 0
        self._exhausted = False
        self._finished = False
        self._may_skip = options.max_skips > 0
        self.align(position.done.prefix, options.batch_size or 1)

    def align(self, origin: int, size: int) -> None:
        """Keep each block within a batch, which then never waits for an item after it."""
        self._edges = (0, 1) if self._may_skip else (origin, size)  # skips move the edges

    def read(self, scope: Scope, hints: Hints) -> Planned:
        origin, size = self._edges
        items: list[Item] = []
        failures: list[Job] = []
        bookmark = None
        deadline = time.monotonic() + _TURN_SECONDS
        try:
            while not self._finished:
                if items and self._place < self._done_end and self._place in self._done:
                    break  # a block's places are consecutive
                item = self._advance(scope)
                if item is not None:
                    items.append(item)
                    if len(items) >= hints.grain or (self._place - origin) % size == 0:
                        break
                    if time.monotonic() > deadline:
                        break
                elif not items and time.monotonic() > deadline:
                    break
            if items and not self._exhausted:
                bookmark = self._cursor.mark(self._place)
        except Exception as error:
            failures.append(Ready(Fetched([Failure.caught(error, scope.describe())])))
        jobs: list[Job] = []
        if items:
            first = self._place - len(items)
            places = range(first * self._world + self._rank, self._place * self._world, self._world)
            indices, values = map(list, zip(*items, strict=True))
            jobs.append(FetchSamples(self._epoch, first, places, indices, values))
        return Planned(jobs + failures, self._finished or bool(failures), bookmark)

    def _advance(self, scope: Scope) -> Item | None:
        """Read at most one item of the source. Gives the next undelivered item, if one came out."""
        item = None
        if not self._exhausted:
            item = self._read_own(scope)
            if item is not None and self._buffer is not None:
                item = self._buffer.swap(item)
        elif self._buffer is None or (item := self._buffer.drain()) is None:
            self._finished = True
            if self._place < self._done_end:
                raise StateError(
                    f"the stream ended after {self._place} items, but the state had got to item "
                    f"{self._done_end}; resume from the same data"
                )
        if item is None:
            return None
        self._place += 1
        replayed = self._place <= self._done_end and self._place - 1 in self._done
        return None if replayed else item

    def _read_own(self, scope: Scope) -> Item | None:
        index = self._index
        scope.begin(self._epoch, Stage.FETCH, (index,), (index,))
        value = self._cursor.next()
        if value is END:
            self._exhausted = True
            return None
        self._index += 1
        return (index, nest.snapshot(value)) if index % self._world == self._rank else None
