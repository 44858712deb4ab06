"""Keeps track of everything that has workers, to stop it at exit and reset it after a fork."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util  # noqa: F401  (its exit hook kills workers, so ours must be the newer)
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.threads import end_computing_threads
from dataworkers.stats import Stats

_EXIT_SECONDS = 1.0
_QUIET_SECONDS = 2.0  # A task that takes longer may be blocked for good.


class Stoppable(Protocol):
    def halt(self) -> None:
        """Tell the workers to end, without waiting for them."""

    def wait(self, deadline: float) -> bool:
        """Whether they ended by `deadline`, on the monotonic clock."""


class Tracked(Stoppable, Protocol):
    name: str
    running: bool

    def stats(self) -> Stats: ...

    def after_fork(self) -> object: ...

    def hold(self) -> Callable[[], None]: ...

    def is_in_user_code(self, since: float) -> bool: ...


_lock = threading.RLock()
_tracked: weakref.WeakKeyDictionary[Tracked, None] = weakref.WeakKeyDictionary()  # an ordered set
# These are never freed, as that would run the parent's clean-up on files that both processes share.
_inherited: list[object] = []


def register(loader: Tracked) -> None:
    with _lock:
        _tracked[loader] = None


def running() -> list[Tracked]:
    with _lock:
        return [loader for loader in list(_tracked) if loader.running]


def stop_all(things: Iterable[Stoppable], timeout: float) -> bool:
    """Stop them within one deadline, and say whether every worker ended."""
    deadline = time.monotonic() + timeout
    things = list(things)
    for thing in things:
        thing.halt()
    ended = [thing.wait(deadline) for thing in things]
    return all(ended)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold all workers during a fork, as a lock that one has would stay locked in the child."""
    with _lock:
        loaders = list(_tracked)
    with contextlib.ExitStack() as holds:
        with ctrl_c_deferred():
            for loader in loaders:
                holds.callback(loader.hold())
        while any(each.is_in_user_code(time.perf_counter() - _QUIET_SECONDS) for each in loaders):
            time.sleep(0.001)
        # A fork's hooks would swallow Ctrl-C, and every loader would stay held if it struck after.
        # So `holds` is entered again, to release them while Ctrl-C is still deferred.
        with ctrl_c_deferred(), holds:
            yield


def _stop_at_exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    stop_all(running(), _EXIT_SECONDS)
    end_computing_threads(deadline)


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend([loader.after_fork() for loader in list(_tracked)])


atexit.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
