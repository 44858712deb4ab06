"""A last resort against a program that hangs."""

from __future__ import annotations

import _thread
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from dataworkers.core.checks import seconds as checked_seconds

__all__ = ["CompleteInTimeOrDie", "EuthanizeIfNecessary"]

log = logging.getLogger("dataworkers")

_GRACE_SECONDS = 10.0


@contextmanager
def CompleteInTimeOrDie(seconds: float) -> Iterator[None]:
    """End the program if the block takes longer than `seconds`.

    It then dumps every stack, interrupts the main thread, and aborts 10 s later.

    Leaving the block, in any way, disarms it.
    """
    done = threading.Event()
    watcher = _watch(seconds, done)
    try:
        yield
    finally:
        done.set()
        watcher.join()


def EuthanizeIfNecessary(seconds: float = 120) -> None:
    """End the process as `CompleteInTimeOrDie` does, if it is still alive after `seconds`."""
    _watch(seconds, threading.Event())


def _watch(seconds: float, done: threading.Event) -> threading.Thread:
    limit = min(checked_seconds("seconds", seconds), threading.TIMEOUT_MAX)
    watcher = threading.Thread(None, _enforce, "dataworkers-guard", (limit, done), daemon=True)
    watcher.start()
    return watcher


def _enforce(limit: float, done: threading.Event) -> None:
    if done.wait(limit):
        return
    _dump_stacks(f"not done after {limit:g} s, so the main thread is being interrupted")
    if done.is_set():
        return
    if hasattr(signal, "pthread_kill"):  # Unlike interrupt_main, this also ends a blocking call.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
    if not done.wait(_GRACE_SECONDS):
        _dump_stacks(f"still not done {_GRACE_SECONDS:g} s after the interrupt; aborting")
        os.abort()


def _dump_stacks(reason: str) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    ]
    log.error("timeout_guard: %s\n%s", reason, "\n".join(stacks))
