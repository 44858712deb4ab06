"""What a loader has done, and its warnings when the consumer goes hungry."""

from __future__ import annotations

import textwrap
import time
from collections import deque
from dataclasses import dataclass
from typing import Literal

from dataworkers.core.results import Skip

PATIENCE = 10.0  # seconds without data, or with too little, before the first warning
_MOST_LISTED = 10_000


@dataclass(frozen=True)
class Skipped:
    """A failure that `max_skips` stepped over. `index` is None for a `Fetcher`."""

    epoch: int
    index: int | None
    where: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A loader's totals since it was made. Times are in seconds."""

    name: str
    workers: int
    batches: int
    rows: int  # delivered, without filler
    fetched_rows: int
    dropped_rows: int
    skipped: tuple[Skipped, ...]  # the latest 10,000
    seconds: float  # for which it has been running
    wait_seconds: float
    waits: int  # reads that found no batch ready
    fetch_seconds: float  # summed over the workers
    assembly_seconds: float
    buffered_batches: int
    buffer_batches: int
    buffered_bytes: int
    buffer_bytes: int
    bottleneck: Literal["consumer", "io", "cpu", "gil"]  # of the last 30 to 60 seconds
    advice: str

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def batches_per_second(self) -> float:
        return self.batches / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        share = min(self.wait_seconds / self.seconds, 1.0) if self.seconds else 0.0
        lines = [
            f"{self.name}: {self.rows:,} rows in {self.batches:,} batches, {self.seconds:.1f} s "
            f"({self.rows_per_second:,.0f} rows/s)",
            f"  consumer  waited {self.wait_seconds:.2f} s ({share:.0%}), on {self.waits:,} reads",
            f"  workers   {self.workers}, fetching for {self.fetch_seconds:.2f} s and assembling "
            f"for {self.assembly_seconds:.2f} s",
            f"  buffer    {self.buffered_batches} batches ready, "
            f"{self.buffered_bytes / 2**20:,.1f} of {self.buffer_bytes / 2**20:,.0f} MiB",
        ]
        if self.skipped or self.dropped_rows:
            lines.append(
                f"  left out  {len(self.skipped):,} skipped, {self.dropped_rows:,} dropped"
            )
        verdict = f"  limit     {self.bottleneck}. {self.advice}"
        return "\n".join([*lines, textwrap.fill(verdict, 88, subsequent_indent=" " * 12)])


class Meter:
    """The consumer's side of the totals. The dispatcher's lock guards it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.batches = self.rows = self.dropped_rows = self.waits = 0
        self.wait_seconds = 0.0
        self.skipped: deque[Skipped] = deque(maxlen=_MOST_LISTED)
        self._earlier_seconds = 0.0
        self._running_since: float | None = None
        self._span = (0.0, 0, 0, 0.0)  # seconds, batches, waits and wait_seconds at its start
        self._span_length = PATIENCE

    @property
    def seconds(self) -> float:
        since = self._running_since
        return self._earlier_seconds + (0.0 if since is None else time.monotonic() - since)

    def start(self) -> None:
        if self._running_since is None:
            self._running_since = time.monotonic()

    def stop(self) -> None:
        self._earlier_seconds, self._running_since = self.seconds, None

    def note_skips(self, epoch: int, skips: list[Skip]) -> None:
        self.skipped += [Skipped(epoch, s.item, s.failure.where, s.failure.summary) for s in skips]

    def hunger_warning(self) -> str | None:
        """A warning if the queue keeps being empty, ever more rarely."""
        now = (self.seconds, self.batches, self.waits, self.wait_seconds)
        if now[0] - self._span[0] < self._span_length:
            return None
        span, batches, waits, waited = (a - b for a, b in zip(now, self._span, strict=True))
        self._span = now
        if waits < 10 or waited < span / 2:
            return None
        self._span_length *= 4
        return (
            f"{self.name}: the queue keeps being empty: {waits} of the last {max(batches, waits)} "
            f"reads waited, for {waited / span:.0%} of the time."
        )
