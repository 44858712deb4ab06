"""Takes the measurements. It has no thread: a consumer calls it now and then."""

from __future__ import annotations

import sys
import threading
import time

from dataworkers.environment.machine import HAS_GIL, usable_cores
from dataworkers.options import Backend, Options
from dataworkers.sources.source import Source
from dataworkers.stats import PATIENCE, Counters, Delivered, Skipped, Stats
from dataworkers.tuning.diagnosis import diagnose, holds_the_gil
from dataworkers.tuning.span import Span
from dataworkers.tuning.tuner import Tuner

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 1.0
_PROBES_TO_MOVE = 5
_FEWEST_PROBES_TO_TUNE, _MOST_PROBES_TO_TUNE = 3, 18  # about 0.1 and 4 seconds
_WORTHWHILE_TASK = 0.002  # In seconds. It is several times the cost of sending a task to a process.
_DIAGNOSIS_SECONDS = 30.0  # A diagnosis looks back between one and two times this long.


class Monitor:
    def __init__(self, options: Options) -> None:
        self.due = 0.0  # when `check` next wants to be called
        self._name = options.name
        self._cores = usable_cores()
        self._tuner = Tuner(options.workers, self._cores) if options.tuned else None
        # With a worker_context each worker may hold a connection, and a server allows only so many.
        self._has_context = options.worker_context is not None
        self._checking = threading.RLock()  # nobody waits for it: one consumer's check serves all
        self._clock: tuple[float, float | None] = (0.0, None)  # earlier seconds, and running since
        self._probing = HAS_GIL and options.workers > 0
        self._may_move = self._probing and options.backend == "auto"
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

    def check(self, now: float, waited: float, counters: Counters, backend: Backend) -> int | None:
        """The worker count to go on with, if that is tuned. `waited` is for this read so far."""
        self.due = now + min(max(waited / 4, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if not self._checking.acquire(False):
            return None
        try:
            totals = self._totals(counters)
            if totals.seconds - self._marks[1].seconds > _DIAGNOSIS_SECONDS:
                self._marks = (self._marks[1], totals)
            if self._probing and now >= self._probe_at:
                self._probe(now, counters)
            if self._tuner is None:
                return None
            if backend != "thread":
                return self._cores
            if self._may_move and self._suspects_the_gil():
                return self._tuner.count
            fitting = 0 if self._has_context else counters.fetches_that_fit
            return self._tuner.observe(totals, counters.running_tasks, fitting)
        finally:
            self._checking.release()

    def processes_would_help(self, counters: Counters) -> bool:
        """Whether Python code is the limit, in tasks that are worth sending to a process."""
        span = self._totals(counters).since(self._marks[0])
        is_worthwhile = span.worker_cpu > _WORTHWHILE_TASK * span.tasks and self._cores > 1
        # More threads than cores have paid only if the code also waits, as processes would too.
        is_enough = self._tuner is None or self._tuner.count <= self._cores
        is_held = span.late_probes >= max(0.7 * span.probes, _PROBES_TO_MOVE)
        # Python code between many short native calls releases the GIL too often for a probe to
        # see it. It shows as workers that use about one core while the consumer waits.
        consumer_waits = span.seconds > 1 and span.share(span.waited) > 0.1
        is_capped = HAS_GIL and consumer_waits and 0.85 < span.share(span.worker_cpu) < 1.3
        return is_worthwhile and is_enough and (is_capped or (is_held and holds_the_gil(span)))

    def _suspects_the_gil(self) -> bool:
        """Whether to put off tuning until the probes have decided on a move to processes.

        On a busy machine, threads that wait for the GIL look to the tuner as if they waited for a
        store. It would add more, which rules out the move.
        """
        is_likely = self._probes < _FEWEST_PROBES_TO_TUNE or self._late_probes >= 0.4 * self._probes
        return is_likely and self._probes < _MOST_PROBES_TO_TUNE

    def _probe(self, now: float, counters: Counters) -> None:
        """Let go of the GIL. Python code gives it back only when the switch interval is up."""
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
            counters.tasks,
            counters.fetched_rows,
            counters.task_seconds,
            counters.task_seconds + counters.running_seconds,
            counters.cpu_seconds,
            time.process_time() - self._cpu_before,
            self._probes,
            self._late_probes,
            counters.calls,
        )

    def wait_warning(self, counters: Counters) -> str | None:
        """A warning if the queue keeps being empty, ever more rarely."""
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
        self, source: Source, counters: Counters, skipped: tuple[Skipped, ...], backend: Backend
    ) -> Stats:
        options, recent = source.options, self._totals(counters).since(self._marks[0])
        bottleneck, advice = diagnose(recent, options, backend, self._cores, source.advice)
        return Stats(
            name=self._name,
            workers=options.shown_workers,
            batches=counters.batches,
            rows=counters.rows,
            fetched_rows=counters.fetched_rows,
            dropped_rows=counters.dropped_rows,
            skipped=skipped,
            seconds=self.seconds,
            wait_seconds=counters.wait_seconds,
            waits=counters.waits,
            fetch_seconds=counters.task_seconds - counters.finish_seconds,
            assembly_seconds=counters.finish_seconds,
            buffered_batches=counters.buffered_batches,
            buffer_batches=counters.buffer_batches,
            buffered_bytes=counters.buffered_bytes,
            buffer_bytes=options.buffer_bytes,
            bottleneck=bottleneck,
            advice=advice,
            backend=backend,
            cut_tokens=counters.cut_tokens,
            sources={name: counters.sources.get(name, Delivered(0, 0)) for name in source.names},
        )
