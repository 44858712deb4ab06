"""The user's functions, and the usual way to call them: for items, and to finish a batch."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol

from dataworkers.assembly import nest
from dataworkers.assembly.chunk import Chunk, Layout, LayoutCheck, read_chunk
from dataworkers.assembly.copies import copy_for_map, keep_identities, snapshot
from dataworkers.assembly.memory import Recycler
from dataworkers.batching.collators import Collator
from dataworkers.core.functions import getitems_of, is_async, yields
from dataworkers.core.items import Items
from dataworkers.core.position import Edge
from dataworkers.core.results import Batch
from dataworkers.core.retries import retrying
from dataworkers.core.scope import Scope, Stage
from dataworkers.core.unfit import Doubts
from dataworkers.device import Mover
from dataworkers.environment.seeding import Seeding
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import Reach
from dataworkers.streams.stream import Stream

_FETCH, _MAP, _COLLATE = Stage.FETCH, Stage.MAP, Stage.COLLATE
_LOCAL = {"mover", "settings", "stream", "keeps_rows", "logs", "memory", "alerts", "likely_layout"}
_LOCAL |= {"open_shards", "layouts", "doubts"}
_AFTER_SOURCE = ("map", "collate", "transform", "batching")
_LAZY = frozenset({GeneratorType, CoroutineType, AsyncGeneratorType})


class Log(Protocol):
    """Keeps what cannot be fetched again, until it has been delivered."""

    def forget(self, before: int) -> None: ...


@dataclass(kw_only=True, eq=False)
class UserCode:
    """All the user's objects. Tasks and schedules hold none, and remote workers get a copy."""

    name: str
    source: Sequence[Any]  # the datasets or functions that tasks fetch from: one, unless in a Mix
    collator: Collator
    map: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None
    worker_context: Callable[[int], Any] | None = None
    max_skips: int = 0
    retries: int = 0
    parts: dict[str, Any] = field(default_factory=dict)  # the user's own among these, by name
    seeded: bool = True  # whether worker processes seed the random generators for each item
    seeding: Seeding = field(default_factory=Seeding)
    guarded: bool = False  # whether a worker process must report what its tasks change
    by_batch: bool = False  # whether the loop's thread calls it only for the batch that is next
    lock: AbstractContextManager[Any] | None = None  # if threads must take turns in the functions
    stateful: bool = False  # whether each worker's copy of `source` keeps a place in the data
    # The rest stay in the loader's process.
    mover: Mover | None = None
    settings: Settings | None = None  # of the consumer, if there are workers
    stream: Stream | None = None  # or sampler
    keeps_rows: bool = False  # whether a log holds the rows of tasks, which must not be changed

    def __post_init__(self) -> None:
        self.awaits_map, self.map_yields = is_async(self.map), yields(self.map)
        # The mark counts only on the class itself, as a subclass may do more.
        self._map_only_reads = "__dataworkers_only_reads__" in vars(type(self.map))
        self.memory = Recycler()
        self.alerts, self.doubts = Alerts(self.name), Doubts()
        self.logs: weakref.WeakKeyDictionary[Edge, Log] = weakref.WeakKeyDictionary()
        self.layouts: weakref.WeakKeyDictionary[Edge, LayoutCheck] = weakref.WeakKeyDictionary()
        self.open_shards: set[object] = set()  # which the workers hold only weakly
        # This is only a guess that saves checks, so workers may overwrite each other's.
        self.likely_layout: Layout | None = None

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _LOCAL}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def survey(self) -> Reach:
        """Find the user's generators, and the classes whose instances must not be copied."""
        keep_identities(Reach({name: self.parts.get(name) for name in _AFTER_SOURCE}).values)
        self.seeding.hold((reach := Reach(self.parts)).values)
        return reach

    # Items

    def items(self, scope: Scope, source: Any, keys: Iterable[Any], private: bool = False) -> Items:
        """`source[key]` after `map`, which may change it if it is `private`.

        Each is valid only until the next is drawn.
        """
        return Items(scope, self.mapped_source(scope, source, private, self.map is not None), keys)

    def mapped_source(self, scope: Scope, source: Any, private: bool, maps: bool) -> Any:
        """Wrap `source` in `Mapped`, unless its items need nothing done to them."""
        unseeded = scope.seeder is None or scope.seeder.skips_items()
        plain = unseeded and not (maps or self.retries or scope.awaiter or scope.fatal)
        return source if plain else Mapped(self, scope, source, private, maps)

    def begin_item(self, scope: Scope, stage: Stage = _FETCH) -> None:
        """Prepare for a call into the source."""
        scope.stage = stage
        if scope.fatal:
            scope.check_fatal()
        if scope.seeder is not None:
            scope.seeder.seed(scope, True)

    def fetched(self, scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
        """What a call into the source gives, or has given on the event loop."""
        if scope.answers is None:
            return function(*arguments)
        answer = scope.answers[scope.row]
        scope.source, scope.first_index = answer.scope.source, answer.scope.first_index
        if answer.error is not None:
            scope.stage = answer.scope.stage
            raise answer.error
        return answer.item

    def retried(self, scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call under `retries`. Each try draws what the first one did."""
        if not self.retries:
            return function(*arguments)
        stage, tries = scope.stage, itertools.count()

        def call() -> Any:
            if next(tries):
                scope.stage = stage
                scope.restart_draws()
                if scope.seeder is not None:
                    scope.seeder.seed(scope, False)
            return function(*arguments)

        return retrying(scope, self.retries, call)

    def mapped(self, scope: Scope, item: Any, private: bool = False) -> Any:
        """What `map` makes of an item. Unless that is `private`, it is still the source's."""
        if (function := self.map) is None:
            return item
        scope.stage = _MAP
        if self.awaits_map and scope.answers is not None:
            return scope.answers[scope.row].mapped
        item = item if private or self._map_only_reads else copy_for_map(item)
        item = function(item) if self.lock is None else self._in_turn(function, item)
        if type(item) in _LAZY and not self.map_yields:
            raise _lazy_result_error(item)
        return item

    def _in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function under the lock, and copy its result, which its next call may refill."""
        assert self.lock is not None
        with self.lock:
            return snapshot(function(*arguments))

    def chunk_of(self, value: Any, copy: bool) -> Chunk | None:
        """Check what the source or `map` gave as a chunk. None if it has no rows."""
        chunk = read_chunk(value, self.collator.axes, copy, self.likely_layout)
        if chunk is not None:
            self.likely_layout = chunk.layout
        return chunk

    def lookup(self, scope: Scope, source: Any) -> tuple[Any, Iterable[Any]]:
        """The arguments of `items` for an indexed source, through `__getitems__` if it has one."""
        getitems = getitems_of(source)
        if getitems is None or scope.awaiter is not None:
            return source, scope.indices
        try:
            self.begin_item(scope, Stage.GETITEMS)
            samples = self.retried(scope, lambda: getitems(list(scope.indices)))
        except Exception:
            if not self.max_skips:
                raise
            return source, scope.indices  # They are fetched singly, to find those to blame.
        if not isinstance(samples, (list, tuple)) and not nest.is_array(samples):
            found = f"a {type(samples).__name__}"
        elif len(samples) != len(scope.indices):
            found = f"{len(samples)} samples"
        else:
            scope.stage = _FETCH
            return samples, range(len(samples))
        raise BatchError(
            f"__getitems__ returned {found} for {len(scope.indices)} indices; return a list with "
            "one sample for each"
        )

    # Batches

    def collated(self, scope: Scope, samples: list[Any], indices: Sequence[int]) -> Any:
        """Join samples that nobody else holds. Filler has the index -1."""
        scope.stage, join = _COLLATE, self.collator.join
        if self.collate is not None:
            if scope.seeder is not None:
                scope.seeder.seed(scope, False)
            if self.lock is not None:
                join = partial(self._in_turn, join)
        return join(samples, scope, self.memory, indices)

    def apply_transform(self, scope: Scope, batch: Batch) -> None:
        if (transform := self.transform) is not None:
            scope.stage = Stage.TRANSFORM
            if scope.seeder is not None:
                scope.seeder.seed(scope, False)
            is_free = self.lock is None
            batch.value = (
                transform(batch.value) if is_free else self._in_turn(transform, batch.value)
            )
            batch.nbytes = None


@dataclass(slots=True)
class Mapped:
    """A source whose items come seeded, retried and mapped."""

    code: UserCode
    scope: Scope
    source: Any
    private: bool = False
    maps: bool = True

    def __getitem__(self, key: Any) -> Any:
        code, scope = self.code, self.scope
        if scope.seeder is not None or scope.fatal:
            code.begin_item(scope)
        if not self.maps:
            item = code.retried(scope, code.fetched, scope, operator.getitem, self.source, key)
        elif code.retries or scope.answers is not None:
            # `map` may have changed its item before it failed, so each try gets a copy.
            item = code.retried(scope, self._fetch_and_map, key)
        else:
            item = code.mapped(scope, self.source[key], self.private)
        scope.stage = _FETCH
        return item

    def _fetch_and_map(self, key: Any) -> Any:
        code, scope = self.code, self.scope
        return code.mapped(scope, code.fetched(scope, operator.getitem, self.source, key))


def _lazy_result_error(result: Any) -> TypeError:
    is_generator = type(result) is GeneratorType
    if type(result) is CoroutineType:
        result.close()  # Otherwise Python would warn that it was never awaited.
    fix = "`def`, and `yield from` that" if is_generator else "`async def`, and use that there"
    return TypeError(
        f"map returned a {type(result).__name__}, which would go into the batch as it is; write "
        f"map itself with {fix}"
    )
