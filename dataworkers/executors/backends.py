"""Gives each worker the executor that the loader's `backend` calls for."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from dataworkers.core.libraries import require
from dataworkers.core.scope import Scope
from dataworkers.executors.local import CallerExecutor, LocalExecutor
from dataworkers.options import Options
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from dataworkers.executors.payload import PayloadStore


class Executors:
    """Makes one loader's executors, and sends remote workers its code and settings.

    What remote workers need is imported only once a loader has some.
    """

    def __init__(
        self, options: Options, code: UserCode, quiet: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Check that the backend is available.

        `quiet` gives a context within which no worker thread of this process is in user code.
        """
        self._code, self._quiet = code, quiet
        self._store: PayloadStore | None = None
        _check_available(options)
        if options.workers and not options.on_threads:
            from dataworkers.executors.payload import PayloadStore

            self._store = PayloadStore(code.alerts, shared=options.backend == "process")

    def _pickling_store(self, options: Options) -> PayloadStore | None:
        return self._store if options.workers and options.backend != "fork" else None

    def check(self, options: Options) -> None:
        """Refuse the user's objects now, if they could not be pickled for the workers later."""
        if self._pickling_store(options) is not None and not self._code.guarded:
            from dataworkers.executors.payload import pack

            pack(self._code)

    def send_code(self, options: Options) -> None:
        """Copy the user's objects. A Fetcher is copied once, as its copies keep its place."""
        store = self._pickling_store(options)
        if store is not None and not (self._code.stateful and store.latest.pickled):
            store.put(self._code)

    def send_settings(self, options: Options) -> None:
        """Pass the consumer's settings on to remote workers. Call it on the consumer's thread."""
        if (store := self._pickling_store(options)) and self._code.settings is not None:
            store.put_settings(self._code.settings)

    def make(self, options: Options, worker_ids: range) -> list[LocalExecutor]:
        """Make an executor for each of these workers.

        Forks are made here, on the caller's thread, where the user's objects are at rest.
        """
        code, store = self._code, self._store
        scopes = (Scope(worker_id, options.seed, options.rank) for worker_id in worker_ids)
        if options.calls:
            from dataworkers.executors.awaiting import AwaitingExecutor, LoopCalls

            calls = LoopCalls(options.calls, code)
            return [AwaitingExecutor(scope, calls) for scope in scopes]
        if not options.workers:
            seeding = code.seeding if code.seeded and not options.on_threads else None
            return [CallerExecutor(scope, seeding) for scope in scopes]
        if store is None:
            return list(map(LocalExecutor, scopes))
        from dataworkers.executors.remote import Launcher, OnDemandLauncher, RemoteExecutor

        launcher: Launcher
        if options.backend == "fork":
            from dataworkers.executors.multiprocessing_worker import MultiprocessingLauncher

            launcher = MultiprocessingLauncher(options, store, self._quiet)
            launcher.start(worker_ids, code)
        elif options.backend == "ray":
            from dataworkers.executors.actor import RayWorker

            launcher = OnDemandLauncher(RayWorker, store, replaceable=True)
        else:
            from dataworkers.executors.process import ProcessWorker

            launcher = OnDemandLauncher(ProcessWorker, store, replaceable=False)
        return [RemoteExecutor(n, options, code, store, launcher) for n in worker_ids]


def _check_available(options: Options) -> None:
    if options.backend == "ray":
        require("ray", "ray", 'backend="ray"')
    if options.backend == "process" and os.name != "posix":
        raise ValueError('backend="process" needs Linux or macOS; use backend="thread"')
    if options.backend == "fork" and options.process_context is None and not hasattr(os, "fork"):
        raise ValueError('backend="fork" needs a system that can fork; use backend="thread"')
