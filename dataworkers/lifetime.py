"""Keeps track of everything that has workers, to stop it at exit and reset it after a fork."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Protocol

from dataworkers.stats import Stats

_EXIT_SECONDS = 1.0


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


_lock = threading.RLock()
_tracked: weakref.WeakKeyDictionary[Tracked, None] = weakref.WeakKeyDictionary()  # an ordered set
# Never freed: that would run the parent's clean-up, on files that the two processes share.
_inherited: list[object] = []


def register(feed: Tracked) -> None:
    with _lock:
        _tracked[feed] = None


def running() -> list[Tracked]:
    with _lock:
        return [feed for feed in list(_tracked) if feed.running]


def stop_all(things: Iterable[Stoppable], timeout: float) -> bool:
    """Stop them within one deadline, and say whether every worker ended."""
    deadline = time.monotonic() + timeout
    things = list(things)
    for thing in things:
        thing.halt()
    ended = [thing.wait(deadline) for thing in things]
    return all(ended)


def _stop_at_exit() -> None:
    stop_all(running(), _EXIT_SECONDS)


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend([feed.after_fork() for feed in list(_tracked)])


atexit.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
