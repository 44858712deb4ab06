"""What happened in a stretch of time. The difference of two running totals is one too."""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    seconds: float = 0.0
    waited: float = 0.0  # by the consumer
    tasks: float = 0  # that were finished, with their rows and their seconds
    rows: float = 0
    task_seconds: float = 0.0
    busy_seconds: float = 0.0  # of the workers, with tasks that are still running
    worker_cpu: float = 0.0
    process_cpu: float = 0.0
    probes: float = 0  # of the GIL, and those that found a worker holding on to it
    late_probes: float = 0
    calls: float = 0  # into the source, also by tasks that are still running

    def since(self, earlier: Span) -> Span:
        return Span(*(now - then for now, then in zip(self, earlier, strict=True)))

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds > 0 else 0.0
