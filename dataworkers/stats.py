"""What a loader has done."""

from __future__ import annotations

import operator
import textwrap
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dataworkers.core.results import Notes, Skip

_MOST_SKIPS = 10_000
PATIENCE = 10.0  # seconds without data, or with too little, before the first warning


@dataclass(frozen=True)
class Skipped:
    """A failure that `max_skips` stepped over. `index` is None for a `Fetcher`."""

    epoch: int
    index: int | None
    where: str
    error: str


def record_of(skip: Skip, epoch: int) -> Skipped:
    return Skipped(epoch, skip.item, skip.failure.where, skip.failure.summary)


class Delivered(NamedTuple):
    """What one source of a `Mix` has given: its samples after `map`, and their lengths in all."""

    rows: int
    tokens: int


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
    cut_tokens: int = 0  # that too_long="cut" has removed
    sources: Mapping[str, Delivered] = field(default_factory=dict, hash=False)
    backend: str = "thread"  # the one in use, or "inline" for the loop's own thread
    short_series: int = 0  # of `SlidingWindows`, which have no window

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
        if self.short_series:
            lines.append(f"  left out  {self.short_series:,} series, too short for a window")
        if self.cut_tokens:
            lines.append(f"  cut       {self.cut_tokens:,} tokens")
        for name, (rows, tokens) in self.sources.items():
            lines.append(f"  source    {name}: {rows:,} rows, {tokens:,} tokens")
        verdict = f"  limit     {self.bottleneck}. {self.advice}"
        return "\n".join([*lines, textwrap.fill(verdict, 88, subsequent_indent=" " * 12)])


class Usage(NamedTuple):
    """What some workers have used and done."""

    cpu_seconds: float = 0.0
    calls: int = 0  # into the source, with those that are still running
    process_ids: tuple[int, ...] = ()  # of those that are alive on this machine
    tasks: int = 0
    rows: int = 0  # that were fetched
    task_seconds: float = 0.0
    assembly_seconds: float = 0.0  # the part of those that went into making batches of fetched rows

    def plus(self, other: Usage) -> Usage:
        return Usage(*map(operator.add, self, other))


@dataclass(slots=True)
class Counters:
    """A loader's totals."""

    batches: int = 0
    rows: int = 0
    dropped_rows: int = 0
    waits: int = 0
    wait_seconds: float = 0.0
    cut_tokens: int = 0
    sources: Mapping[str, Delivered] = field(default_factory=dict)  # replaced, never changed
    skipped: deque[Skipped] = field(default_factory=lambda: deque(maxlen=_MOST_SKIPS))
    # The rest are as things stand when a copy is taken.
    running_tasks: int = 0
    running_seconds: float = 0.0
    buffered_batches: int = 0
    buffered_bytes: int = 0
    buffer_batches: int = 0
    fetches_that_fit: float = 0  # in the buffer's bytes, or 0 until one has been seen
    usage: Usage = field(default_factory=Usage)
    remote_cpu_seconds: float = 0.0  # the part of that which is not of this process's workers

    def add(self, notes: Notes) -> None:
        sources = dict(self.sources)
        for name, (rows, tokens) in notes.sources.items():
            before = sources.get(name, (0, 0))
            sources[name] = Delivered(before[0] + rows, before[1] + tokens)
        self.cut_tokens, self.sources = self.cut_tokens + notes.cut_tokens, sources
