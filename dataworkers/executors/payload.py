"""The copy of the user's objects that workers get."""

from __future__ import annotations

import contextlib
import itertools
import logging
import mmap
import operator
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import cloudpickle

from dataworkers.core.libraries import is_users_module
from dataworkers.environment import memory_file
from dataworkers.environment.settings import Settings
from dataworkers.executors import wire
from dataworkers.executors.process_settings import ProcessSettings
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import Reach
from dataworkers.work.user_code import UserCode

log = logging.getLogger("dataworkers")

_PIECE = 2**18


def pack(code: UserCode) -> tuple[bytes, list[memoryview]]:
    """Pickle the user's objects together, so that what their functions share stays shared."""
    try:
        with _own_modules_by_value(code):
            return wire.dumps(code, wire.CodePickler)
    except Exception as error:
        path, culprit = _blame({**code.parts, "worker_context": code.worker_context})
        raise pickle.PicklingError(
            f"{path}, a {type(culprit).__name__}, cannot be pickled for the workers "
            f'({error}); open it on each worker in worker_context, or use backend="thread"'
        ) from error


@contextlib.contextmanager
def _own_modules_by_value(code: UserCode) -> Iterator[None]:
    """Under a guard, pickle the user's modules as they are now, and not by their names."""
    values = Reach(code.parts).values if code.guarded else []
    names = {v.__name__ if type(v) is ModuleType else getattr(v, "__module__", "") for v in values}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    with contextlib.ExitStack() as registered:
        for name in filter(is_users_module, names & sys.modules.keys()):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _blame(roots: dict[str, Any]) -> tuple[str, Any]:
    """The innermost of the user's objects that cannot be pickled."""
    culprit = ("your code", None)
    for path, value, is_users, *_ in Reach(roots, every_attribute=True).parts:
        if is_users and (culprit[1] is None or path.startswith(culprit[0])):
            try:
                wire.dumps(value, wire.CodePickler)
            except Exception:
                culprit = (path, value)
    return culprit


class Payload:
    """A pickle, and its large buffers: in one file in memory if there is a `descriptor`."""

    def __init__(self, pickled: bytes, buffers: list[memoryview], shared: bool) -> None:
        self.pickled = pickled
        self.sizes = [len(buffer) for buffer in buffers]
        self.descriptor: int | None = None
        self.buffers: list[bytes] = []
        self.reference: Any = None  # to a copy in Ray's object store
        if not shared:
            self.buffers = [bytes(buffer) for buffer in buffers]
        elif buffers:
            self.descriptor = memory_file.create("dataworkers-source")
            weakref.finalize(self, os.close, self.descriptor).atexit = False
            for piece, start in _pieces(buffers):
                while written := os.pwrite(self.descriptor, piece, start):
                    piece, start = piece[written:], start + written

    def holds(self, pickled: bytes, buffers: list[memoryview]) -> bool:
        if pickled != self.pickled or self.sizes != list(map(len, buffers)):
            return False
        if self.descriptor is None:
            return all(map(operator.eq, map(bytes, buffers), self.buffers))
        return all(
            os.pread(self.descriptor, len(piece), start) == bytes(piece)
            for piece, start in _pieces(buffers)
        )


def _pieces(buffers: list[memoryview]) -> Iterator[tuple[memoryview, int]]:
    """The buffers in parts that fit the cache, with where each begins in the file."""
    for buffer, start in zip(buffers, _offsets(list(map(len, buffers))), strict=True):
        for done in range(0, len(buffer), _PIECE):
            yield buffer[done : done + _PIECE], start + done


def _offsets(sizes: list[int]) -> list[int]:
    """Where each buffer begins in the file."""
    return list(itertools.accumulate((-(-size // 64) * 64 for size in sizes), initial=0))[:-1]


def mapped(descriptor: int, sizes: list[int]) -> list[memoryview]:
    """A worker's view of those buffers. Pages are shared until it writes to them."""
    view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return [view[start : start + size] for start, size in zip(_offsets(sizes), sizes, strict=True)]


class PayloadStore:
    """What the workers of one loader share. It holds no user object."""

    def __init__(self, alerts: Alerts, shared: bool) -> None:
        self.lock = threading.Lock()
        self._alerts = alerts
        self._shared = shared
        self.latest = Payload(b"", [], False)  # It stays empty if workers start with their code.
        self.settings = ProcessSettings({}, {}, [])
        # For each worker of a Fetcher that has run: its objects as it left them, if they came back.
        self.left_by: dict[int, Payload | None] = {}

    def put_settings(self, settings: Settings) -> None:
        latest = ProcessSettings.of_this_thread(settings, self._alerts)
        # An equal one is not stored, as workers tell a change by identity.
        if latest != self.settings:
            self.settings = latest

    def put(self, code: UserCode) -> None:
        """Pickle the user's objects for the workers.

        Workers keep their copy, and whatever it has cached, unless something has changed.
        """
        pickled, buffers = pack(code)
        try:
            if not self.latest.holds(pickled, buffers):
                self.latest = Payload(pickled, buffers, self._shared)
        except OSError as error:
            self.warn_of_pipes(str(error))
            self.latest = Payload(pickled, buffers, False)

    def payload_left_for(self, worker_id: int) -> Payload:
        """Return the objects that the last worker with this id left behind.

        A Fetcher may keep its place in the data, so a new worker goes on from the last one.
        """
        left = self.left_by.get(worker_id, self.latest)
        self.left_by[worker_id] = None
        if left is None:
            log.warning(
                "%s: worker %d starts over from the first copy of its Fetcher, as the last one was "
                "killed, too large or not picklable. If the Fetcher keeps a place in the data, "
                "rows will repeat; dw.Chunks needs no such state",
                self._alerts.name,
                worker_id,
            )
        return left or self.latest

    def warn_of_pipes(self, reason: str) -> None:
        message = f"no shared memory ({reason}), so arrays go through pipes, which is slower"
        self._alerts.warn("pipes", message)
