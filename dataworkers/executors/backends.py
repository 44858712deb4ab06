"""Gives each worker the runner that the loader's `backend` calls for."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from dataworkers.core.position import Position
from dataworkers.core.scope import Scope
from dataworkers.executors.local import Runner, SeededRunner
from dataworkers.options import Options
from dataworkers.sources.kinds import Fetcher
from dataworkers.work.user_code import Recipe

if TYPE_CHECKING:
    from dataworkers.executors.shipment import Outbox


class Runners:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._outbox: Outbox | None = None
        self._shipped_for: Position | None = None
        self._remote = options.backend != "thread" and options.workers > 0
        if options.backend == "ray" and importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError('backend="ray" needs Ray: pip install ray', name="ray")
        if options.backend == "process" and os.name != "posix":
            raise ValueError('backend="process" needs Linux or macOS; use backend="thread"')

    def ship(self, recipe: Recipe, position: Position | None) -> None:
        """Copy the user's objects for the epoch of `position`, or with None, check that it works.

        Each epoch gets a new copy, as users change their datasets between epochs. A Fetcher does
        not, as its place in the data is in the workers' copies.
        """
        if not self._remote:
            return
        from dataworkers.executors import shipment

        if position is None:
            shipment.pack(recipe)
        elif position is not self._shipped_for:
            if self._shipped_for is None or not isinstance(self._options.source, Fetcher):
                self._opened_outbox().put(*shipment.pack(recipe))
            self._shipped_for = position

    def send_settings(self, recipe: Recipe) -> None:
        """On the consumer's thread, whose settings `recipe` has just taken."""
        if self._remote and recipe.settings is not None:
            from dataworkers.executors.surroundings import Surroundings

            outbox = self._opened_outbox()
            latest = Surroundings.of_this_thread(recipe.settings, recipe.alerts)
            if latest != outbox.surroundings:
                outbox.surroundings = latest

    def _opened_outbox(self) -> Outbox:
        from dataworkers.executors.shipment import Outbox

        self._outbox = self._outbox or Outbox(self._options)
        return self._outbox

    def make_runner(self, worker_id: int) -> Runner:
        options = self._options
        if self._outbox is None:
            seeded = options.backend != "thread" and not isinstance(options.source, Fetcher)
            return (SeededRunner if seeded else Runner)(
                Scope(worker_id, options.seed, options.rank)
            )
        from dataworkers.executors.relay import RemoteRunner

        if options.backend == "ray":
            from dataworkers.executors.actor import ActorLink

            return RemoteRunner(worker_id, options, self._outbox, ActorLink)
        from dataworkers.executors.process import ProcessLink

        return RemoteRunner(worker_id, options, self._outbox, ProcessLink)
