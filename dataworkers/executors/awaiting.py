"""Runs the tasks of a loader that has async code.

A task is ordinary code, and may wait for any call on its own thread. So that none has to, the calls
that it lists are first made on the event loop, and it then finds their answers ready.
"""

from __future__ import annotations

import asyncio
import contextvars
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dataworkers.assembly.copies import snapshot
from dataworkers.core.protocols import Task, Usage
from dataworkers.core.results import Abandoned, Failure, Outcome
from dataworkers.core.retries import LOOK_INTERVAL
from dataworkers.core.scope import Awaiter, ForwardingScope, Scope, Stage, awaited_scope
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.machine import HAS_GIL
from dataworkers.environment.settings import Settings, set_variables
from dataworkers.errors import WorkerError
from dataworkers.executors.call_group import CallGroup, is_pending, reportable, settled
from dataworkers.executors.call_pool import CallPool
from dataworkers.executors.event_loop import LoopReply, shared_loop
from dataworkers.executors.local import LocalExecutor
from dataworkers.work.user_code import UserCode

T = TypeVar("T")

_CANCEL_SECONDS = 1.0
_thread = threading.local()


class AwaitingScope(ForwardingScope):
    """Cancels its calls when it is abandoned, and describes the oldest of them."""

    group: CallGroup | None = None

    def _forward(self, abandoned: bool) -> None:
        if abandoned and (group := self.group) is not None:
            group.abandon()

    def describe(self) -> str:
        oldest = None if (group := self.group) is None else group.oldest()
        return super().describe() if oldest is None else oldest[0].describe()


class LoopAwaiter(Awaiter):
    def __init__(self, pool: CallPool, repeatable: bool) -> None:
        self.group: CallGroup | None = None  # of the task that is running
        self._pool = pool
        self._repeatable = repeatable

    def call(self, scope: Scope, function: Callable[..., Any], *arguments: Any) -> Any:
        group, is_map = self.group, scope.stage is Stage.MAP
        answers = {} if group is None else group.mapped if is_map else group.fetched
        made = answers.pop(scope.row, None)  # once, so that a retry or a filler makes a new call
        if made is None:
            given = function(*arguments)
            return self.wait_for(_copied(given, scope), scope) if is_pending(given) else given
        scope.source, scope.first_index = made.scope.source, made.scope.first_index
        if made.error is not None and (is_map or made.scope.stage is scope.stage):
            raise made.error
        return made.mapped if is_map else made.item

    def wait_for(self, awaitable: Awaitable[T], scope: Scope | None) -> T:
        loop, reply = self._pool.loop, LoopReply()
        tasks: list[asyncio.Task[None]] = []

        def start() -> None:
            tasks.append(self._pool.start_task(self._answer(awaitable, scope, reply)))

        def cancel() -> None:
            if not tasks:
                reply.set(None)
            for task in tasks:
                loop.call_soon(task.cancel)  # after its first step, or it would run no clean-up

        try:
            loop.call_soon_threadsafe(start)
            while not reply.wait(LOOK_INTERVAL):
                is_unwanted = scope is not None and scope.abandoned and self._repeatable
                if is_unwanted or (scope is not None and self._pool.lost_by is not None):
                    raise Abandoned
        except BaseException:
            loop.call_soon_threadsafe(cancel)
            reply.wait(_CANCEL_SECONDS)  # so that its clean-up comes before the next call
            raise
        return reply.result()  # type: ignore[no-any-return]

    async def _answer(
        self, awaitable: Awaitable[Any], scope: Scope | None, reply: LoopReply
    ) -> None:
        set_variables(self._pool.own_variables)
        awaited_scope.set(scope)
        try:
            reply.set(await awaitable)
        except BaseException as error:
            reply.set(None, error if scope is None else reportable(error, scope))

    def close_with(self, awaitable: Awaitable[None]) -> None:
        if shared_loop.is_current:
            self._pool.start_task(self._answer(awaitable, None, LoopReply()))
        else:
            self.wait_for(awaitable, None)


def _copied(pending: Any, scope: Scope) -> Awaitable[Any]:
    """The call has a scope of its own, as a thread that it started can outlive a Ctrl-C."""
    own = scope.for_row(scope.row)
    own.first_index = scope.first_index

    async def copy() -> Any:
        awaited_scope.set(own)
        return snapshot(await settled(pending))

    return copy()


def _stack_of(task: asyncio.Task[Any]) -> str:
    frames = []
    inner: Any = task.get_coro()
    while (frame := getattr(inner, "cr_frame", None)) is not None:
        frames.append((frame, frame.f_lineno))
        inner = inner.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames)).format()).rstrip()


class AwaitingExecutor(LocalExecutor):
    scope: AwaitingScope

    def __init__(self, scope: AwaitingScope, pool: CallPool, repeatable: bool) -> None:
        """If a call is `repeatable`, it is cancelled once its result is not wanted."""
        super().__init__(scope)
        scope.awaiter = self._awaiter = LoopAwaiter(pool, repeatable)
        self._pool = pool
        self._entered: LoopReply | None = None

    def enter(self, code: UserCode) -> Failure | None:
        self.scope.stage = Stage.WORKER_CONTEXT
        try:
            with ctrl_c_deferred():
                if self._entered is None:  # or else Ctrl-C struck the wait for it
                    self._entered = self._pool.join(code.worker_context, self._variables(code))
            self.scope.resource = self._entered.result()
        except BaseException as error:
            return Failure.caught(reportable(error, self.scope), self.scope.describe())
        return None

    def prepare(self, task: Task, code: UserCode, on_ready: Callable[[], None]) -> None:
        scope = self.scope
        self._follow(code.settings)
        if (calls := task.calls(code, scope)) is None:
            on_ready()
            return
        group = CallGroup(calls, code, self._pool, self._variables(code), on_ready)
        group.begin(scope)
        scope.group = group
        if scope.abandoned:
            group.abandon()

    @property
    def is_ready(self) -> bool:
        return self.scope.group is None or self.scope.group.done

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        loop = self._pool.loop
        loop.call_soon_threadsafe(loop.call_later, seconds, function)

    def run(self, task: Task, code: UserCode) -> Outcome:
        group, self.scope.group = self.scope.group, None
        try:
            self._awaiter.group = group
            outcome = Abandoned() if group and group.cancelled else super().run(task, code)
        finally:
            self._awaiter.group = None
        if (cause := self._pool.lost_by) is None:
            return outcome
        error = WorkerError(
            "the worker_context ended while calls were using its resource, as when a task of its "
            "TaskGroup fails or its timeout passes; handle that inside it"
        )
        error.__cause__ = cause
        return Failure(error, None, "the worker_context")

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.scope.group = self.scope.resource = None
            if self._entered is not None:
                self._entered = None
                self._pool.leave()

    def stack(self, thread_id: int) -> str:
        oldest = None if (group := self.scope.group) is None else group.oldest()
        if oldest is None:
            return super().stack(thread_id)
        if HAS_GIL:
            return _stack_of(oldest[1])
        # Without the GIL, looking into a coroutine while it runs may never return.
        return (
            shared_loop.ask(lambda: _stack_of(oldest[1])) or "  (a call is blocking the event loop)"
        )

    def remote_usage(self) -> Usage:
        return Usage(0.0 if self.scope.worker_id else self._pool.cpu_seconds)

    def _variables(self, code: UserCode) -> contextvars.Context:
        given = code.settings
        variables = contextvars.copy_context() if given is None else given.variables_for_thread()
        variables.run(set_variables, self._pool.own_variables)
        return variables

    def _follow(self, given: Settings | None) -> None:
        """Settings belong to a thread, and this worker has no thread of its own."""
        if given is not None and given.values is not getattr(_thread, "adopted", None):
            self._adopt(given)
            _thread.adopted = given.values
