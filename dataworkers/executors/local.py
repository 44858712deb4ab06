"""Runs a worker's tasks on its own thread, within the consumer's settings."""

from __future__ import annotations

import contextvars
import gc
import inspect
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from dataworkers.core.results import Ending, Failure, Notes
from dataworkers.core.scope import Closable, Scope, Stage
from dataworkers.device import Mover
from dataworkers.environment import settings
from dataworkers.environment.seeding import CallerSeeder, Seeding
from dataworkers.stats import Usage
from dataworkers.work.batches import Batches
from dataworkers.work.tasks import Outcome, Task, attempt
from dataworkers.work.user_code import UserCode

Step = Outcome | Task | Awaitable[Task]  # what comes of running a task once


def moved(step: Step, mover: Mover | None) -> Step:
    """Return `step` with any batches in it on the loader's device."""
    for number, batch in enumerate(step.made) if mover and type(step) is Batches else ():
        try:
            batch.value = mover.move(batch.value)  # type: ignore[union-attr]
        except BaseException as error:
            failure = Failure.caught(error, "moving a batch to its device")
            return Batches(step.made[:number], ending=Ending(Notes(), failure))  # type: ignore[union-attr]
    return step


def _how_to_wrap(given: object) -> str:
    if inspect.isgenerator(given):
        return "decorate it with contextlib.contextmanager"
    if hasattr(given, "__aenter__") or inspect.isasyncgen(given) or inspect.iscoroutine(given):
        return "an async one needs a source or map that is written with `async def`"
    return "wrap what needs no closing in contextlib.nullcontext"


class LocalExecutor:
    """Runs one worker's tasks on the calling thread.

    It keeps no user object, or an idle worker would keep that alive.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._resources = ExitStack()
        self._left_open: Closable | None = None
        self._adopted: settings.Values | None = None  # the consumer's, as this thread has them
        # What the worker_context has set, which goes before the consumer's.
        self._own_values: settings.Values = {}
        self._own_variables = contextvars.Context()

    def enter(self, code: UserCode) -> Failure | None:
        self.scope.stage = Stage.WORKER_CONTEXT
        try:
            if code.settings is None:
                self._enter_context(code)
                return None
            self._adopt(code.settings)
            if code.worker_context is not None:
                before = settings.read(settings.FOR_THREADS)
                self._own_variables.run(self._enter_context_within, code, code.settings)
                self._own_values = settings.changed(before, settings.read(settings.FOR_THREADS))
        except BaseException as error:
            return Failure.caught(error, self.scope.describe())
        return None

    def _enter_context(self, code: UserCode) -> None:
        if code.worker_context is not None:
            manager = code.worker_context(self.scope.worker_id)
            if not hasattr(manager, "__enter__"):
                raise TypeError(
                    f"worker_context must give a context manager, not a {type(manager).__name__}; "
                    + _how_to_wrap(manager)
                )
            self.scope.resource = self._resources.enter_context(manager)

    def _enter_context_within(self, code: UserCode, outer: settings.Settings) -> None:
        """Enter the `worker_context` with the consumer's context variables set.

        They are taken out again afterwards, as they may refer to the loader.
        """
        given = outer.variables_for_thread()
        tokens = [variable.set(value) for variable, value in given.items()]
        self._enter_context(code)
        for token in tokens:
            if token.var.get() is given[token.var]:
                token.var.reset(token)

    def _adopt(self, given: settings.Settings) -> None:
        settings.write(settings.FOR_THREADS, given.values | self._own_values)
        self._adopted = given.values

    def run(self, task: Task, code: UserCode) -> Step:
        """Run a task once. What it raises is returned as a `Failure`."""
        step = self._attempt(task, code)
        return step if code.mover is None else moved(step, code.mover)

    def _attempt(self, task: Task, code: UserCode) -> Step:
        if (given := code.settings) is not None and given.values is not self._adopted:
            self._adopt(given)
        if given is not None and (given.variables or self._own_variables):
            variables = given.variables_for_thread()
            variables.run(settings.set_variables, self._own_variables.items())
            return variables.run(attempt, task, code, self.scope)
        return attempt(task, code, self.scope)

    def begin_awaiting(
        self, step: Awaitable[Task], code: UserCode, go_on: Callable[[Step], None]
    ) -> Callable[[], None]:
        """Have the event loop await it, and then call `go_on`. The function returned cancels it."""
        raise NotImplementedError

    def awaited_call(self) -> tuple[str, Callable[[], str]] | None:
        """The async call that has been running for longest, and a function that gives its stack."""
        return None

    def _open_shards(self) -> Closable | None:
        known = self.scope.open_shards
        return None if known is None else known()

    def dismiss(self) -> None:
        # Shards are kept alive until `close`, or the thread that drops the loader would close them.
        self._left_open = self._open_shards()

    def close(self) -> None:
        if (shards := self._open_shards()) is not None:
            shards.close()  # They go first, as they may use the resources.
        self.scope.open_shards = self._left_open = None
        self.scope.stage = Stage.WORKER_CONTEXT
        if self._adopted is None:
            self._resources.close()
        else:
            self._own_variables.run(self._resources.close)

    # Any thread may call the rest, and `dismiss`.

    def abandon(self, abandoned: bool) -> None:
        self.scope.abandoned = abandoned

    def describe(self) -> str:
        return self.scope.describe()

    def remote_usage(self) -> Usage:
        """Return the usage of the processes or the event loop that work for it."""
        return Usage()

    def give_up_at(self, deadline: float) -> None:
        """Do nothing, as a thread's task cannot be ended by force."""

    def stack(self, thread_id: int) -> str:
        # Python 3.11 can crash if a collection lets the thread run while its frames are listed.
        collecting = gc.isenabled()
        try:
            gc.disable()
            frame = sys._current_frames().get(thread_id)
            return "" if frame is None else "".join(traceback.format_stack(frame, 16)).rstrip()
        finally:
            if collecting:
                gc.enable()


class CallerExecutor(LocalExecutor):
    """Runs tasks on a consumer's thread, within the settings that it has now."""

    def __init__(self, scope: Scope, seeding: Seeding | None = None) -> None:
        """Pass `seeding` to give user code the draws that it would have in a process."""
        super().__init__(scope)
        scope.seeder = self._seeder = None if seeding is None else CallerSeeder(seeding)

    def _attempt(self, task: Task, code: UserCode) -> Step:
        try:
            return attempt(task, code, self.scope)
        finally:
            if self._seeder is not None:
                self._seeder.restore()
