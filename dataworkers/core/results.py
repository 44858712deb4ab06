"""What tasks give back: batches, rows, and notices of what failed or was left out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

from dataworkers.core.scope import Indices
from dataworkers.errors import EndOfData, WorkerError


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
            cause = error.__cause__  # It has escaped through a generator.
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
    """Add a note, even to a frozen exception. Return False if it has that note already."""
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
    """A failure of one item, which `max_skips` may step over."""

    item: int | None
    failure: Failure


class Broken(Exception):
    """A failure stands where the next row should be. It ends the epoch."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Origin(NamedTuple):
    """Where a row comes from."""

    source: str | None
    """Its name in a `Mix`."""
    shard: Any
    """The file of `Shards`, the index of `Chunks`, or the series of `SlidingWindows`."""
    record: int
    """Its number in the shard, chunk or series, from 0, or else its index in the source."""


Origins = list[Origin | None] | list[list[Origin | None]]


def origins_in(source: Any) -> Callable[[int], Origin]:
    """Gives the origin of each index of a source. It keeps no dataset of the user's alive."""
    own = getattr(type(source), "__dataworkers_origins__", None)
    return own(source) if own else partial(Origin, None, None)


@dataclass(slots=True)
class Notes:
    """What delivering a batch adds to the stats, besides its rows."""

    skips: list[Skip] = field(default_factory=list)  # before it
    dropped_rows: int = 0
    cut_tokens: int = 0
    sources: Mapping[str, Sequence[int]] = field(default_factory=dict)  # their rows and tokens
    are_logged: bool = False  # These three are the consumer's.
    is_counted: bool = False
    skip_count: int = 0


@dataclass(slots=True)
class Batch:
    value: Any
    rows: int  # real ones
    slots: int  # filler included
    indices: Indices | None  # -1 for filler
    nbytes: int | None = None  # if that is known without a walk
    notes: Notes | None = None
    origins: Callable[[], Origins] | None = None  # if its indices do not tell
    has_indices: bool = True  # if not, they only mark the filler
    epoch: int = 0  # these three are set on delivery
    step: int = 0
    total_step: int = 0


class Ending(NamedTuple):
    """The end of an epoch, or the failure that ends it early, with what comes just before."""

    notes: Notes
    failure: Failure | None = None
