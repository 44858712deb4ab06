"""Starts, stops and changes a loader."""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import FINISH, READ
from dataworkers.core.results import Failure, add_note
from dataworkers.core.state_format import Json
from dataworkers.core.unfit import ON_THREADS
from dataworkers.engine import lifetime, state
from dataworkers.engine.buffer import EpochBuffer
from dataworkers.engine.epochs import Epochs
from dataworkers.engine.placement import Placement
from dataworkers.engine.pool import WorkerPool
from dataworkers.engine.records import EpochRun
from dataworkers.engine.scheduler import Scheduler
from dataworkers.engine.timeline import Timeline
from dataworkers.environment.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError, Stopped
from dataworkers.executors.backends import Executors
from dataworkers.hazards.peeks import PeekCheck
from dataworkers.options import Options, parse_count
from dataworkers.sources.source import MakeSource, ReadBy
from dataworkers.stats import Stats
from dataworkers.tuning.monitor import Monitor

log = logging.getLogger("dataworkers")

_HANDOVER_SECONDS = 1.0


class Controller:
    """Workers never refer to it, so dropping it ends them.

    `_lock` lets one thread at a time change the epoch, the workers or the options. Unlike the
    scheduler's, it may be held around slow calls, so a ready batch is taken without it. Whoever
    needs both takes this one first.
    """

    def __init__(self, make_source: MakeSource, options: Options) -> None:
        self.name = options.name
        self.make_source = make_source
        self._stopped = False
        self._was_moved = False  # by the user, whose word then counts above a sampler's epoch
        self.stops = 0  # so that a waiting consumer notices a stop that a start has followed
        self._peek_check: PeekCheck | None = None  # since a load
        self._set_up(options)
        self.source.check(self.options)
        self.source.take_first_fingerprint()
        self._executors.check(self.source.code)
        lifetime.register(self)

    def _set_up(self, given: Options) -> None:
        self.source = source = self.make_source(given)
        self.placement = Placement(source)
        options = source.options
        limits = Limits(options.workers, options.buffer_batches, options.buffer_bytes)
        self.running = False
        self._lock = threading.RLock()
        self.scheduler = Scheduler(limits, self.placement.doubts)
        self.epochs = Epochs(source, self.scheduler, limits)
        self._executors = Executors(source, lifetime.quiet)
        self.monitor = Monitor(options)
        self._holds_stopped_work = False
        self._settings_due = True  # until the first read since a start, or in another epoch
        self._copied_for: Position | None = None  # the epoch for which workers have the objects
        self.pool = WorkerPool(source, self.scheduler, self._executors)

    def __del__(self) -> None:
        if hasattr(self, "pool"):
            self.dismiss()

    def dismiss(self) -> None:
        """End the workers for good. It takes no lock, so a finaliser may call it."""
        self.scheduler.close_readers()
        self.pool.dismiss()

    def dismiss_with(self, owner: object) -> None:
        """End the workers when `owner` is freed, even if something else keeps this controller."""
        # A finaliser is a root, and a stored error's traceback leads from here back to `owner`.
        dismiss = weakref.WeakMethod(self.dismiss)
        weakref.finalize(owner, lambda: (method := dismiss()) and method()).atexit = False

    def after_fork(self) -> object:
        """Start afresh in a child process, and give back what belongs to the parent."""
        inherited, run = (self.epochs, self.pool), self.epochs.run_after_fork()
        salts, check = self.source.code.seeding.salts, self.source.dataset_check
        self._set_up(self.options)
        self.source.dataset_check = check
        self.epochs.current = run
        if salts is not None:
            self.placement.adopt_salts(salts)
        return inherited

    @property
    def options(self) -> Options:
        return self.source.options

    # Starting

    def start(self) -> None:
        with self._lock:
            if self._stopped:
                self._replace_failed_workers()
            self._stopped = False
            if not self.scheduler.is_serving:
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
        epochs, stream = self.epochs, self.source.stream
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
        if self.scheduler.is_serving:  # or else `start` does both
            self._take_settings()
            self.follow_changes(thorough=True)
        self.start()

    def _serve(self) -> None:
        """Put the workers to work on the current epoch."""
        self.running = True
        self.monitor.start_clock()
        self.placement.take_salts()
        if self.placement.change(
            thorough=bool(self.epochs.open_buffers) or not self.options.on_threads
        ):
            self._take_back()
        current, buffers = self.epochs.current, self.epochs.open()
        has_work = buffers and self.scheduler.failure is None
        if has_work and (obstacle := self._start_workers(buffers)) is not None:
            self.placement.settle(obstacle, ON_THREADS)
            self._take_back()
            self._serve()
        else:
            self.scheduler.serve(current, buffers)

    def _start_workers(self, buffers: list[EpochBuffer]) -> str | None:
        """Each epoch's get the user's objects anew. Says why, if they cannot be processes."""
        position, options = self.epochs.current.position, self.options
        try:
            if position is not self._copied_for or self.pool.is_empty:
                if self._executors.are_forks:
                    self.pool.dismiss()
                    if options.worker_context is not None:  # it may hold what the next ones need
                        self.pool.join(time.monotonic() + _HANDOVER_SECONDS)
                if (obstacle := self.placement.survey()) is not None:
                    return obstacle
                self._executors.send_code(self.source.code)
                self._copied_for = position
            self.pool.replace_reading_thread_if_stuck(buffers)
            self.pool.grow_to(options.workers)
        except Exception as error:
            if not options.automatic or options.on_threads or not options.workers:
                raise
            return f"no worker process could be started: {str(error).partition('; ')[0]}"
        return None

    def _take_settings(self) -> None:
        """Have the workers run within this thread's settings from now on."""
        code = self.source.code
        self._settings_due = False
        if code.mover is not None:
            code.mover.choose_device()
        if not self.options.workers:
            return
        old, new = code.settings, Settings()
        if old is not None and new.differs_from(old):
            if self.source.takes_back and (self.epochs.open_buffers or self._executors.are_forks):
                self._take_back()
            elif old.thread == new.thread and self.epochs.open_buffers:
                code.alerts.warn("settings", _SETTINGS_CHANGED)
        code.settings = new
        self._executors.send_settings(code)

    # Doing work again

    def _take_back(self) -> None:
        """Resume from the delivered position, with workers that have the objects as they are."""
        with self._paused():
            self._copied_for = None
            if self._executors.are_forks or self.placement.has_moved:
                self.pool.dismiss()
            self.placement.has_moved, self.placement.watch = False, None
            self.scheduler.set_workers(max(self.options.workers, 1))
            self.epochs.take_back()
            if (failure := self.scheduler.failure) and self.placement.doubts.of_failure(failure):
                self.scheduler.clear_failure()

    def follow_changes(self, thorough: bool = False) -> None:
        """Drop the work ahead if the loop has changed the user's objects."""
        with self._lock:
            if thorough and not self.options.workers:
                self.placement.survey()
            elif self.scheduler.is_serving and (path := self.placement.change(thorough)):
                with ctrl_c_deferred():
                    self.placement.after_change(path)
                    self._take_back()

    def try_in_loop(self) -> None:
        """Go on in the loop's thread, if a worker process has had a failure that may be its own."""
        with self._lock, ctrl_c_deferred():
            if (failure := self.scheduler.failure) and self.placement.doubts.of_failure(failure):
                self.placement.after_failure(failure, self.epochs.current.position)
                self._take_back()

    def end_trial(self) -> None:
        """Go back to the workers, once the loop's thread has made what they could not."""
        with self._lock, ctrl_c_deferred():
            if self.placement.end_trial(self.epochs.current):
                self._take_back()
                self._take_settings()

    # Stopping

    def halt(self) -> None:
        """Tell the workers to end, without waiting for them."""
        token = object()
        try:
            self.pool.waiting_stops.add(token)
            with self._lock:
                self.pool.waiting_stops.discard(token)
                self.pool.dismiss()
                self._stopped, self.running = True, False
                self.stops += 1
                self.monitor.stop_clock()
                self.scheduler.halt()
                self._free_stopped_work()
        finally:
            self.pool.waiting_stops.discard(token)

    def wait(self, deadline: float) -> bool:
        """Whether the workers that were told to end did so by `deadline`."""
        stuck = self.pool.wait(deadline)
        if self._holds_stopped_work:
            with self._lock:
                if self._stopped:
                    self._free_stopped_work()
        if stuck:
            log.warning("%s: some workers did not stop in time:\n%s", self.name, "\n".join(stuck))
        return not stuck

    def _free_stopped_work(self) -> None:
        """That needs the scheduler's lock, for which thousands of workers can queue for seconds."""
        self._holds_stopped_work = self.pool.many_are_leaving
        if not self._holds_stopped_work:
            self._free_workers_and_buffers()

    def _free_workers_and_buffers(self) -> None:
        with self._paused():
            self.pool.dismiss()
            self.epochs.drop_refetchable()
        self.source.code.memory.trim()

    def _replace_failed_workers(self) -> None:
        self.try_in_loop()
        if self.scheduler.failure is not None:
            with self._paused():
                self.scheduler.clear_failure()
            self.pool.dismiss()

    # Forking

    def hold(self, held: bool) -> None:
        self.scheduler.hold(held)

    def is_in_user_code(self, since: float) -> bool:
        """Whether another thread of this process is in a task that it began after `since`."""
        on_threads = self.options.on_threads or not self.options.workers
        if on_threads and self.options.workers and self.scheduler.has_starting(since):
            return True
        return self.scheduler.has_running(since, FINISH if on_threads else READ)

    # Changing

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Hold consumers and workers off. Work resumes at the next read, or at `_serve`."""
        with self._lock:
            buffers = self.scheduler.buffers  # freeing one may run user code, so not in `serve`
            self.scheduler.serve(None, ())
            yield
            self.scheduler.abandon_all_but(self.epochs.open_buffers)
            del buffers

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            self._peek_check, self._was_moved = None, True
            self._move_to(epoch)

    def _move_to(self, epoch: int) -> None:
        with self._lock:
            if epoch != self.epochs.current.position.epoch or self.epochs.over:
                with self._paused():
                    self.epochs.move_to(epoch)
                self._settings_due = True
            self._replace_failed_workers()

    def end_epoch(self, ended: EpochRun) -> None:
        """Move on from an epoch that has `ended`, unless another consumer already has."""
        with self._lock:
            if self.epochs.current is ended:
                self.set_epoch(self.epochs.upcoming)

    def resize(self, batch_size: int | None) -> None:
        with self._lock:
            batch_size = parse_count("batch_size", batch_size)
            if batch_size == self.options.batch_size:
                return
            options = dataclasses.replace(self.options, batch_size=batch_size)
            self.source.check(options)
            was_working = bool(self.scheduler.buffers) and not self._stopped
            try:
                with self._paused():
                    self.epochs.resize(options)
            finally:
                if was_working:
                    self._serve()

    def set_workers(self, count: int, awaited_rows: int = 0) -> None:
        """Start workers up to `count`, and park any beyond it."""
        with self._lock:
            self.scheduler.set_workers(count, awaited_rows)
            if count == self.options.workers:
                return
            options = dataclasses.replace(self.options, workers=count, stated_workers=count)
            self.source.options = options
            try:
                if self.scheduler.is_serving and self.scheduler.failure is None:
                    self.pool.grow_to(count)
            except BaseException:  # all were dismissed, so the next read must start them again
                self.scheduler.halt()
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
            return state.save(self.source, position)

    def load(self, stored: object) -> None:
        with self._lock:
            self.resume(self.epochs.parse(stored))
            self.placement.adopt_salts(state.salts_in(stored))
            position = self.epochs.current.position
            self._peek_check = PeekCheck(position.total_step)
            if (stream := self.source.stream) is not None:
                stream.epochs.load_counts(position.began, state.counters_in(stored))

    def rewind(self) -> None:
        with self._lock:
            self.resume(self.epochs.start())

    def resume(self, position: Position) -> None:
        with self._lock:
            with self._paused():
                self.epochs.resume(position)
            self._settings_due, self._was_moved, self._peek_check = True, True, None
            self._replace_failed_workers()

    # Reports

    def stats(self) -> Stats:
        counters, skipped = self.pool.counters(), self.scheduler.skipped()
        return self.monitor.stats(self.source, counters, skipped, self.placement.advice)

    @contextmanager
    def recording(self) -> Iterator[Timeline]:
        scheduler, timeline = self.scheduler, Timeline()
        if not scheduler.record(timeline):
            raise RuntimeError(f"{self.name} is already recording a timeline")
        try:
            yield timeline
        finally:
            scheduler.record(None)

    # For a `Consumer`

    def check_not_stopped(self, stops: int) -> None:
        """`stops` is the count of them when the read began."""
        if self._stopped or stops != self.stops:
            raise Stopped(f"{self.name} was stopped; call start(), or begin a loop, to go on")

    def serve_unless_stopped(self, stops: int) -> None:
        with self._lock:
            if not self.scheduler.is_serving and stops == self.stops and not self._stopped:
                self._serve()

    def recover_from_interrupt(self) -> None:
        with self._paused():
            self.epochs.recover_from_interrupt()

    def release_leaked_locks(self) -> None:
        self.scheduler.release_leaked_lock()
        release_leaked(self._lock)

    def follow_settings(self) -> None:
        """For reads outside a loop. One look under `no_grad` must not hold for the epoch."""
        known = self.source.code.settings
        if self._settings_due or (known is not None and known.autograd_has_changed()):
            with self._lock:
                self._take_settings()

    def tune(self, now: float, waited: float) -> None:
        counters, options = self.pool.counters(), self.options
        count = self.monitor.check(now, waited, counters, options)
        if count is not None and self.source.read_by is ReadBy.FIRST_WORKER:
            # It reads ahead, so another must stay to take the tasks if a read blocks.
            count = max(count, min(options.workers, 2))
        # A stop or a slow change must not hold up a read, and the next check comes soon.
        if self._lock.acquire(False):
            try:
                if count is not None and self.options.tuned:
                    self.set_workers(count, options.block_size if counters.waits > 2 else 0)
            finally:
                self._lock.release()
        if (options.workers or self.placement.advice) and (
            warning := self.monitor.wait_warning(counters)
        ):
            log.warning("%s %s", warning, self.stats().advice)

    def free_finished_epoch(self) -> None:
        with self._lock:
            current, scheduler = self.epochs.current, self.scheduler
            if scheduler.failure or (current.failure and self.options.on_threads):
                # The error's traceback will refer to the loader, and may be kept for long.
                self._free_workers_and_buffers()
            elif current.failure is not None:  # processes are slow to start, and may hold a state
                with self._paused():
                    self.epochs.drop_refetchable()
            elif current.ended and current.buffer is not None:
                scheduler.serve(None, [b for b in scheduler.buffers if b is not current.buffer])
                current.buffer = None
                if self._executors.are_forks and not scheduler.buffers:
                    self.pool.dismiss()  # the next epoch has its own
                    self.placement.watch = None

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
