"""The calls of one task, made side by side on the event loop before the task runs."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import Any, NamedTuple

from dataworkers.assembly.copies import copy_for_map, snapshot
from dataworkers.core.protocols import Calls
from dataworkers.core.results import Abandoned
from dataworkers.core.retries import pause_before_retry, retrying
from dataworkers.core.scope import Scope, Stage, awaited_scope, current
from dataworkers.errors import WorkerError
from dataworkers.executors.call_pool import CallPool
from dataworkers.work.user_code import UserCode

_FETCH, _MAP = Stage.FETCH, Stage.MAP


class Answer(NamedTuple):
    scope: Scope  # the call's own
    value: Any
    error: BaseException | None = None


Answers = dict[tuple[int, bool], Answer]  # by row, and whether it is of `map`


def is_pending(value: Any) -> bool:
    return type(value) in (CoroutineType, AsyncGeneratorType) or inspect.isawaitable(value)


async def settled(pending: Any) -> Any:
    """A copy of what it gives, taken before any other call can refill the same buffer."""
    if isinstance(pending, AsyncIterator):
        return [snapshot(sample) async for sample in pending]
    return snapshot(await pending)


def reportable(error: BaseException, scope: Scope) -> BaseException:
    """In an async program, the consumer would take a `CancelledError` for its own."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    wrapped = WorkerError(f"{scope.describe()} was cancelled, but not by its loader")
    wrapped.__cause__ = error
    return wrapped


class CallGroup:
    """A worker's thread makes it and calls `begin`. After that only the loop changes it."""

    def __init__(
        self,
        calls: Calls,
        code: UserCode,
        pool: CallPool,
        variables: contextvars.Context,
        on_done: Callable[[], None],
    ) -> None:
        self.answers: Answers = {}
        self.done = self.cancelled = False
        self._calls = calls
        self._code = code
        self._pool = pool
        self._variables = variables
        self._on_done = on_done
        self._maps = code.awaits_map and not calls.only_waits
        # A call's scope, and what the source gave for it, which may be yet to be awaited.
        self._unstarted: deque[tuple[Scope, Any]] = deque()
        self._running: dict[asyncio.Task[None], tuple[Scope, Any]] = {}

    # On the worker's thread

    def begin(self, scope: Scope) -> None:
        """A source that is not async is called here, where it may block."""
        try:
            self._variables.run(self._call_source, scope)
        except Abandoned:
            self.cancelled = True
        finally:
            current.scope = scope
        if self._unstarted:
            self._pool.loop.call_soon_threadsafe(self._submit)
        else:
            self._finish()

    def _call_source(self, scope: Scope) -> None:
        retries = self._code.retries
        for row in self._calls.rows:
            if scope.abandoned and self._calls.repeatable:
                raise Abandoned
            scope.row = row
            own = current.scope = scope.for_row(row)
            try:
                given = retrying(scope, retries, partial(self._fetch, own))
                if not is_pending(given):
                    given = snapshot(given)
                    if not self._maps:
                        self.answers[row, False] = Answer(own, given)
                        continue
            except Abandoned:
                raise
            except BaseException as error:
                self.answers[row, False] = Answer(own, None, error)
            else:
                self._unstarted.append((own, given))

    def _fetch(self, own: Scope) -> Any:
        own.restart_draws()
        return self._calls.fetch(own.row)

    # On any thread

    def abandon(self) -> None:
        if self._calls.repeatable and not self.done:
            self._pool.loop.call_soon_threadsafe(self._cancel)

    def oldest(self) -> tuple[Scope, asyncio.Task[None]] | None:
        """The call that has been running for longest."""
        return next(((own, task) for task, (own, _) in self._running.copy().items()), None)

    # On the loop

    def _submit(self) -> None:
        if self.cancelled:
            self._cancel()
        elif self._calls.only_waits:
            self.start_next()
        else:
            self._pool.submit(self)

    def start_next(self) -> bool:
        if not self._unstarted:
            return False
        call = self._unstarted.popleft()
        task = self._pool.loop.create_task(self._call(*call), context=self._variables.copy())
        self._running[task] = call
        task.add_done_callback(self._end_call)
        return True

    async def _call(self, own: Scope, value: Any) -> None:
        awaited_scope.set(own)
        try:
            if is_pending(value):
                value = await self._settled_with_retries(own, value, self._fetch)
            self.answers[own.row, False] = Answer(own, value)
            if self._maps and (value is not None or self._calls.maps_none):
                own.stage = _MAP
                call_map = partial(self._map, value)
                mapped = await self._settled_with_retries(own, call_map(own), call_map)
                self.answers[own.row, True] = Answer(own, mapped)
        except BaseException as error:
            self.answers[own.row, own.stage is _MAP] = Answer(own, None, reportable(error, own))

    def _map(self, item: Any, own: Scope) -> Any:
        assert self._code.map is not None
        own.restart_draws()
        return self._code.map(copy_for_map(item))

    async def _settled_with_retries(
        self, own: Scope, pending: Any, call_again: Callable[[Scope], Any]
    ) -> Any:
        failures = 0
        while True:
            try:
                given = call_again(own) if failures else pending
                return await settled(given) if is_pending(given) else snapshot(given)
            except OSError as error:
                failures += 1
                pause = pause_before_retry(error, failures, self._code.retries)
                if pause is None or self.cancelled:
                    raise
            await asyncio.sleep(pause)

    def _end_call(self, task: asyncio.Task[None]) -> None:
        _close(self._running.pop(task)[1])
        if not self._calls.only_waits:
            self._pool.free()
        if not self._running and not self._unstarted:
            self._finish()

    def _cancel(self) -> None:
        if self.done:
            return
        self.cancelled = True
        while self._unstarted:
            _close(self._unstarted.pop()[1])
        for task in self._running:
            task.cancel()
        if not self._running:
            self._finish()

    def _finish(self) -> None:
        self.done = True
        self._on_done()


def _close(given: Any) -> None:
    """Python warns of a coroutine that is dropped before it has begun."""
    if type(given) is CoroutineType:
        given.close()
