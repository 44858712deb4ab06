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


@contextlib.contextmanager
def switching_threads() -> Iterator[None]:
    """Workers that start in the block let go of the GIL whenever a call in user code returns."""
    libraries = tuple(
        sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")
    )
    long_pauses, short_pauses = itertools.count(), itertools.count()
    paused_at = threading.local()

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
        # The user's own lines get longer ones, beside which a library's many short ones are brief.
        if not line.startswith(libraries) and (number := next(long_pauses)) < _MOST_LONG_PAUSES:
            time.sleep(2e-4 * (number * 7 % 11))  # unevenly, so that threads do not keep in step
        elif (number := next(short_pauses)) < _MOST_SHORT_PAUSES:
            time.sleep(1e-5 * (number * 7 % 11))

    outer = threading.getprofile()
    threading.setprofile(pause)
    try:
        yield
    finally:
        threading.setprofile(outer)
