"""Where a worker's jobs run. This one runs them on the worker's own thread."""

from __future__ import annotations

import gc
import sys
import traceback
from contextlib import ExitStack
from typing import Any

from dataworkers.device import Mover
from dataworkers.messages import Abandoned, Batch, Failure, Fetched, Job
from dataworkers.scope import Scope, Stage
from dataworkers.work.recipe import Recipe


class Runner:
    """It keeps no recipe between calls, as an idle worker must keep no user object alive."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._resources = ExitStack()

    def enter(self, recipe: Recipe) -> Failure | None:
        scope = self.scope
        scope.stage = Stage.WORKER_CONTEXT
        try:
            if recipe.worker_context is not None:
                manager = recipe.worker_context(scope.worker_id)
                scope.resource = self._resources.enter_context(manager)
        except BaseException as error:
            return Failure.caught(error, scope.describe())
        return None

    def run(self, job: Job, recipe: Any) -> Any:
        """What the job gives, or else a `Failure` or `Abandoned`."""
        outcome = self._outcome_of(job, recipe)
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
        self._resources.close()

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


def _moved(entry: Any, mover: Mover) -> Any:
    try:
        if type(entry) is Batch:
            entry.value = mover.move(entry.value)
    except Exception as error:
        return Failure.caught(error, "moving a batch to its device")
    return entry
