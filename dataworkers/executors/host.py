"""A worker's far end: it holds a copy of the user's objects, and runs the tasks that it is sent."""

from __future__ import annotations

import random
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.memory import Recycler
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Scope, current
from dataworkers.core.unfit import ON_COPIES, ON_THREADS, WorkerChanged, WorkerUnfit, unfit
from dataworkers.environment.descriptors import DeadEnd
from dataworkers.environment.seeding import WorkerSeeder
from dataworkers.executors import wire
from dataworkers.executors.guard import Guard
from dataworkers.executors.imports import when_imported
from dataworkers.executors.local import LocalExecutor, Step
from dataworkers.executors.process_settings import ProcessSettings, SettingsAdopter
from dataworkers.work.tasks import Phase, Task
from dataworkers.work.user_code import UserCode

_LARGEST_HANDOVER = 2**26  # bytes; more would slow every stop
_ABOUT_STATES = re.compile("state|rng", re.IGNORECASE)  # as in `getstate` and `fork_rng`
_OWN_CONNECTION = "have each worker open its own, in worker_context or torch's worker_init_fn"
_CUDA_ELSEWHERE = 'move that work into your loop, or pass backend="process" if it draws nothing'

loading = False  # true while this process imports the user's modules as a worker


class Prepare(NamedTuple):
    """Takes over the consumer's settings, and for new objects enters their `worker_context`."""

    settings: ProcessSettings
    objects_are_new: bool


class ReturnObjects:
    """Asks for the user's objects as they are now, for this worker's successor."""


class Host:
    """Answers a loader's requests in a worker process or actor. Each answer is a pickle."""

    def __init__(
        self,
        scope: Scope,
        memory: Recycler,
        code: UserCode | None = None,
        dead_end: DeadEnd | None = None,
    ) -> None:
        """Begin with no objects, or with `code` if this process shares the loader's classes."""
        self._executor = LocalExecutor(scope)
        self._memory = memory
        self._dead_end = dead_end
        self._code: UserCode  # Unless it is given, the first request is a `load`.
        self._adopter = SettingsAdopter()
        self._seeder: WorkerSeeder | None = None
        self._guard: Guard | None = None
        self._unfit: Failure | None = None  # Once there is one, no later task can be trusted.
        self._pickler = wire.Pickler if code is None else wire.SharedClassPickler
        self._code_pickler = wire.CodePickler if code is None else wire.SharedClassPickler
        if code is not None:
            self._take_on(code)

    def _reply(self, value: object) -> tuple[bytes, list[memoryview]]:
        return wire.dumps(value, self._pickler)

    def _take_on(self, code: UserCode) -> None:
        self._code, code.memory = code, self._memory
        _seed_apart()
        # Without a context, the survey can run now, while the loader starts other workers.
        if code.worker_context is None:
            self._survey(code)

    def _survey(self, code: UserCode) -> None:
        """Set up seeding and the guard. Call it after `worker_context`, which may add objects."""
        if self._dead_end is not None:
            self._dead_end.forget_writes()
        if code.seeded:
            reach = code.survey()
            may_hide_draws = any(map(_ABOUT_STATES.search, reach.names))
            self._seeder = self._executor.scope.seeder = WorkerSeeder(code.seeding, may_hide_draws)
            when_imported("torch", "seed", self._seeder.seed_torch)
            if code.guarded:
                self._guard = Guard(code, reach, self._seeder)
                self._executor.scope.has_changed = self._guard.change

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
        if not task.objects_are_new:
            return None
        failure = self._executor.enter(self._code)
        if self._code.worker_context is not None:
            self._survey(self._code)
        return failure

    def _hand_over(self) -> tuple[bytes, list[bytes]] | None:
        try:
            pickled, buffers = wire.dumps(self._code, self._code_pickler)
        except Exception:  # The successor then starts over, with a warning.
            return None
        if len(pickled) + sum(map(len, buffers)) > _LARGEST_HANDOVER:
            return None
        return pickled, list(map(bytes, buffers))

    def run(self, pickled: bytes, buffers: Sequence[Any]) -> tuple[bytes, list[memoryview]]:
        scope = current.scope = self._executor.scope
        try:
            task, scope.fatal = wire.loads(pickled, buffers, on_worker=True)
        except Exception as error:
            return self._reply(Failure.caught(error, "unpickling items for a worker"))
        if type(task) is Prepare:
            return self._reply(self._prepare(task))
        if type(task) is ReturnObjects:
            return self._reply(self._hand_over())
        outcome = self._unfit or self._outcome_of(task, pickled, buffers)
        try:
            return wire.dumps(outcome, self._pickler, self._code.guarded)
        except Exception as error:
            where = scope.describe()
            cause = f"the result of {where} cannot be pickled to leave its worker ({error})"
            return self._reply(
                unfit(cause, f"return arrays and plain values, or {ON_THREADS}", where)
            )

    def _outcome_of(self, task: Task, pickled: bytes, buffers: Sequence[Any]) -> Step:
        executor, code, scope = self._executor, self._code, self._executor.scope
        # The buffers are copied for a second run, as `map` may change its items.
        spare = list(map(bytearray, buffers)) if self._seeder else []

        def run_twin() -> Step:
            return executor.run(wire.loads(pickled, spare, on_worker=True)[0], code)

        def run_again() -> bool:
            return type(run_twin()) is not Abandoned

        outcome = executor.run(task, code)
        if self._seeder is not None and self._seeder.must_repeat_task():
            outcome = run_twin()
        guard, where = self._guard, scope.describe
        if self._dead_end is not None and self._dead_end.was_used:
            cause = "your code uses a connection that was opened before the workers were forked"
            self._unfit = unfit(cause, _OWN_CONNECTION, where())
        elif guard is not None and _has_started_cuda():
            # Every worker would begin CUDA's draws from the one seed that the program has queued.
            self._unfit = unfit("your code uses CUDA", _CUDA_ELSEWHERE, where())
        elif guard is not None and (path := guard.change()) is not None:
            # What a warm-up made beyond its batch would be made again, and change things twice.
            kind = WorkerChanged if code.by_batch or task.phase is Phase.ASSEMBLE else WorkerUnfit
            self._unfit = unfit(f"your code changes {path}", ON_COPIES, where(), kind)
        elif guard is not None and (path := guard.hidden_change(run_again)) is not None:
            self._unfit = unfit(f"your code changes {path}", ON_COPIES, where())
        return self._unfit or outcome

    def exit(self) -> tuple[bytes, list[memoryview]]:
        try:
            self._executor.close()
        except BaseException as error:
            return self._reply(Failure.caught(error, self._executor.scope.describe()))
        return self._reply(None)


def _has_started_cuda() -> bool:
    """Whether this process has started CUDA itself. In a fork, torch does not count its parent."""
    return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)()


def _seed_apart() -> None:
    """Seed the global generators anew, as an import may have seeded every worker alike."""
    random.seed()
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(random.getrandbits(63))
