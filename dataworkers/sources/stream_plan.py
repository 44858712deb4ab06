"""The plan of a stream, which can only be made by reading it: shard, shuffle, check, hand out.

A running checksum covers the items in the order of their places. A resumed pass hands out nothing
until it has met the checksums of the pass that was saved.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.core.position import Position, Ranges, Unsaved
from dataworkers.core.protocols import Task
from dataworkers.core.results import Bookmark, Failure, Planned
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import StateError
from dataworkers.options import Options
from dataworkers.sources.cursor import Cursor
from dataworkers.sources.iteration import END, Stream, is_about_threads
from dataworkers.sources.plan_reader import Hints, Plan
from dataworkers.sources.shuffle_buffer import Item, ShuffleBuffer
from dataworkers.work.samples import MapSamples, Samples
from dataworkers.work.tasks import Known

_FETCH = Stage.FETCH
_TURN_SECONDS = 0.002  # after this long a reader hands over what it has, and can notice a stop
# Handing a task to a process costs so many times as much as to a thread.
_COST_OF_PROCESS, _ITEMS_FOR_PROCESS = 16, 64
# A stream's own state may leave out what it has buffered. So a bookmark is used only once this many
# items after it are known, by which a resume can tell.
_ITEMS_AFTER_BOOKMARK = 8
_THREAD_REMARK = (
    "A worker's thread reads the stream. Open a connection inside the generator function, or pass "
    "workers=0."
)


# A place, the item's index and value, and the checksum up to and including it.
_ReadItem = tuple[int, int, Any, int | None]


class StreamPlan(Plan):
    """Places count this rank's items as they leave the shuffle buffer."""

    runs_user_code = True

    def __init__(
        self, options: Options, stream: Stream, position: Position, keeps_items: bool
    ) -> None:
        """If it `keeps_items` until they are delivered, it can hand them out again."""
        self._options = options
        self._stream = stream
        self._position = position
        self._handed_out: deque[_ReadItem] | None = deque() if keeps_items else None
        self._is_taking_back = False
        self._failure: Failure | None = None
        self._rank, self._world = options.rank, options.world_size
        self._isolation = stream.isolation(position.began, options.workers > 0)
        self._leave_out(position.done)
        self._marks = not options.shuffle_buffer
        self._marked_at = 0
        self._read_end = 0  # every place before this has been handed out, or is about to be
        self._ready: deque[_ReadItem] = deque()
        self._unconfirmed: deque[Bookmark] = deque()
        self._confirmed: list[Bookmark] = []
        self._reader: Scope | None = None
        self._moved = False  # to another thread, by a stop and a start
        start = position.bookmark
        self._begin(start, position.digest, start and start.ahead)
        self.resize(position.done.prefix, options.batch_size or 1)

    def _leave_out(self, done: Ranges) -> None:
        self._done, self._done_end = done, max((stop for _, stop in done.spans()), default=0)

    def take_back(self, options: Options, done: Ranges) -> None:
        """From the next read on, hand out again the items that are not `done`."""
        self._options, self._is_taking_back = options, True
        self._leave_out(done)

    def _begin(self, start: Bookmark | None, *expected: tuple[int, int] | None) -> None:
        """Read from `start`, or from the epoch's first item, and compare at these places."""
        options, position = self._options, self._position
        self._cursor = Cursor(self._stream, position, self._isolation, start)
        self._start = start
        self._buffer = None
        if options.shuffle_buffer:
            key = (options.seed, position.began, self._rank)
            self._buffer = ShuffleBuffer(options.shuffle_buffer, *key)
        # The checksum is None after a bookmark from a release that took none.
        self._place, self._checksum = (start.place, start.checksum) if start else (0, 0)
        self._index = (self._place - 1) * self._world + self._rank + 1 if self._place else 0
        known = [] if self._checksum is None else filter(None, expected)
        self._expected = sorted({pair for pair in known if pair[0] > self._place})
        self._exhausted = self._finished = False

    def resize(self, delivered: int, batch_size: int) -> None:
        """Keep each block within a batch, which then never waits for an item after it.

        Skips move the edges of batches, so then each block is a single item.
        """
        self._batch_size = batch_size
        self._edges = (0, 1) if self._options.max_skips else (delivered, batch_size)

    def close(self) -> None:
        self._cursor.close()

    def read(self, scope: Scope, hints: Hints) -> Planned:
        self._moved |= self._reader not in (None, scope)
        self._reader = scope
        # Another consumer may be in a read for the buffer that was dropped.
        if self._is_taking_back and not scope.abandoned and (kept := self._handed_out) is not None:
            self._ready.extendleft(item for item in reversed(kept) if item[0] not in self._done)
            self._handed_out, self._is_taking_back = deque(), False
        block: list[_ReadItem] = []
        try:
            self._isolation.run(self._read_block, scope, hints.grain, block)
        except Exception as error:
            failure = Failure.caught(error, scope.describe())
            if is_about_threads(error):
                failure = failure._replace(remark=_THREAD_REMARK)
            self._failure, self._finished, self._expected = failure, True, []
            self._ready.clear()
        tasks: list[Task] = []
        nbytes = 0
        if block:
            self._keep(block, hints.delivered)
            first, stop = block[0][0], block[-1][0] + 1
            places = range(first * self._world + self._rank, stop * self._world, self._world)
            _, indices, values, checksums = map(list, zip(*block, strict=True))
            nbytes = size_of(values)
            checksums = [] if checksums[0] is None else checksums
            samples = Samples(first, values, indices, nbytes, None, checksums)
            tasks.append(MapSamples(self._position.began, places, samples))
        bookmarks, self._confirmed = self._cursor.take_opening_mark() + self._confirmed, []
        last = self._finished and not self._ready
        if last and self._failure is not None:
            tasks.append(Known(self._failure))
        return Planned(tasks, last, len(block) or 1, nbytes, bookmarks)

    def _keep(self, block: list[_ReadItem], delivered: int) -> None:
        if (kept := self._handed_out) is not None:
            while kept and kept[0][0] < delivered:
                kept.popleft()
            # A process gets copies, but in the loop's thread `map` may change the items themselves.
            kept += block if self._options.workers else snapshot(block)

    def _read_block(self, scope: Scope, grain: float, block: list[_ReadItem]) -> None:
        """Fill `block` with undelivered items from consecutive places."""
        origin, size = self._edges
        if self._options.workers and not self._options.on_threads:
            grain, size = _COST_OF_PROCESS * grain, self._options.batch_size or _ITEMS_FOR_PROCESS
        ready, deadline = self._ready, time.monotonic() + _TURN_SECONDS
        while True:
            if not ready or self._expected:
                if self._finished:
                    break
                try:
                    self._advance(scope)
                except Exception as error:
                    if not self._replay_on_this_thread(error):
                        raise
            if ready and not self._expected:
                block.append(ready.popleft())
                stop = block[-1][0] + 1
                if len(block) > grain or (stop - origin) % size == 0:
                    break
                if stop < self._done_end and stop in self._done:
                    break
            if time.monotonic() > deadline:
                break
        if block and self._marks and not ready and not self._exhausted:
            self._mark()

    def _mark(self) -> None:
        place, origin, size = self._place, self._edges[0], self._batch_size
        if (place - origin) // size == (self._marked_at - origin) // size:
            return  # one for each batch is enough
        self._marked_at = place
        bookmark = self._cursor.mark(place, self._checksum)
        if bookmark is not None:
            uncheckable = self._checksum is None or isinstance(bookmark.state, Unsaved)
            (self._confirmed if uncheckable else self._unconfirmed).append(bookmark)

    def _confirm(self, up_to: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].place <= up_to:
            assert self._checksum is not None
            bookmark = self._unconfirmed.popleft()
            self._confirmed.append(bookmark._replace(ahead=(self._place, self._checksum)))

    def _replay_on_this_thread(self, error: Exception) -> bool:
        """Begin again, if a stop and a start have moved a stream that is tied to its thread."""
        if not self._moved or self._stream.one_shot or not is_about_threads(error):
            return False
        self._moved = False
        reached = None if self._checksum is None else (self._place, self._checksum)
        self._read_end = max(self._read_end, self._place)
        self._begin(self._start, reached, *self._expected)
        return True

    def _advance(self, scope: Scope) -> None:
        """Read at most one item of the source."""
        item = None
        if not self._exhausted:
            item = self._read_own(scope)
            if item is not None and self._buffer is not None:
                item = self._buffer.swap(item)
        elif self._buffer is None or (item := self._buffer.drain()) is None:
            self._finish()
        if item is None:
            return
        place = self._place
        self._place = place + 1
        if self._checksum is not None:
            self._checksum = checksum(item[1], self._checksum)
        if place >= self._read_end and not (place < self._done_end and place in self._done):
            self._ready.append((place, item[0], item[1], self._checksum))
        if self._unconfirmed and not self._expected:
            self._confirm(self._place - _ITEMS_AFTER_BOOKMARK)
        if self._expected and self._expected[0][0] == self._place:
            if self._expected[0][1] == self._checksum:
                del self._expected[0]
            else:
                self._replay_or_refuse(
                    f"its first {self._place} items are not those that it gave then"
                )

    def _finish(self) -> None:
        reached = max([self._done_end, *(place for place, _ in self._expected)])
        if self._place < reached:
            self._replay_or_refuse(
                f"it ended after {self._place} items, and had got to item {reached}"
            )
        else:
            self._finished = True
            self._confirm(self._place - 1)

    def _replay_or_refuse(self, how: str) -> None:
        """Replay from the epoch's start if the stream's own state misled it, or else give up."""
        self._ready.clear()
        if self._start is None or self._stream.one_shot:
            raise StateError(
                f"the stream is not as it was when the state was saved: {how}. Resume from the "
                "same data, in an order and with values that depend only on the epoch and "
                "dw.rng(); or go on with the next epoch, by set_epoch"
            )
        self._marks = False
        if self._isolation.draws is not None:
            self._isolation.draws.restart()
        self._begin(None, self._position.digest)

    def _read_own(self, scope: Scope) -> Item | None:
        index = self._index
        scope.begin(self._position.began, _FETCH, (index,), (index,))
        value = self._cursor.next()
        if value is END:
            self._exhausted = True
            return None
        self._index = index + 1
        if index % self._world != self._rank:
            return None
        return index, snapshot(value)
