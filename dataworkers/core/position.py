"""A position in an epoch: the set of places, and parts of places, that have been delivered."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from dataworkers.core.results import Bookmark, Carry, Coverage, Digest

ENDLESS = sys.maxsize


class Ranges:
    """A set of whole numbers, held as sorted half-open ranges that do not touch."""

    __slots__ = ("_edges",)

    def __init__(self, spans: Iterable[Iterable[int]] = ()) -> None:
        self._edges: list[int] = []  # start, stop, start, stop, ...
        for start, stop in spans:
            self.add(start, stop)

    def add(self, start: int, stop: int) -> None:
        edges = self._edges
        if edges and edges[-1] == start:
            edges[-1] = stop
        elif start < stop:
            low = bisect.bisect_left(edges, start)
            high = bisect.bisect_right(edges, stop)
            # An odd number of edges before a point means that it lies in a range.
            edges[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)

    def __contains__(self, number: int) -> bool:
        return bisect.bisect_right(self._edges, number) % 2 == 1

    @property
    def prefix(self) -> int:
        """The first number that is missing."""
        return self._edges[1] if self._edges and not self._edges[0] else 0

    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self._edges[::2], self._edges[1::2], strict=True))

    def gaps(self, limit: int = ENDLESS) -> Iterator[tuple[int, int]]:
        """The ranges below `limit` that are missing."""
        start = 0
        for low, high in [*self.spans(), (limit, limit)]:
            if start < min(low, limit):
                yield start, min(low, limit)
            start = high


class Unsaved(NamedTuple):
    """Stands for a stream's state that could not be had."""

    reason: str


@dataclass(slots=True, eq=False)
class Edge:
    """A stream's own state between two epochs: none, until a reader gets there and adds it."""

    states: list[Any] = field(default_factory=list)


class OwnProgress(Protocol):
    """A source's own account of what was delivered, if places cannot tell. It never changes."""

    @property
    def has_head_start(self) -> bool:
        """Whether an earlier run may have delivered some of this epoch, or all of it."""
        return False

    def in_epoch(self, epoch: int) -> OwnProgress | None:
        """What still holds when that epoch begins."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class Position:
    """What the consumer has received of one epoch. The same form serves any delivery order."""

    epoch: int
    began: int  # the epoch that user code sees; it lags only if a one-shot iterator is renumbered
    step: int = 0
    earlier_steps: int = 0  # of the epochs before
    skips: int = 0
    dropped_rows: int = 0  # for the stats only, so it is not saved
    length: int | None = None  # of the source, when the epoch began
    done: Ranges = field(default_factory=Ranges)
    parts: dict[int, tuple[int, Ranges]] = field(default_factory=dict)  # place: rows, those done
    digest: Digest | None = None
    chunks: dict[int, int] = field(default_factory=dict)  # place: checksum, if partly delivered
    loaded: bool = False  # from a state
    bookmarks: list[Bookmark] = field(default_factory=list)
    carry: Carry = None
    progress: OwnProgress | None = None
    opening: Edge = field(default_factory=Edge)
    closing: Edge = field(default_factory=Edge)
    latest: Coverage | None = None  # of the last batch, so that delivering one is a single store

    def catch_up(self) -> None:
        """Adopt `latest`. If Ctrl-C stops this halfway, it can be done again."""
        coverage = self.latest
        if coverage is None:
            return
        for start, stop in coverage.spans:
            self.done.add(start, stop)
        for place, start, stop, rows in coverage.parts:
            if place not in self.parts:
                self.parts[place] = (rows, Ranges())
            delivered = self.parts[place][1]
            delivered.add(start, stop)
            if delivered.prefix == rows or place in self.done:
                self.done.add(place, place + 1)
                del self.parts[place]
        if coverage.chunks or self.chunks:
            known = (*self.chunks.items(), *coverage.chunks)
            self.chunks = {place: crc for place, crc in known if place not in self.done}
        if coverage.digest and (not self.digest or coverage.digest > self.digest):
            self.digest = coverage.digest
        self.carry, self.progress = coverage.carry, coverage.progress or self.progress
        while len(self.bookmarks) > 1 and self.bookmarks[1].place <= self.done.prefix:
            del self.bookmarks[0]
        self.dropped_rows, self.latest = self.dropped_rows + coverage.dropped_rows, None

    @property
    def total_step(self) -> int:
        return self.earlier_steps + self.step

    def start_of(self, epoch: int, opening: Edge) -> Position:
        """Where that epoch begins, if it comes next."""
        progress = self.progress and self.progress.in_epoch(epoch)
        return Position(
            epoch, epoch, earlier_steps=self.total_step, progress=progress, opening=opening
        )

    @property
    def bookmark(self) -> Bookmark | None:
        """The latest one that skips nothing undelivered."""
        usable = [mark for mark in self.bookmarks if mark.place <= self.done.prefix]
        return usable[-1] if usable else None

    def copy(self) -> Position:
        self.catch_up()
        return replace(
            self,
            done=Ranges(self.done.spans()),
            parts={p: (rows, Ranges(done.spans())) for p, (rows, done) in self.parts.items()},
            bookmarks=list(self.bookmarks),
        )
