"""The calls of one task, made side by side on the event loop before the task runs."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from dataworkers.assembly.copies import copy_for_map, snapshot
from dataworkers.core.protocols import Calls
from dataworkers.core.results import Abandoned
from dataworkers.core.retries import LOOK_INTERVAL, pause_before_retry, retrying
from dataworkers.core.scope import Scope, Stage, awaited_scope, current
from dataworkers.errors import WorkerError
from dataworkers.executors.call_pool import CallPool
from dataworkers.work.user_code import UserCode

_FETCH, _MAP = Stage.FETCH, Stage.MAP


@dataclass(slots=True, eq=False)
class ItemCall:
    """One row's way through the source and `map`."""

    scope: Scope
    item: Any = None  # what the source gave, which at first may be yet to be awaited
    mapped: Any = None
    error: BaseException | None = None  # in the stage at which `scope` stands


def is_pending(value: Any) -> bool:
    return type(value) in (CoroutineType, AsyncGeneratorType) or inspect.isawaitable(value)


async def settled(given: Any) -> Any:
    """What it gives. The caller copies that before any other call can refill the same buffer."""
    if isinstance(given, AsyncIterator):
        return [snapshot(sample) async for sample in given]
    return await given if is_pending(given) else given


def reportable(error: BaseException, scope: Scope) -> BaseException:
    """In an async program, the consumer would take a `CancelledError` for its own."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    wrapped = WorkerError(f"{scope.describe()} was cancelled, but not by its loader")
    wrapped.__cause__ = error
    return wrapped


@dataclass(eq=False)
class CallGroup:
    """A worker's thread makes it and calls `begin`. After that only the loop changes it."""

    calls: Calls
    code: UserCode
    pool: CallPool
    variables: contextvars.Context
    on_done: Callable[[], None]

    def __post_init__(self) -> None:
        self.fetched: dict[int, ItemCall] = {}  # by row
        self.mapped: dict[int, ItemCall] = {}
        self.done = self.cancelled = self._is_abandoned = False
        self.settings: object = self.code.settings
        self._maps = self.code.awaits_map and not self.calls.only_waits
        self._first_failed = math.inf
        self._unstarted: deque[ItemCall] = deque()
        self._running: dict[ItemCall, asyncio.Task[Any]] = {}

    # On the worker's thread

    def begin(self, scope: Scope) -> None:
        """A source that is not async is called here, where it may block."""
        try:
            self.variables.copy().run(self._call_source, scope)
        except Abandoned:
            self.cancelled = True
        finally:
            current.scope = scope
        if self._unstarted:
            self.pool.loop.call_soon_threadsafe(self._submit)
        else:
            self._finish()

    def _call_source(self, scope: Scope) -> None:
        for row in self.calls.rows:
            if scope.abandoned and self.calls.repeatable:
                raise Abandoned
            scope.row = row
            call = self.fetched[row] = ItemCall(scope.for_row(row))
            current.scope = call.scope
            try:
                given = retrying(scope, self.code.retries, partial(self._fetch, call))
                call.item = given if (pending := is_pending(given)) else snapshot(given)
            except Abandoned:
                raise
            except BaseException as error:
                call.error = error
            else:
                if pending or self._maps:
                    self._unstarted.append(call)

    def _fetch(self, call: ItemCall) -> Any:
        call.scope.restart_draws()
        return self.calls.fetch(call.scope.row)

    # On any thread

    def abandon(self) -> None:
        self._is_abandoned = True
        if self.calls.repeatable and not self.done:
            self.pool.loop.call_soon_threadsafe(self._cancel)

    def oldest(self) -> tuple[Scope, asyncio.Task[Any]] | None:
        """The call that has been running for longest."""
        return next(((call.scope, task) for call, task in self._running.copy().items()), None)

    # On the loop

    def _submit(self) -> None:
        if self.cancelled:
            self._cancel()
        elif self.calls.only_waits:
            self.pool.start_task(self.make_next(), self.variables)
        else:
            self.pool.submit(self)

    @property
    def waiting(self) -> int:
        return len(self._unstarted)

    async def make_next(self) -> bool:
        if not self._unstarted:
            return True
        call, task = self._unstarted.popleft(), asyncio.current_task(self.pool.loop)
        assert task is not None
        self._running[call], own = task, call.scope
        awaited_scope.set(own)
        variables = contextvars.copy_context()
        try:
            if self.pool.lost_by is not None:  # the executor reports that
                _close(call.item)
                raise Abandoned
            if is_pending(call.item):
                call.item = snapshot(await self._awaitable(call, call.item, CallGroup._fetch))
            if self._maps and (call.item is not None or self.calls.maps_none):
                own.stage, self.mapped[own.row] = _MAP, call
                call.mapped = snapshot(await self._awaitable(call, self._map(call), CallGroup._map))
        except BaseException as error:
            call.error = reportable(error, own)
            if self.calls.in_order and not self.code.max_skips:
                self._end_calls_after(call)
        del self._running[call]
        if not self._running and not self._unstarted:
            self._finish()
        try:
            return not task.cancelling() and variables == contextvars.copy_context()
        except Exception:  # the call has set a variable to something that cannot be compared
            return False

    def _map(self, call: ItemCall) -> Any:
        assert self.code.map is not None
        call.scope.restart_draws()
        return self.code.map(copy_for_map(call.item))

    def _awaitable(self, call: ItemCall, given: Any, again: _Step) -> Awaitable[Any]:
        """Unwrapped if possible: with many in flight, collecting garbage is the main cost."""
        if self.code.retries:
            return self._with_retries(call, given, again)
        return given if type(given) is CoroutineType else settled(given)

    async def _with_retries(self, call: ItemCall, given: Any, again: _Step) -> Any:
        failures = 0
        while True:
            try:
                return await settled(again(self, call) if failures else given)
            except Exception as error:
                failures += 1
                pause = pause_before_retry(error, failures, self.code.retries)
                if pause is None or self.cancelled:
                    raise
            until = time.monotonic() + pause
            while (left := until - time.monotonic()) > 0:
                if self._is_abandoned and call.scope.stage is _FETCH:  # it has nothing to lose
                    self.cancelled = True
                    raise Abandoned
                await asyncio.sleep(min(left, LOOK_INTERVAL))

    def _end_calls_after(self, failed: ItemCall) -> None:
        """They can make no batch now, and one that is stuck would hold back the error."""
        if self._first_failed <= failed.scope.row:
            return
        self._first_failed = failed.scope.row
        while self._unstarted:
            call = self._unstarted.pop()
            _close(call.item)
            call.error, self.mapped[call.scope.row] = WorkerError("an earlier item failed"), call
        for call, task in self._running.items():
            if call.scope.row > failed.scope.row:
                task.cancel()

    def _cancel(self) -> None:
        if self.done:
            return
        self.cancelled = True
        while self._unstarted:
            _close(self._unstarted.pop().item)
        for task in self._running.values():
            task.cancel()
        if not self._running:
            self._finish()

    def _finish(self) -> None:
        self.done = True
        self.on_done()


_Step = Callable[[CallGroup, ItemCall], Any]


def _close(given: Any) -> None:
    """Python warns of a coroutine that is dropped before it has begun."""
    if type(given) is CoroutineType:
        given.close()
