"""Keeps looks and measurements, which can be put off, to a small share of the time."""

from __future__ import annotations

import time

_SHARE_OF_TIME = 0.02


class Budget:
    """Times the block that it is entered for, and says when that may run again."""

    def __init__(self) -> None:
        self.due = self._began = 0.0

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self.due

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *exc_info: object) -> None:
        self.due = self._began + (time.perf_counter() - self._began) / _SHARE_OF_TIME
