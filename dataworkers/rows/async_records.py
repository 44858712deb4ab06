"""The records of an async `read`, as an ordinary iterator."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dataworkers.assembly.copies import snapshot
from dataworkers.core.scope import Scope, awaited_scope
from dataworkers.errors import WorkerError

_TURN_SECONDS = 0.02  # for which records that have come wait for more
_RECORDS_PER_WAIT = 16  # of a thread


@dataclass(slots=True)
class _Ending:
    error: BaseException | None


class AsyncRecords(Iterator[Any]):
    """Reads a whole shard in one asyncio task, as a generator's timeouts belong to its task."""

    def __init__(self, make: Callable[[], AsyncGenerator[Any, None]], scope: Scope) -> None:
        assert scope.awaiter is not None
        self._make = make
        self._awaiter = scope.awaiter
        self._worker_scope = scope
        self._scope = scope.for_row(0)
        self._ready: deque[Any] = deque()  # The loop appends, and the worker's thread takes.
        self._wanted = 0
        self._reading: asyncio.Task[None] | None = None
        self._has_some, self._has_all, self._has_room = (asyncio.Event() for _ in range(3))

    # On the worker's thread

    def __next__(self) -> Any:
        if not self._ready:
            self._awaiter.wait_for(self.read_on(_RECORDS_PER_WAIT), self._worker_scope)
        if type(ending := self._ready[0]) is _Ending:
            raise StopIteration if ending.error is None else ending.error
        return self._ready.popleft()

    @property
    def would_wait(self) -> bool:
        return not self._ready

    def close(self) -> None:
        self._awaiter.close_with(self._stop_reading())

    # On the loop

    async def read_on(self, count: int) -> None:
        """Wait until so many records are ready, or some are and the rest are slow to come."""
        self._reading = self._reading or asyncio.create_task(self._read())
        if len(self._ready) >= count or self._reading.done():
            return
        self._wanted = count
        self._has_some.clear()
        self._has_all.clear()
        self._has_room.set()
        if not self._ready:
            try:
                self._awaiter.running[self._scope] = self._reading
                await self._has_some.wait()
            finally:
                self._awaiter.running.pop(self._scope, None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TURN_SECONDS):
                await self._has_all.wait()

    async def _read(self) -> None:
        scope, ending = self._scope, _Ending(None)
        awaited_scope.set(scope)
        try:
            async with contextlib.aclosing(self._make()) as records:
                async for record in records:
                    self._ready.append(snapshot(record))
                    scope.row += 1
                    self._has_some.set()
                    if len(self._ready) >= self._wanted:
                        self._has_room.clear()
                        self._has_all.set()
                        await self._has_room.wait()
        except asyncio.CancelledError:
            ending.error = WorkerError(f"{scope.describe()} was cancelled, but not by its loader")
        except BaseException as error:
            ending.error = error
        self._ready.append(ending)
        self._has_some.set()
        self._has_all.set()

    async def _stop_reading(self) -> None:
        if self._reading is not None:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        self._ready.clear()
