"""Makes worker threads interrupt each other, so that a race in user code shows in a short run."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from types import FrameType

from dataworkers.core.scope import Stage, current

# After so many pauses, code runs at its own speed again.
_MOST_LONG_PAUSES, _MOST_SHORT_PAUSES = 1000, 20_000
_ENGINE = (sys.modules["dataworkers"].__path__[0] + os.sep, "<dataworkers", "<frozen")
_LONGEST_WAIT, _MOST_WAITING = 0.05, 1.0  # in seconds


class _Pairs:
    """Holds a thread until another comes too, so that they overlap however fast the machine is."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: set[int] = set()
        self._has_waiter = False
        self._waiting_left = _MOST_WAITING  # the others may have finished, or wait for a lock

    def add_thread(self) -> None:
        self._threads.add(threading.get_ident())

    def wait(self) -> None:
        with self._changed:
            if self._has_waiter:
                self._has_waiter = False
                self._changed.notify()
            elif len(self._threads) > 1 and self._waiting_left > 0:
                self._has_waiter = True
                if not self._changed.wait(_LONGEST_WAIT):
                    self._has_waiter = False
                    self._waiting_left -= _LONGEST_WAIT


@contextlib.contextmanager
def switching_threads() -> Iterator[None]:
    """Workers that start in the block let go of the GIL whenever a call in user code returns."""
    libraries = tuple(
        sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")
    )
    long_pauses, short_pauses = itertools.count(), itertools.count()
    paused_at, pairs = threading.local(), _Pairs()

    def pause(frame: FrameType, event: str, argument: object) -> None:
        scope = current.scope
        if scope is None or scope.stage is Stage.WORKER_CONTEXT or not event.endswith("return"):
            return
        caller = frame if event == "c_return" else frame.f_back
        if caller is None or frame.f_code.co_filename.startswith(_ENGINE):
            return
        # One pause for each line and item, or a library's loop would use them all up.
        item, lines = (scope.stage, scope.index), vars(paused_at)
        if lines.get(line := f"{caller.f_code.co_filename}:{caller.f_lineno}") == item:
            return
        lines[line] = item
        pairs.add_thread()
        # The user's own lines get longer ones, beside which a library's many short ones are brief.
        if not line.startswith(libraries) and (number := next(long_pauses)) < _MOST_LONG_PAUSES:
            time.sleep(2e-4 * (number * 7 % 11))  # unevenly, so that threads do not keep in step
            pairs.wait()
        elif (number := next(short_pauses)) < _MOST_SHORT_PAUSES:
            time.sleep(1e-5 * (number * 7 % 11))

    outer = threading.getprofile()
    threading.setprofile(pause)
    try:
        yield
    finally:
        threading.setprofile(outer)
