"""Makes worker threads interrupt each other, so that a race in user code shows in a short run."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from dataworkers.core.scope import Stage, current

_MOST_PAUSES = 20_000  # after these, code runs at its own speed again
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@contextlib.contextmanager
def switching_threads() -> Iterator[None]:
    """Workers that start in the block let go of the GIL whenever a call in user code returns."""
    pauses = itertools.count()

    def pause(frame: FrameType, event: str, argument: Any) -> None:
        scope = current.scope
        if scope is None or scope.stage is Stage.WORKER_CONTEXT or not event.endswith("return"):
            return
        if not _runs_for_engine(frame) and (number := next(pauses)) < _MOST_PAUSES:
            time.sleep(1e-5 * (number * 7 % 11))  # unevenly, so that threads do not keep in step

    outer = threading.getprofile()
    threading.setprofile(pause)
    try:
        yield
    finally:
        threading.setprofile(outer)


def _runs_for_engine(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_OWN_FOLDER, "<dataworkers", "<frozen"))
