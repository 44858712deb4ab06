"""The consumer's side of a loader: starting, stopping, waiting and raising."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dataworkers import lifetime
from dataworkers import state as state_format
from dataworkers.engine.crew import Crew
from dataworkers.engine.dispatcher import Bell, Dispatcher, sleep
from dataworkers.engine.window import End, Window
from dataworkers.epochs import Epochs
from dataworkers.errors import BatchError, FetchTimeout, Stopped
from dataworkers.messages import Batch, Failure, Skip
from dataworkers.options import Options
from dataworkers.pipeline import Pass
from dataworkers.stats import PATIENCE, Meter, Stats

log = logging.getLogger("dataworkers")


class Feed:
    """Workers never refer to it, so dropping it ends them.

    `_control` lets one thread at a time change the epoch, the crew or the options. Reading takes
    only the dispatcher's lock, and finds no `_window` while such a change is under way. Whoever
    needs both locks takes `_control` first.
    """

    def __init__(self, options: Options) -> None:
        self.name = options.name
        self._meter = Meter(options.name)
        self._stopped = False
        self._stops = 0  # so that a waiting consumer notices a stop that a start has followed
        self._equip(Epochs(options))
        lifetime.register(self)

    def _equip(self, epochs: Epochs) -> None:
        self.epochs = epochs
        self.running = False
        self._control = threading.RLock()
        self._dispatcher = Dispatcher()
        self._crew = Crew(self._dispatcher, epochs.pipeline.options, epochs.pipeline.recipe)
        self._window: Window | None = None
        self._skips: list[Skip] = []
        self._warnings: list[str] = []  # logged once the lock has been let go

    def __del__(self) -> None:
        if hasattr(self, "_crew"):
            self._crew.dismiss()

    @property
    def options(self) -> Options:
        return self.epochs.pipeline.options

    # Control

    @contextmanager
    def _changing(self) -> Iterator[Epochs]:
        """Hold the consumers off. Work resumes at the next read, or at `_engage`."""
        with self._control:
            with self._dispatcher.lock:
                self._window = None
                shown = self._dispatcher.windows  # freeing one may run user code, so not here
                self._dispatcher.show()
            del shown
            yield self.epochs

    def _engage(self) -> None:
        """Put the workers to work on the current epoch."""
        dispatcher, current = self._dispatcher, self.epochs.current
        windows = self.epochs.windows()
        self.running = True
        if windows and dispatcher.failure is None:
            self._crew.hire(self.options.workers)
        with dispatcher.lock:
            self._meter.start()
            dispatcher.show(*windows)
            if not current.ended and current.failure is None:
                self._window = current.window

    def _forgive_crew(self) -> None:
        if self._dispatcher.failure is not None:
            self._crew.dismiss()
            with self._dispatcher.lock:
                self._dispatcher.failure = None

    def start(self) -> None:
        with self._control:
            if self._stopped:
                self._forgive_crew()
            self._stopped = False
            if self._window is None:
                self._engage()

    def begin_loop(self) -> Pass:
        with self._control:
            if self.epochs.over:
                self.set_epoch(self.epochs.upcoming)
            self._forgive_crew()
            self._stopped = False
            self._engage()
            self.epochs.current.claimed = True
            return self.epochs.current

    def halt(self) -> None:
        """Tell the workers to end, without waiting for them."""
        with self._control:
            with self._dispatcher.lock:
                self._stopped, self.running = True, False
                self._stops += 1
                self._meter.stop()
            with self._changing() as epochs:
                self._crew.dismiss()
                epochs.shed()

    def wait(self, deadline: float) -> bool:
        """Whether the workers that were told to end did so by `deadline`."""
        stuck = self._crew.wait(deadline)
        if stuck:
            log.warning("%s: some workers did not stop in time:\n%s", self.name, "\n".join(stuck))
        return not stuck

    def set_epoch(self, epoch: int) -> None:
        with self._control:
            if epoch != self.epochs.current.position.epoch or self.epochs.over:
                with self._changing() as epochs:
                    epochs.move_to(epoch)
            if self._dispatcher.failure is not None:
                with self._changing():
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

    def grow(self, workers: int) -> None:
        """Have this many workers from the next start on."""
        with self._changing() as epochs, self._dispatcher.lock:
            epochs.set_workers(workers)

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
                self._forgive_crew()

    def after_fork(self) -> object:
        """Start afresh in a child process, and give back what belongs to the parent."""
        inherited = (self.epochs, self._crew, self._dispatcher)
        self._equip(self.epochs.after_fork())
        return inherited

    # Reading

    def read(self, loop: Pass | None, timeout: float | None = None) -> Batch | None:
        """The next batch of `loop`, or of whichever epoch is current. None at its end."""
        stops = self._stops
        outcome = self._poll(loop, stops, None)
        if outcome is None:
            outcome = self._wait(loop, stops, self.options.timeout if timeout is None else timeout)
        if self._warnings:
            self._log_warnings()
        if type(outcome) is Batch:
            return outcome
        self._wind_down()
        if type(outcome) is Failure:
            raise outcome.error.with_traceback(outcome.traceback)
        return None

    def _poll(
        self, loop: Pass | None, stops: int, bell: Bell | None
    ) -> Batch | End | Failure | None:
        """An outcome if there is one; otherwise `bell` is rung when there may be."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            window, current = self._window, self.epochs.current
            if (
                window is None
                or stops != self._stops
                or (loop is not None and loop is not current)
                or dispatcher.failure is not None
            ):
                return self._obstacle(loop or current, stops, bell)
            # The end waits for every worker_context, so that a failure there is never missed.
            if not dispatcher.all_arrived and window.at_ending:
                outcome = None
            else:
                outcome = window.pop(self._skips)
            if self._skips:
                epoch = current.position.epoch
                self._warnings += [self._meter.note_skip(epoch, skip) for skip in self._skips]
                self._skips.clear()
            if type(outcome) is Batch:
                self._meter.batches += 1
                self._meter.rows += outcome.rows
                dispatcher.wake()
            elif isinstance(outcome, (End, Failure)):
                self._conclude(current, outcome)
            elif bell is not None and bell not in dispatcher.consumers:
                dispatcher.consumers.append(bell)
            return outcome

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

    def _conclude(self, run: Pass, outcome: End | Failure) -> None:
        if isinstance(outcome, End):
            run.ended = True
            self._meter.dropped_rows += outcome.dropped_rows
        else:
            run.failure = self._explained(outcome, run)
        self._window = None
        self._dispatcher.wake_consumers()

    def _wind_down(self) -> None:
        """Free what an epoch that ended or failed was holding."""
        with self._control:
            current, shown = self.epochs.current, self._dispatcher.windows
            if current.failure is not None or self._dispatcher.failure is not None:
                # The error's traceback will refer to the loader, and the source may well refer to
                # the error. Workers that stayed would then keep all three alive for ever.
                with self._changing() as epochs:
                    self._crew.dismiss()
                    epochs.shed()
            elif current.ended and current.window is not None:
                self._dispatcher.show(*[window for window in shown if window is not current.window])
                current.window = None

    def _explained(self, failure: Failure, run: Pass) -> Failure:
        error = failure.error
        where = f"{failure.where}, epoch {run.position.epoch}, loader {self.name!r}"
        note = f"dataworkers: raised in {where}\n{failure.remark}".rstrip()
        if note not in getattr(error, "__notes__", ()):
            if type(error) is BatchError and not hasattr(error, "__notes__"):
                error.args = (f"{self.name}: {error}",)
            # Not error.add_note, which a frozen dataclass exception refuses.
            vars(error).setdefault("__notes__", []).append(note)
        return failure

    def _wait(self, loop: Pass | None, stops: int, timeout: float) -> Batch | End | Failure:
        bell = Bell()
        began = now = time.monotonic()
        warn_at = began + PATIENCE
        tried = False
        try:
            while True:
                if self._window is None:
                    with self._control:
                        if self._window is None and stops == self._stops and not self._stopped:
                            self._engage()
                outcome = self._poll(loop, stops, bell)
                now = time.monotonic()
                if outcome is not None:
                    return outcome
                if tried and now - began >= timeout:
                    raise FetchTimeout(
                        f"{self.name}: no batch within {timeout:g} s; waiting for "
                        f"{self._awaited()}. Nothing is lost: read again, or raise the timeout.\n"
                        + "\n".join(self._crew.report())
                    )
                if now >= warn_at:
                    waited = now - began
                    log.warning(
                        "%s: no data for %.0f s; waiting for %s", self.name, waited, self._awaited()
                    )
                    warn_at = now + 2 * waited
                self._pass_time(bell, max(0.0, min(began + timeout, warn_at) - now))
                tried = True
        finally:
            with self._dispatcher.lock:
                if bell in self._dispatcher.consumers:
                    self._dispatcher.consumers.remove(bell)
                warning = self._meter.note_wait(now - began)
                if warning is not None and self._crew.inline is None:
                    self._warnings.append(warning)

    def _pass_time(self, bell: Bell, longest: float) -> None:
        inline = self._crew.inline
        if inline is None:
            sleep(bell, longest)
            return
        try:
            if not inline.work():
                pause = inline.seat.pause
                sleep(bell, longest if pause is None else min(pause, longest))
        except KeyboardInterrupt:
            with self._changing() as epochs:  # it may have struck in the middle of a plan
                epochs.shed()
            raise

    def _awaited(self) -> str:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            if dispatcher.effort.empty_calls:
                return f"a Fetcher that has returned None {dispatcher.effort.empty_calls} times"
            return dispatcher.awaited() or ("rows" if dispatcher.all_arrived else "worker_context")

    def _log_warnings(self) -> None:
        with self._dispatcher.lock:
            warnings, self._warnings = self._warnings, []
        for warning in warnings:
            log.warning("%s", warning)

    def stats(self) -> Stats:
        meter, dispatcher, bounds = self._meter, self._dispatcher, self.epochs.pipeline.bounds
        with dispatcher.lock:
            return Stats(
                name=self.name,
                workers=self.options.workers,
                batches=meter.batches,
                rows=meter.rows,
                fetched_rows=dispatcher.effort.fetched_rows,
                dropped_rows=meter.dropped_rows,
                skipped=tuple(meter.skipped),
                seconds=meter.seconds,
                wait_seconds=meter.wait_seconds,
                waits=meter.waits,
                fetch_seconds=dispatcher.effort.fetch_seconds,
                assembly_seconds=dispatcher.effort.finish_seconds,
                buffered_batches=sum(window.ready_batches for window in dispatcher.windows),
                buffer_batches=bounds.batches,
                buffered_bytes=sum(window.nbytes for window in dispatcher.windows),
                buffer_bytes=bounds.nbytes,
            )
