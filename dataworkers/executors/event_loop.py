"""The event loop on which every loader of this process awaits async code.

There is one, and it is never replaced, because clients, locks and semaphores bind themselves to the
loop that first uses them, and users keep those across loaders and restarts. Its thread runs only
while a loader has workers.
"""

from __future__ import annotations

import asyncio
import atexit
import functools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from dataworkers.environment.threads import WorkerThread
from dataworkers.environment.wakeup import Wakeup

T = TypeVar("T")

log = logging.getLogger("dataworkers")

_ANSWER_SECONDS = 0.25


class LoopReply:
    """A result that the event loop sets, and that other threads wait for.

    A `Future` will not do, as Ctrl-C in a wait for one can leave its lock held for good.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._wakeup = Wakeup()

    def set(self, value: Any, error: BaseException | None = None) -> None:
        self._value, self._error = value, error
        self.is_set = True
        self._wakeup.wake()

    def wait(self, seconds: float | None = None) -> bool:
        if not self.is_set and self._wakeup.sleep(seconds):
            self._wakeup.wake()  # Another thread may be waiting too.
        return self.is_set

    def result(self) -> Any:
        self.wait()
        if self._error is not None:
            raise self._error
        return self._value


class _ThreadPerCall(ThreadPoolExecutor):
    """Runs each call of `asyncio.to_thread` on a thread of its own.

    A pool has few threads, which stay and can hold up the exit.
    """

    def submit(self, function: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments, **named))
                except StopIteration as error:  # An asyncio future cannot hold this error.
                    failure = RuntimeError("a call of to_thread raised StopIteration")
                    failure.__cause__ = error
                    future.set_exception(failure)
                except BaseException as error:
                    future.set_exception(error)

        WorkerThread("dataworkers-to-thread", run).start()
        return future


class SharedLoop:
    """Owns the event loop, and runs it on a thread for as long as it has users."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finaliser may release the loop on any thread.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._users = 0
        self._unanswered: LoopReply | None = None

    @property
    def is_current(self) -> bool:
        """Whether the caller is on its thread, and so must not wait for it."""
        return self._thread is threading.current_thread()

    def acquire(self) -> asyncio.AbstractEventLoop:
        """The loop, which runs until the matching `release`."""
        with self._lock:
            if (loop := self._loop) is None:
                loop = self._loop = asyncio.new_event_loop()
                loop.set_default_executor(_ThreadPerCall())
            if self._thread is None:
                thread = WorkerThread("dataworkers-event-loop", functools.partial(self._run, loop))
                thread.start()
                self._thread = thread
            self._users += 1
            return loop

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._loop is not None:
                self._loop.call_soon_threadsafe(self._loop.stop)

    def ask(self, question: Callable[[], T]) -> T | None:
        """Call `question` on the loop's thread. Return None if that is blocked, after one wait."""
        if self._loop is None or (self._unanswered and not self._unanswered.is_set):
            return None
        reply = LoopReply()
        self._loop.call_soon_threadsafe(lambda: reply.set(question()))
        if reply.wait(_ANSWER_SECONDS):
            return reply.result()  # type: ignore[no-any-return]
        self._unanswered = reply
        return None

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these two out of any task.
                log.exception("a task on the loaders' event loop tried to end it")
            with self._lock:
                if not self._users:
                    self._thread = None
                    return

    def close_if_idle(self) -> None:
        with self._lock:
            if self._loop is not None and self._thread is None:
                self._loop.close()
                self._loop = None

    def reset_in_child(self) -> None:
        """Start afresh in a fork. The parent's loop must never close, as they share a selector."""
        _inherited.append(self._loop)
        SharedLoop.__init__(self)


shared_loop = SharedLoop()
_inherited: list[object] = []

atexit.register(shared_loop.close_if_idle)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=shared_loop.reset_in_child)
