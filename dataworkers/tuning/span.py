"""What happened in a stretch of time. The difference of two running totals is one too."""

from __future__ import annotations

from typing import NamedTuple


class Span(NamedTuple):
    seconds: float = 0.0
    waited: float = 0.0  # The seconds for which the consumer waited.
    tasks: float = 0  # This and the next two count only the tasks that have finished.
    rows: float = 0
    task_seconds: float = 0.0
    busy_seconds: float = 0.0  # Like `task_seconds`, but with the tasks that are still running.
    worker_cpu: float = 0.0
    process_cpu: float = 0.0
    probes: float = 0  # How often the consumer let go of the GIL, to time its return.
    late_probes: float = 0  # How often a worker then held on to it.
    calls: float = 0  # The calls into the source, with those of tasks that are still running.
    starved: float = 0.0  # The seconds for which threads were ready to run, and had no core.

    def since(self, earlier: Span) -> Span:
        return Span(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def wanted_cpu(self) -> float:
        """The CPU seconds that the loader would have used on free cores.

        Its wait for a core counts only up to a cap, as a sleeping thread too waits for one.
        """
        return self.process_cpu + min(self.starved, 4 * self.process_cpu)

    def share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds > 0 else 0.0
