"""Gives each worker the executor that the loader's `backend` calls for."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from dataworkers.core.position import Position
from dataworkers.core.protocols import Executor
from dataworkers.core.scope import Scope
from dataworkers.executors.local import LocalExecutor, SeededExecutor
from dataworkers.sources.source import Source
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from dataworkers.executors.payload import PayloadStore


class Executors:
    """What remote workers need is imported only once a loader has some."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._store: PayloadStore | None = None
        self._sent_for: Position | None = None
        options = source.options
        if options.backend == "ray" and importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError('backend="ray" needs Ray: pip install ray', name="ray")
        if options.backend == "process" and os.name != "posix":
            raise ValueError('backend="process" needs Linux or macOS; use backend="thread"')
        if options.backend != "thread" and options.workers:
            from dataworkers.executors.payload import PayloadStore

            self._store = PayloadStore(options.name, shared=options.backend == "process")

    def check(self, code: UserCode) -> None:
        """Refuse now what could not be sent later."""
        if self._store is not None:
            self._store.pack(code)

    def send_code(self, code: UserCode, position: Position) -> None:
        """Copy the user's objects for the epoch of `position`.

        Each epoch gets a new copy, as users change their datasets between epochs. Code that is
        stateful does not, as its place in the data is in the workers' copies.
        """
        if self._store is not None and position is not self._sent_for:
            if self._sent_for is None or not code.stateful:
                self._store.put(*self._store.pack(code))
            self._sent_for = position

    def send_settings(self, code: UserCode) -> None:
        """On the consumer's thread, whose settings `code` has just taken."""
        if self._store is not None and code.settings is not None:
            self._store.put_settings(code.settings, code.alerts)

    def make(self, worker_id: int) -> Executor:
        source, options = self._source, self._source.options
        if self._store is None:
            seeded = options.backend != "thread" and source.code.seeded
            scope = Scope(worker_id, options.seed, options.rank)
            return SeededExecutor(scope) if seeded else LocalExecutor(scope)
        from dataworkers.executors.remote import RemoteExecutor

        if options.backend == "ray":
            from dataworkers.executors.actor import ActorLink

            return RemoteExecutor(worker_id, source, self._store, ActorLink)
        from dataworkers.executors.process import ProcessLink

        return RemoteExecutor(worker_id, source, self._store, ProcessLink)
