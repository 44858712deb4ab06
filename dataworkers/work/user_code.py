"""The user's functions, and the usual way to call them: for items, and to finish a batch."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, final

from dataworkers.assembly import nest
from dataworkers.assembly.chunk import Layout
from dataworkers.assembly.copies import copy_for_map, keep_identities, snapshot
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.sizes import size_of
from dataworkers.core.functions import is_async, yields
from dataworkers.core.items import Items
from dataworkers.core.protocols import Task
from dataworkers.core.results import Batch, Failure, Fetched, Outcome
from dataworkers.core.retries import retrying
from dataworkers.core.scope import Scope, Stage, Subject, name_items
from dataworkers.device import Mover
from dataworkers.environment.seeding import Seeding
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import Reach
from dataworkers.work.collators import Collator

_FETCH, _MAP, _COLLATE = Stage.FETCH, Stage.MAP, Stage.COLLATE
_LOCAL = ("mover", "settings", "memory", "alerts", "likely_layout")
_AFTER_SOURCE = ("map", "collate", "transform", "batching")
_LAZY = frozenset({GeneratorType, CoroutineType, AsyncGeneratorType})


@dataclass(kw_only=True, eq=False)
class UserCode:
    """Everything that a task needs besides its own arguments. Remote workers get a copy."""

    name: str
    source: Any  # the dataset or function that tasks fetch from
    map: Callable[[Any], Any] | None
    collate: Callable[[list[Any]], Any] | None
    transform: Callable[[Any], Any] | None
    worker_context: Callable[[int], Any] | None
    collator: Collator
    max_skips: int
    retries: int = 0
    parts: dict[str, Any] = field(default_factory=dict)  # the user's own among these, by name
    seeded: bool = True  # whether worker processes seed the random generators for each item
    seeding: Seeding = field(default_factory=Seeding)
    guarded: bool = False  # whether a worker process must report what its tasks change
    by_batch: bool = False  # whether the loop's thread calls it only for the batch that is next
    lock: AbstractContextManager[Any] | None = None  # if threads must take turns in the functions
    stateful: bool = False  # whether each worker's copy of `source` keeps a place in the data
    mover: Mover | None = None
    settings: Settings | None = None  # of the consumer, if there are workers

    def __post_init__(self) -> None:
        self.awaits_map, self._map_yields = is_async(self.map), yields(self.map)
        # Only of that very class, as a subclass may do more.
        self._map_only_reads = "__dataworkers_only_reads__" in vars(type(self.map))
        self.memory = Recycler()
        self.alerts = Alerts(self.name)
        # Only a guess that saves checks, so workers may overwrite each other's.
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

    def items(self, scope: Scope, source: Any, keys: Iterable[Any]) -> Items:
        """`source[key]` after `map`. Each is valid only until the next is drawn."""
        unseeded = scope.seeder is None or scope.seeder.skips_items()
        plain = unseeded and self.map is None and not self.retries and not scope.awaiter
        return Items(scope, source if plain else _Mapped(self, scope, source), keys)

    def attempts(
        self, scope: Scope, source: Any, keys: Iterable[Any], wanted: Sequence[bool] | None = None
    ) -> list[Any]:
        """A copy of each item after `map`, or its `Failure`, or None if it is not `wanted`."""
        return self._until_too_many_failures(
            Items(scope, _Attempted(self, scope, source, False, wanted), keys)
        )

    def attempts_to_map(self, scope: Scope, samples: list[Any]) -> list[Any]:
        """The same for samples that are private copies, which `map` may change as they are."""
        attempted = _Attempted(self, scope, samples, True, None)
        # Not by `Items`: if this were abandoned halfway, `map` would later see some of them twice.
        return self._until_too_many_failures(
            attempted[scope.row] for scope.row in range(len(samples))
        )

    def _until_too_many_failures(self, items: Iterable[Any]) -> list[Any]:
        results, failures = [], 0
        for item in items:
            results.append(item)
            failures += type(item) is Failure
            if failures > self.max_skips:
                break
        return results

    def begin_item(self, scope: Scope, refetchable: bool, stage: Stage = _FETCH) -> None:
        """Prepare for a call into the source."""
        scope.stage = stage
        if scope.fatal:
            scope.check_fatal()
        if scope.seeder is not None:
            scope.seeder.seed(scope, refetchable)

    def fetched(self, scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
        """What a call into the source gives, once it is awaited if need be."""
        if scope.awaiter is None:
            return function(*arguments)
        return scope.awaiter.call(scope, function, *arguments)

    def retried(self, scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
        """A call for the item in hand. Each try draws what the first one did."""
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
        if self.awaits_map:  # a call that is cancelled must leave its item as it was
            return self.fetched(scope, _call_on_copy, function, item)
        item = item if private or self._map_only_reads else copy_for_map(item)
        item = function(item) if self.lock is None else self._in_turn(function, item)
        if type(item) in _LAZY and not self._map_yields:
            raise _lazy_result_error(item)
        return item

    def _in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A copy of what it returns, as its next call may refill that."""
        assert self.lock is not None
        with self.lock:
            return snapshot(function(*arguments))

    def lookup(self, scope: Scope) -> tuple[Any, Iterable[Any]]:
        """The arguments of `items` for an indexed source, through `__getitems__` if it has one."""
        getitems = getattr(self.source, "__getitems__", None)
        if getitems is None or scope.awaiter is not None:
            return self.source, scope.indices
        self.begin_item(scope, True, Stage.GETITEMS)
        samples = self.retried(scope, lambda: getitems(list(scope.indices)))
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

    def finish(self, scope: Scope, batch: Batch, samples: list[Any] | None = None) -> Batch:
        """Collate `samples` into the batch, unless it has its value already, and transform it."""
        if samples is not None:
            scope.stage = _COLLATE
            assert batch.indices is not None
            batch.counts = self.collator.counts(samples, batch.indices)
            if scope.seeder is not None and self.collate is not None:
                scope.seeder.seed(scope, False)
            join = self.collator.join
            if self.lock is not None and self.collate is not None:
                join = partial(self._in_turn, join)
            batch.value = join(samples, scope, self.memory, batch.indices)
        if self.transform is not None:
            scope.stage = Stage.TRANSFORM
            if scope.seeder is not None:
                scope.seeder.seed(scope, False)
            transform = self.transform
            if self.lock is not None:
                transform = partial(self._in_turn, transform)
            batch.value, batch.nbytes = transform(batch.value), None
        if batch.nbytes is None:
            batch.nbytes = size_of(batch.value)
        return batch

    def finish_on_worker(
        self, scope: Scope, batch: Batch, samples: list[Any] | None = None
    ) -> Batch | FinishBatch:
        """As `finish`, for a task that stays local, and so must leave user code to another."""
        if self.collate is None and self.transform is None:
            return batch if batch.nbytes is not None else self.finish(scope, batch, samples)
        return FinishBatch(scope.subject, batch, samples)

    def moved(self, outcome: Outcome) -> Outcome:
        """The outcome, with its batches on the loader's device."""
        if self.mover is None:
            return outcome
        if type(outcome) is Fetched:
            outcome.entries = [
                _moved(entry, self.mover) if type(entry) is Batch else entry
                for entry in outcome.entries
            ]
        return _moved(outcome, self.mover) if type(outcome) is Batch else outcome


@dataclass(slots=True)
class _Mapped:
    """A source whose items come seeded and mapped."""

    code: UserCode
    scope: Scope
    source: Any
    private: bool = False

    def __getitem__(self, key: Any) -> Any:
        code, scope = self.code, self.scope
        if scope.seeder is not None or scope.fatal:
            code.begin_item(scope, refetchable=not self.private)
        if code.retries:
            # `map` may have changed its item before it failed, so each try gets a copy.
            item = code.retried(scope, self._fetch_and_map, key)
        elif scope.awaiter is not None:
            item = self._fetch_and_map(key)
        else:
            item = code.mapped(scope, self.source[key], self.private)
        scope.stage = _FETCH
        return item

    def _fetch_and_map(self, key: Any) -> Any:
        code, scope = self.code, self.scope
        return code.mapped(scope, code.fetched(scope, operator.getitem, self.source, key))


@dataclass(slots=True)
class _Attempted(_Mapped):
    wanted: Sequence[bool] | None = None

    def __getitem__(self, key: Any) -> Any:
        scope = self.scope
        if self.wanted is not None and not self.wanted[scope.row]:
            return None
        try:
            scope.stage = _FETCH
            return snapshot(_Mapped.__getitem__(self, key))
        except Exception as error:
            return Failure.caught(error, scope.describe())


@final
@dataclass(slots=True)
class FinishBatch(Task):
    subject: Subject
    batch: Batch
    samples: list[Any] | None

    def run(self, code: UserCode, scope: Scope) -> Batch:
        scope.begin(*self.subject)
        return code.finish(scope, self.batch, self.samples)

    def describe(self) -> tuple[str, str]:
        noun, indices = self.subject.noun, self.subject.indices
        return noun, name_items(noun, indices) if len(indices) else "a batch"


def _lazy_result_error(result: Any) -> TypeError:
    is_generator = type(result) is GeneratorType
    if type(result) is CoroutineType:
        result.close()  # or Python would warn that it was never awaited
    fix = "`def`, and `yield from` that" if is_generator else "`async def`, and use that there"
    return TypeError(
        f"map returned a {type(result).__name__}, which would go into the batch as it is; write "
        f"map itself with {fix}"
    )


def _call_on_copy(function: Callable[[Any], Any], item: Any) -> Any:
    return function(copy_for_map(item))


def _moved(batch: Batch, mover: Mover) -> Batch | Failure:
    try:
        batch.value = mover.move(batch.value)
    except BaseException as error:
        return Failure.caught(error, "moving a batch to its device")
    return batch
