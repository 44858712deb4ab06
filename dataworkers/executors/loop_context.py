"""What the workers of one loader share on the event loop: their asyncio tasks, and a resource."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from dataworkers.environment.settings import changed_variables
from dataworkers.executors.event_loop import LoopReply, shared_loop

T = TypeVar("T")
MakeContext = Callable[[int], object]
_CLOSING_SECONDS = 1.0

# A collection could otherwise end such a task before the finaliser of its loader waits for it.
_holding: set[object] = set()


class LoopContext:
    """Keeps one loader's `worker_context` entered while any of its workers has joined."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop  # from the first `join`
        self.cpu_seconds = 0.0  # of the loop's thread, since then
        self.own_variables: list[tuple[contextvars.ContextVar[Any], Any]] = []  # the context's
        self.lost_by: BaseException | None = None  # what ended the context while it was in use
        self._tasks: set[asyncio.Task[Any]] = set()  # which the loop holds only weakly
        self._cpu_before = 0.0
        self._lock = threading.RLock()  # guards what follows
        self._members = 0
        self._lifetime: _ContextLifetime

    # On a worker's thread

    def join(self, make_context: MakeContext | None, variables: contextvars.Context) -> LoopReply:
        """Add a worker, and return a reply that gets the resource once the context is entered.

        Even if entering fails, the worker must `leave`.
        """
        with self._lock:
            if not self._members:
                self.loop = shared_loop.acquire()
                self._lifetime, self.lost_by = _ContextLifetime(make_context), None
                self.loop.call_soon_threadsafe(self._begin, self._lifetime, variables)
            self._members += 1
            return self._lifetime.entered

    def leave(self) -> None:
        """Remove a worker. The last one waits for the context to exit, unless it is on the loop."""
        with self._lock:
            self._members -= 1
            if self._members:
                return
            lifetime = self._lifetime
            del self._lifetime  # An error in it may refer to the loader.
            self.loop.call_soon_threadsafe(lifetime.leaving.set)
        if not shared_loop.is_current:
            lifetime.left.result()

    # On the loop

    def start_task(
        self, coroutine: Coroutine[Any, Any, T], variables: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        self.cpu_seconds = time.thread_time() - self._cpu_before
        self._tasks.add(task := self.loop.create_task(coroutine, context=variables))
        task.add_done_callback(self._tasks.discard)
        return task

    def _begin(self, lifetime: _ContextLifetime, variables: contextvars.Context) -> None:
        # It is not among the calls, or one lifetime and the next would wait for each other.
        _holding.add(task := self.loop.create_task(self._hold(lifetime), context=variables))
        task.add_done_callback(_holding.discard)

    async def _hold(self, lifetime: _ContextLifetime) -> None:
        """Enter the `worker_context` and later leave it, within one task, as anyio demands."""
        self._cpu_before, self.cpu_seconds = time.thread_time(), 0.0
        before, failure = contextvars.copy_context(), None
        try:
            async with lifetime.context() as resource:
                self.own_variables = changed_variables(before, contextvars.copy_context())
                lifetime.entered.set(resource)
                try:
                    await lifetime.leaving.wait()
                except asyncio.CancelledError as error:
                    # The context's own timeout or group of tasks has cancelled it.
                    self.lost_by = error
                    raise
                if self._tasks:  # They have been cancelled, and may clean up.
                    await asyncio.wait(self._tasks.copy())
                await _generators_closed()
        except BaseException as error:
            failure = error
            if self.lost_by is not None:
                self.lost_by = error  # A group of tasks raises the real cause only as it exits.
        if self.lost_by is not None:
            # The calls may be waiting for a resource that will never answer. Each is cancelled
            # after its first step, or it would run no clean-up.
            for call in self._tasks:
                self.loop.call_soon(call.cancel)
        if not lifetime.entered.is_set:
            lifetime.entered.set(None, failure)
            failure = None
        await lifetime.leaving.wait()
        shared_loop.release()
        lifetime.left.set(None, failure)


async def _generators_closed() -> None:
    """Wait until the async generators that were dropped have been closed.

    asyncio closes each that was dropped in a task of its own, and the loop may stop next.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CLOSING_SECONDS):
            while True:
                await asyncio.sleep(0)  # This lets asyncio make those tasks.
                tasks = [task for task in asyncio.all_tasks() if _closes_a_generator(task)]
                if not tasks:
                    return
                await asyncio.wait(tasks)


def _closes_a_generator(task: asyncio.Task[Any]) -> bool:
    return type(task.get_coro()).__name__ == "async_generator_athrow"


class _ContextLifetime:
    """One use of a `worker_context`, from the first worker's `join` to the last one's `leave`."""

    def __init__(self, make_context: MakeContext | None) -> None:
        self.entered, self.leaving, self.left = LoopReply(), asyncio.Event(), LoopReply()
        self._make_context = make_context

    def context(self) -> AbstractAsyncContextManager[Any]:
        """Make the context manager, and drop its function, which may refer to the loader."""
        make_context, self._make_context = self._make_context, None
        manager = contextlib.nullcontext() if make_context is None else make_context(0)
        if not isinstance(manager, AbstractAsyncContextManager):
            raise TypeError(
                "with async code, all calls share one resource, so worker_context must give an "
                f"async context manager, not a {type(manager).__name__}; use "
                "contextlib.asynccontextmanager"
            )
        return manager
