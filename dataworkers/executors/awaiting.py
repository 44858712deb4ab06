"""Runs the tasks of a loader that has async code.

A task hands the calls for its rows to one coroutine, which gathers their answers on the event loop.
Meanwhile its thread is free, and afterwards any thread goes on with it.
"""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
import traceback
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from types import AsyncGeneratorType, CoroutineType
from typing import Any, TypeVar

from dataworkers.assembly.copies import copy_for_map, snapshot
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.retries import LOOK_INTERVAL, pause_before_retry, retrying
from dataworkers.core.scope import Answer, Awaiter, Scope, Stage, awaited_scope, current
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.machine import HAS_GIL
from dataworkers.environment.settings import set_variables
from dataworkers.errors import WorkerError
from dataworkers.executors.event_loop import LoopReply, shared_loop
from dataworkers.executors.local import LocalExecutor, Step
from dataworkers.executors.loop_context import LoopContext
from dataworkers.stats import Usage
from dataworkers.work.tasks import Task
from dataworkers.work.user_code import UserCode

T = TypeVar("T")
_CANCEL_SECONDS = 1.0


def is_pending(value: Any) -> bool:
    return type(value) in (CoroutineType, AsyncGeneratorType) or inspect.isawaitable(value)


async def settled(given: Any) -> Any:
    """Await a result. The caller must copy it before another call can refill the same buffer."""
    if isinstance(given, AsyncIterator):
        return [snapshot(sample) async for sample in given]
    return await given if is_pending(given) else given


def reportable(error: BaseException, scope: Scope) -> BaseException:
    """Wrap a `CancelledError`, which an async consumer would take for its own."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    wrapped = WorkerError(f"{scope.describe()} was cancelled, but not by its loader")
    wrapped.__cause__ = error
    return wrapped


@dataclass(slots=True, eq=False)
class _CallGroup:
    """The calls for the rows of one task. Only the event loop uses it."""

    answers: list[Answer]
    fetch: Callable[[int], Any]
    ends_at_error: bool
    is_answered: asyncio.Future[None]
    variables: contextvars.Context = field(default_factory=contextvars.copy_context)
    running: dict[int, asyncio.Task[Any]] = field(default_factory=dict)  # by row
    begun: int = 0
    passed: int = 0  # how many of the first calls have ended

    def fits_context(self) -> bool:
        try:
            return self.variables == contextvars.copy_context()
        except Exception:  # A variable holds something that cannot be compared.
            return False

    def end_call(self, row: int) -> None:
        del self.running[row]
        while self.passed < self.begun and self.passed not in self.running:
            # After an error the rest can make no batch, and a stuck call would hide that error.
            is_last = self.ends_at_error and self.answers[self.passed].error is not None
            self.passed += 1
            if (is_last or self.passed == len(self.answers)) and not self.is_answered.done():
                self.is_answered.set_result(None)


class LoopCalls(Awaiter):
    """What the workers of one loader share: a limit on the calls in flight, and a resource."""

    def __init__(self, most_calls: int, code: UserCode) -> None:
        self.context = LoopContext()
        self.running: dict[Scope, asyncio.Task[Any]] = {}  # in the order in which they began
        self.is_stopping = False
        self._code = weakref.proxy(code)
        self._free_slots = most_calls
        self._waiting: deque[_CallGroup] = deque()  # that have calls yet to begin

    def gather(self, scope: Scope, fetch: Callable[[int], Any]) -> Awaitable[list[Answer]]:
        """Make the calls for the rows of `scope`, and return an awaitable of their answers.

        A source that is not async is called here, where it may block.
        """
        answers: list[Answer] = []
        try:
            for row in range(len(scope.indices) or self._code.stateful):
                scope.row = row
                if scope.abandoned and not self._code.stateful:
                    raise Abandoned
                answers.append(answer := Answer(scope.for_row(scope.row)))
                current.scope = answer.scope
                try:
                    given = retrying(scope, self._code.retries, partial(_fetch, fetch, answer))
                    answer.item = given if is_pending(given) else snapshot(given)
                except Exception as error:
                    answer.error = error
        except BaseException:
            _close(answers)
            raise
        finally:
            current.scope = scope
        return self._gather(answers, fetch)

    async def _gather(self, answers: list[Answer], fetch: Callable[[int], Any]) -> list[Answer]:
        is_answered = self.context.loop.create_future()
        group = _CallGroup(answers, fetch, not self._code.max_skips, is_answered)
        try:
            if answers:
                self._waiting.append(group)
                for _ in range(min(self._free_slots, len(answers))):
                    self._add_runner()
                await is_answered
            return answers
        finally:
            self._begin_no_more(group)
            if unfinished := [runner for runner in group.running.values() if runner.cancel()]:
                await asyncio.wait(unfinished)
            _close(answers)

    def _begin_no_more(self, group: _CallGroup) -> None:
        if group in self._waiting:
            self._waiting.remove(group)

    def _add_runner(self) -> None:
        self._free_slots -= 1
        self.context.start_task(self._run_calls(), self._waiting[0].variables.copy())

    async def _run_calls(self) -> None:
        """Make one call after another, since a task for each would cost more than a cheap call.

        Groups take turns, so that the earliest is the first to be ready. A new runner takes over
        if a call has left this one cancelled or with other context variables.
        """
        runner = asyncio.current_task()
        assert runner is not None
        try:
            while self._waiting and not runner.cancelling() and self._waiting[0].fits_context():
                group = self._waiting[0]
                row, group.begun = group.begun, group.begun + 1
                if group.begun == len(group.answers):
                    self._waiting.popleft()
                answer = group.answers[row]
                self.running[answer.scope] = group.running[row] = runner
                token = awaited_scope.set(answer.scope)
                await self._call(answer, group.fetch)
                awaited_scope.reset(token)
                del self.running[answer.scope]
                if answer.error is not None and group.ends_at_error:
                    self._begin_no_more(group)
                group.end_call(row)
        finally:
            self._free_slots += 1
            if self._waiting:
                self._add_runner()

    async def _call(self, answer: Answer, fetch: Callable[[int], Any]) -> None:
        scope, code = answer.scope, self._code
        try:
            if answer.error is None and is_pending(answer.item):
                if type(answer.item) is CoroutineType and not code.retries:
                    # With many calls in flight, each wrapper is work for the garbage collector.
                    answer.item = snapshot(await answer.item)
                else:
                    again = partial(_fetch, fetch, answer)
                    answer.item = await self._awaited(scope, answer.item, again)
            if (
                answer.error is None
                and code.awaits_map
                and not (code.stateful and answer.item is None)
            ):
                scope.stage, again = Stage.MAP, partial(_map, code.map, answer)
                answer.mapped = await self._awaited(scope, again(), again)
        except BaseException as error:
            answer.error = reportable(error, scope)

    async def _awaited(self, scope: Scope, given: Any, again: Callable[[], Any]) -> Any:
        failures = 0
        while True:
            try:
                given = again() if failures else given
                return snapshot(await (given if type(given) is CoroutineType else settled(given)))
            except Exception as error:
                failures += 1
                if (pause := pause_before_retry(error, failures, self._code.retries)) is None:
                    raise
            until = time.monotonic() + pause
            while (left := until - time.monotonic()) > 0:
                if self.is_stopping and scope.stage is Stage.FETCH:  # It has nothing to lose.
                    raise Abandoned
                await asyncio.sleep(min(left, LOOK_INTERVAL))

    def start(
        self,
        awaitable: Awaitable[Any],
        scope: Scope | None,
        variables: contextvars.Context | None,
        done: Callable[[Any, BaseException | None], None],
    ) -> Callable[[], None]:
        """Run an awaitable on the event loop.

        `done` gets its result or its error, on the loop. The function returned cancels it.
        """
        loop, tasks = self.context.loop, list[asyncio.Task[None]]()

        async def answer() -> None:
            set_variables(self.context.own_variables)
            awaited_scope.set(scope)
            try:
                result = await awaitable
            except BaseException as error:
                done(None, error)
            else:
                done(result, None)

        def cancel() -> None:
            for task in tasks:
                # It must take its first step, or it would run no clean-up.
                loop.call_soon(task.cancel)

        loop.call_soon_threadsafe(
            lambda: tasks.append(self.context.start_task(answer(), variables))
        )
        return partial(loop.call_soon_threadsafe, cancel)  # type: ignore[return-value]

    def wait_for(self, awaitable: Awaitable[T], scope: Scope | None) -> T:
        """Run an awaitable on the event loop, and block until its result comes.

        It is cancelled if the wait is interrupted or its task is abandoned.
        """
        reply, cancel = LoopReply(), None
        try:
            with ctrl_c_deferred():
                cancel = self.start(awaitable, scope, None, reply.set)
            while not reply.wait(LOOK_INTERVAL):
                is_unwanted = scope is not None and scope.abandoned and not self._code.stateful
                if is_unwanted or (scope is not None and self.context.lost_by is not None):
                    raise Abandoned
        except BaseException:
            if cancel is not None:
                cancel()
                reply.wait(_CANCEL_SECONDS)  # Its clean-up should come before the next call.
            raise
        try:
            return reply.result()  # type: ignore[no-any-return]
        except asyncio.CancelledError as error:
            raise error if scope is None else reportable(error, scope) from error

    def close_with(self, awaitable: Awaitable[None]) -> None:
        if shared_loop.is_current:
            self.start(awaitable, None, None, LoopReply().set)
        else:
            self.wait_for(awaitable, None)


def _fetch(fetch: Callable[[int], Any], answer: Answer) -> Any:
    answer.scope.restart_draws()
    return fetch(answer.scope.row)


def _map(function: Callable[[Any], Any], answer: Answer) -> Any:
    """Call `map` on a copy, as a call that is cancelled must leave its item as it was."""
    answer.scope.restart_draws()
    return function(copy_for_map(answer.item))


def _close(answers: list[Answer]) -> None:
    """Close the coroutines that were never awaited, or Python would warn of them."""
    for answer in answers:
        if type(answer.item) is CoroutineType:
            answer.item.close()


def _stack_of(task: asyncio.Task[Any]) -> str:
    frames = []
    inner: Any = task.get_coro()
    while (frame := getattr(inner, "cr_frame", None)) is not None:
        frames.append((frame, frame.f_lineno))
        inner = inner.cr_await
    return "".join(traceback.StackSummary.extract(iter(frames)).format()).rstrip()


class AwaitingExecutor(LocalExecutor):
    """Runs a worker's tasks on its thread, and hands their async calls to the event loop."""

    def __init__(self, scope: Scope, calls: LoopCalls) -> None:
        super().__init__(scope)
        scope.awaiter = self._calls = calls
        self._is_first = not scope.worker_id
        self._entered: LoopReply | None = None

    def enter(self, code: UserCode) -> Failure | None:
        self.scope.stage, context = Stage.WORKER_CONTEXT, self._calls.context
        try:
            with ctrl_c_deferred():
                # It is set already if Ctrl-C struck an earlier wait for it.
                if self._entered is None:
                    self._entered = context.join(code.worker_context, self._variables(code))
            self.scope.resource = self._entered.result()
            self._own_variables.run(set_variables, context.own_variables)
        except BaseException as error:
            return Failure.caught(reportable(error, self.scope), self.scope.describe())
        return None

    def run(self, task: Task, code: UserCode) -> Step:
        step: Step = self._unless_lost(None) or self._unless_lost(super().run(task, code))
        return step

    def _unless_lost(self, step: Any) -> Any:
        if (cause := self._calls.context.lost_by) is None:
            return step
        error = WorkerError(
            "the worker_context ended while calls were using its resource, as when a task of its "
            "TaskGroup fails or its timeout passes; handle that inside it"
        )
        error.__cause__ = cause
        return Failure(error, None, "the worker_context")

    def begin_awaiting(
        self, step: Awaitable[Task], code: UserCode, go_on: Callable[[Step], None]
    ) -> Callable[[], None]:
        where = self.scope.describe()

        def done(task: Task, error: BaseException | None) -> None:
            if isinstance(error, (asyncio.CancelledError, Abandoned)):
                go_on(self._unless_lost(Abandoned()))
            else:
                go_on(self._unless_lost(Failure.caught(error, where) if error else task))

        return self._calls.start(step, None, self._variables(code), done)

    def dismiss(self) -> None:
        super().dismiss()
        self._calls.is_stopping = True

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.scope.resource = None
            if self._entered is not None:
                self._entered = None
                self._calls.context.leave()

    def awaited_call(self) -> tuple[str, Callable[[], str]] | None:
        for scope, task in self._calls.running.copy().items():
            if HAS_GIL:
                return scope.describe(), partial(_stack_of, task)
            # Without the GIL, looking into a coroutine while it runs may never return.
            ask = partial(shared_loop.ask, partial(_stack_of, task))
            return scope.describe(), lambda: ask() or "  (a call is blocking the event loop)"  # noqa: B023
        return None

    def remote_usage(self) -> Usage:
        return Usage(self._calls.context.cpu_seconds * self._is_first)

    def _variables(self, code: UserCode) -> contextvars.Context:
        if code.settings is None:
            return contextvars.copy_context()
        return code.settings.variables_for_thread()
