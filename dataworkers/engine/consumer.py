"""Takes a loader's batches, and waits for them."""

from __future__ import annotations

import contextlib
import logging
from time import perf_counter

from dataworkers.core.results import Abandoned, Batch, Ending, Failure, Skip
from dataworkers.engine.controller import Controller
from dataworkers.engine.epochs import EpochRun
from dataworkers.engine.pool import WorkerPool
from dataworkers.engine.prefetch import Prefetcher
from dataworkers.engine.runner import Patience
from dataworkers.environment.interrupts import ctrl_c_deferred
from dataworkers.environment.wakeup import Wakeup

log = logging.getLogger("dataworkers")
_AS_USUAL = contextlib.nullcontext()


class Consumer:
    """Reads a loader's batches. It has no state and no lock, so threads may share it."""

    def __init__(self, controller: Controller, peeks: bool = False) -> None:
        """If it `peeks`, it gets a copy of the next batch, which stays in the queue."""
        self.controller, self._peeks = controller, peeks

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        """The next batch of `loop`, or of whichever epoch is current. None at its end.

        It takes the batch as late as it can, as Ctrl-C after that counts the batch as delivered.
        """
        controller = self.controller
        runner, stops = controller.runner, controller.stops
        try:
            if loop is None:
                controller.follow_settings()
            if (placement := controller.placement).trial is not None:
                controller.end_trial()
            if (now := perf_counter()) >= placement.next_look:
                controller.follow_changes()
            if now >= runner.monitor.due:
                controller.tune(now, 0.0)
            prefetcher, pool = (loop or controller.epochs.current).prefetcher, runner.pool
            outcome: Batch | Ending | Failure | list[Skip] | None = None
            if prefetcher is not None and pool is not None and pool.failure is None:
                if pool.reader is not None and prefetcher.has_batch:
                    # The workers must have enough to do while the loop is away.
                    for _ in range(len(pool.reader.jobs)):
                        self._read_for_workers(pool)
                outcome = prefetcher.take(self._peeks)
            if type(outcome) is not Batch:
                skips = outcome if type(outcome) is list else None
                outcome = self._wait(loop, stops, timeout, skips)
            if type(outcome) is Batch:
                if (mover := controller.pipeline.code.mover) is not None:
                    outcome.value = mover.hand_over(outcome.value)
                return outcome
        except BaseException:
            controller.release_leaked_locks()
            raise
        if type(outcome) is Failure:
            raise outcome.error.with_traceback(outcome.traceback)
        return None

    def _wait(
        self, loop: EpochRun | None, stops: int, timeout: float | None, skips: list[Skip] | None
    ) -> Batch | Failure | None:
        controller, wakeup, patience = self.controller, Wakeup(), None
        timeout = controller.options.timeout if timeout is None else timeout
        consumers = controller.runner.consumers
        try:
            consumers.add(wakeup)
            while True:
                run = loop or controller.epochs.current
                if skips:  # They are logged before the batch is taken, as a handler may raise.
                    self._log_skips(run, skips)
                if failure := run.failure or self._obstacle(run, loop, stops):
                    controller.placement.confirm([failure])
                    controller.explain(failure, run)
                    return failure
                if run.ended:
                    return None
                prefetcher, pool, skips = run.prefetcher, controller.runner.pool, None
                if prefetcher is None or pool is None:
                    controller.serve_unless_stopped(stops)
                    continue
                outcome = prefetcher.take(self._peeks)
                if type(outcome) is Batch:
                    return outcome
                if type(outcome) is Ending:
                    controller.conclude(run, prefetcher, outcome)
                elif type(outcome) is list:
                    skips = outcome
                elif patience is None:
                    patience = Patience(controller.runner, timeout)
                    controller.limits.waits += 1
                    self._work(prefetcher, pool, patience)
                else:
                    until = patience.check()
                    if patience.now >= controller.runner.monitor.due:
                        controller.tune(patience.now, patience.now - patience.began)
                    elif not self._work(prefetcher, pool, patience, until):
                        prefetcher.release_leaked_lock()  # Ctrl-C may have struck an earlier call.
                        wakeup.sleep(max(until - perf_counter(), 1e-6))
                        patience.count()
        finally:
            consumers -= {wakeup}  # This is no call, after which Ctrl-C would lose the batch.

    def _obstacle(self, run: EpochRun, loop: EpochRun | None, stops: int) -> Failure | None:
        controller = self.controller
        controller.check_not_stopped(stops)
        if run.ended:
            return None
        if loop is not None and loop is not controller.epochs.current:
            raise RuntimeError(
                f"this loop over {controller.name} was replaced by another loop, epoch or state; a "
                "loader serves one loop at a time, so make a second loader for a second loop"
            )
        pool = controller.runner.pool
        return controller.failure_of_workers() if pool is None or pool.failure else None

    def _work(
        self, prefetcher: Prefetcher, pool: WorkerPool, patience: Patience, until: float = 0.0
    ) -> bool:
        """Do what is left to consumers: all the work, or the reading of a stream."""
        if pool.inline is None:
            worked = self._read_for_workers(pool)
        else:
            prefetcher.session.patient_until, worked = until, True
            try:
                worked = pool.as_worker(pool.inline, prefetcher.step)
            except (Abandoned, KeyboardInterrupt) as error:  # Either has ended the schedule.
                self.controller.pause()
                if isinstance(error, KeyboardInterrupt):
                    raise
        patience.count()
        return worked

    def _read_for_workers(self, pool: WorkerPool) -> bool:
        # A sampler cannot go on after Ctrl-C, and need not give the same indices again.
        is_sampler = self.controller.pipeline.refetches and pool.reader and pool.reader.jobs
        try:
            with ctrl_c_deferred(once=True) if is_sampler and not pool.reader.thread else _AS_USUAL:  # type: ignore[union-attr]
                return pool.read_for_workers()
        except KeyboardInterrupt:
            self.controller.pause()
            raise

    def _log_skips(self, run: EpochRun, skips: list[Skip]) -> None:
        self.controller.placement.confirm(skip.failure for skip in skips)
        for skip in skips:
            where, error, epoch = skip.failure.where, skip.failure.summary, run.position.epoch
            log.warning("%s: skipped %s in epoch %d: %s", self.controller.name, where, epoch, error)
