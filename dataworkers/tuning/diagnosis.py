"""Names what limits a loader, and what to do about it."""

from __future__ import annotations

from typing import Literal

from dataworkers.options import Options
from dataworkers.tuning.span import Span
from dataworkers.tuning.tuner import most_workers

Bottleneck = Literal["consumer", "io", "cpu", "gil"]


def holds_the_gil(span: Span) -> bool:
    return span.late_probes > 0.4 * span.probes and 0.25 < span.share(span.worker_cpu) < 1.3


def diagnose(span: Span, options: Options, cores: int, advice: str) -> tuple[Bottleneck, str]:
    """Name the bottleneck, and say what to do about it.

    `advice` is the source's own, which is added if the loader is too slow.
    """
    workers, cores_used = options.shown_workers, span.share(span.worker_cpu)
    advice = advice and f" {advice}"
    # The GIL is checked first, because it slows even a consumer that never waits for a batch.
    if options.on_threads and holds_the_gil(span):
        remedy = "Leave out `backend`, so that your code runs in processes"
        if options.calls or options.automatic:
            remedy = "Do less in Python for each row"
        return "gil", (
            "The workers run Python code that holds the GIL, which keeps them from running side "
            f"by side and slows your own step. {remedy}.{advice}"
        )
    if span.share(span.waited) < 0.1:
        return "consumer", "Batches are ready when they are asked for; the loader is fast enough."
    is_idle = span.worker_cpu < 0.25 * span.busy_seconds and cores_used < 0.7 * cores
    is_starved = span.wanted_cpu - span.process_cpu > 0.5 * max(span.busy_seconds, span.seconds)
    # Other threads may be the ones that wait for a core, while the workers sleep.
    is_starved &= cores_used > 0.05
    if (cores_used < 0.1 or is_idle) and not is_starved:
        remedy = f"If that can serve more at once, raise workers from {workers}"
        if options.tuned and not options.on_threads:
            remedy = (
                'Processes are capped, so backend="thread" keeps more calls in flight if your code '
                "is safe on threads, and so does `async def`"
            )
        elif options.tuned and workers < most_workers(cores):
            remedy = "Their number is tuned, so cache the data or read it in larger pieces"
        return "io", f"The workers mostly wait, as on a disk or a network. {remedy}.{advice}"
    if workers < cores and not options.tuned:
        remedy = f"Raise workers from {workers}, as there are {cores} cores"
    else:
        remedy = "Do less for each row: vectorise it, cache it, or use larger batches"
    return "cpu", f"The workers are computing, on {cores_used:.1f} cores. {remedy}.{advice}"
