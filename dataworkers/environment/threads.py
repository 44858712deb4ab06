"""Waiting for the library's threads, also as the interpreter exits."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable

from dataworkers.core.results import Abandoned
from dataworkers.environment.wakeup import Signal, Wakeup

_MOST_SECONDS_FOR_NATIVE_CODE = 5.0

_live_threads: set[threading.Thread] = set()  # of every loader, also of those that were dropped
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live_threads.clear)


def seconds_until(deadline: float) -> float:
    return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)


def join_by(thread: threading.Thread, deadline: float) -> bool:
    """Whether `thread` ended by `deadline`."""
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds_until(deadline))
    return not thread.is_alive()


class WorkerThread(threading.Thread):
    """A thread for user code, which the interpreter's exit can end.

    It is a daemon, so that user code that is stuck cannot hold up the exit. It keeps its own record
    of whether it runs: before Python 3.13, Ctrl-C in `is_alive` or `join` marks a thread as ended.
    """

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        super().__init__(target=function, name=name, daemon=True)
        self._joiners = Signal()

    def run(self) -> None:
        _live_threads.add(self)
        try:
            super().run()
        except Abandoned:  # The interpreter is exiting, and has waited long enough.
            pass
        finally:
            _live_threads.discard(self)
            self._joiners.wake()

    def is_alive(self) -> bool:
        return super().is_alive() or self in _live_threads

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        if not super().is_alive():  # It has ended, or Python takes it to have.
            self._joiners.add(wakeup := Wakeup())
            if self in _live_threads:
                wakeup.sleep(timeout)


def end_computing_threads(patient_until: float) -> None:
    """Wait for worker threads as the interpreter exits, and interrupt them at `patient_until`.

    Python ends a thread that returns from native code during the exit, which aborts in torch. So
    each is made to leave user code at its next line, and is waited for while it computes. One that
    is blocked uses no CPU, and is left where it is.
    """
    deadline, interrupted = patient_until + _MOST_SECONDS_FOR_NATIVE_CODE, False
    while (threads := list(_live_threads)) and (now := time.monotonic()) < deadline:
        if now >= patient_until and not interrupted:
            interrupted = True
            _interrupt(threads)
        cpu_before = _cpu_seconds(threads)
        if not join_by(threads[0], now + 0.1) and abs(_cpu_seconds(threads) - cpu_before) < 0.002:
            return


def _interrupt(threads: list[threading.Thread]) -> None:
    """Raise `Abandoned` in these threads, silently.

    It may strike in a finaliser or as a thread ends, where Python would print a traceback.
    """
    unraisable, uncaught = sys.unraisablehook, threading.excepthook
    sys.unraisablehook = lambda error: error.exc_type is Abandoned or unraisable(error)
    threading.excepthook = lambda error: error.exc_type is Abandoned or uncaught(error)
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Abandoned)
        )


def _cpu_seconds(threads: list[threading.Thread]) -> float:
    """Return the CPU time of these threads, or off Linux that of the whole process."""
    if sys.platform != "linux":
        return time.process_time()
    total = 0.0
    for thread in threads:
        # pthread_getcpuclockid would give this id too, but is unsafe if the thread has ended.
        with contextlib.suppress(OSError):  # It has ended.
            total += time.clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return total
