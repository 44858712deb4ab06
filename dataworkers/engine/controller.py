"""The consumer's side of a loader: starting, stopping, waiting and raising."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from dataworkers.core.results import Batch, Failure, Skip
from dataworkers.engine import lifetime
from dataworkers.engine import state as state_format
from dataworkers.engine.buffer import End, Ticket, Window
from dataworkers.engine.epochs import Epochs
from dataworkers.engine.interrupts import ctrl_c_deferred, release_leaked
from dataworkers.engine.pipeline import Pass
from dataworkers.engine.scheduler import HAS_GIL, sleep
from dataworkers.engine.seat import Bell
from dataworkers.engine.timeline import Timeline
from dataworkers.engine.workers import Crew
from dataworkers.environment.settings import Settings
from dataworkers.errors import BatchError, FetchTimeout, Stopped
from dataworkers.executors.backends import Runners
from dataworkers.hazards.threads import ThreadWatch
from dataworkers.options import Options
from dataworkers.stats import PATIENCE, Meter, Stats
from dataworkers.tuning.monitor import Monitor

log = logging.getLogger("dataworkers")

Outcome = Batch | End | Failure


class Feed:
    """Workers never refer to it, so dropping it ends them.

    `_control` lets one thread at a time change the epoch, the crew or the options. Reading takes
    only the dispatcher's lock, and finds no `_window` while such a change is under way. Whoever
    needs both locks takes `_control` first.
    """

    def __init__(self, options: Options) -> None:
        self.name = options.name
        self._mover = options.mover
        self._stopped = False
        self._stops = 0  # so that a waiting consumer notices a stop that a start has followed
        self._equip(Epochs(options))
        self._runners.ship(self.epochs.pipeline.recipe, None)
        lifetime.register(self)

    def _equip(self, epochs: Epochs) -> None:
        options = epochs.pipeline.options
        self.epochs = epochs
        self.running = False
        self._control = threading.RLock()
        self._runners = Runners(options)
        self._crew = Crew(options, epochs.pipeline.recipe, self._runners.make_runner)
        self._dispatcher = self._crew.dispatcher
        self._meter = Meter(self.name)
        self._monitor = Monitor(options, self._crew, self._meter)
        self._window: Window | None = None
        self._skips: list[Skip] = []
        self.alerts = epochs.pipeline.recipe.alerts
        self._watch = ThreadWatch(self.alerts, *epochs.pipeline.code_on_threads())
        self._holds_stopped_work = False
        self._settings_due = True  # until the first read since a start, or in another epoch

    def __del__(self) -> None:
        if hasattr(self, "_crew"):
            self.dismiss()

    def dismiss(self) -> None:
        """End the workers for good. It takes no lock, so a finaliser may call it."""
        self._dispatcher.close_passes()
        self._crew.dismiss()

    @property
    def options(self) -> Options:
        return self.epochs.pipeline.options

    # Control

    @contextmanager
    def _changing(self) -> Iterator[Epochs]:
        """Hold consumers and workers off. Work resumes at the next read, or at `_engage`."""
        with self._control:
            with self._dispatcher.lock:
                self._window = None
                self.epochs.current.position.catch_up()
                shown = self._dispatcher.windows  # freeing one may run user code, so not here
                self._dispatcher.show()
            yield self.epochs
            self._dispatcher.abandon_all_but(self.epochs.open_windows)
            del shown

    def _engage(self) -> None:
        """Put the workers to work on the current epoch."""
        dispatcher, current = self._dispatcher, self.epochs.current
        windows, stream = self.epochs.windows(), self.epochs.pipeline.stream
        self.running = True
        with dispatcher.lock:
            self._meter.start()
        if windows and dispatcher.failure is None:
            self._runners.ship(self.epochs.pipeline.recipe, current.position)
            if stream is not None and stream.is_function:
                self._crew.replace_busy_reader(windows)
            self._crew.hire(self.options.workers)
        with dispatcher.lock:
            dispatcher.show(*windows)
            if not current.ended and current.failure is None:
                self._window = current.window

    def _forgive_crew(self) -> None:
        if self._dispatcher.failure is not None:
            with self._changing(), self._dispatcher.lock:
                self._dispatcher.failure = None
            self._crew.dismiss()

    def start(self) -> None:
        with self._control:
            if self._stopped:
                self._forgive_crew()
            self._stopped = False
            if self._window is None:
                self._take_settings()
                self._settings_due = True
                self._engage()

    def begin_loop(self, loop: object) -> Pass:
        with self._control:
            self.set_epoch(self.epochs.upcoming)
            self._watch.begin_loop()
            self._take_settings()
            self.start()
            current, self._settings_due = self.epochs.current, False
            current.claimed, current.loop = True, weakref.ref(loop)
            return current

    def begin_steps(self) -> None:
        """Go on from where the loader stands, even after a `break`."""
        with self._control:
            self.epochs.current.claimed = False
            self._take_settings()
            self.start()

    def end_epoch(self, ended: Pass) -> None:
        """Move on from an epoch that has `ended`, unless another consumer already has."""
        with self._control:
            if self.epochs.current is ended:
                self.set_epoch(self.epochs.upcoming)

    def _take_settings(self) -> None:
        """Have the workers run within this thread's settings from now on."""
        pipeline = self.epochs.pipeline
        self._settings_due = False
        if not self.options.workers:
            return
        old, new = pipeline.recipe.settings, Settings()
        differ = old is not None and not (new.has_values_of(old) and new.has_variables_of(old))
        if differ and pipeline.refetches and self.epochs.open_windows:
            with self._changing() as epochs:  # what was made ahead is made again
                epochs.shed()
        elif differ and old is not None and old.thread == new.thread and self.epochs.open_windows:
            self.alerts.warn(
                "settings",
                "settings such as torch.no_grad(), np.errstate or a context variable have changed "
                "since it started. What it has read ahead cannot be read again, and was made under "
                "the earlier ones; if your data depends on them, start it inside the same block",
            )
        pipeline.recipe.settings = new
        self._runners.send_settings(pipeline.recipe)

    def halt(self) -> None:
        """Tell the workers to end, without waiting for them.

        It takes the dispatcher's lock only if few workers are left, as thousands that queue for
        that lock can keep it waiting for seconds.
        """
        token = object()
        try:
            self._crew.waiting_stops.add(token)
            with self._control:
                self._crew.waiting_stops.discard(token)
                self._halt()
        finally:
            self._crew.waiting_stops.discard(token)

    def _halt(self) -> None:
        self._crew.dismiss()
        self._stopped, self.running, self._window = True, False, None
        self._stops += 1
        self._meter.stop()
        for bell in list(self._dispatcher.consumers):
            bell.put(None)
        self._free_after_stop()

    def _free_after_stop(self) -> None:
        self._holds_stopped_work = self._crew.many_are_leaving
        if not self._holds_stopped_work:
            self._stand_down()

    def _stand_down(self) -> None:
        with self._changing() as epochs:
            self._crew.dismiss()
            epochs.shed()
        epochs.pipeline.recipe.memory.trim()

    def wait(self, deadline: float) -> bool:
        """Whether the workers that were told to end did so by `deadline`."""
        stuck = self._crew.wait(deadline)
        if self._holds_stopped_work:
            with self._control:
                if self._stopped:
                    self._free_after_stop()
        if stuck:
            log.warning("%s: some workers did not stop in time:\n%s", self.name, "\n".join(stuck))
        return not stuck

    def set_epoch(self, epoch: int) -> None:
        with self._control:
            if epoch != self.epochs.current.position.epoch or self.epochs.over:
                with self._changing() as epochs:
                    epochs.move_to(epoch)
                self._settings_due = True
            self._forgive_crew()

    def resize(self, batch_size: int | None) -> None:
        with self._control:
            if self.options.resized(batch_size).batch_size == self.options.batch_size:
                return
            working = bool(self._dispatcher.windows)
            try:
                # Under the lock too: a worker may be settling a job in a window that is kept.
                with self._changing() as epochs, self._dispatcher.lock:
                    epochs.resize(batch_size)
            finally:
                if working:
                    self._engage()

    def set_workers(self, count: int) -> None:
        """Hire up to `count` workers, and park any beyond it."""
        with self._control:
            with self._dispatcher.lock:
                self.epochs.set_workers(count)
                self._dispatcher.set_active(count)
            if self._window is not None and self._dispatcher.failure is None:
                self._crew.hire(count)

    def save(self) -> dict[str, Any]:
        with self._control:
            with self._dispatcher.lock:
                position = self.epochs.position()
            if position.length is None:
                position.length = self.epochs.pipeline.source_length()
            return state_format.save(self.epochs.pipeline, position)

    def load(self, state: Any) -> None:
        with self._control:
            run = self.epochs.parse(state)
            with self._changing() as epochs:
                epochs.resume(run)
            self._settings_due = True
            self._forgive_crew()

    def after_fork(self) -> object:
        """Start afresh in a child process, and give back what belongs to the parent."""
        inherited = (self.epochs, self._crew)
        self._equip(self.epochs.after_fork())
        return inherited

    def stats(self) -> Stats:
        return self._monitor.stats(self.options, self.epochs.pipeline.bounds.batches)

    @contextmanager
    def recording(self) -> Iterator[Timeline]:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            if dispatcher.timeline is not None:
                raise RuntimeError(f"{self.name} is already recording a timeline")
            timeline = dispatcher.timeline = Timeline()
        try:
            yield timeline
        finally:
            with dispatcher.lock:
                dispatcher.timeline = None

    # Reading

    def read(self, loop: Pass | None, timeout: float | None = None) -> Batch | None:
        """The next batch of `loop`, or of whichever epoch is current. None at its end.

        Taking the batch is the last thing that it does, so that Ctrl-C does not lose one.
        """
        stops = self._stops
        try:
            if loop is None:
                self._follow_settings()
            if watching := self._watch.active:
                self._watch.begin_read()
            if (now := perf_counter()) >= self._monitor.due:
                self._check(now, 0.0)
            if watching:
                self._watch.look_for_draws()
            outcome = self._poll(loop, stops, None, 0.0, 0.0)
            if outcome is None:
                patience = self.options.timeout if timeout is None else timeout
                outcome = self._wait(loop, stops, patience)
            if type(outcome) is Batch:
                if self._mover is not None:
                    outcome.value = self._mover.hand_over(outcome.value)
                return outcome
            with self._dispatcher.lock:
                skips = self._list_skips()
            self._log(skips)
            self._wind_down()
        except BaseException:
            release_leaked(self._dispatcher.lock, self._control)
            raise
        if type(outcome) is Failure:
            raise outcome.error.with_traceback(outcome.traceback)
        return None

    def _follow_settings(self) -> None:
        """For reads outside a loop. One look under `no_grad` must not hold for the epoch."""
        known = self.epochs.pipeline.recipe.settings
        if self._settings_due or (known is not None and known.autograd_has_changed()):
            with self._control:
                self._take_settings()

    def _check(self, now: float, waiting: float) -> None:
        count = self._monitor.check(now, waiting)
        if count is not None:
            if self.options.iterates and not self.options.has_own_reader:
                # Worker 0 reads ahead, so another must stay to take the jobs if a read blocks.
                count = max(count, min(self.options.workers, 2))
            if count != self.options.workers:
                self.set_workers(count)
            with self._dispatcher.lock:
                self.epochs.pipeline.make_room_for(count, hungry=self._meter.waits > 2)
                self._dispatcher.wake()
        if self._crew.inline is None and (warning := self._meter.hunger_warning()):
            log.warning("%s %s", warning, self.stats().advice)

    def _poll(
        self, loop: Pass | None, stops: int, bell: Bell | None, since: float, now: float
    ) -> Outcome | None:
        """An outcome if there is one; otherwise `bell` is rung when there may be."""
        dispatcher, meter = self._dispatcher, self._meter
        if dispatcher.crowd:
            dispatcher.give_way()
        dispatcher.crowd += HAS_GIL
        try:
            with dispatcher.lock:
                if bell is not None:
                    meter.wait_seconds += now - since
                    if dispatcher.timeline is not None:
                        dispatcher.timeline.wait(since, now)
                window, current = self._window, self.epochs.current
                if (
                    window is None
                    or stops != self._stops
                    or (loop is not None and loop is not current)
                    or dispatcher.failure is not None
                ):
                    return self._obstacle(loop or current, stops, bell)
                ticket = window.ready.get(window.turn)
                if ticket is not None and (not ticket.notices or ticket.logged):
                    return self._take(current, window, ticket)
                # The end waits for every worker_context, so that a failure there is never missed.
                if ticket is None and window.at_ending and dispatcher.all_arrived:
                    with ctrl_c_deferred():
                        return self._conclude(current, window.ending(self._skips))
                if ticket is None:
                    if bell is not None and bell not in dispatcher.consumers:
                        dispatcher.consumers.append(bell)
                    return None
                ticket.logged, notices = True, list(ticket.notices or ())
        finally:
            dispatcher.crowd -= HAS_GIL
        self._log(notices)  # before the batch is taken, as a handler may be slow, or raise
        return self._poll(loop, stops, bell, now, now)

    def _take(self, run: Pass, window: Window, ticket: Ticket) -> Outcome:
        meter = self._meter
        window.release(ticket, self._skips)
        if self._skips:
            self._list_skips()
        self._dispatcher.wake()
        if type(ticket.outcome) is not Batch:
            with ctrl_c_deferred():  # or neither would have the failure
                return self._conclude(run, window.deliver(ticket))
        batch: Batch = window.deliver(ticket)
        meter.batches += 1
        meter.rows += batch.rows
        return batch

    def _obstacle(self, run: Pass, stops: int, bell: Bell | None) -> End | Failure | None:
        if run.failure is not None:
            return run.failure
        if self._stopped or stops != self._stops:
            raise Stopped(f"{self.name} was stopped; call start(), or begin a loop, to go on")
        if run.ended:
            return End(0)
        if run is not self.epochs.current:
            raise RuntimeError(
                f"this loop over {self.name} was replaced by another loop, epoch or state; a "
                "loader serves one loop at a time, so make a second loader for a second loop"
            )
        if self._dispatcher.failure is not None:
            return self._explained(self._dispatcher.failure, run)
        if bell is not None:
            bell.put(None)  # the workers must be engaged again, so do not sleep
        return None

    def _conclude(self, run: Pass, outcome: End | Failure) -> End | Failure:
        if isinstance(outcome, End):
            run.ended = True
            self._meter.dropped_rows += outcome.dropped_rows
        else:
            run.failure = self._explained(outcome, run)
        self._window = None
        self._dispatcher.wake_consumers()
        return outcome

    def _wind_down(self) -> None:
        """Free what an epoch that ended or failed was holding."""
        with self._control:
            current, shown = self.epochs.current, self._dispatcher.windows
            if self._dispatcher.failure or (current.failure and self.options.backend == "thread"):
                # The error's traceback will refer to the loader, and may be kept for long.
                self._stand_down()
            elif current.failure is not None:  # processes are dear, and may hold a Fetcher's state
                with self._changing() as epochs:
                    epochs.shed()
            elif current.ended and current.window is not None:
                self._dispatcher.show(*[window for window in shown if window is not current.window])
                current.window = None

    def _explained(self, failure: Failure, run: Pass) -> Failure:
        error = failure.error
        where = f"{failure.where}, epoch {run.position.epoch}, loader {self.name!r}"
        note = f"dataworkers: raised in {where}\n{failure.remark}".rstrip()
        notes = vars(error).setdefault("__notes__", [])  # a frozen exception refuses add_note
        if note not in notes:
            if type(error) is BatchError and not str(error).startswith(f"{self.name}: "):
                error.args = (f"{self.name}: {error}",)
            notes.append(note)
        return failure

    def _wait(self, loop: Pass | None, stops: int, timeout: float) -> Outcome:
        dispatcher, bell = self._dispatcher, Bell()
        began = now = perf_counter()
        warn_at, nap = began + PATIENCE, 0.0
        release_leaked(dispatcher.lock)  # by another call, such as stats
        with dispatcher.lock:
            self._meter.waits += 1
        try:
            while True:
                if self._window is None:
                    with self._control:
                        if self._window is None and stops == self._stops and not self._stopped:
                            self._engage()
                if not self._help() and nap:
                    inline = self._crew.inline
                    pause = None if inline is None else inline.seat.pause
                    sleep(bell, nap if pause is None else min(pause, nap))
                self._watch.look_for_draws()
                since, now = now, perf_counter()
                outcome = self._poll(loop, stops, bell, since, now)
                if outcome is not None:
                    return outcome
                if now - began >= timeout:
                    raise FetchTimeout(
                        f"{self.name}: no batch within {timeout:g} s; waiting for "
                        f"{dispatcher.awaited()}. Nothing is lost: read again, or raise the "
                        "timeout.\n" + "\n".join(self._crew.report())
                    )
                if now >= warn_at:
                    waited, awaited = now - began, dispatcher.awaited()
                    log.warning(
                        "%s: no data for %.0f s; waiting for %s", self.name, waited, awaited
                    )
                    warn_at = now + 2 * waited
                if now >= self._monitor.due:
                    self._check(now, now - began)
                nap = max(min(began + timeout, warn_at, self._monitor.due) - now, 1e-6)
        except BaseException:
            with dispatcher.lock:
                if bell in dispatcher.consumers:
                    dispatcher.consumers.remove(bell)
            raise

    def _help(self) -> bool:
        """Run a job on this thread, if that is wanted and there is one."""
        crew, window = self._crew, self._window
        inline = crew.inline
        if inline is None:
            # Batches that were cut again must not wait for workers that are blocked in a fetch.
            return window is not None and window.recalled and crew.lend_a_hand()
        try:
            return inline.work(self._dispatcher, crew.recipe)
        except KeyboardInterrupt:
            with self._changing() as epochs:  # it may have struck anywhere in the engine
                epochs.shed()
            raise

    def _list_skips(self) -> list[Skip]:
        skips, self._skips = self._skips, []
        self._meter.note_skips(self.epochs.current.position.epoch, skips)
        return skips

    def _log(self, notices: Sequence[object]) -> None:
        epoch = self.epochs.current.position.epoch
        for failure in (notice.failure for notice in notices if isinstance(notice, Skip)):
            where, error = failure.where, failure.summary
            log.warning("%s: skipped %s in epoch %d: %s", self.name, where, epoch, error)
