"""Chooses the worker count for `workers="auto"`. Pure: it sees only measurements.

While the consumer waits, a change is a trial, which is kept only if it pays; each one that does not
makes the next come later. The exception is a few workers that are all stuck in their calls:
there is nothing to measure, so they are multiplied at once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from dataworkers.tuning.span import Span

_MOST_WORKERS = 256
_MOST_PROCESSES, _MOST_BYTES_OF_PROCESSES = 64, 2**31
_MOST_UNTRIED = 32  # Workers that are stuck are multiplied up to this count without a trial.
_LEAST_WAIT = 0.03  # Nothing changes unless the consumer waits for over this share of its time.
_SHORTEST_SPAN = 0.06
_ROUNDS = 3  # One measurement takes this many calls or tasks of each worker.
_CHEAP_TASK, _SLOW_CALL = 0.002, 0.0005
# A trial is kept if it multiplies the rate by at least this. The key is whether the workers mostly
# wait, in which case their count is doubled or halved, and the measurements are noisier.
_GAIN_FOR_MORE = {False: 1.1, True: 1.2}
_GAIN_FOR_FEWER = {False: 0.98, True: 0.9}
_LATENCY_SHIFT = 1.5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0


def most_workers(cores: int, tasks_that_fit: float = math.inf) -> int:
    """Return the highest worker count to try.

    Each worker holds its task's rows, so there are many only if the buffer could take those.
    """
    return max(int(min(_MOST_WORKERS, tasks_that_fit)), _MOST_UNTRIED, 2 * cores)


def most_processes(cores: int, bytes_of_each: int) -> int:
    """Return the highest count of processes to try.

    There are more than one for each core only while they take little memory.
    """
    return max(cores, min(_MOST_PROCESSES, _MOST_BYTES_OF_PROCESSES // (bytes_of_each + 1)))


class _Trial(NamedTuple):
    earlier_count: int
    rate: float  # The trial's own rate is compared with this.
    waiting: bool  # whether the workers mostly waited then, which decides how a rate is measured


class Tuner:
    """Keeps a worker count, and changes it by trials."""

    def __init__(self, count: int, cores: int, on_threads: bool = True) -> None:
        self.count = count
        self._uncontended = 1 if on_threads else cores  # This many workers never contend.
        self._cores = cores
        self._most = most_workers(cores, 0)
        self._start = Span()
        self._trial: _Trial | None = None
        self._settling = False  # It is true while tasks from before a change are still running.
        self._upward = False
        self._pause = _FIRST_PAUSE
        self._next_trial = 0.0
        self._waiting = False  # whether the workers mostly wait, as on a store
        self._latency: float | None = None  # How long a call took when the count was settled.
        self._may_queue = False  # If calls queue at the store, fewer workers might do as well.
        self._next_fewer = 0.0

    def observe(self, totals: Span, running: int, most: int) -> int:
        """Take in the latest totals, and return the count to go on with.

        `running` is the number of tasks that are running now, and `most` is the highest count
        allowed.
        """
        span = totals.since(self._start)
        self._most, untried = most, min(most, _MOST_UNTRIED)
        if self.count < untried and self._is_stuck(span):
            self._change(min(4 * self.count, untried), totals)
        elif self._settling:
            # Parked workers finish their tasks first, and until then fewer would seem no slower.
            if running <= 1.1 * self.count + 1 and self._rounds(span) >= 1:
                self._start, self._settling = totals, False
        elif span.seconds >= _SHORTEST_SPAN and self._rounds(span) >= _ROUNDS:
            self._start = totals
            self._decide(span, totals)
        return self.count

    def _is_stuck(self, span: Span) -> bool:
        if self._trial is not None or span.seconds < max(10 * (self._latency or 0), 0.01):
            return False
        cores_wanted = span.share(span.wanted_cpu)
        is_idle = cores_wanted < 0.5 and span.calls < _ROUNDS * self.count
        return is_idle and _consumer_waits(span) and self._busy(span)

    def _busy(self, span: Span) -> bool:
        return span.share(span.busy_seconds) > 0.8 * self.count

    def _rounds(self, span: Span) -> float:
        """How often each worker has finished something, or has had the time to."""
        if not self._mostly_wait(span):
            return max(span.tasks / self.count, span.seconds)
        # Calls are counted, as a task of slow ones takes long. A trial that slows them ends early.
        is_adding = self._trial is not None and self.count > self._trial.earlier_count
        longest = 2 * self._latency if is_adding and self._latency else _LONGEST_PAUSE / _ROUNDS
        return max(span.calls / self.count, span.seconds / longest)

    def _mostly_wait(self, span: Span) -> bool:
        cores_used = span.share(span.process_cpu)
        # Workers also seem to wait if the GIL holds them to one core, or if all cores are in use.
        may_be_full = 0.9 < cores_used < 1.15 or cores_used > 0.85 * self._cores
        is_slow = span.busy_seconds > _SLOW_CALL * span.calls
        is_idle = span.wanted_cpu < 0.25 * span.busy_seconds
        return is_slow and is_idle and not may_be_full

    def _decide(self, span: Span, totals: Span) -> None:
        # The work has changed, so what was learnt no longer holds.
        if self._waiting != self._mostly_wait(span):
            self._waiting = self._upward = not self._waiting
            self._pause, self._latency = _FIRST_PAUSE, None
            self._next_trial = min(self._next_trial, totals.seconds + 1)
        if not _consumer_waits(span):
            self._trial = None
        elif self._trial is not None:
            self._judge(self._trial, span, totals)
        elif span.calls > 0 if self._waiting else span.rows:
            if self._waiting:
                self._watch_latency(span.busy_seconds / span.calls)
            if totals.seconds >= self._next_trial:
                self._try(span, totals, (self._upward, not self._upward))

    def _watch_latency(self, latency: float) -> None:
        """Bring the next trial forward if calls have become much slower or faster.

        A store that has slowed down may be overloaded, and a faster one may take more.
        """
        usual = self._latency = self._latency or latency
        if max(latency / usual, usual / latency) > _LATENCY_SHIFT:
            self._latency, self._upward = latency, latency < usual
            self._may_queue = not self._upward
            self._pause, self._next_trial = _FIRST_PAUSE, 0.0
            if self._may_queue:
                self._next_fewer = 0.0

    def _judge(self, trial: _Trial, span: Span, totals: Span) -> None:
        """End a trial: go further if it paid, and else go back to the earlier count."""
        self._trial, upward = None, self.count > trial.earlier_count
        gain = (_GAIN_FOR_MORE if upward else _GAIN_FOR_FEWER)[trial.waiting]
        if _rate(span, trial.waiting) >= trial.rate * gain:
            self._latency = span.busy_seconds / max(span.calls, 1)
            best = trial.rate if trial.waiting == self._waiting else 0.0
            if self._try(span, totals, (upward,), best):
                return
        else:
            self._may_queue = upward and self._busy(span)
            if trial.waiting and not upward:
                # Halving the workers cost much of the speed, so it is not tried again soon.
                self._next_fewer = totals.seconds + _LONGEST_PAUSE
            self._change(trial.earlier_count, totals)
            self._upward = not upward
        self._next_trial = totals.seconds + self._pause
        self._pause = min(3 * self._pause, _LONGEST_PAUSE)

    def _try(
        self, span: Span, totals: Span, directions: tuple[bool, ...], best_rate: float = 0.0
    ) -> bool:
        """Begin a trial in the first direction in which the count can change.

        If it follows straight on from other trials, `best_rate` is the best rate among those.
        """
        for upward in directions:
            count = self._more(span) if upward else self._fewer(span, totals)
            if count != self.count:
                rate = max(_rate(span, self._waiting), best_rate)
                self._trial, self._upward = _Trial(self.count, rate, self._waiting), upward
                self._change(count, totals)
                return True
        return False

    def _more(self, span: Span) -> int:
        cores_used = span.share(span.wanted_cpu)
        factor = 1.0
        if self._waiting:
            factor = 1 if not self._busy(span) else 4 if self.count < _MOST_UNTRIED / 2 else 2
        elif cores_used < 0.85 * self._cores and (
            self.count < self._cores or span.worker_cpu < 0.6 * span.busy_seconds
        ):
            factor = 2 if cores_used > 0.8 * self.count else 1.5
        return max(min(math.ceil(factor * self.count), self._most), self.count)

    def _fewer(self, span: Span, totals: Span) -> int:
        if self._waiting:
            is_due = self._may_queue and totals.seconds >= self._next_fewer
            return max(1, self.count // 2) if is_due else self.count
        # A trial takes long if the tasks do. So with long tasks, fewer workers are tried only if
        # they seem to contend for something, as they use fewer cores than their count.
        contending = 0.9 < span.share(span.process_cpu) <= 0.8 * self.count
        contending &= self.count > self._uncontended
        cheap = span.task_seconds < _CHEAP_TASK * span.tasks
        fewer = self.count // 2 if self.count > _MOST_UNTRIED else 2 * self.count // 3
        return max(1, fewer) if cheap or contending else self.count

    def _change(self, count: int, totals: Span) -> None:
        self._settling = count != self.count
        self.count, self._start = count, totals


def _consumer_waits(span: Span) -> bool:
    return span.share(span.waited) > _LEAST_WAIT


def _rate(span: Span, waiting: bool) -> float:
    """Calls a second if the workers mostly wait, and otherwise rows a second.

    The rows are estimated by Little's law, since a count would jump each time a long task ended.
    """
    if waiting:
        return span.share(span.calls)
    return span.rows / (span.task_seconds or math.inf) * span.share(span.busy_seconds)
