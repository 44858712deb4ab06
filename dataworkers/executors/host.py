"""A worker's far end: it holds a copy of the user's objects, and runs the tasks that it is sent."""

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
from dataworkers.executors.local import LocalExecutor
from dataworkers.executors.surroundings import Adopter, Surroundings
from dataworkers.work.user_code import UserCode

_LARGEST_HANDOVER = 2**26  # bytes; more would slow every stop

loading = False  # true while this process imports the user's modules as a worker


class Prepare(NamedTuple):
    """Takes over the consumer's settings, and for new objects enters their `worker_context`."""

    surroundings: Surroundings
    objects_are_new: bool


class ReturnObjects:
    """Asks for the user's objects as they are now, for this worker's successor."""


class Host:
    def __init__(self, scope: Scope, memory: Recycler, code: UserCode | None = None) -> None:
        """A worker that is given its `code` is related to the loader's process; see `wire`."""
        self._executor = LocalExecutor(scope)
        self._memory = memory
        self._code: UserCode  # unless it is given, the first request is a `load`
        self._adopter = Adopter()
        self._seeder: WorkerSeeder | None = None
        self._pickler = wire.Pickler if code is None else wire.RelatedPickler
        self._code_pickler = wire.CodePickler if code is None else wire.RelatedPickler
        if code is not None:
            self._take_on(code)

    def _reply(self, value: object) -> tuple[bytes, list[memoryview]]:
        return wire.dumps(value, self._pickler)

    def _take_on(self, code: UserCode) -> None:
        self._code, code.memory = code, self._memory
        _seed_apart()
        self._seeder = self._executor.scope.seeder = WorkerSeeder() if code.seeded else None
        if self._seeder is not None:
            when_imported("torch", "seed", self._seeder.seed_torch)

    def load(self, pickled: bytes, buffers: Iterable[Any]) -> tuple[bytes, list[memoryview]]:
        """Take on the user's objects. A `Prepare` comes next."""
        global loading
        scope = current.scope = self._executor.scope
        try:
            self._executor.close()
            loading = True
            code = wire.loads(pickled, buffers, on_worker=True)
        except BaseException as error:
            return self._reply(
                Failure.caught(error, f"loading your objects on worker {scope.worker_id}")
            )
        finally:
            loading = False
        self._take_on(code)
        return self._reply(None)

    def _prepare(self, task: Prepare) -> Failure | None:
        try:
            self._adopter.adopt(*task)
        except Exception as error:
            return Failure.caught(error, "passing your settings to a worker")
        return self._executor.enter(self._code) if task.objects_are_new else None

    def _hand_over(self) -> tuple[bytes, list[bytes]] | None:
        try:
            pickled, buffers = wire.dumps(self._code, self._code_pickler)
        except Exception:  # the successor then starts over, with a warning
            return None
        if len(pickled) + sum(map(len, buffers)) > _LARGEST_HANDOVER:
            return None
        return pickled, list(map(bytes, buffers))

    def run(self, pickled: bytes, buffers: Iterable[Any]) -> tuple[bytes, list[memoryview]]:
        scope = current.scope = self._executor.scope
        try:
            task, scope.fatal = wire.loads(pickled, buffers, on_worker=True)
        except Exception as error:
            return self._reply(Failure.caught(error, "unpickling items for a worker"))
        if type(task) is Prepare:
            return self._reply(self._prepare(task))
        if type(task) is ReturnObjects:
            return self._reply(self._hand_over())
        outcome = self._executor.run(task, self._code)
        if self._seeder is not None and self._seeder.must_repeat_task():
            outcome = self._executor.run(task, self._code)
        try:
            return self._reply(outcome)
        except Exception as cause:
            message = (
                f"the result of {scope.describe()} cannot be pickled to leave its worker "
                f'({cause}); return arrays and plain values, or use backend="thread"'
            )
            return self._reply(Failure(WorkerError(message), None, scope.describe()))

    def exit(self) -> tuple[bytes, list[memoryview]]:
        try:
            self._executor.close()
        except BaseException as error:
            return self._reply(Failure.caught(error, self._executor.scope.describe()))
        return self._reply(None)


def _seed_apart() -> None:
    """After the imports, as a module may have given every worker the same seed."""
    random.seed()
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(random.getrandbits(63))
