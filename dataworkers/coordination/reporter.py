"""Sends a source's metrics to the `external_loggers` of the Caffe2 interface."""

from __future__ import annotations

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dataworkers.environment.threads import join_by

log = logging.getLogger("dataworkers")

INTERVAL = 60.0


class Totals(NamedTuple):
    inputs: int
    fetcher_time: float
    enqueue_time: float
    queue_size: int


def checked_loggers(loggers: Iterable[Any] | None) -> list[Any]:
    if loggers is None:
        return []
    if isinstance(loggers, Iterable):
        listed = list(loggers)
        if all(callable(getattr(logger, "log", None)) for logger in listed):
            return listed
    raise TypeError(
        f"external_loggers must be a list of objects with a log(metrics) method, not {loggers!r}"
    )


class Reporter:
    """Sends a source's metrics to its loggers, every minute and at the stop.

    It has a thread of its own, so that no logger can hang a stop.
    """

    def __init__(self, name: str, totals: Callable[[], Totals]) -> None:
        self._name = name
        self._totals = totals
        self._loggers: list[Any] = []
        self._halted = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, loggers: list[Any]) -> None:
        self._loggers += [new for new in loggers if all(new is not old for old in self._loggers)]

    def start(self) -> None:
        if self._loggers and self._thread is None:
            self._thread = threading.Thread(
                target=self._run, name=f"dataworkers-{self._name}-reporter", daemon=True
            )
            # An empty context keeps the thread from inheriting the caller's variables.
            contextvars.Context().run(self._thread.start)

    def halt(self) -> None:
        self._halted.set()

    def wait(self, deadline: float) -> bool:
        return self._thread is None or join_by(self._thread, deadline)

    def _run(self) -> None:
        before, since = Totals(0, 0.0, 0.0, 0), time.perf_counter()
        last = False
        while not last:
            last = self._halted.wait(INTERVAL)
            totals, now = self._totals(), time.perf_counter()
            metrics = {
                "inputs_per_sec": (totals.inputs - before.inputs) / (now - since),
                "queue_size": totals.queue_size,
                "time_elapsed": now - since,
                "fetcher_time": totals.fetcher_time - before.fetcher_time,
                "enqueue_time": totals.enqueue_time - before.enqueue_time,
            }
            before, since = totals, now
            for logger in list(self._loggers):
                try:
                    logger.log(dict(metrics))
                except Exception:
                    log.exception("%s: the external logger %r failed", self._name, logger)
