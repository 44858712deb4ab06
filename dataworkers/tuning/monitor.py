"""Takes the measurements. It has no thread: the consumer calls it now and then."""

from __future__ import annotations

import sys
import time

from dataworkers.engine.scheduler import HAS_GIL
from dataworkers.engine.workers import Crew
from dataworkers.environment.machine import usable_cores
from dataworkers.options import Options
from dataworkers.stats import Meter, Stats
from dataworkers.tuning.diagnosis import diagnose
from dataworkers.tuning.span import Span
from dataworkers.tuning.tuner import Tuner

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 1.0
_MEMORY = 30.0  # a diagnosis covers the last one to two times this many seconds


class Monitor:
    def __init__(self, options: Options, crew: Crew, meter: Meter) -> None:
        self.due = 0.0  # when `check` next wants to be called
        self._crew = crew
        self._meter = meter
        self._cores = usable_cores()
        self._tuner = Tuner(options.workers, self._cores) if options.tuned else None
        self._probing = HAS_GIL and options.workers > 0
        self._probes = self._late_probes = 0
        self._probe_at = time.perf_counter()
        self._probe_interval = _SHORTEST_INTERVAL
        self._cpu_before = time.process_time()
        self._marks = (Span(), Span())

    def check(self, now: float, waiting: float) -> int | None:
        """The worker count to go on with, if that is tuned. `waiting` is for how long so far."""
        self.due = now + min(max(waiting / 4, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if self._probing and now >= self._probe_at:
            self._probe_at = now + self._probe_interval
            self._probe_interval = min(1.25 * self._probe_interval, _LONGEST_INTERVAL)
            self._probe()
        with self._crew.dispatcher.lock:
            totals = self._totals()
            if totals.seconds - self._marks[1].seconds > _MEMORY:
                self._marks = (self._marks[1], totals)
            return None if self._tuner is None else self._tuner.observe(totals)

    def _probe(self) -> None:
        """Let go of the GIL. Python code gives it back only when the switch interval is up."""
        self._probes += 1
        if any(seat.ticket is not None for seat in list(self._crew.dispatcher.seats)):
            began = time.perf_counter()
            time.sleep(0.0001)
            self._late_probes += time.perf_counter() - began > 0.8 * sys.getswitchinterval()

    def _totals(self) -> Span:
        dispatcher, now = self._crew.dispatcher, time.perf_counter()
        effort = dispatcher.effort
        running = sum(now - seat.began for seat in dispatcher.seats if seat.ticket is not None)
        return Span(
            self._meter.seconds,
            self._meter.wait_seconds,
            effort.jobs,
            effort.fetched_rows,
            effort.seconds,
            effort.seconds + running,
            self._crew.cpu_seconds,
            time.process_time() - self._cpu_before,
            self._probes,
            self._late_probes,
        )

    def stats(self, options: Options, buffer_batches: int) -> Stats:
        meter, dispatcher = self._meter, self._crew.dispatcher
        with dispatcher.lock:
            recent, effort = self._totals().since(self._marks[0]), dispatcher.effort
            bottleneck, advice = diagnose(recent, options, self._cores)
            return Stats(
                name=meter.name,
                workers=options.workers,
                batches=meter.batches,
                rows=meter.rows,
                fetched_rows=effort.fetched_rows,
                dropped_rows=meter.dropped_rows,
                skipped=tuple(meter.skipped),
                seconds=meter.seconds,
                wait_seconds=meter.wait_seconds,
                waits=meter.waits,
                fetch_seconds=effort.seconds - effort.finish_seconds,
                assembly_seconds=effort.finish_seconds,
                buffered_batches=sum(len(window.ready) for window in dispatcher.windows),
                buffer_batches=buffer_batches,
                buffered_bytes=sum(window.nbytes for window in dispatcher.windows),
                buffer_bytes=options.buffer_bytes,
                bottleneck=bottleneck,
                advice=advice,
            )
