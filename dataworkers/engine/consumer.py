"""Takes a loader's batches, and waits for them."""

from __future__ import annotations

import contextlib
import logging
from time import perf_counter

from dataworkers.core.results import Batch, Failure, Skip
from dataworkers.engine.buffer import End
from dataworkers.engine.controller import Controller
from dataworkers.engine.records import EpochRun
from dataworkers.engine.scheduler import Wait
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.wakeup import Wakeup
from dataworkers.errors import FetchTimeout
from dataworkers.stats import PATIENCE

log = logging.getLogger("dataworkers")

_AS_USUAL = contextlib.nullcontext()


class Consumer:
    """It has no state of its own and holds no lock, so any number of threads may share it."""

    def __init__(self, controller: Controller) -> None:
        self.controller = controller

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        """The next batch of `loop`, or of whichever epoch is current. None at its end.

        It takes the batch as late as it can, as Ctrl-C after that counts the batch as delivered.
        """
        controller = self.controller
        scheduler, stops = controller.scheduler, controller.stops
        try:
            if loop is None:
                controller.follow_settings()
            if (placement := controller.placement).trial is not None:
                controller.end_trial()
            if placement.is_due:
                controller.follow_changes()
            if (now := perf_counter()) >= controller.monitor.due:
                controller.tune(now, 0.0)
            run, waited = loop or controller.epochs.current, None
            while controller.pool.reader and scheduler.has_outcome(run) and self._work_inline():
                pass  # the workers must have enough to do while the loop is away
            # With no workers, the usual read makes its batch at once, and never has to sleep.
            if controller.pool.inline and scheduler.awaits_work(run) and self._work_inline():
                waited = (now, perf_counter(), True)
            outcome = scheduler.take(run, None, waited)
            if type(outcome) is not Batch:
                outcome = self._wait(loop, stops, timeout, outcome, waited or (now, now, False))
            if type(outcome) is Batch:
                if (mover := controller.source.code.mover) is not None:
                    outcome.value = mover.hand_over(outcome.value)
                return outcome
            controller.free_finished_epoch()
        except BaseException:
            controller.release_leaked_locks()
            raise
        if type(outcome) is Failure:
            raise outcome.error.with_traceback(outcome.traceback)
        return None

    def _wait(
        self,
        loop: EpochRun | None,
        stops: int,
        timeout: float | None,
        outcome: Batch | End | Failure | list[Skip] | None,
        waited: Wait,
    ) -> Batch | End | Failure:
        """Go on from a first `outcome` that was no batch."""
        controller = self.controller
        scheduler, wakeup, (began, now, has_waited) = controller.scheduler, Wakeup(), waited
        timeout = controller.options.timeout if timeout is None else timeout
        warn_at, nap = began + PATIENCE, 0.0
        is_listed = False  # it may sleep only once a `take` has given the scheduler its wake-up
        run = loop or controller.epochs.current
        try:
            while True:
                if isinstance(outcome, list):  # before the batch is taken, as a handler may raise
                    self._log_skips(run, outcome)
                    outcome = scheduler.take(run)
                    continue
                outcome = outcome or self._obstacle(run, loop, stops)
                if type(outcome) is Failure and scheduler.doubts.of_failure(outcome):
                    controller.try_in_loop()
                    outcome, is_listed = None, False
                elif type(outcome) is Failure:
                    controller.placement.confirm([outcome])
                    controller.explain(outcome, run)
                if outcome is not None:
                    return outcome
                if has_waited:
                    warn_at = self._check_patience(now, now - began, timeout, warn_at)
                    nap = max(min(began + timeout, warn_at, controller.monitor.due) - now, 1e-6)
                self._work_or_sleep(stops, wakeup, nap if is_listed else 0.0)
                run = loop or controller.epochs.current
                since, now = now, perf_counter()
                if stops == controller.stops:
                    outcome = scheduler.take(run, wakeup, (since, now, not has_waited))
                has_waited = is_listed = True
                if type(outcome) is Batch:
                    return outcome
        except BaseException:
            scheduler.stop_waiting(wakeup)
            raise

    def _obstacle(self, run: EpochRun, loop: EpochRun | None, stops: int) -> End | Failure | None:
        controller = self.controller
        if run.failure is not None:
            return run.failure
        controller.check_not_stopped(stops)
        if run.ended:
            return End(0)
        if loop is not None and loop is not controller.epochs.current:
            raise RuntimeError(
                f"this loop over {controller.name} was replaced by another loop, epoch or state; a "
                "loader serves one loop at a time, so make a second loader for a second loop"
            )
        return controller.scheduler.failure

    def _work_or_sleep(self, stops: int, wakeup: Wakeup, nap: float) -> None:
        controller = self.controller
        if not controller.scheduler.is_serving:
            controller.serve_unless_stopped(stops)
        inline, buffer = controller.pool.inline, controller.epochs.current.buffer
        if controller.pool.reader is not None and self._work_inline():
            return
        if inline is not None:
            if self._work_inline():
                return
            nap = min(nap, nap if inline.state.delay is None else inline.state.delay)
        # Batches that were cut again must not wait for workers that are blocked in a fetch.
        elif buffer is not None and buffer.was_resized and controller.pool.finish_batch_inline():
            return
        if nap:
            controller.scheduler.release_leaked_lock()  # by another call, such as `stats`
            wakeup.sleep(nap)

    def _work_inline(self) -> bool:
        controller = self.controller
        if (inline := controller.pool.inline or controller.pool.reader) is None:
            return False
        # A sampler cannot go on after Ctrl-C, and need not give the same indices again.
        reads_sampler = inline is controller.pool.reader and controller.source.refetches
        try:
            with ctrl_c_deferred(once=True) if reads_sampler else _AS_USUAL:
                return inline.work(controller.scheduler, controller.source.code)
        except KeyboardInterrupt:
            controller.recover_from_interrupt()
            raise

    def _check_patience(self, now: float, waited: float, timeout: float, warn_at: float) -> float:
        """Raise or warn of a long wait, and say when to warn next."""
        controller = self.controller
        if waited >= timeout:
            raise FetchTimeout(
                f"{controller.name}: no batch within {timeout:g} s; waiting for "
                f"{controller.scheduler.awaited()}. Nothing is lost: read again, or raise the "
                "timeout.\n" + "\n".join(controller.pool.report())
            )
        if now >= controller.monitor.due:
            controller.tune(now, waited)
        if now < warn_at:
            return warn_at
        awaited = controller.scheduler.awaited()
        log.warning("%s: no data for %.0f s; waiting for %s", controller.name, waited, awaited)
        return now + 2 * waited

    def _log_skips(self, run: EpochRun, skips: list[Skip]) -> None:
        self.controller.placement.confirm(skip.failure for skip in skips)
        for skip in skips:
            where, error, epoch = skip.failure.where, skip.failure.summary, run.position.epoch
            log.warning("%s: skipped %s in epoch %d: %s", self.controller.name, where, epoch, error)
