"""Gives each worker the executor that the loader's `backend` calls for."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from dataworkers.core.libraries import require
from dataworkers.core.protocols import Executor, PreparingExecutor
from dataworkers.core.scope import Scope
from dataworkers.executors.local import CallerExecutor, LocalExecutor
from dataworkers.options import Options
from dataworkers.sources.source import Source
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from dataworkers.executors.call_pool import CallPool
    from dataworkers.executors.payload import PayloadStore


class Executors:
    """What remote workers need is imported only once a loader has some."""

    def __init__(self, source: Source, quiet: Callable[[], AbstractContextManager[None]]) -> None:
        """Within `quiet`, no worker thread of this process is in user code."""
        self._source = source
        self._quiet = quiet
        self._store: PayloadStore | None = None
        self._calls: CallPool | None = None
        options = source.options
        _check_available(options)
        if options.workers and not options.on_threads:
            from dataworkers.executors.payload import PayloadStore

            self._store = PayloadStore(source.code.alerts, shared=options.backend == "process")

    @property
    def are_forks(self) -> bool:
        """Whether workers keep the objects and settings that they began with, but for a Fetcher."""
        options = self._source.options
        return options.backend == "fork" and options.workers > 0 and not self._source.code.stateful

    @property
    def _pickling_store(self) -> PayloadStore | None:
        options = self._source.options
        return self._store if options.workers and options.backend != "fork" else None

    def check(self, code: UserCode) -> None:
        """Refuse now what could not be sent later."""
        if self._pickling_store is not None and not code.guarded:
            from dataworkers.executors.payload import pack

            pack(code)

    def send_code(self, code: UserCode) -> None:
        """Copy the user's objects. A Fetcher is copied once, as its copies keep its place."""
        store = self._pickling_store
        if store is not None and not (code.stateful and store.latest.pickled):
            store.put(code)

    def send_settings(self, code: UserCode) -> None:
        """On the consumer's thread, whose settings `code` has just taken."""
        if (store := self._pickling_store) is not None and code.settings is not None:
            store.put_settings(code.settings, code.alerts)

    def make(self, worker_ids: range) -> list[Executor]:
        """Forks are made here, on the caller's thread, where the user's objects are at rest."""
        source, options, store = self._source, self._source.options, self._store
        if options.calls:
            return list(map(self.make_awaiting, worker_ids))
        scopes = (Scope(worker_id, options.seed, options.rank) for worker_id in worker_ids)
        if not options.workers:
            is_seeded = not options.on_threads and source.code.seeded
            seeding = source.code.seeding if is_seeded else None
            return [CallerExecutor(scope, seeding) for scope in scopes]
        if store is None:
            return list(map(LocalExecutor, scopes))
        from dataworkers.executors.remote import Launcher, OnDemand, RemoteExecutor

        launcher: Launcher
        if options.backend == "fork":
            from dataworkers.executors.related import RelatedLauncher

            launcher = RelatedLauncher(options, store, self._quiet)
            launcher.start(worker_ids, source.code)
        elif options.backend == "ray":
            from dataworkers.executors.actor import ActorLink

            launcher = OnDemand(ActorLink, store, replaceable=True)
        else:
            from dataworkers.executors.process import ProcessLink

            launcher = OnDemand(ProcessLink, store, replaceable=False)
        return [RemoteExecutor(worker_id, source, store, launcher) for worker_id in worker_ids]

    def make_awaiting(self, worker_id: int) -> PreparingExecutor:
        from dataworkers.executors.awaiting import AwaitingExecutor, AwaitingScope
        from dataworkers.executors.call_pool import CallPool

        options = self._source.options
        if self._calls is None or not worker_id:  # workers that are still leaving keep theirs
            self._calls = CallPool(options.calls)
        scope = AwaitingScope(worker_id, options.seed, options.rank)
        return AwaitingExecutor(scope, self._calls, repeatable=not self._source.code.stateful)


def _check_available(options: Options) -> None:
    if options.backend == "ray":
        require("ray", "ray", 'backend="ray"')
    if options.backend == "process" and os.name != "posix":
        raise ValueError('backend="process" needs Linux or macOS; use backend="thread"')
    if options.backend == "fork" and options.process_context is None and not hasattr(os, "fork"):
        raise ValueError('backend="fork" needs a system that can fork; use backend="thread"')
