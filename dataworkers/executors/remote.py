"""The executor that sends tasks to a `RemoteWorker`, and deals with the loss of one."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from dataworkers.core.batched import Batched, list_from
from dataworkers.core.results import Abandoned, Failure
from dataworkers.core.scope import Scope, Stage
from dataworkers.core.unfit import IN_CONTEXT, ON_THREADS, unfit
from dataworkers.environment.machine import usable_cores
from dataworkers.errors import WorkerError
from dataworkers.executors import host, wire
from dataworkers.executors.local import LocalExecutor, Step, moved
from dataworkers.executors.payload import Payload, PayloadStore
from dataworkers.executors.process_settings import ProcessSettings
from dataworkers.options import Options
from dataworkers.stats import Usage
from dataworkers.work.tasks import Task
from dataworkers.work.user_code import UserCode

_GRACE = 5.0  # seconds for a worker of a dropped loader to finish, as for `stop()`
_REFETCHES = 3
_SKIPPABLE = (Stage.FETCH, Stage.MAP, Stage.GETITEMS)


class Setup(NamedTuple):
    """What a worker process or actor must know as it starts."""

    worker_id: int
    seed: int
    rank: int
    threads: int  # for each of its BLAS and OpenMP pools
    guarded: bool  # whether the loop's thread takes over from a worker that is deadlocked

    @classmethod
    def of(cls, worker_id: int, options: Options) -> Setup:
        threads = max(1, usable_cores() // options.workers)
        return cls(worker_id, options.seed, options.rank, threads, options.automatic)


class Lost(Exception):
    """The far end is gone. The message says how."""


class Deadlocked(Lost):
    """The worker was killed, as it waited for a lock or a thread that it does not have."""


class RemoteWorker(Protocol):
    """A process or an actor. Calls block, asking `overdue` now and then, and may raise `Lost`."""

    def load(self, payload: Payload) -> Failure | None: ...

    def run(self, pickled: bytes, buffers: list[memoryview]) -> Any:
        """The reply to a request of `host`, which may be of any of their types."""

    def exit(self) -> Failure | None: ...

    def close(self) -> None:
        """End it by force, and free what it held."""

    # Any thread may call these.

    @property
    def usage(self) -> Usage: ...

    def abandon(self, abandoned: bool) -> None: ...

    def progress(self) -> tuple[Stage, int | None] | None:
        """The stage and the item that it is on, if that is known."""

    def stack(self) -> str: ...

    def kill(self) -> None: ...


class Launcher(Protocol):
    """Makes the workers of one loader. Any thread may call it."""

    replaceable: bool  # whether a loss is more likely the machine's fault than the item's
    pickler: type[wire.Pickler] = wire.Pickler  # for tasks

    def launch(self, setup: Setup, code: UserCode, overdue: Callable[[], bool]) -> RemoteWorker: ...


@dataclass(frozen=True)
class OnDemandLauncher(Launcher):
    """Starts an empty far end when a worker needs one, which is then sent the user's objects."""

    kind: Callable[[Setup, PayloadStore, Callable[[], bool]], RemoteWorker]
    store: PayloadStore
    replaceable: bool

    def launch(self, setup: Setup, code: UserCode, overdue: Callable[[], bool]) -> RemoteWorker:
        return self.kind(setup, self.store, overdue)


class RemoteExecutor(LocalExecutor):
    """Runs one worker's tasks in a process or an actor, and replaces one that is lost."""

    def __init__(
        self,
        worker_id: int,
        options: Options,
        code: UserCode,
        store: PayloadStore,
        launcher: Launcher,
    ) -> None:
        if host.loading:
            raise RuntimeError(
                "a worker imported a module that starts a loader's workers as it is imported; put "
                'that code under `if __name__ == "__main__":`'
            )
        super().__init__(Scope(worker_id, options.seed, options.rank))
        self._worker: RemoteWorker | None = None
        self._far_task: tuple[str, str] | None = None  # its noun, and its items in words
        self._setup = Setup.of(worker_id, options)
        self._store = store
        self._launcher = launcher
        self._max_skips = options.max_skips
        self._keeps_a_place = code.stateful
        self._loaded: Payload | None = None
        self._sent: ProcessSettings | None = None
        self._deadline: float | None = None
        self._earlier = Usage()

    def enter(self, code: UserCode) -> Failure | None:
        outcome = self._call(None, code)
        return outcome if isinstance(outcome, Failure) else None

    def run(self, task: Task, code: UserCode) -> Step:
        if task.stays_local(code):
            return super().run(task, code)
        outcome = self._call(task, code, *task.describe())
        assert outcome is not None
        return moved(outcome, code.mover)

    def _call(
        self, task: Task | None, code: UserCode, noun: str = "", items: str = ""
    ) -> Step | None:
        """Run `task` on the far end, or with None only make that ready.

        After a loss it tries again on a new one, as far as the backend and `max_skips` allow.
        """
        scope = self.scope
        fatal: dict[int | None, str] = {}
        losses, maps_lists = 0, type(code.map) is Batched
        while True:
            try:
                request = wire.dumps((task, fatal), self._launcher.pickler, code.guarded)
            except Exception as error:
                return unfit(f"{items} cannot be pickled for a worker ({error})", ON_THREADS, items)
            try:
                worker, failure = self._ready_worker(code)
                if failure is not None or task is None:
                    return failure
                self._far_task = (noun, items)
                outcome: Step = worker.run(*request)
                return outcome
            except Lost as lost:
                progress = self._worker.progress() if self._worker and self._far_task else None
                between = not self._far_task or (
                    progress is None and not self._launcher.replaceable
                )
                where = f"worker {scope.worker_id}" if between else self.describe()
                when = "while it had no task" if between else f"in {where}"
                message = f"worker {scope.worker_id} {lost} {when}"
                self._drop_worker()
                losses += 1
                if self._overdue():
                    return Abandoned()
                if type(lost) is Deadlocked:
                    return unfit(f"{where} {lost}", IN_CONTEXT, where)
                if self._launcher.replaceable:
                    if not self._keeps_a_place and losses <= _REFETCHES:
                        continue
                    message += (
                        f", as were the {_REFETCHES} that were given it before"
                        if not self._keeps_a_place
                        else "; a Fetcher's calls cannot be made again"
                    )
                elif self._max_skips and losses <= self._max_skips * (1 + maps_lists) + 2:
                    # A new worker fails the item that killed this one, so that it is skipped. The
                    # bound on losses ends the tries of workers that keep dying between items.
                    if progress is not None and progress[0] in _SKIPPABLE:
                        stage, item = progress[:2]
                        if maps_lists and stage is Stage.MAP and item is not None:
                            # Any record of its list may be to blame, so each is first tried alone.
                            item = item if list_from(item) in fatal else list_from(item)
                        fatal[item] = message
                    if between or message in fatal.values():
                        continue
                return Failure(WorkerError(message), None, where)
            except Exception as error:  # A process may fail to start, or a reply to load.
                return Failure.caught(error, self.describe())._replace(in_process=True)
            finally:
                self._far_task = None

    def _ready_worker(self, code: UserCode) -> tuple[RemoteWorker, Failure | None]:
        """Start a far end if there is none, and send it any newer objects and settings."""
        scope, payload = self.scope, self._store.latest
        worker = self._worker
        if worker is None:
            worker = self._worker = self._launcher.launch(self._setup, code, self._overdue)
            worker.abandon(scope.abandoned)
        if self._keeps_a_place:
            payload = self._loaded or self._store.payload_left_for(scope.worker_id)
        settings, is_new = self._store.settings, self._loaded is not payload
        if is_new or self._sent is not settings:
            stage, scope.stage = scope.stage, Stage.WORKER_CONTEXT
            failure = worker.load(payload) if is_new and payload.pickled else None
            failure = failure or worker.run(*wire.dumps((host.Prepare(settings, is_new), {})))
            if failure is not None:
                return worker, failure
            self._loaded, self._sent, scope.stage = payload, settings, stage
        return worker, None

    def _overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _drop_worker(self) -> None:
        worker, self._worker, self._loaded = self._worker, None, None
        if worker is not None:
            self._earlier = self._earlier.plus(worker.usage)._replace(process_ids=())
            worker.close()

    def close(self) -> None:
        self.scope.stage = Stage.WORKER_CONTEXT
        worker = self._worker
        try:
            if worker is not None and self._keeps_a_place and self._loaded is not None:
                left = worker.run(*wire.dumps((host.ReturnObjects(), {})))
                if type(left) is tuple:
                    self._store.left_by[self.scope.worker_id] = Payload(left[0], left[1], False)
            failure = None if worker is None else worker.exit()
        except Lost:
            failure = None
        finally:
            self._drop_worker()
        if failure is not None:
            raise failure.error

    def abandon(self, abandoned: bool) -> None:
        super().abandon(abandoned)
        if (worker := self._worker) is not None:
            worker.abandon(abandoned)

    def describe(self) -> str:
        worker, task = self._worker, self._far_task
        if worker is None or task is None:
            return super().describe()
        stage, index = worker.progress() or (None, None)
        if stage is None:
            return f"work on {task[1]}"
        return f"{stage.label} of {task[1] if index is None else f'{task[0]} {index}'}"

    def remote_usage(self) -> Usage:
        worker = self._worker
        return self._earlier if worker is None else self._earlier.plus(worker.usage)

    def stack(self, thread_id: int) -> str:
        scope, worker = self.scope, self._worker
        far = self._far_task is not None or scope.stage is Stage.WORKER_CONTEXT
        return worker.stack() if worker is not None and far else super().stack(thread_id)

    def dismiss(self) -> None:
        self._deadline = time.monotonic() + _GRACE

    def give_up_at(self, deadline: float) -> None:
        self._deadline = deadline
        if self._overdue() and (worker := self._worker) is not None:
            worker.kill()
