"""`Position`: how far an epoch has been delivered."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

ENDLESS = sys.maxsize
# A turn, a record and one of its outputs name a row within a round of a split.
Key = tuple[int, ...]
BEFORE = -(2**31)  # as an output, comes before all of its record
FIRST_KEY: Key = (0, 0, BEFORE)
K = TypeVar("K", int, tuple[int, ...])


class Ranges(Generic[K]):
    """A set of numbers or keys, held as the edges of half-open ranges. It never changes."""

    __slots__ = ("edges",)

    def __init__(self, edges: Iterable[K] = ()) -> None:
        self.edges: tuple[K, ...] = tuple(edges)  # start, stop, start, stop, ...

    def plus(self, spans: Iterable[Sequence[K]]) -> Ranges[K]:
        edges = list(self.edges)
        for start, stop in spans:
            if start < stop:
                low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
                # An odd number of edges before a point means that it lies in a range.
                edges[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)
        return Ranges(edges)

    def spans(self) -> list[tuple[K, K]]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))

    def gaps(self, start: K, stop: K) -> Iterator[tuple[K, K]]:
        """The ranges from `start` to `stop` that are missing."""
        for number in range(bisect.bisect_right(self.edges, start) // 2 * 2, len(self.edges), 2):
            if start >= stop:
                return
            if start < (end := min(self.edges[number], stop)):
                yield start, end
            start = max(start, self.edges[number + 1])
        if start < stop:
            yield start, stop

    def first_gap(self, start: K) -> K:
        """Return the first number or key that is missing. The set must hold none before `start`."""
        return self.edges[1] if self.edges and self.edges[0] == start else start


class Checksum(NamedTuple):
    """The running checksum of the first `items` items of a stream, sampler or shard."""

    items: int
    value: int


class Unsaved(NamedTuple):
    """Stands for a stream's own state that could not be had."""

    reason: str


class Bookmark(NamedTuple):
    """A stream's own state, taken when the items before `place` had been read."""

    place: int
    state: Any
    checksum: int | None = None  # of those items
    ahead: Checksum | None = None  # a few items later, by which a resume tests the state


@dataclass(slots=True, eq=False, weakref_slot=True)
class Edge:
    """A stream's own state between two epochs: none, until its reader gets there and adds it."""

    states: list[Any] = field(default_factory=list)


class Progress(Protocol):
    """A schedule's account of the rows that were delivered. It never changes."""

    @property
    def has_head_start(self) -> bool:
        """Whether other ranks may have delivered some of this epoch, or all of it."""
        return False

    @property
    def first_needed(self) -> int:
        """The number of the first item of a stream or `Fetcher` that is not wholly delivered."""

    def in_epoch(self, epoch: int) -> Progress | None:
        """What still holds when that epoch begins."""
        return None


class Position(NamedTuple):
    epoch: int
    began: int  # The epoch that user code sees. It lags only if a one-shot iterator is renumbered.
    opening: Edge
    closing: Edge  # Each run through an epoch has its own, so it also names that run.
    step: int = 0
    earlier_steps: int = 0  # of the epochs before
    skips: int = 0
    dropped_rows: int = 0  # for the stats only, so it is not saved
    length: int | None = None  # of the source, when the epoch began
    progress: Progress | None = None
    bookmarks: Sequence[Bookmark] = ()
    is_loaded: bool = False
    is_checked: bool = True  # whether what is read again must be as it was

    @classmethod
    def first(cls) -> Position:
        return cls(0, 0, Edge(), Edge())

    @property
    def total_step(self) -> int:
        return self.earlier_steps + self.step

    def start_of(self, epoch: int, opening: Edge) -> Position:
        """Where that epoch begins, if it comes next."""
        progress = self.progress and self.progress.in_epoch(epoch)
        return Position(epoch, epoch, opening, Edge(), 0, self.total_step, progress=progress)

    def following(self) -> Position:
        return self.start_of(self.epoch + 1, self.closing)
