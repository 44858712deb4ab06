"""`backend="auto"`: workers that begin on their threads, and may go on in processes.

A process has only a copy of the user's objects, and fresh modules. So what a thread would give
stays the reference. In each epoch, a task and the variables of the user's modules are compared
before any process is trusted; later tasks are now and then; and one that fails in a process is run
again on the thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, cast

from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.likeness import are_alike
from dataworkers.core.protocols import Task
from dataworkers.core.results import (
    Abandoned,
    Attempts,
    Batch,
    Failure,
    Fetched,
    Outcome,
    OwnResult,
    Piece,
    Skip,
)
from dataworkers.core.scope import Scope
from dataworkers.environment.modules import own_modules, variables_of
from dataworkers.executors.local import LocalExecutor
from dataworkers.executors.payload import PayloadStore
from dataworkers.executors.process import ProcessLink
from dataworkers.executors.remote import OnDemand, RemoteExecutor
from dataworkers.hazards.alerts import Alerts
from dataworkers.sources.source import Source
from dataworkers.work.user_code import FinishBatch, UserCode

_TASKS_BETWEEN_CHECKS = 100


class BackendChange:
    """What the workers of one loader know about moving to processes."""

    def __init__(self, alerts: Alerts) -> None:
        self.has_begun = self.is_ruled_out = False
        self.copy = object()  # stands for the latest copy of the user's objects
        self.trusted: object = None  # the copy that has passed its check
        self.checking = threading.Lock()  # nobody waits for it
        self._alerts = alerts

    @property
    def is_on(self) -> bool:
        return self.has_begun and not self.is_ruled_out

    def rule_out(self, reason: str) -> None:
        self.is_ruled_out = True
        message = f'Python code is the limit, but backend="auto" stays on threads, as {reason}'
        self._alerts.warn("backend", message)


class AutoExecutor(RemoteExecutor):
    def __init__(
        self, worker_id: int, source: Source, store: PayloadStore, move: BackendChange
    ) -> None:
        super().__init__(worker_id, source, store, OnDemand(ProcessLink, store, replaceable=False))
        self._setup = self._setup._replace(threads=1)  # there will be a process for each core
        self._move = move
        self._tasks = 0

    def enter(self, code: UserCode) -> Failure | None:
        return LocalExecutor.enter(self, code)

    def run(self, task: Task, code: UserCode) -> Outcome:
        move = self._move
        if not move.is_on or task.stays_local(code):
            if move.is_ruled_out and self.scope.link is not None:
                with contextlib.suppress(Exception):  # the thread's own context is the one in use
                    RemoteExecutor.close(self)
            return LocalExecutor.run(self, task, code)
        if move.trusted is move.copy:
            self._tasks += 1
            compare = self._tasks % _TASKS_BETWEEN_CHECKS == 0
            return code.moved(self._run_in_process(task, code, compare))
        if not move.checking.acquire(False):
            self._call(None, code)  # its process starts while another worker makes the check
            return LocalExecutor.run(self, task, code)
        try:
            return code.moved(self._run_in_process(task, code, compare=True))
        finally:
            move.checking.release()

    def _run_in_process(self, task: Task, code: UserCode, compare: bool) -> Outcome:
        """It is run on the thread too, whose outcome then counts, to `compare` or if it fails."""
        move, copy = self._move, self._move.copy
        there = self._call(task, code, *task.describe())  # first, as it changes only a copy
        assert there is not None
        failure = _failure_in(there)
        if type(there) is Abandoned or (failure is None and not compare):
            return there
        here = self._run_on_thread(task, code)
        if type(here) is Abandoned or _failure_in(here) is not None:
            return here
        if failure is not None:
            move.rule_out(f"{failure.where} failed only in a process: {failure.error!r}")
        elif not are_alike(list(_values_in(here)), list(_values_in(there))):
            doubt = ", and may have for earlier batches too" if move.trusted is copy else ""
            move.rule_out(
                f"a process gave other values for {task.describe()[1]}{doubt}. Look for a global "
                'random generator, or a setting that your script makes; or pass backend="process"'
            )
        elif move.trusted is not copy and self._modules_agree(code):
            move.trusted = copy
        return here

    def _modules_agree(self, code: UserCode) -> bool:
        """A variable may matter only to items that no check happens to see."""
        there = self._call(_ReadModules(), code)
        if not isinstance(there, _Modules):
            return False
        here = _checksums(there.names)
        for name in sorted(here.keys() | there.checksums.keys()):
            if here.get(name) != there.checksums.get(name):
                self._move.rule_out(
                    f"{name} has changed since it was imported, which a process would not see. If "
                    'no batch depends on it, pass backend="process"'
                )
                return False
        return True

    def _run_on_thread(self, task: Task, code: UserCode) -> Outcome:
        outcome = self._attempt(task, code)
        assert not isinstance(outcome, FinishBatch)  # only a task that stays local leaves one
        return outcome

    def dismiss(self) -> None:
        LocalExecutor.dismiss(self)
        RemoteExecutor.dismiss(self)

    def close(self) -> None:
        try:
            RemoteExecutor.close(self)
        finally:
            LocalExecutor.close(self)


@dataclass(slots=True)
class _Modules(OwnResult):
    names: list[str]
    checksums: dict[str, int]  # of their variables


class _ReadModules(Task):
    def run(self, code: UserCode, scope: Scope) -> _Modules:
        names = own_modules()
        return _Modules(names, _checksums(names))


def _checksums(modules: Container[str]) -> dict[str, int]:
    checksums = {}
    for name, value in variables_of(modules):
        with contextlib.suppress(Exception):  # it contains itself, or another thread is changing it
            checksums[name] = checksum(value)
    return checksums


def _values_in(outcome: object) -> Iterator[Any]:
    """The user's values, with a `Failure` or `Skip` in place of each that is missing."""
    if isinstance(outcome, Fetched):
        for entry in outcome.entries:
            piece = cast("Piece", entry)
            yield from piece[0].contents() if type(entry) is tuple else _values_in(entry)
    elif isinstance(outcome, OwnResult):
        yield from outcome.contents()
    elif isinstance(outcome, Attempts):
        yield from outcome.values
    else:
        yield outcome.value if isinstance(outcome, Batch) else outcome


def _failure_in(outcome: Outcome) -> Failure | None:
    failures = (value.failure if type(value) is Skip else value for value in _values_in(outcome))
    return next((value for value in failures if type(value) is Failure), None)
