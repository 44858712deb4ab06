"""Starts, stops and changes a loader.

Every change is made in one way: the work ahead is dropped, and the schedule begins again from the
delivered position.
"""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial

from dataworkers.core.limits import Cost, Limits
from dataworkers.core.position import Position
from dataworkers.core.results import Ending, Failure, add_note
from dataworkers.core.state_format import Json
from dataworkers.core.unfit import ON_THREADS
from dataworkers.engine import lifetime, state
from dataworkers.engine.epochs import EpochRun, Epochs
from dataworkers.engine.placement import Placement
from dataworkers.engine.pool import WorkerPool
from dataworkers.engine.prefetch import NextEpoch, Prefetcher, Terms
from dataworkers.engine.runner import Runner
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError, Stopped
from dataworkers.executors.local import CallerExecutor, LocalExecutor
from dataworkers.hazards.peeks import PeekCheck
from dataworkers.options import Options, parse_count
from dataworkers.sources.pipeline import MakePipeline, Pipeline
from dataworkers.stats import Counters, Stats
from dataworkers.work.batches import Schedule, Work
from dataworkers.work.tasks import Pool

log = logging.getLogger("dataworkers")
_HANDOVER_SECONDS = 1.0


class Controller:
    """Owns a loader's epochs and workers. Workers never refer to it, so dropping it ends them.

    `_lock` lets one thread at a time change the epoch, the workers or the options. It may be held
    around slow calls, so a ready batch is taken without it.
    """

    def __init__(self, make_pipeline: MakePipeline, options: Options) -> None:
        self.name = options.name
        self.make_pipeline = make_pipeline
        self._stopped = False
        self._was_moved = False  # by the user, whose word then counts above a sampler's epoch
        self.stops = 0  # so that a waiting consumer notices a stop that a start has followed
        self._peek_check: PeekCheck | None = None  # since a load
        self._set_up(options)
        self.pipeline.check(self.options)
        self.pipeline.take_first_fingerprint()
        self.runner.executors.check(self.options)
        lifetime.register(self)

    def _set_up(self, given: Options) -> None:
        self.pipeline = pipeline = self.make_pipeline(given)
        self.placement = Placement(pipeline)
        options = pipeline.options
        # Until a stream's rows are delivered, its log holds them beside their batch.
        copies = 2 if not pipeline.refetches and options.batch_size else 1
        nbytes = -(-options.buffer_bytes // copies)
        self.limits = Limits(options.workers, options.buffer_batches, nbytes, options.on_threads)
        self.running = False
        self._worker_failure: Failure | None = None
        self._lock = threading.RLock()
        self.epochs = Epochs(pipeline)
        self._settings_due = True  # until the first read since a start, or in another epoch
        self._copied_for: weakref.ref[EpochRun] | None = None  # that workers have the objects of
        self.runner = Runner(options, pipeline.code)

    def __del__(self) -> None:
        if hasattr(self, "runner"):
            pool, stream = self.runner.pool, self.pipeline.stream
            if pool is not None and pool.workers and stream is not None:
                (pool.reader or pool.workers[0]).at_exit = stream.close
            self.runner.dismiss()

    def after_fork(self) -> object:
        """Start afresh in a child process, and give back what belongs to the parent."""
        inherited, run = (self.epochs, self.runner), self.epochs.run_after_fork()
        salts, check = self.pipeline.code.seeding.salts, self.pipeline.dataset_check
        self._set_up(self.options)
        self.pipeline.dataset_check = check
        self.epochs.current = run
        if salts is not None:
            self.placement.adopt_salts(salts)
        return inherited

    @property
    def options(self) -> Options:
        return self.pipeline.options

    @property
    def _are_forks(self) -> bool:
        """Whether workers keep the objects and settings that they began with, but for a Fetcher."""
        options = self.options
        return options.backend == "fork" and options.workers > 0 and not self.pipeline.code.stateful

    # Starting

    def start(self) -> None:
        with self._lock:
            if self._stopped:
                self._worker_failure = None
            self._stopped = False
            if self._worker_failure is None and self.epochs.current.prefetcher is None:
                self._take_settings()
                self._settings_due = True
                self._serve()

    def begin_loop(self, loop: object) -> EpochRun:
        with self._lock:
            self._move_to(self._epoch_of_next_loop())
            self._start_within_settings()
            current, self._settings_due = self.epochs.current, False
            current.claimed, current.loop = True, weakref.ref(loop)
            return current

    def _epoch_of_next_loop(self) -> int:
        epochs, stream = self.epochs, self.pipeline.stream
        current = epochs.current
        if self._peek_check is not None:
            is_left = epochs.over and current.under_way
            self._peek_check.begin_loop(current.position.total_step if is_left else None)
        is_new = epochs.over or not (self._was_moved or current.position.step)
        # While the next epoch is read ahead, the user's object stands at that one.
        is_ahead = self.options.prefetch_next_epoch and current.opened
        asked = stream.epochs.take_wish() if stream and is_new and not is_ahead else None
        return epochs.upcoming if asked is None else asked

    def begin_steps(self) -> None:
        """Go on from where the loader stands, even after a `break`."""
        with self._lock:
            if not self.epochs.current.opened:
                self._peek_check = None
                self._move_to(self._epoch_of_next_loop())
            self.epochs.current.claimed = False
            self._start_within_settings()

    def _start_within_settings(self) -> None:
        if self.epochs.current.prefetcher is not None:  # Otherwise `start` does both.
            self._take_settings()
            self.follow_changes(thorough=True)
        self.start()

    def _serve(self) -> None:
        """Put the workers to work on the current epoch."""
        current, runner = self.epochs.current, self.runner
        self.running = True
        runner.monitor.start_clock()
        self.placement.take_salts()
        if self.placement.change(thorough=not self.options.on_threads):
            self._take_back(changed=True)
        if not current.under_way or current.prefetcher is not None:
            return
        if current.rest.length is None:
            current.rest = current.rest._replace(length=self.pipeline.length())
        try:
            obstacle = self._start_workers(current)
        except Exception as error:
            options = self.options
            if not options.automatic or options.on_threads or not options.workers:
                raise
            obstacle = f"no worker process could be started: {str(error).partition('; ')[0]}"
        if obstacle is not None:
            self.placement.settle(obstacle, ON_THREADS)
            self._take_back()
            self._serve()
        elif (pool := runner.pool) is not None:
            self._prefetch(current, pool)

    def _start_workers(self, run: EpochRun) -> str | None:
        """Give workers this epoch's user objects. Return why they cannot be processes, if so."""
        options, runner, stream = self.options, self.runner, self.pipeline.stream
        is_new = self._copied_for is None or self._copied_for() is not run
        if is_new or runner.pool is None:
            if self._are_forks:
                runner.dismiss()
                if options.worker_context is not None:  # It may hold what the next ones need.
                    runner.join(time.monotonic() + _HANDOVER_SECONDS)
            if (obstacle := self.placement.survey()) is not None:
                return obstacle
            runner.executors.send_code(options)
            if not options.on_threads:  # A worker seeds each item of its first task, which is slow.
                self.limits.batch_cost = Cost()
            self._copied_for = weakref.ref(run)
        pool = runner.grow(options)
        self.limits.workers = options.workers
        if stream is not None and options.workers:
            # On threads, a stream may rely on what a worker's `worker_context` gives it.
            needs_context = options.worker_context is not None and options.on_threads
            self.limits.first_worker_reads = (
                needs_context and stream.role == "source" and not options.calls
            )
            reader, has_thread = pool.reader, not self.pipeline.is_read_by_consumer
            # An abandoned epoch's read may block for good, which must not hold up the next epoch.
            may_leave = has_thread and stream.is_function and not run.opened
            if reader and may_leave and reader.is_stuck():
                reader.at_exit, reader = stream.let_go(), None
            if reader is None and not self.limits.first_worker_reads:
                executor = (LocalExecutor if has_thread else CallerExecutor)(pool.new_scope())
                pool.add_reader(executor, has_thread)
        return None

    def _prefetch(self, run: EpochRun, pool: WorkerPool) -> None:
        pipeline, options, start = self.pipeline, self.options.without_code(), run.rest
        begin = partial(
            _batches, pipeline.schedule, weakref.proxy(pipeline), options, start, self.limits
        )
        terms = Terms(options.max_skips, self.placement.doubts, self.runner.counters)
        prefetcher = Prefetcher(begin, start, pool, self.limits, pipeline.code, terms)
        with ctrl_c_deferred():
            prefetcher.start()
            run.prefetcher, run.opened = prefetcher, True
        self.runner.consumers.wake()

    def _take_settings(self) -> None:
        """Have the workers run within this thread's settings from now on."""
        code = self.pipeline.code
        self._settings_due = False
        if code.mover is not None:
            code.mover.choose_device()
        if not self.options.workers:
            return
        old, new, current = code.settings, Settings(), self.epochs.current
        if old is not None and new.differs_from(old):
            is_ahead = current.opened and current.under_way and not self.pipeline.refetches
            if is_ahead and old.thread == new.thread and not self.pipeline.is_read_by_consumer:
                code.alerts.warn("settings", _SETTINGS_CHANGED)
            if current.prefetcher or self.epochs.early or self._are_forks:
                self._take_back(changed=True)
        code.settings = new
        self.runner.executors.send_settings(self.options)

    # Doing work again

    def pause(self) -> None:
        """Drop the work ahead. It is begun again at the next read."""
        with self._lock, ctrl_c_deferred():
            self.epochs.pause()
        self.runner.consumers.wake()

    def _take_back(self, changed: bool = False) -> None:
        """Drop the work ahead, and give workers the objects anew, which may have `changed`."""
        self.pause()
        if changed:
            self.epochs.current.rest = self.epochs.current.rest._replace(is_checked=False)
        self._copied_for = None
        if self._are_forks or self.placement.has_moved:
            self.runner.dismiss()
        self.placement.has_moved, self.placement.watch = False, None

    def follow_changes(self, thorough: bool = False) -> None:
        """Drop the work ahead if the loop has changed the user's objects."""
        with self._lock:
            if thorough and not self.options.workers:
                self.placement.survey()
            elif self.epochs.current.prefetcher and (path := self.placement.change(thorough)):
                with ctrl_c_deferred():
                    self.placement.after_change(path)
                    self._take_back(changed=True)

    def end_trial(self) -> None:
        """Go back to the workers, once the loop's thread has made what they could not."""
        with self._lock, ctrl_c_deferred():
            if self.placement.end_trial(self.epochs.current):
                self._take_back()
                self._take_settings()

    def conclude(self, run: EpochRun, prefetcher: Prefetcher, ending: Ending) -> None:
        """End the epoch, unless a worker process has had a failure that may be its own."""
        failure, pipeline = ending.failure, self.pipeline
        with self._lock, ctrl_c_deferred():
            if run.prefetcher is not prefetcher:
                return  # Another consumer has done so, or has changed the loader.
            if failure is not None and self.placement.doubts.of_failure(failure):
                self.placement.after_failure(failure, run)
                self._take_back()
            elif failure is not None:
                run.pause()
                run.failure = failure
                if pipeline.drop_failure is not None and not pipeline.drop_failure(failure):
                    run.rest = prefetcher.position_after_failed_batch()
                # The error's traceback will refer to the loader, and may be kept for long. But
                # processes are slow to start, and may hold a state.
                if self.options.on_threads:
                    self.runner.dismiss()
            else:
                run.rest, run.ended = prefetcher.position, True
                self.runner.counters.dropped_rows += (
                    run.rest.dropped_rows + ending.notes.dropped_rows
                )
                if (
                    self.options.prefetch_next_epoch
                    and self.options.workers
                    and not self.options.even
                ):
                    self.epochs.early, run.prefetcher = prefetcher, None
                    self.placement.forgive_setbacks()
                else:
                    self._free(run)
        self.runner.consumers.wake()

    def _free(self, run: EpochRun) -> None:
        run.pause()
        self.pipeline.code.logs.pop(run.rest.closing, None)
        if self._are_forks:  # The next epoch has its own.
            self.runner.dismiss()
            self.placement.watch = None

    def end_instead(self, run: EpochRun) -> None:
        """End the epoch without the batch that was just taken, which the ranks do not want."""
        with self._lock, ctrl_c_deferred():
            self._free(run)
            run.rest, run.ended = run.rest._replace(step=run.rest.step - 1), True
            self.runner.counters.batches -= 1
            self.runner.counters.dropped_rows += run.rest.dropped_rows

    def failure_of_workers(self) -> Failure | None:
        """Return a worker's own failure. Unless in doubt, it holds until the next loop or start."""
        with self._lock, ctrl_c_deferred():
            if (pool := self.runner.pool) is not None and (failure := pool.failure) is not None:
                self.pause()
                self.runner.dismiss()
                if self.placement.doubts.of_failure(failure):
                    self.placement.after_failure(failure, self.epochs.current)
                    self._take_back()
                else:
                    self._worker_failure = failure
            return self._worker_failure

    # Stopping

    def halt(self) -> None:
        """Tell the workers to end, without waiting for them."""
        token, stops = object(), self.runner.waiting_stops
        try:
            stops.add(token)
            with self._lock:
                stops.discard(token)
                self._stopped, self.running = True, False
                self.stops += 1
                self.pause()
                self.runner.dismiss()
                self.runner.monitor.stop_clock()
                self.pipeline.code.memory.trim()
        finally:
            stops.discard(token)

    def wait(self, deadline: float) -> bool:
        return self.runner.wait(deadline)

    # Forking

    def hold(self) -> Callable[[], None]:
        return self.runner.hold()

    def is_in_user_code(self, since: float) -> bool:
        return self.runner.is_in_user_code(since)

    # Changing

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._peek_check, self._was_moved = None, True
            self._move_to(epoch)

    def _move_to(self, epoch: int) -> None:
        if epoch != self.epochs.current.position.epoch or self.epochs.over:
            with ctrl_c_deferred():
                self.epochs.move_to(epoch)
            self._settings_due = True
            self.runner.consumers.wake()
        self._worker_failure = None

    def end_epoch(self, ended: EpochRun) -> None:
        """Move on from an epoch that has `ended`, unless another consumer already has."""
        with self._lock:
            if self.epochs.current is ended:
                self.set_epoch(self.epochs.upcoming)

    def resize(self, batch_size: int | None) -> None:
        with self._lock:
            batch_size, current = parse_count("batch_size", batch_size), self.epochs.current
            if batch_size == self.options.batch_size:
                return
            options = dataclasses.replace(self.options, batch_size=batch_size)
            self.pipeline.check(options)
            is_apart = options.world_size > 1 and self.pipeline.shares_steps and not options.ordered
            if is_apart and current.under_way and current.position.step:
                raise ValueError(
                    "with shard and ordered=False, the ranks are at different places in the epoch, "
                    "so batch_size cannot change in the middle of it; assign it between epochs"
                )
            was_working = current.prefetcher is not None
            self.pause()
            self.pipeline.options, self.epochs.changed_at = options, self.epochs.position()
            if was_working:
                self._serve()

    def set_workers(self, count: int) -> None:
        """Start workers up to `count`, and park any beyond it."""
        with self._lock:
            if count == self.options.workers:
                return
            options = dataclasses.replace(self.options, workers=count, stated_workers=count)
            self.pipeline.options, self.limits.workers = options, count
            try:
                if (pool := self.runner.pool) is not None and pool.session is not None:
                    self.runner.grow(options)
                    pool.session.wake()
            except BaseException:  # All were dismissed, so the next read must start them again.
                self.pause()
                raise

    def save(self) -> dict[str, Json]:
        return self.save_later()()

    def save_later(self) -> Callable[[], dict[str, Json]]:
        """A function that gives the state as of now. Only that takes time."""
        with self._lock:
            return partial(self._state_at, self.epochs.position())

    def _state_at(self, position: Position) -> dict[str, Json]:
        with self._lock:
            self.placement.take_salts()
            return state.save(self.pipeline, position)

    def load(self, stored: object) -> None:
        with self._lock:
            self.resume(position := self.epochs.parse(stored))
            self.placement.adopt_salts(state.salts_in(stored))
            self._peek_check = PeekCheck(position.total_step)
            if (stream := self.pipeline.stream) is not None:
                stream.epochs.load_counts(position.began, state.counters_in(stored))

    def rewind(self) -> None:
        with self._lock:
            self.resume(self.epochs.start())

    def resume(self, position: Position) -> None:
        with self._lock:
            self.pause()
            self.epochs.current, self._worker_failure = EpochRun(position), None
            self.epochs.changed_at = None if position.is_loaded else position
            self._settings_due, self._was_moved, self._peek_check = True, True, None

    # Reports

    def _totals(self) -> Counters:
        counters, limits = self.runner.totals(), self.limits
        counters.buffer_batches = limits.tasks * limits.batches_in_task
        if (prefetcher := self.epochs.current.prefetcher or self.epochs.early) is not None:
            counters.buffered_batches = prefetcher.ready_batches()
            counters.buffered_bytes = prefetcher.nbytes
        if limits.batch_cost.units:
            counters.fetches_that_fit = limits.nbytes / (limits.batch_cost.bytes_of_each + 1)
        return counters

    def stats(self) -> Stats:
        pipeline, why_inline = self.pipeline, self.placement.advice
        stats = self.runner.monitor.stats(
            self.options, self._totals(), pipeline.names, pipeline.advice, why_inline
        )
        return dataclasses.replace(stats, short_series=pipeline.short_series)

    # For a `Consumer`

    def check_not_stopped(self, stops: int) -> None:
        """Raise `Stopped` if the loader is stopped, or has been since it counted `stops`."""
        if self._stopped or stops != self.stops:
            raise Stopped(f"{self.name} was stopped; call start(), or begin a loop, to go on")

    def serve_unless_stopped(self, stops: int) -> None:
        with self._lock:
            if stops == self.stops and not self._stopped and self._worker_failure is None:
                self._serve()

    def release_leaked_locks(self) -> None:
        if (prefetcher := self.epochs.current.prefetcher) is not None:
            prefetcher.release_leaked_lock()
        release_leaked(self._lock)

    def follow_settings(self) -> None:
        """Take the settings of a read outside a loop, so that one `no_grad` does not last."""
        known = self.pipeline.code.settings
        if self._settings_due or (known is not None and known.autograd_has_changed()):
            with self._lock:
                self._take_settings()

    def tune(self, now: float, waited: float) -> None:
        counters, options, monitor = self._totals(), self.options, self.runner.monitor
        count = monitor.check(now, waited, counters, options)
        if count is not None and self.limits.first_worker_reads:
            # It reads ahead, so another must stay to take the tasks if a read blocks.
            count = max(count, min(options.workers, 2))
        # A stop or a slow change must not hold up a read, and the next check comes soon.
        if self._lock.acquire(False):
            try:
                if count is not None and self.options.tuned:
                    self.set_workers(count)
            finally:
                self._lock.release()
        if (options.workers or self.placement.advice) and (
            warning := monitor.wait_warning(counters)
        ):
            log.warning("%s %s", warning, self.stats().advice)

    def explain(self, failure: Failure, run: EpochRun) -> None:
        """Add a note to its error: once, though several consumers may be given it."""
        error = failure.error
        where = f"{failure.where}, epoch {run.position.epoch}, loader {self.name!r}"
        note = f"dataworkers: raised in {where}\n{failure.remark}".rstrip()
        with self._lock:
            if add_note(error, note) and type(error) is BatchError:
                error.args = (f"{self.name}: {str(error).removeprefix(f'{self.name}: ')}",)


_SETTINGS_CHANGED = (
    "settings such as torch.no_grad(), np.errstate or a context variable have changed since it "
    "started. What it has read ahead cannot be read again, and was made under the earlier ones; "
    "if your data depends on them, start it inside the same block"
)


def _batches(
    schedule: Schedule,
    pipeline: Pipeline,
    options: Options,
    start: Position,
    limits: Limits,
    pool: Pool,
) -> Iterator[Work | Ending | NextEpoch]:
    """The rest of an epoch, and with `prefetch_next_epoch` those after it."""
    while True:
        step, work = start.step, None
        for work in schedule.batches(options, start, pool, limits):
            if isinstance(work, Ending):
                break
            step += work.task.count
            yield work
            del work  # Otherwise its rows would stay in memory until the next have come.
        assert isinstance(work, Ending)
        if work.failure is not None or not (options.prefetch_next_epoch and options.workers):
            yield work
            return
        start = start._replace(step=step).following()._replace(length=pipeline.length())
        yield NextEpoch(work, start)
