"""How much work a loader may have in flight, and what that work has lately cost."""

from __future__ import annotations

from dataclasses import dataclass

_QUICK_BATCH_SECONDS, _DEEP_BATCHES, _DEEP_BYTES = 0.001, 64, 2**22


@dataclass(slots=True)
class Pace:
    """What a row has lately cost to fetch. It carries over from epoch to epoch."""

    rows: int = 0  # that have been measured
    seconds_per_row: float = 0.0
    bytes_per_row: float = 0.0
    bytes_per_fetch: int = 0

    def note(self, rows: int, nbytes: int, seconds: float) -> None:
        change = seconds / rows - self.seconds_per_row
        self.seconds_per_row += change / 4 if self.rows else change
        self.bytes_per_row, self.bytes_per_fetch = nbytes / rows, nbytes
        self.rows += rows


class Limits:
    """The scheduler's lock guards it."""

    def __init__(self, workers: int, stated_batches: int | None, nbytes: int) -> None:
        self.nbytes = nbytes
        self.pace = Pace()
        self._stated_batches = stated_batches
        self.fit(workers)

    def fit(self, workers: int, awaited_rows: int = 0) -> None:
        """Set the depth of the buffer.

        A consumer that keeps waiting for small, quick batches of `awaited_rows` rows gets a
        deeper one, since threads are switched each time that the buffer fills or empties.
        """
        batches, rows = max(4 * workers, 8), awaited_rows
        if 0 < rows * self.pace.seconds_per_row < _QUICK_BATCH_SECONDS:
            fitting = int(_DEEP_BYTES / (rows * self.pace.bytes_per_row + 1))
            batches = max(batches, min(fitting, _DEEP_BATCHES))
        self.workers = max(workers, 1)
        self.batches = self._stated_batches or batches
