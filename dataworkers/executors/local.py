"""Where a worker's jobs run. This one runs them on the worker's own thread."""

from __future__ import annotations

import contextvars
import gc
import sys
import traceback
from contextlib import ExitStack
from typing import Any

from dataworkers.core.results import Abandoned, Batch, Failure, Fetched, Job
from dataworkers.core.scope import Scope, Stage
from dataworkers.device import Mover
from dataworkers.environment import settings
from dataworkers.environment.global_generators import CallerSeeder
from dataworkers.work.user_code import Recipe


class Runner:
    """It keeps no recipe between calls, as an idle worker must keep no user object alive."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._resources = ExitStack()
        self._adopted: settings.Values | None = None  # the consumer's, as this thread has them
        # What the worker_context has set, which goes before the consumer's.
        self._own_values: settings.Values = {}
        self._own_variables = contextvars.Context()

    def enter(self, recipe: Recipe) -> Failure | None:
        self.scope.stage = Stage.WORKER_CONTEXT
        try:
            if recipe.settings is not None:
                self._adopt(recipe.settings)
            if recipe.worker_context is None:
                return None
            if recipe.settings is None:
                self._enter_context(recipe)
            else:
                before = settings.read(settings.FOR_THREADS)
                self._own_variables.run(self._enter_context_within, recipe, recipe.settings)
                self._own_values = settings.changed(before, settings.read(settings.FOR_THREADS))
        except BaseException as error:
            return Failure.caught(error, self.scope.describe())
        return None

    def _enter_context(self, recipe: Recipe) -> None:
        assert recipe.worker_context is not None
        manager = recipe.worker_context(self.scope.worker_id)
        self.scope.resource = self._resources.enter_context(manager)

    def _enter_context_within(self, recipe: Recipe, outer: settings.Settings) -> None:
        """The consumer's variables are taken out again, as they may refer to the loader."""
        tokens = [variable.set(value) for variable, value in outer.variables.items()]
        self._enter_context(recipe)
        for token in tokens:
            if token.var.get() is outer.variables[token.var]:
                token.var.reset(token)

    def _adopt(self, given: settings.Settings) -> None:
        settings.write(settings.FOR_THREADS, given.values | self._own_values)
        self._adopted = given.values

    def run(self, job: Job, recipe: Any) -> Any:
        """What the job gives, or else a `Failure` or `Abandoned`."""
        given = recipe.settings
        if given is None:
            outcome = self._outcome_of(job, recipe)
        else:
            if given.values is not self._adopted:
                self._adopt(given)
            variables = given.variables.copy()
            if self._own_variables:
                variables.run(settings.set_variables, self._own_variables.items())
            outcome = variables.run(self._outcome_of, job, recipe)
        if recipe.mover is not None:
            if type(outcome) is Fetched:
                outcome.entries = [_moved(entry, recipe.mover) for entry in outcome.entries]
            outcome = _moved(outcome, recipe.mover)
        return outcome

    def _outcome_of(self, job: Job, recipe: Any) -> Any:
        try:
            return job.run(recipe, self.scope)
        except Abandoned:
            return Abandoned
        except BaseException as error:
            return Failure.caught(error, self.scope.describe())

    def exit(self) -> None:
        self.scope.stage = Stage.WORKER_CONTEXT
        if self._adopted is None:
            self._resources.close()
        else:
            self._own_variables.run(self._resources.close)

    def remote_cpu_seconds(self) -> float:
        return 0.0

    def stack(self, thread_id: int) -> str:
        """Where the job in hand has got to. Any thread may ask."""
        # Python 3.11 can crash if a collection lets the thread run while its frames are listed.
        collecting = gc.isenabled()
        try:
            gc.disable()
            frame = sys._current_frames().get(thread_id)
            return "" if frame is None else "".join(traceback.format_stack(frame, 16)).rstrip()
        finally:
            if collecting:
                gc.enable()

    def dismiss(self) -> None:
        """From any thread, or a finaliser: the worker has been told to end."""

    def give_up_at(self, deadline: float) -> None:
        """From any thread: end the job in hand by force at `deadline`, if that can be done."""


class ReaderRunner(Runner):
    """For the thread that only reads the stream or sampler, and so has no `worker_context`."""

    def enter(self, recipe: Recipe) -> None:
        return None


class SeededRunner(Runner):
    """With `workers=0`, gives user code the global draws that it would have in a process."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        scope.seeder = self._seeder = CallerSeeder()

    def _outcome_of(self, job: Job, recipe: Any) -> Any:
        try:
            return super()._outcome_of(job, recipe)
        finally:
            self._seeder.restore()


def _moved(entry: Any, mover: Mover) -> Any:
    try:
        if type(entry) is Batch:
            entry.value = mover.move(entry.value)
    except Exception as error:
        return Failure.caught(error, "moving a batch to its device")
    return entry
