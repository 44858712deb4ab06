"""What user code can ask about the call it is in: `context()` and `rng()`."""

from __future__ import annotations

import enum
import struct
import threading
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from dataworkers.errors import WorkerError

T = TypeVar("T")
Indices = Sequence[int] | NDArray[np.int64]


class Stage(enum.Enum):
    """A kind of user code. The values key the random draws, so they must never change."""

    WORKER_CONTEXT = -2
    SAMPLER = -1
    FETCH = 0
    MAP = 1
    GETITEMS = 2
    COLLATE = 3
    TRANSFORM = 4

    @property
    def label(self) -> str:
        return "__getitems__" if self is Stage.GETITEMS else self.name.lower()


_FETCH = Stage.FETCH


@dataclass(frozen=True, slots=True)
class Context:
    """Where user code is running. `index` is None in a `Fetcher` and in code that gets a batch.

    In `Shards` it is the record's number in its shard. `source` is a name in a `Mix`, or None.
    """

    epoch: int
    index: int | None
    worker_id: int
    resource: Any
    source: str | None = None


class Reading(NamedTuple):
    """The loader's terms for the shard that is being read."""

    retries: int
    skip: Callable[[Exception], None]  # counts a bad record, or raises its error


class Closable(Protocol):
    def close(self) -> None: ...


class Seeder(Protocol):
    def seed(self, scope: Scope, refetchable: bool) -> None:
        """Seed the global generators for the call that comes next."""

    def skips_items(self) -> bool:
        """Whether the items that come next, which can be fetched again, may go unseeded."""


class Awaiter(Protocol):
    """Runs a loader's async code on the event loop."""

    running: dict[Scope, Any]  # the asyncio task of each call that is awaited, oldest first

    def gather(self, scope: Scope, fetch: Callable[[int], Any]) -> Awaitable[list[Answer]]:
        """Call `fetch` now for each row of `scope`. The result awaits those calls and `map`."""

    def wait_for(self, awaitable: Awaitable[T], scope: Scope | None) -> T:
        """Block until the event loop has its result, or `scope` is abandoned."""

    def close_with(self, awaitable: Awaitable[None]) -> None:
        """Run a clean-up as `wait_for` does. A finaliser may call this on the loop's own thread."""


@dataclass(slots=True, eq=False)
class Answer:
    """What came of one row's async calls."""

    scope: Scope
    item: Any = None  # what the source gave
    mapped: Any = None
    error: BaseException | None = None  # in the stage at which `scope` stands


class Subject(NamedTuple):
    """The arguments of `Scope.begin`, for work that goes on in another task."""

    epoch: int
    stage: Stage
    places: Indices
    indices: Indices
    noun: str
    offset: int


class Scope:
    """What one worker is doing.

    Moving to the next item is a single store to `row`, so `context()` and `rng()` cost nothing
    until they are called.
    """

    abandoned = False  # set by another thread: the result is no longer wanted

    def __init__(self, worker_id: int, seed: int, rank: int) -> None:
        self.worker_id = worker_id
        self.resource: Any = None
        self.has_only_copy = False  # of the rows in hand, so it must not give them up
        self.fatal: dict[int | None, str] = {}  # items that killed the worker before, and how
        self.has_changed: Callable[[], object] = bool  # the user's objects, under a guard
        self.seeder: Seeder | None = None
        self.awaiter: Awaiter | None = None
        self.answers: Sequence[Answer] | None = None  # for the rows in hand, once they are awaited
        self.earlier_calls, self.is_fetching = 0, False
        self.reading: Reading | None = None
        # Held weakly, as an idle worker must keep no user object alive.
        self.open_shards: weakref.ref[Closable] | None = None
        self.source: str | None = None  # of the item in hand, in a Mix
        self.first_index = 0  # of that source, if the Mix numbers all its sources' items as one
        self._seed = seed
        self._rank = rank
        self._generator: np.random.Generator | None = None
        self.begin(0, Stage.WORKER_CONTEXT, (0,), ())

    def begin(
        self,
        epoch: int,
        stage: Stage,
        places: Indices,
        indices: Indices,
        noun: str = "item",
        offset: int = 0,
    ) -> None:
        """Start on items that have these `places` in the epoch and `indices` in the source.

        `offset` tells apart pieces of work that begin at the same place.
        """
        self.epoch = epoch
        self.stage = stage
        self.places = places
        self.indices = indices
        self.noun = noun
        self.offset = offset
        if self.is_fetching:
            self.earlier_calls += self.row + 1
        self.is_fetching = stage is _FETCH
        self.row: int = 0
        self._drawing_for: tuple[Stage, int] | None = None

    def for_row(self, row: int) -> Scope:
        """A scope of its own for one call, which runs beside others."""
        own = Scope(self.worker_id, self._seed, self._rank)
        own.begin(self.epoch, self.stage, self.places, self.indices, self.noun, self.offset)
        own.row, own.resource, own.source = row, self.resource, self.source
        return own

    def restart_draws(self) -> None:
        """Have the call in hand, which is being made again, draw the same numbers."""
        self._drawing_for = None

    @property
    def calls(self) -> int:
        """The items that it has begun to fetch. Another thread may be told a few too many."""
        return self.earlier_calls + (self.row + 1 if self.is_fetching else 0)

    @property
    def has_drawn(self) -> bool:
        """Whether the call for the item in hand has used `rng()`."""
        return self._drawing_for == (self.stage, self.row)

    @property
    def subject(self) -> Subject:
        return Subject(self.epoch, self.stage, self.places, self.indices, self.noun, self.offset)

    @property
    def index(self) -> int | None:
        on_one_item = self.stage in (Stage.FETCH, Stage.MAP) and self.row < len(self.indices)
        return int(self.indices[self.row]) if on_one_item else None

    def check_fatal(self) -> None:
        """Fail the item in hand, rather than let it kill this worker too."""
        if self.fatal and self.index in self.fatal:
            raise WorkerError(self.fatal[self.index])

    def describe(self) -> str:
        """The work in hand, in words, such as "map of item 5"."""
        if self.stage is Stage.WORKER_CONTEXT:
            return f"worker_context of worker {self.worker_id}"
        if self.stage is Stage.SAMPLER:
            return "planning the order"
        stage, index = self.stage.label, self.index
        if index is not None:
            return f"{stage} of {self.noun} {index}"
        if not len(self.indices):
            return f"{stage} of a chunk on worker {self.worker_id}"
        return f"{stage} of {name_items(self.noun, self.indices)}"

    def draw_key(self) -> bytes:
        """All that the draws of the call in hand depend on."""
        per_item = self.stage in (Stage.FETCH, Stage.MAP)
        place, rank = (self.places[self.row], 0) if per_item else (self.places[0], self._rank)
        # Fixed-width words: no two keys can run together into the same entropy.
        return struct.pack(
            "<6Q", self._seed, self.epoch, self.stage.value, place, self.offset, rank
        )

    def generator(self) -> np.random.Generator:
        stage = self.stage
        if stage.value < 0:
            raise RuntimeError(
                f"dw.rng() belongs to an item or a batch, and there is none in {self.describe()}; "
                "seed a generator of your own there"
            )
        row = self.row if stage in (Stage.FETCH, Stage.MAP) else 0
        if self._generator is None or self._drawing_for != (stage, row):
            words = np.frombuffer(self.draw_key(), "<u4").astype(np.uint32)
            self._generator = np.random.Generator(np.random.PCG64(np.random.SeedSequence(words)))
            self._drawing_for = (stage, row)
        return self._generator


def name_items(noun: str, indices: Indices) -> str:
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    more = f", ... ({len(indices)} in all)" if len(indices) > 8 else ""
    return f"{noun}s {', '.join(map(str, indices[:8]))}{more}"


class _Current(threading.local):
    scope: Scope | None = None


current = _Current()
# On the event loop, one thread runs the calls of many scopes.
awaited_scope: ContextVar[Scope | None] = ContextVar("dataworkers.scope", default=None)


def scope_in_hand() -> Scope | None:
    return current.scope or awaited_scope.get()


def _scope(caller: str) -> Scope:
    if (scope := scope_in_hand()) is None:
        raise RuntimeError(
            f"dw.{caller}() works only in code that a loader calls: the source, map, collate or "
            "transform. To try that code on your own thread, use dw.Loader(..., workers=0)"
        )
    return scope


def context() -> Context:
    """The epoch, item, worker and worker's resource of the call in progress."""
    scope = _scope("context")
    if (index := scope.index) is None:
        return Context(scope.epoch, None, scope.worker_id, scope.resource)
    index -= scope.first_index
    return Context(scope.epoch, index, scope.worker_id, scope.resource, scope.source)


def rng() -> np.random.Generator:
    """The random generator of the item or batch in hand; repeated calls continue it.

    It depends only on the seed, the epoch, the stage and the place in the epoch's order. A
    batch's generator also differs by rank.
    """
    return _scope("rng").generator()
