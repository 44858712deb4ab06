"""How a split names and asks for records. docs/architecture.md defines the terms."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataworkers.core.protocols import Task
from dataworkers.core.results import Dropped, Failure, Origin, OwnResult, Skip


class Visit(NamedTuple):
    """One reading of one shard. Data that has no shards counts as a single one."""

    source: int
    round: int  # how often the source has been repeated in this epoch
    turn: int  # among the shards that a split reads in a round
    shard: int


# These two are plain tuples, as there is one for each row, and they are pickled by the thousand.
Pointer = tuple[Visit, int, int, int, int]  # visit, record, which output, of how many, checksum
Sample = tuple[Any, int, int, Pointer]  # value, length, index, pointer


class Notice(NamedTuple):
    """Stands among the samples for one that will not come."""

    visit: Visit
    record: int
    output: int  # -1 if it comes before all of that record
    what: Skip | Dropped | Failure


Entry = Sample | Notice


@dataclass(slots=True)
class Want:
    """The records of one visit that a split has yet to ask for."""

    visit: Visit
    part: int  # it has the records whose number leaves this remainder
    parts: int
    start: int | None  # of all its records from there on
    earlier: list[int] = field(default_factory=list)  # single records, to be fetched again
    checks: dict[int, int] = field(default_factory=dict)  # the checksum at some records


@dataclass(slots=True)
class Mapped(OwnResult):
    entries: dict[int, list[Entry]]  # by part
    records: int
    nbytes: int


@dataclass(slots=True)
class Read(OwnResult):
    """What came of one read of a shard."""

    stop: int  # the next record's number
    ended: bool
    checksum: int  # at the record before `stop`
    samples: Mapped | Task  # or the task that is left to make them
    failure: Failure | None = None  # after those


@dataclass(slots=True)
class RecordRequest:
    """Asks for the next few records of a visit, for one split or for several that share it."""

    wants: list[Want]
    count: int
    is_local: bool  # whether they are read in this process, and so can be taken from the task
    maps: bool  # whether the worker that reads them also maps them
    stream: int  # the same in all requests that should be served by one open iterator
    open_streams: frozenset[int]  # any other of that worker's is no longer needed


class ReadTask(Task, Protocol):
    request: RecordRequest

    @property
    def has_records(self) -> bool: ...

    def take(self, finished: bool) -> Read:
        """The records that it has not yet given. Unless it has `finished`, it must have some."""


class Deal(Protocol):
    """How one source's records are dealt to the splits, in one epoch. It runs no user code."""

    pinned: bool  # whether a visit is read in order, by one worker that keeps it open
    by_reading_thread: bool = False
    independent: bool = False  # as for a `Reader`

    def turns(self, split: int) -> int:
        """How many visits that split makes in a round."""

    def share(self, split: int) -> float:
        """How much of the data that split has, in any unit, as far as is known unread."""
        return 1

    def want(self, split: int, round: int, turn: int) -> Want:
        """All that split's records of a visit."""

    def read(self, request: RecordRequest) -> ReadTask | Read:
        """The task that gives a `Read`, or that itself if the records are known by number."""

    def origin(self, index: int, pointer: Pointer) -> Origin: ...

    def describe(self, visit: Visit, record: int) -> str:
        """That record in words."""

    def close(self) -> None:
        """Free what the reading thread has open. Called on that thread."""
        return


class Broken(Exception):
    """A failure stands where the next sample should be."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
