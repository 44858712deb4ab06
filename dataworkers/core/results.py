"""What tasks give back: batches, rows, and notices of what failed or was left out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dataworkers.core.scope import Indices
from dataworkers.errors import EndOfData, WorkerError

if TYPE_CHECKING:
    from dataworkers.core.position import OwnProgress
    from dataworkers.core.protocols import Task

Digest = tuple[int, int]  # a place, and the checksum of a sampler or stream up to there
# What a batcher needs to go on from a position: each lane's place and step, or a pool's next row.
Carry = Sequence[Sequence[int] | None] | int | None


class Abandoned(BaseException):
    """A task gave up because its result was no longer wanted. It can be run again."""


class Failure(NamedTuple):
    error: BaseException
    traceback: TracebackType | None
    where: str
    remark: str = ""
    summary: str = ""  # the error's repr, taken on the worker because it may be slow
    in_process: bool = False  # whether a worker process had it, and lived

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


def add_note(error: BaseException, note: str) -> bool:
    """False if it has that note already. A frozen exception would refuse its own `add_note`."""
    notes = vars(error).setdefault("__notes__", [])
    if note in notes:
        return False
    notes.append(note)
    return True


def _summary(error: BaseException) -> str:
    try:
        text = repr(error)
        # The repr of aiohttp's errors lists the request's headers, with any token.
        return f"{type(error).__name__}({error})" if "headers=" in text else text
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
    ahead: Digest | None = None  # the checksum a few items later, which a resume compares


@dataclass(slots=True)
class Coverage:
    """What delivering a batch adds to the position."""

    spans: list[tuple[int, int]] = field(default_factory=list)  # whole items, by place
    digest: Digest | None = None
    parts: list[tuple[int, int, int, int]] = field(default_factory=list)  # place, start, stop, rows
    chunks: list[tuple[int, int]] = field(default_factory=list)  # unfinished: place and checksum
    carry: Carry = None
    dropped_rows: int = 0
    progress: OwnProgress | None = None

    def add_digest(self, digest: Digest | None) -> None:
        if digest is not None:
            self.digest = max(digest, self.digest or digest)


class BatchCounts(NamedTuple):
    """What delivering a batch adds to the stats, besides its rows."""

    cut_tokens: int = 0
    sources: Mapping[str, Sequence[int]] = {}  # the rows and tokens of each in a Mix


class Origin(NamedTuple):
    """Where a row comes from."""

    source: str | None
    """Its name in a `Mix`."""
    shard: Any
    """The file of `Shards`, or the index of `Chunks`."""
    record: int
    """Its number in the shard or chunk, from 0, or else its index in the source."""


Origins = list[Origin | None] | list[list[Origin | None]]


@dataclass(slots=True)
class Batch:
    value: Any
    rows: int  # real ones
    slots: int  # filler included
    indices: Indices | None  # -1 for filler
    coverage: Coverage | None
    nbytes: int | None = None  # known once it is finished
    epoch: int = 0  # these three are set on delivery
    step: int = 0
    total_step: int = 0
    counts: BatchCounts | None = None
    origins: Callable[[], Origins] | None = None  # if its indices do not tell
    has_indices: bool = True  # if not, they only mark the filler


class Block(Protocol):
    """Rows that were fetched together, and are not yet in a batch: samples, or a chunk."""

    __slots__ = ()

    @property
    def rows(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def cover(self, start: int, stop: int, coverage: Coverage) -> None:
        """Add what delivering these rows means for the position."""


Piece = tuple[Block, int, int]  # a block, and a range of its rows
Entry = Piece | Batch | Failure | Skip | Empty | Dropped


@dataclass(slots=True)
class Fetched:
    """What came of one fetch, in the order in which it arose."""

    entries: list[Entry]
    items: int = 0  # its share of the buffer
    rows: int = 0
    nbytes: int = 0
    ends: bool = False  # the source, or this worker of a Fetcher, has no more
    idle: bool = False  # a Fetcher had nothing yet

    @classmethod
    def of_batch(cls, batch: Batch, before: Sequence[Entry] = ()) -> Fetched:
        return cls([*before, batch], 1, batch.rows, batch.nbytes or 0)

    @classmethod
    def of_outcome(cls, outcome: Outcome | Task) -> Fetched:
        """That of a fetch that was not abandoned. A failure takes its place in the order."""
        fetched = cls([outcome]) if type(outcome) is Failure else outcome
        assert type(fetched) is Fetched
        return fetched


class Planned(NamedTuple):
    """What came of one read of a plan."""

    tasks: list[Task]
    last: bool
    items: int = 1  # the share of the buffer that they take until they have run
    nbytes: int = 0  # of the samples that they already hold
    bookmarks: Sequence[Bookmark] = ()


class Attempts(NamedTuple):
    """What came of one part of a fetch that several workers share: samples and failures."""

    values: list[Any]


class OwnResult:
    """What came of a task, in a form that only its own reader knows."""

    __slots__ = ()


Result = Fetched | Batch | Planned | Attempts | OwnResult
Outcome = Result | Failure | Abandoned
