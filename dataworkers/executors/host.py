"""A worker's far end: it holds a copy of the user's objects, and runs the jobs that it is sent."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.memory import Recycler
from dataworkers.core.results import Failure
from dataworkers.core.scope import Scope, current
from dataworkers.environment.global_generators import WorkerSeeder
from dataworkers.errors import WorkerError
from dataworkers.executors import wire
from dataworkers.executors.imports import when_imported
from dataworkers.executors.local import Runner
from dataworkers.executors.surroundings import Adopter, Surroundings
from dataworkers.sources.kinds import Fetcher

_LARGEST_HANDOVER = 2**26  # bytes; more would slow every stop

loading = False  # true while this process imports the user's modules as a worker
batch_memory: Recycler | None = None  # of the worker that this process is


class Apply(NamedTuple):
    """One step of a job that otherwise runs in the loader's process."""

    method: str
    arguments: tuple[Any, ...]
    where: tuple[Any, ...]  # the arguments of Scope.begin

    def run(self, recipe: Any, scope: Scope) -> Any:
        scope.begin(*self.where)
        return getattr(recipe, self.method)(scope, *self.arguments)


class Prepare(NamedTuple):
    """Takes over the consumer's settings, and for new objects enters their `worker_context`."""

    surroundings: Surroundings
    objects_are_new: bool


class HandOver:
    """Gives the user's objects as they are now, for this worker's successor."""

    def run(self, recipe: Any, scope: Scope) -> tuple[bytes, list[bytes]] | None:
        payload, buffers = wire.dumps(recipe, wire.RecipePickler)
        if len(payload) + sum(map(len, buffers)) > _LARGEST_HANDOVER:
            return None
        return payload, list(map(bytes, buffers))


class Host:
    def __init__(self, scope: Scope, memory: Recycler) -> None:
        global batch_memory
        self._runner = Runner(scope)
        batch_memory = memory
        self._recipe: Any = None
        self._adopter = Adopter()
        self._seeder: WorkerSeeder | None = None

    def load(self, payload: bytes, buffers: Iterable[Any]) -> tuple[bytes, list[memoryview]]:
        """Take on the user's objects. A `Prepare` comes next."""
        global loading
        scope = current.scope = self._runner.scope
        try:
            self._runner.exit()
            loading = True
            self._recipe = wire.loads(payload, buffers, on_worker=True)
        except BaseException as error:
            return wire.dumps(
                Failure.caught(error, f"loading your objects on worker {scope.worker_id}")
            )
        finally:
            loading = False
        self._recipe.memory = batch_memory
        _seed_apart()
        # A Fetcher's calls have no place in the epoch to seed them by.
        self._seeder = scope.seeder = (
            None if isinstance(self._recipe.source, Fetcher) else WorkerSeeder()
        )
        if self._seeder is not None:
            when_imported("torch", "seed", self._seeder.seed_torch)
        return wire.dumps(None)

    def _prepare(self, job: Prepare) -> Failure | None:
        try:
            self._adopter.adopt(*job)
        except Exception as error:
            return Failure.caught(error, "passing your settings to a worker")
        return self._runner.enter(self._recipe) if job.objects_are_new else None

    def run(self, payload: bytes, buffers: Iterable[Any]) -> tuple[bytes, list[memoryview]]:
        scope = current.scope = self._runner.scope
        try:
            job, scope.fatal = wire.loads(payload, buffers, on_worker=True)
        except Exception as error:
            return wire.dumps(Failure.caught(error, "unpickling items for a worker"))
        if type(job) is Prepare:
            return wire.dumps(self._prepare(job))
        outcome = self._runner.run(job, self._recipe)
        if self._seeder is not None and self._seeder.must_repeat_job():
            outcome = self._runner.run(job, self._recipe)
        try:
            return wire.dumps(outcome)
        except Exception as cause:
            message = (
                f"the result of {scope.describe()} cannot be pickled to leave its worker "
                f'({cause}); return arrays and plain values, or use backend="thread"'
            )
            return wire.dumps(Failure(WorkerError(message), None, scope.describe()))

    def exit(self) -> tuple[bytes, list[memoryview]]:
        try:
            self._runner.exit()
        except BaseException as error:
            return wire.dumps(Failure.caught(error, self._runner.scope.describe()))
        return wire.dumps(None)


def _seed_apart() -> None:
    """After the imports, as a module may have given every worker the same seed."""
    random.seed()
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(random.getrandbits(63))
