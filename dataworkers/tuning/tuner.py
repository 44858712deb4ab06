"""Chooses the thread count for `workers="auto"`. Pure: it sees only measurements.

While the consumer waits, workers that are all blocked are multiplied at once, up to the cap. Any
other change is a trial, which is kept only if it pays; each one that does not makes the next come
later.
"""

from __future__ import annotations

import math

from dataworkers.tuning.span import Span

_HUNGRY = 0.03  # the share of its time that the consumer must wait for anything to change
_BLOCKED = 0.5  # cores in use, below which the workers are waiting on something else
_SHORTEST_SPAN = 0.06
_CHEAP_TASK = 0.002
_GAIN_FOR_MORE = 1.1
_GAIN_FOR_FEWER = {False: 0.98, True: 0.93}  # by whether they are blocked, which is noisier
_FIRST_REST, _LONGEST_REST = 0.25, 30.0


def most_workers(cores: int) -> int:
    return max(32, 2 * cores)


class Tuner:
    def __init__(self, count: int, cores: int) -> None:
        self.count = count
        self._cores = cores
        self._start = Span()
        self._trial: tuple[int, float] | None = None  # the count before it, and that one's rate
        self._settling = False  # tasks from before a change are still running
        self._upward = False
        self._rest = _FIRST_REST
        self._next_trial = 0.0
        self._was_blocked = False
        self._sated = False  # a trial has shown that blocked workers only queue for something

    def observe(self, totals: Span) -> int:
        """The count to go on with."""
        span = totals.since(self._start)
        cores_used = span.share(span.process_cpu)
        hungry = span.share(span.waited) > _HUNGRY
        all_busy = span.share(span.busy_seconds) > 0.8 * self.count
        most = most_workers(self._cores)
        may_grow = self.count < most and not self._sated and self._trial is None
        if may_grow and hungry and all_busy and _blocked(span) and span.seconds > 0.01:
            self._change(min(most, self.count * (4 if cores_used < _BLOCKED / 2 else 2)), totals)
        elif self._settling:
            if span.tasks >= self.count or span.seconds > 1:
                self._start, self._settling = totals, False
        elif span.seconds >= _SHORTEST_SPAN and (span.tasks >= 3 * self.count or span.seconds > 3):
            self._start = totals
            if self._was_blocked != _blocked(span):  # the work has changed, so learn it afresh
                self._was_blocked, self._sated = _blocked(span), False
                self._rest, self._next_trial = (
                    _FIRST_REST,
                    min(self._next_trial, totals.seconds + 1),
                )
            if not hungry or not span.rows:
                self._trial = None
            elif self._trial is not None:
                self._judge(self._trial, span, totals)
            elif totals.seconds >= self._next_trial:
                self._try(span, totals)
        return self.count

    def _judge(self, trial: tuple[int, float], span: Span, totals: Span) -> None:
        self._trial, (count, rate) = None, trial
        blocked = _blocked(span)
        gain = _GAIN_FOR_MORE if self._upward else _GAIN_FOR_FEWER[blocked]
        if _rate(span) >= rate * gain:
            self._sated = blocked and not self._upward
            if not self._try(span, totals, best_rate=rate):
                self._back_off(totals)
        else:
            if blocked and not self._upward:  # that cost a third of the speed, and would again
                self._rest = _LONGEST_REST
            self._change(count, totals)
            self._upward = not self._upward
            self._back_off(totals)

    def _back_off(self, totals: Span) -> None:
        self._next_trial = totals.seconds + self._rest
        self._rest = min(3 * self._rest, _LONGEST_REST)

    def _try(self, span: Span, totals: Span, best_rate: float = 0.0) -> bool:
        """Begin a trial. With the `best_rate` of a run of them, only in the same direction."""
        cores_used = span.share(span.process_cpu)
        parallel = cores_used > 0.8 * self.count
        would_run = self.count < self._cores or span.worker_cpu < 0.6 * span.busy_seconds
        cheap = span.task_seconds < _CHEAP_TASK * span.tasks
        fighting = _blocked(span) or (cores_used > 0.9 and not parallel)
        more = min(
            2 * self.count if parallel else math.ceil(1.5 * self.count), most_workers(self._cores)
        )
        fewer = max(1, 2 * self.count // 3)
        candidates = {
            True: more if cores_used < 0.85 * self._cores and would_run else self.count,
            # A trial of long tasks is dear, and they only gain if they fight for something.
            False: fewer if cheap or fighting else self.count,
        }
        for upward in (self._upward,) if best_rate else (self._upward, not self._upward):
            if candidates[upward] != self.count:
                self._trial, self._upward = (self.count, max(_rate(span), best_rate)), upward
                self._change(candidates[upward], totals)
                return True
        return False

    def _change(self, count: int, totals: Span) -> None:
        self._settling = count != self.count
        self.count, self._start = count, totals


def _blocked(span: Span) -> bool:
    return span.share(span.process_cpu) < _BLOCKED


def _rate(span: Span) -> float:
    """Rows a second, by Little's law, which a few long tasks do not make lumpy."""
    return span.rows / span.task_seconds * span.share(span.busy_seconds)
