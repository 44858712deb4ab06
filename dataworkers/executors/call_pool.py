"""What the workers of one loader share on the event loop: a limit on calls, and a resource."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from dataworkers.environment.settings import changed_variables
from dataworkers.executors.event_loop import shared_loop

MakeContext = Callable[[int], object]


class QueuedCalls(Protocol):
    def start_next(self) -> bool:
        """Start one call, and `free` the pool's place when it ends. False if none is left."""


class CallPool:
    def __init__(self, most_calls: int) -> None:
        self.loop: asyncio.AbstractEventLoop  # from the first `join`
        self.cpu_seconds = 0.0  # of the loop's thread, since then
        self.own_variables: list[tuple[contextvars.ContextVar[Any], Any]] = []  # the context's
        self._free = most_calls
        self._queued: deque[QueuedCalls] = deque()
        self._cpu_before = 0.0
        self._lock = threading.RLock()  # guards what follows
        self._members = 0
        self._entered: Future[Any]
        self._left: Future[None]
        self._leaving: asyncio.Event

    # On a worker's thread

    def join(self, make_context: MakeContext | None, variables: contextvars.Context) -> Future[Any]:
        """The resource, once it is entered. Even if that fails, the worker must `leave`."""
        with self._lock:
            if not self._members:
                self.loop, self._leaving = shared_loop.acquire(), asyncio.Event()
                self._entered = Future()
                holding = self._hold([make_context], self._entered, self._leaving)
                self._left = variables.run(asyncio.run_coroutine_threadsafe, holding, self.loop)
            self._members += 1
            return self._entered

    def leave(self) -> None:
        with self._lock:
            self._members -= 1
            if self._members:
                return
            left = self._left
            del self._entered, self._left  # an error in them may refer to the loader
            self.loop.call_soon_threadsafe(self._leaving.set)
        if shared_loop.is_current:
            left.add_done_callback(lambda _: shared_loop.release())
            return
        try:
            left.result()
        finally:
            shared_loop.release()

    # On the loop

    async def _hold(
        self, given: list[MakeContext | None], entered: Future[Any], leaving: asyncio.Event
    ) -> None:
        """One task enters and leaves, as anyio demands. It keeps nothing that is `given`."""
        self._cpu_before = time.thread_time() - self.cpu_seconds
        try:
            before = contextvars.copy_context()
            async with _context_of(given.pop()) as resource:
                self.own_variables = changed_variables(before, contextvars.copy_context())
                entered.set_result(resource)
                await leaving.wait()
        except BaseException as error:
            if entered.done():
                raise
            entered.set_exception(error)

    def submit(self, calls: QueuedCalls) -> None:
        self.cpu_seconds = time.thread_time() - self._cpu_before
        self._queued.append(calls)
        self._start_calls()

    def free(self) -> None:
        self._free += 1
        self._start_calls()

    def _start_calls(self) -> None:
        """In the order of their tasks, so that the earliest batch is finished first."""
        queued = self._queued
        while self._free and queued:
            if queued[0].start_next():
                self._free -= 1
            else:
                queued.popleft()


def _context_of(make_context: MakeContext | None) -> AbstractAsyncContextManager[Any]:
    manager = contextlib.nullcontext() if make_context is None else make_context(0)
    if not isinstance(manager, AbstractAsyncContextManager):
        raise TypeError(
            "with async code, all calls share one resource, so worker_context must give an async "
            f"context manager, not a {type(manager).__name__}; use contextlib.asynccontextmanager"
        )
    return manager
