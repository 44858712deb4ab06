"""Takes the measurements. It has no thread: a consumer calls it now and then."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Sequence

from dataworkers.core.budget import Budget
from dataworkers.environment import processes
from dataworkers.environment.machine import HAS_GIL, usable_cores
from dataworkers.options import Options
from dataworkers.stats import PATIENCE, Counters, Delivered, Stats
from dataworkers.tuning.diagnosis import diagnose
from dataworkers.tuning.span import Span
from dataworkers.tuning.tuner import Tuner, most_processes, most_workers

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 1.0
_DIAGNOSIS_SECONDS = 30.0  # A diagnosis looks back between one and two times this long.


class Monitor:
    """Measures one loader, for its tuner, its warnings and its stats."""

    def __init__(self, options: Options) -> None:
        self.due = 0.0  # when `check` next wants to be called
        self._name = options.name
        self._cores = usable_cores()
        tuner = Tuner(options.workers, self._cores, options.on_threads)
        self._tuner = tuner if options.tuned else None
        # With a worker_context each worker may hold a connection, and a server allows only so many.
        self._has_context = options.worker_context is not None
        # Nobody waits for this lock, as one consumer's check serves all.
        self._checking = threading.RLock()
        self._clock: tuple[float, float | None] = (0.0, None)  # earlier seconds, and running since
        self._probing = HAS_GIL and options.workers > 0 and options.on_threads
        self._core_budget, self._memory_budget = Budget(), Budget()
        self._waits_for_cores: dict[str, float] = {}  # The key is a thread.
        self._starved = 0.0
        self._process_bytes = 0  # the most that a worker has had to itself
        self._probes = self._late_probes = 0
        self._probe_at = time.perf_counter()
        self._probe_interval = _SHORTEST_INTERVAL
        self._cpu_before = time.process_time()
        self._marks = (Span(), Span())
        self._warning_mark = (0.0, Counters())
        self._warning_seconds = PATIENCE

    @property
    def seconds(self) -> float:
        """How long the loader has been running."""
        earlier, since = self._clock
        return earlier if since is None else earlier + time.monotonic() - since

    def start_clock(self) -> None:
        self._clock = (self.seconds, time.monotonic())

    def stop_clock(self) -> None:
        self._clock = (self.seconds, None)

    def check(self, now: float, waited: float, counters: Counters, options: Options) -> int | None:
        """Take a measurement, and return the worker count to go on with if that is tuned.

        `waited` is how long the current read has waited so far.
        """
        self.due = now + min(max(waited / 4, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if not options.workers or not self._checking.acquire(False):
            return None
        try:
            totals = self._totals(counters)
            recent = totals.since(self._marks[1])
            # With all cores in use no worker will be added, so the look would be wasted.
            if recent.share(recent.process_cpu) < 0.8 * self._cores:
                self._look_at_workers(counters.usage.process_ids)
            if recent.seconds > _DIAGNOSIS_SECONDS:
                self._marks = (self._marks[1], totals)
            if self._probing and now >= self._probe_at:
                self._probe(now, counters)
            if self._tuner is None:
                return None
            most = most_workers(self._cores, 0 if self._has_context else counters.fetches_that_fit)
            if not options.on_threads:
                most = min(most, most_processes(self._cores, self._process_bytes))
            return self._tuner.observe(totals, counters.running_tasks, most)
        finally:
            self._checking.release()

    def _look_at_workers(self, process_ids: Sequence[int]) -> None:
        if self._core_budget.is_due:
            with self._core_budget:
                now = processes.seconds_waited_for_cores([os.getpid(), *process_ids])
            before, self._waits_for_cores = self._waits_for_cores or now, now
            self._starved += sum(waited - before.get(thread, 0) for thread, waited in now.items())
        if self._tuner is not None and process_ids and self._memory_budget.is_due:
            with self._memory_budget:
                latest = processes.private_bytes(process_ids[0])
            self._process_bytes = max(self._process_bytes, latest)

    def _probe(self, now: float, counters: Counters) -> None:
        """Test whether a worker holds the GIL.

        Let go of the GIL. Python code gives it back only when the switch interval is up.
        """
        self._probe_at = now + self._probe_interval
        self._probe_interval = min(1.25 * self._probe_interval, _LONGEST_INTERVAL)
        self._probes += 1
        if counters.running_tasks:
            began = time.perf_counter()
            time.sleep(0.0001)
            self._late_probes += time.perf_counter() - began > 0.8 * sys.getswitchinterval()

    def _totals(self, counters: Counters) -> Span:
        return Span(
            self.seconds,
            counters.wait_seconds,
            counters.usage.tasks,
            counters.usage.rows,
            counters.usage.task_seconds,
            counters.usage.task_seconds + counters.running_seconds,
            counters.usage.cpu_seconds,
            time.process_time() - self._cpu_before + counters.remote_cpu_seconds,
            self._probes,
            self._late_probes,
            counters.usage.calls,
            self._starved,
        )

    def wait_warning(self, counters: Counters) -> str | None:
        """Return a warning if the queue keeps being empty, each time after a longer pause."""
        seconds, (since, before) = self.seconds, self._warning_mark
        if seconds - since < self._warning_seconds:
            return None
        self._warning_mark = (seconds, counters)
        waits, batches = counters.waits - before.waits, counters.batches - before.batches
        share = (counters.wait_seconds - before.wait_seconds) / (seconds - since)
        if waits < 10 or share < 0.5:
            return None
        self._warning_seconds *= 4
        return (
            f"{self._name}: the queue keeps being empty: {waits} of the last {max(batches, waits)} "
            f"reads waited, for {share:.0%} of the time."
        )

    def stats(
        self,
        options: Options,
        counters: Counters,
        names: Sequence[str],
        own_advice: str,
        why_inline: str,
    ) -> Stats:
        """Build the loader's `Stats`. `names` and `own_advice` come from its source."""
        recent = self._totals(counters).since(self._marks[0])
        bottleneck, advice = diagnose(recent, options, self._cores, own_advice)
        return Stats(
            name=self._name,
            workers=options.shown_workers,
            batches=counters.batches,
            rows=counters.rows,
            fetched_rows=counters.usage.rows,
            dropped_rows=counters.dropped_rows,
            skipped=tuple(counters.skipped.copy()),
            seconds=self.seconds,
            wait_seconds=counters.wait_seconds,
            waits=counters.waits,
            fetch_seconds=counters.usage.task_seconds - counters.usage.assembly_seconds,
            assembly_seconds=counters.usage.assembly_seconds,
            buffered_batches=counters.buffered_batches,
            buffer_batches=counters.buffer_batches,
            buffered_bytes=counters.buffered_bytes,
            buffer_bytes=options.buffer_bytes,
            bottleneck=bottleneck,
            advice=why_inline or advice,
            backend=options.backend if options.workers else "inline",
            cut_tokens=counters.cut_tokens,
            sources={name: counters.sources.get(name, Delivered(0, 0)) for name in names},
        )
