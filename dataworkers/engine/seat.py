"""What the engine knows of one worker."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING

from dataworkers.core.scope import Scope

if TYPE_CHECKING:
    from dataworkers.engine.buffer import Ticket, Window

# A thread sleeps on a bell of its own, outside the lock. Unlike Condition.wait, that is safe
# against Ctrl-C at any point, and ringing takes no lock, so a finaliser may do it. A spare ring
# is harmless: whoever wakes looks again.
Bell = SimpleQueue[None]


@dataclass(slots=True, eq=False)
class Seat:
    scope: Scope
    bell: Bell
    # Only one seat reads the user's stream or sampler, as a connection may be tied to its thread.
    reads: bool = False
    works: bool = True  # whether it takes other jobs than reading
    dismissed: bool = False  # written without the lock
    idle: bool = False
    window: Window | None = None
    ticket: Ticket | None = None
    began: float = 0.0  # when it got its ticket
    pause: float | None = None  # the longest to sleep, when there was no ticket
    to_close: deque[Callable[[], None]] = field(default_factory=deque)  # passes that it was reading
