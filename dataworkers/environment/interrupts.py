"""Keeps Ctrl-C from leaving the engine broken."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def ctrl_c_deferred(once: bool = False) -> Iterator[None]:
    """Put off Ctrl-C until the end of short work that cannot be left half done.

    For user code, which may hang, it is deferred only `once`, and a second one strikes at once.
    """
    handler = signal.getsignal(signal.SIGINT)
    frames: list[FrameType | None] = []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    set_handler = _handler_setter()

    def defer(number: int, frame: FrameType | None) -> None:
        handler(number, frames.pop()) if once and frames else frames.append(frame)

    try:
        set_handler(defer)
        yield
    finally:
        set_handler(handler)
        if frames:
            handler(signal.SIGINT, frames.pop())


def _handler_setter() -> Callable[[Any], object]:
    """Return a function that sets Python's handler of Ctrl-C, and leaves the system's as it is.

    `signal.signal` sets both, and so would remove a handler in C that calls Python's, as
    faulthandler's does.
    """
    if os.name != "posix":
        return functools.partial(signal.signal, signal.SIGINT)
    # The buffer is larger than any system's `struct sigaction`.
    sigaction, action = _sigaction(), ctypes.create_string_buffer(512)
    sigaction(int(signal.SIGINT), None, action)

    def set_handler(handler: Any) -> None:
        try:
            signal.signal(signal.SIGINT, handler)
        finally:
            sigaction(int(signal.SIGINT), action, None)

    return set_handler


@functools.cache
def _sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction  # PyDLL keeps the GIL, which may take long to get back.


def release_leaked(*locks: threading.RLock) -> None:
    """Release any of these locks that this thread still holds.

    In Python 3.14, Ctrl-C can strike `with` as it enters.
    """
    for lock in locks:
        with contextlib.suppress(RuntimeError):
            while True:
                lock.release()
