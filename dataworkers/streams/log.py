"""One epoch of a stream, whose items are kept until they are delivered.

So the work ahead can be dropped and done again, as for any other source, with no second reading.
"""

from __future__ import annotations

import itertools
import operator
import struct
import threading
from array import array
from collections import deque
from collections.abc import Container, Sequence, Sized
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from dataworkers.assembly.checksums import record_checksum
from dataworkers.assembly.copies import snapshot
from dataworkers.core.position import ENDLESS, Bookmark, Checksum, Position, Unsaved
from dataworkers.core.results import Failure
from dataworkers.core.scope import Scope, Stage
from dataworkers.errors import StateError, WorkerError
from dataworkers.streams.cursor import Cursor
from dataworkers.streams.stream import END, Stream, is_about_threads

# A stream's own state may leave out what it has buffered. So a bookmark is used only once this many
# items after it are known, by which a resume can tell.
_ITEMS_AFTER_BOOKMARK = 8
_NUMBERS = range(ENDLESS)
_runs = itertools.count()
_THREAD_REMARK = (
    "A worker's thread reads the stream. Open a connection inside the generator function, or pass "
    "workers=0."
)


class Wanted(NamedTuple):
    """The items to keep: those from `first` on whose number leaves one of these remainders."""

    first: int
    parts: int = 1
    remainders: Container[int] = (0,)
    checks: Sequence[Checksum] = ()  # which must hold before any item is used
    head: int = 0  # So many at the start are kept for good.


class StreamLog:
    """Keeps a stream's items. One thread at a time reads on; any may take those before `stop`."""

    def __init__(self, stream: Stream, start: Position, wanted: Wanted, on_workers: bool) -> None:
        self.items: dict[int, Any] = {}
        self.checksums: dict[int, int] = {}  # of the items up to and including each
        self.stop = 0
        self.has_ended = False
        self.failure: Failure | None = None  # which stands after the last item
        self.bookmarks = list(start.bookmarks)
        self.stated_length: int | None = None  # while its own epoch was the stream's
        self._stream, self._wanted, self._epoch = stream, wanted, start.began
        self._run = next(_runs)
        self._edges = start.opening.states, start.closing.states
        self._turn = threading.RLock() if stream.is_function else stream.turn
        self._isolation = stream.isolation(start.began, on_workers)
        self._length = start.length or 0
        self.forgotten = max(wanted.first, wanted.head)
        self._unconfirmed: deque[Bookmark] = deque()
        self._takes_bookmarks = stream.role == "source"
        self._reader: Scope | None = None
        self._is_interrupted = self._has_moved = False
        self.kept = 0  # how many items it has ever held
        self._open(self.bookmarks[-1] if self.bookmarks else None, wanted.checks)

    def _open(self, bookmark: Bookmark | None, checks: Sequence[Checksum]) -> None:
        self._cursor = Cursor(
            self._stream, self._run, self._epoch, *self._edges, self._isolation, bookmark
        )
        self._bookmark, self._count, self._checksum = bookmark, 0, 0
        if bookmark is not None:
            self._count, self._checksum = bookmark.place, bookmark.checksum or 0
            checks = [*checks, *filter(None, [bookmark.ahead])]
        self._checks = sorted({check for check in checks if check.items > self._count})

    def forget(self, before: int) -> None:
        """Free the items before this one, which have been delivered."""
        for number in range(self.forgotten, before := min(before, self.stop)):
            self.items.pop(number, None)
            self.checksums.pop(number, None)
        self.forgotten = max(self.forgotten, before)
        while len(self.bookmarks) > 1 and self.bookmarks[1].place <= before:
            del self.bookmarks[0]

    def read_on(self, scope: Scope, stop: int) -> None:
        """Read until there are `stop` items, or the stream has ended or failed."""
        with self._turn:
            if self.has_ended:
                return
            self._has_moved |= self._reader not in (None, scope)
            self._reader = scope
            is_source = self._stream.role == "source"
            scope.begin(
                self._epoch, Stage.FETCH if is_source else Stage.SAMPLER, _NUMBERS, _NUMBERS
            )
            try:
                if self._is_interrupted:
                    self._begin_again(is_source and not self._stream.one_shot)
                try:
                    self._isolation.run(self._read, scope, stop)
                except Exception as error:
                    # A stop and a start give it another thread, and it may be tied to the first.
                    if not self._has_moved or self._stream.one_shot or not is_about_threads(error):
                        raise
                    self._has_moved = False
                    self._begin_again(True)
                    self._isolation.run(self._read, scope, stop)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                remark = _THREAD_REMARK if is_about_threads(error) else ""
                self.failure = Failure.caught(error, scope.describe())._replace(remark=remark)
                self.has_ended = True

    def _begin_again(self, may_replay: bool) -> None:
        if not may_replay:
            raise WorkerError(
                f"Ctrl-C interrupted the {self._stream.role}, which cannot go on from there; call "
                "load_state_dict with this loader's state to replay it, on a fresh iterator if it "
                "is one"
            )
        # A new isolation draws the same numbers as the first pass did.
        self._isolation = self._stream.isolation(self._epoch, self._isolation.own_variables)
        self._open(self._bookmark, [*self._checks, Checksum(self._count, self._checksum)])

    def _read(self, scope: Scope, stop: int) -> None:
        first, parts, remainders, _, head = self._wanted
        is_source = self._stream.role == "source"
        while (self._checks or self.stop < stop) and not self.has_ended and not scope.abandoned:
            scope.row = number = self._count
            self._is_interrupted = True
            if (item := self._cursor.next()) is END:
                self._end()
            else:
                if is_source:
                    crc = record_checksum(item, self._checksum)
                else:
                    item, crc = self._indices_in(item)
                is_wanted = number < head or (number >= first and number % parts in remainders)
                if is_wanted and number >= self.stop:
                    self.items[number] = snapshot(item) if is_source else item
                    self.checksums[number], self.kept = crc, self.kept + 1
                self._count, self._checksum = number + 1, crc
                if self._checks:
                    self._compare()
                if not self._checks:
                    self.stop = max(self.stop, self._count)
                if self._unconfirmed:
                    self._confirm(self._count - _ITEMS_AFTER_BOOKMARK)
            self._is_interrupted = False
            if self.stated_length is None and not is_source:
                origin = self._stream.origin
                self.stated_length = len(origin) if isinstance(origin, Sized) else None
        if self._takes_bookmarks and not self._checks:
            self._take_bookmark()

    def _indices_in(self, item: Any) -> tuple[Any, int]:
        """A sampler's index or a batching's list of them, and the checksum up to there."""
        if self._stream.role == "sampler":
            index = _checked_index("sampler", self._length, item)
            return index, crc32(struct.pack("<q", index), self._checksum)
        indices = _checked_indices(self._length, item)
        return indices, crc32(np.append(indices, -1).astype("<i8").tobytes(), self._checksum)

    def _end(self) -> None:
        reached = max([self._wanted.first, *(check.items for check in self._checks)])
        if self._count < reached and (self._checks or self._wanted.parts == 1):
            self._replay_or_refuse(f"it ended after {self._count} items, and had {reached} or more")
        else:
            self._confirm(self._count - 1)
            self.has_ended = True

    def _compare(self) -> None:
        while self._checks and self._checks[0].items == self._count:
            if self._checks.pop(0).value != self._checksum:
                self._replay_or_refuse(
                    f"its first {self._count} items are not those that it gave before"
                )

    def _replay_or_refuse(self, how: str) -> None:
        """Replay from the epoch's start if the stream's own state misled it, or else give up."""
        if self._stream.role != "source":
            raise StateError(
                f"the {self._stream.role} gave other indices than when the state was saved; make "
                "its order depend only on the epoch that set_epoch gives it, or use shuffle=True"
            )
        if self._bookmark is None or self._stream.one_shot:
            raise StateError(
                f"the stream is not as it was when the state was saved: {how}. Resume from the "
                "same data, in an order and with values that depend only on the epoch and "
                "dw.rng(); or go on with the next epoch, by set_epoch"
            )
        self._takes_bookmarks, self.bookmarks = False, []
        if self._isolation.draws is not None:
            self._isolation.draws.restart()
        self._open(None, self._wanted.checks)

    def _take_bookmark(self) -> None:
        self.bookmarks += self._cursor.take_opening_mark()
        mark = None if self.has_ended else self._cursor.mark(self._count, self._checksum)
        draws = None if self._stream.one_shot else self._isolation.draws
        if mark is not None and draws is not None and draws.has_drawn():
            self._takes_bookmarks = False  # Only a replay brings the generators back to here.
        elif mark is not None:
            (self.bookmarks if isinstance(mark.state, Unsaved) else self._unconfirmed).append(mark)

    def _confirm(self, up_to: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].place <= up_to:
            ahead = Checksum(self._count, self._checksum)
            self.bookmarks.append(self._unconfirmed.popleft()._replace(ahead=ahead))


def _checked_index(role: str, length: int, value: Any) -> int:
    try:
        index = operator.index(value)
    except TypeError:
        raise TypeError(
            f"the {role} gave {value!r}, which is not an index; pass lists of indices as batching="
        ) from None
    if not 0 <= index < length:
        raise IndexError(
            f"the {role} gave index {index}, but the source has {length} items; "
            f"give indices from 0 to {length - 1}"
        )
    return index


def _checked_indices(length: int, value: Any) -> np.ndarray[Any, np.dtype[np.int64]]:
    try:
        indices = np.array(array("q", iter(value)), np.int64)
    except (TypeError, OverflowError):
        raise TypeError(
            f"the batching gave {value!r}, which is not a list of indices; pass single indices as "
            "sampler="
        ) from None
    if not len(indices):
        raise ValueError("the batching gave an empty list; leave empty batches out")
    for index in indices[(indices < 0) | (indices >= length)]:
        _checked_index("batching", length, index)
    return indices
