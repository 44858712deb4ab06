"""The values that pass between plans, jobs, the window and the consumer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Protocol

from dataworkers.core.scope import Indices, Scope
from dataworkers.errors import EndOfData, WorkerError


class Job(Protocol):
    """Work for one worker. It holds no lock while it runs, and may call user code."""

    def run(self, recipe: Any, scope: Scope) -> Any: ...


class Abandoned(BaseException):
    """A job gave up because its scope was abandoned. It can be run again from its start."""


class Failure(NamedTuple):
    error: BaseException
    traceback: TracebackType | None
    where: str
    remark: str = ""
    summary: str = ""  # the error's repr, taken on the worker because it may be slow

    @classmethod
    def caught(cls, error: BaseException, where: str) -> Failure:
        """Wrap whatever a consumer's loop could mistake for the end of the data or the program."""
        cause = error
        if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
            cause = error.__cause__  # it escaped through a generator
        if isinstance(cause, (StopIteration, StopAsyncIteration, EndOfData)):
            hint = "only a Fetcher or Chunks function ends the data, by raising dw.EndOfData"
        elif isinstance(cause, (SystemExit, GeneratorExit)):
            hint = "user code cannot end a worker"
        else:
            return cls(error, error.__traceback__, where, summary=_summary(error))
        wrapped = WorkerError(f"{where} raised {cause!r}; {hint}")
        wrapped.__cause__ = cause
        return cls(wrapped, None, where, summary=repr(wrapped))


def _summary(error: BaseException) -> str:
    try:
        return repr(error)
    except Exception:
        return type(error).__name__


class Skip(NamedTuple):
    """A failure that may be stepped over. `place` is None if a batch covers its slot as filler."""

    place: int | None
    item: int | None
    failure: Failure


class Empty(NamedTuple):
    """An item that turned out to hold no rows."""

    place: int


class Dropped(NamedTuple):
    """Rows left out at the end of an epoch."""

    rows: int


class Bookmark(NamedTuple):
    """A stream's own state, taken when the items before `place` had been read."""

    place: int
    state: Any
    checksum: int | None = None  # of those items
    ahead: tuple[int, int] | None = None  # a later place, and the checksum there


@dataclass(slots=True)
class Coverage:
    """What delivering a batch adds to the position."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # whole items, by place
    parts: list[tuple[int, int, int, int]] = field(default_factory=list)  # place, start, stop, rows
    digest: tuple[int, int] | None = (
        None  # of a sampler's indices or a stream's items, up to a place
    )
    chunks: list[tuple[int, int]] = field(default_factory=list)  # unfinished: place and checksum
    carry: Any = None  # what the grouper needs to go on from here
    dropped_rows: int = 0


@dataclass(slots=True)
class Batch:
    value: Any
    rows: int  # real ones
    slots: int  # filler included
    indices: Indices | None  # -1 for filler
    nbytes: int
    coverage: Coverage | None
    epoch: int = 0  # these two are set on delivery
    step: int = 0


@dataclass(slots=True)
class Fetched:
    """What came of one fetch: rows for the grouper, and notices, in the order they arose."""

    entries: list[Any]
    items: int = 0  # its share of the buffer
    rows: int = 0
    nbytes: int = 0
    ends: bool = False  # the source, or this worker of a Fetcher, has no more
    idle: bool = False  # a Fetcher had nothing yet


class Ready(NamedTuple):
    """A job whose outcome is already known, and that only needs its turn in the order."""

    outcome: Fetched

    def run(self, recipe: Any, scope: Scope) -> Fetched:
        return self.outcome


class Hints(NamedTuple):
    """What a plan is told each time that it is asked for more."""

    delivered: int  # every place before this one has been delivered
    grain: int  # how many items make a job worth a thread crossing


class Planned(NamedTuple):
    jobs: list[Job]
    last: bool
    bookmarks: Sequence[Bookmark] = ()
    nbytes: int = 0  # of the items that the jobs already hold


class Plan(Protocol):
    """Says what to fetch. Only one worker reads it at a time."""

    cheap: bool  # it runs no user code, so it may be read ahead

    def read(self, scope: Scope, hints: Hints) -> Planned: ...

    def close(self) -> None:
        """It will not be read again. Called on the thread that read it, if that is still there."""


class Grouper:
    """Decides which fetched rows make which batch. Runs under the lock, so it copies nothing.

    `add` and `end` may raise `BatchError` or `StateError`, which then ends the epoch. This base
    serves fetches that give whole batches, and so add nothing.
    """

    def add(self, entry: Any) -> None:
        raise NotImplementedError

    def cut(self) -> Job | None:
        """The job that makes the next batch; None until more is added."""
        return None

    def skip(self, place: int | None) -> None:
        """The item at this place will never come."""

    def end(self) -> None:
        """Nothing more will come."""

    @property
    def dropped_rows(self) -> int:
        return 0
