"""How one thread sleeps until another wakes it."""

from __future__ import annotations

import threading


class Wakeup:
    """Lets one thread sleep until another wakes it.

    A wake-up that comes before the sleep is kept, so the sleeper must always look again.

    It is a bare lock, because the alternatives fail. Ctrl-C can leave the lock of a `Condition` or
    an `Event` held, and a finaliser may not take it. Before Python 3.13, `SimpleQueue.get` waits
    for ever if its timeout passes as the call begins, or during a signal's handler.
    """

    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def wake(self) -> None:
        try:  # noqa: SIM105  `suppress` would treble the cost
            self._asleep.release()
        except RuntimeError:  # it has a wake-up already
            pass

    def sleep(self, seconds: float | None) -> bool:
        """Sleep until woken or for at most `seconds`, and say whether it was woken."""
        return self._asleep.acquire(True, -1 if seconds is None else seconds)


class Signal(set[Wakeup]):
    """Wakes the threads that have added themselves. Each must look once more before it sleeps."""

    def wake(self) -> None:
        for wakeup in self.copy():  # Without the GIL, only a copy is atomic.
            wakeup.wake()
