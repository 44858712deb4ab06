"""Warns of what worker threads share with each other, and with the training loop."""

from __future__ import annotations

from typing import Any

from dataworkers.environment import global_generators
from dataworkers.hazards.alerts import Alerts
from dataworkers.hazards.reach import find_unsafe

_WATCHED_READS = frozenset({0, 1, 4, 16})  # of each watched epoch
_WATCHED_EPOCHS = 2


def draws_message(library: str) -> str:
    return (
        f"while its worker threads ran, {library}'s global generator was drawn from or seeded. "
        "Threads share it, so no draw from it is repeatable, and results may be wrong, as when it "
        "is seeded once for an image and again for its mask. Use dw.rng(), or pass "
        'backend="process" (a stream must then draw in map)'
    )


class ThreadWatch:
    """Looks during a few early reads, from the consumer's thread.

    The consumer draws nothing while it is inside a read, so a draw in that time is a worker's.
    """

    def __init__(self, alerts: Alerts, draws: bool, parallel_code: dict[str, Any]) -> None:
        """`draws` says whether any user code runs on a thread of this process."""
        self.active = draws
        self._alerts = alerts
        self._draws = draws
        self._code = parallel_code
        self._epochs = self._reads = 0
        self._before: dict[str, object] | None = None
        self._in_first_read = False

    def begin_loop(self) -> None:
        """Before the workers start, which may do all their work before the loop waits for it."""
        self._epochs += 1
        if self._draws and self._epochs <= _WATCHED_EPOCHS:
            self.active, self._reads = True, 0
            self._before, self._in_first_read = global_generators.fingerprints(), True

    def begin_read(self) -> None:
        if not self._in_first_read:
            watched = self._reads in _WATCHED_READS
            self._before = global_generators.fingerprints() if watched else None
        if self._reads == 1 and self._epochs <= 1:  # by now, what is opened lazily is open
            self._look_within_reach()
        self.active = self._reads <= max(_WATCHED_READS)
        self._reads, self._in_first_read = self._reads + 1, False

    @property
    def is_looking(self) -> bool:
        """Whether this read is watched. Its batch must then be ready before the last look."""
        return self._before is not None

    def look_for_draws(self) -> None:
        if (before := self._before) is None:
            return
        now = global_generators.fingerprints()
        for name in (name for name, state in before.items() if now[name] != state):
            self._before, self._draws = None, False
            self._alerts.warn("draws", draws_message(name))

    def _look_within_reach(self) -> None:
        if (found := find_unsafe(self._code)) is not None:
            self._alerts.warn(
                "handles",
                f"{found[0]} is {found[1]}. Several threads run this code at once, so unless it "
                f"holds a lock, rows may be wrong. {self._alerts.remedies}",
            )
