"""What the scheduler keeps track of: each worker, and each run through an epoch."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from dataworkers.core.position import Position
from dataworkers.core.protocols import Assignment, Role
from dataworkers.core.results import Failure
from dataworkers.core.scope import Scope
from dataworkers.engine.buffer import EpochBuffer
from dataworkers.environment.wakeup import Wakeup


class Wakeable(Protocol):
    def wake(self) -> None: ...


@dataclass(slots=True, eq=False)
class WorkerState:
    """Only the scheduler writes it, under its lock, apart from `dismissed`."""

    role: Role
    scope: Scope
    wakeup: Wakeable = field(default_factory=Wakeup)
    dismissed: bool = False  # set without the lock, as a finaliser may do it
    idle: bool = False
    buffer: EpochBuffer | None = None
    assignment: Assignment | None = None
    began: float = 0.0  # when it started, or got its latest assignment
    delay: float | None = None  # the longest to sleep, when there was none
    to_close: deque[Callable[[], None]] = field(default_factory=deque)  # readers, on its thread


@dataclass(slots=True, eq=False)
class EpochRun:
    """One run through an epoch. Workers never refer to it."""

    position: Position
    buffer: EpochBuffer | None = None
    opened: bool = False  # whether it has ever had a buffer
    claimed: bool = False  # by a loop, so that the next loop moves on
    loop: weakref.ref[object] | None = None  # that loop, which is gone after a `break`
    ended: bool = False  # the scheduler sets these two, as it gives them to the consumer
    failure: Failure | None = None

    @property
    def under_way(self) -> bool:
        return not self.ended and self.failure is None
