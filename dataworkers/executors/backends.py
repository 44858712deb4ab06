"""Gives each worker the executor that the loader's `backend` calls for."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from dataworkers.core.libraries import require
from dataworkers.core.position import Position
from dataworkers.core.protocols import Executor, PreparingExecutor
from dataworkers.core.scope import Scope
from dataworkers.environment.settings import Settings
from dataworkers.executors.local import LocalExecutor, SeededExecutor
from dataworkers.hazards.reach import find_generator
from dataworkers.options import Backend, Options
from dataworkers.sources.source import Source
from dataworkers.work.user_code import UserCode

if TYPE_CHECKING:
    from dataworkers.executors.automatic import BackendChange
    from dataworkers.executors.call_pool import CallPool
    from dataworkers.executors.payload import PayloadStore
    from dataworkers.executors.related import RelatedLauncher


class Executors:
    """What remote workers need is imported only once a loader has some."""

    def __init__(self, source: Source, quiet: Callable[[], AbstractContextManager[None]]) -> None:
        """Within `quiet`, no worker thread of this process is in user code."""
        self._source = source
        self._store: PayloadStore | None = None
        self._related: RelatedLauncher | None = None
        self._move: BackendChange | None = None
        self._calls: CallPool | None = None
        self._sent_for: Position | None = None
        self._sent_settings: Settings | None = None
        options = source.options
        _check_available(options)
        # A Fetcher may keep its place in the data, which a copy would not share.
        may_move = options.backend == "auto" and os.name == "posix" and not source.code.stateful
        if options.workers and (may_move or not options.on_threads):
            from dataworkers.executors.payload import PayloadStore

            self._store = PayloadStore(options.name, shared=options.backend in ("process", "auto"))
            if may_move:
                from dataworkers.executors.automatic import BackendChange

                self._move = BackendChange(source.code.alerts)
            if options.backend == "fork":
                from dataworkers.executors.related import RelatedLauncher

                self._related = RelatedLauncher(options, self._store, quiet)

    @property
    def backend(self) -> Backend:
        """The one in use."""
        options = self._source.options
        if options.backend != "auto":
            return options.backend
        return "process" if self._move is not None and self._move.is_on else "thread"

    @property
    def may_move(self) -> bool:
        return self._move is not None and not self._move.has_begun

    def move_to_processes(self, code: UserCode, position: Position) -> None:
        """On the consumer's thread. Each worker follows at its next task."""
        assert self._move is not None and self._store is not None
        if code.settings is not None:
            self._store.put_settings(code.settings, code.alerts)
        self._copy_for_move(self._move, self._store, code)
        self._move.has_begun, self._sent_for = True, position

    def _copy_for_move(self, move: BackendChange, store: PayloadStore, code: UserCode) -> None:
        if (path := find_generator(self._source.parallel_code())) is not None:
            move.rule_out(
                f"{path} is a random generator, whose copies would all draw alike; use dw.rng()"
            )
            return
        try:
            store.put(code)
        except pickle.PicklingError as error:
            move.rule_out(str(error).partition("; open it")[0])
        move.copy = object()

    def check(self, code: UserCode) -> None:
        """Refuse now what could not be sent later."""
        if self._store is not None and self._related is None and self._move is None:
            from dataworkers.executors.payload import pack

            pack(code)

    def send_code(self, code: UserCode, position: Position) -> None:
        """Copy the user's objects for the epoch of `position`.

        Each epoch gets a new copy, as users change their datasets between epochs. Code that is
        stateful does not, as its place in the data is in the workers' copies.
        """
        if self._store is None or position is self._sent_for or self.backend == "thread":
            return
        if self._sent_for is None or not code.stateful:
            if self._move is not None:
                self._copy_for_move(self._move, self._store, code)
            elif self._related is None:
                self._store.put(code)
            else:
                self._related.start_all(code)
                self._sent_settings = code.settings
        self._sent_for = position

    def send_settings(self, code: UserCode) -> None:
        """On the consumer's thread, whose settings `code` has just taken."""
        if self._store is None or code.settings is None or self.backend == "thread":
            return
        if self._related is None:
            self._store.put_settings(code.settings, code.alerts)
        elif (sent := self._sent_settings) and code.settings.differs_from(sent):
            self._sent_for = None if self._source.refetches else self._sent_for

    def make(self, worker_id: int) -> Executor:
        source, options = self._source, self._source.options
        if options.calls:
            return self.make_awaiting(worker_id)
        if self._store is None:
            seeded = not options.on_threads and source.code.seeded
            scope = Scope(worker_id, options.seed, options.rank)
            return SeededExecutor(scope) if seeded else LocalExecutor(scope)
        if self._move is not None:
            from dataworkers.executors.automatic import AutoExecutor

            return AutoExecutor(worker_id, source, self._store, self._move)
        from dataworkers.executors.remote import Launcher, OnDemand, RemoteExecutor

        launcher: Launcher
        if self._related is not None:
            if not worker_id:  # after a stop, and before any of the loader's threads has begun
                self._related.start_missing(source.code)
            launcher = self._related
        elif options.backend == "ray":
            from dataworkers.executors.actor import ActorLink

            launcher = OnDemand(ActorLink, self._store, replaceable=True)
        else:
            from dataworkers.executors.process import ProcessLink

            launcher = OnDemand(ProcessLink, self._store, replaceable=False)
        return RemoteExecutor(worker_id, source, self._store, launcher)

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
