"""Keeps Ctrl-C from leaving the engine broken."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """For short work that cannot be left half done. `Thread.start` could keep a lock for good."""
    handler, frames = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames.pop())


def release_leaked(*locks: threading.RLock) -> None:
    """For a thread that should hold none. In Python 3.14, Ctrl-C can strike `with` as it enters."""
    for lock in locks:
        with contextlib.suppress(RuntimeError):
            while True:
                lock.release()
