"""Keeps track of everything that has workers, to stop it at exit and reset it after a fork."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Protocol

from dataworkers.core.results import Abandoned
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.stats import Stats

_EXIT_SECONDS, _MOST_SECONDS_FOR_NATIVE_CODE = 1.0, 5.0
_QUIET_SECONDS = 2.0  # a task that takes longer may be blocked for good

live_threads: set[threading.Thread] = set()  # of every loader, also of those that were dropped


def seconds_until(deadline: float) -> float:
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def join_by(thread: threading.Thread, deadline: float) -> bool:
    """Whether `thread` ended by `deadline`."""
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds_until(deadline))
    return not thread.is_alive()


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

    def hold(self, held: bool) -> None: ...

    def is_in_user_code(self, since: float) -> bool: ...


_lock = threading.RLock()
_tracked: weakref.WeakKeyDictionary[Tracked, None] = weakref.WeakKeyDictionary()  # an ordered set
# Never freed: that would run the parent's clean-up, on files that the two processes share.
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
    """For a fork: a lock that a worker thread holds then would stay locked in the child."""
    with _lock:
        loaders = list(_tracked)
    with contextlib.ExitStack() as holds:
        with ctrl_c_deferred():
            for loader in loaders:
                loader.hold(True)
                holds.callback(loader.hold, False)
        while any(each.is_in_user_code(time.perf_counter() - _QUIET_SECONDS) for each in loaders):
            time.sleep(0.001)
        # A fork's hooks would swallow Ctrl-C, and every loader would stay held if it struck after.
        with ctrl_c_deferred(), holds:
            yield


def _stop_at_exit() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    stop_all(running(), _EXIT_SECONDS)
    _end_computing_threads(deadline)


def _end_computing_threads(patient_until: float) -> None:
    """Python ends a thread that returns from native code during the exit, which aborts in torch.

    So each is made to leave user code at its next line, and is waited for while it computes. One
    that is blocked uses no CPU, and is left where it is.
    """
    deadline, interrupted = patient_until + _MOST_SECONDS_FOR_NATIVE_CODE, False
    while (threads := list(live_threads)) and (now := time.monotonic()) < deadline:
        if now >= patient_until and not interrupted:
            interrupted = True
            _interrupt(threads)
        clocks = [_cpu_clock(thread) for thread in threads]
        cpu_before = _cpu_seconds(clocks)
        if not join_by(threads[0], now + 0.1) and abs(_cpu_seconds(clocks) - cpu_before) < 0.002:
            return


def _interrupt(threads: list[threading.Thread]) -> None:
    """It may strike in a finaliser or as a thread ends, where Python would print a traceback."""
    unraisable, uncaught = sys.unraisablehook, threading.excepthook
    sys.unraisablehook = lambda error: error.exc_type is Abandoned or unraisable(error)
    threading.excepthook = lambda error: error.exc_type is Abandoned or uncaught(error)
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Abandoned)
        )


def _cpu_clock(thread: threading.Thread) -> int | None:
    """The id that pthread_getcpuclockid would give, which is unsafe if the thread has ended."""
    return ~(thread.native_id or 0) << 3 | 6 if sys.platform == "linux" else None


def _cpu_seconds(clocks: list[int | None]) -> float:
    """Of these threads where that can be had, since the user's own may be busy too."""
    total = 0.0
    for clock in clocks:
        if clock is None:
            return time.process_time()
        with contextlib.suppress(OSError):  # it has ended
            total += time.clock_gettime(clock)
    return total


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    live_threads.clear()
    _inherited.extend([loader.after_fork() for loader in list(_tracked)])


atexit.register(_stop_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
