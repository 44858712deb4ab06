"""Which epoch a loader is in, and what becomes of the work in flight when that changes."""

from __future__ import annotations

import dataclasses
from typing import Any

from dataworkers.core.position import Position
from dataworkers.core.results import Failure
from dataworkers.engine import state as state_format
from dataworkers.engine.buffer import Window
from dataworkers.engine.pipeline import Pass, Pipeline
from dataworkers.engine.supply import FetcherSupply
from dataworkers.errors import StateError
from dataworkers.options import Options
from dataworkers.sources.iteration import Stream
from dataworkers.sources.kinds import Fetcher


class Epochs:
    """Knows nothing of threads. The feed calls it when no consumer can read."""

    def __init__(self, options: Options) -> None:
        self.pipeline = Pipeline(options)
        self.current = Pass(Position(0, 0))
        self._first_opening = self.current.position.opening
        self._early: Pass | None = None  # the next epoch, with prefetch_next_epoch

    @property
    def over(self) -> bool:
        """Whether the next loop begins another epoch."""
        current, options = self.current, self.pipeline.options
        if current.failure is not None:  # a one-shot iterator has no other epoch to offer
            return isinstance(options.source, Fetcher) or not options.reads_once
        return current.ended or (current.claimed and not options.reads_once)

    @property
    def upcoming(self) -> int:
        return self.current.position.epoch + self.over

    def move_to(self, epoch: int) -> None:
        current, early, pipeline = self.current, self._early, self.pipeline
        if epoch == current.position.epoch and not self.over:
            return
        self._early = None
        opened = current.window is not None or current.order is not None
        if pipeline.options.reads_once and opened and not current.ended:
            # What was fetched cannot be had again, so the same rows go on under a new number.
            if current.window is None or not isinstance(pipeline.options.source, Fetcher):
                current.position.epoch = epoch
                return
            self.current = Pass(Position(epoch, epoch), current.window)
            pipeline.carry_over(current.window, self.current.position)
        elif (
            early is not None
            and early.position.epoch == epoch
            and early.position.length in (None, pipeline.source_length())
            and (current.ended or pipeline.refetches)
        ):
            self.current = early
        else:
            # After a whole epoch a stream goes on from its end, and otherwise from its start.
            edge = current.position.closing if current.ended else current.position.opening
            self.current = Pass(Position(epoch, epoch, opening=edge))
        current.window = current.order = None

    def steps(self) -> int:
        """The batches of the epoch under way, or else of the next."""
        current, epoch, stream = self.current, self.upcoming, self.pipeline.stream
        looping = current.loop is not None and current.loop() is not None
        if not self.over or (looping and not current.ended and current.failure is None):
            return self.pipeline.steps(current)
        try:
            return self.pipeline.steps(self._early or Pass(Position(epoch, epoch)))
        finally:  # `get` may still go on with the epoch that was left
            if (
                stream
                and not current.ended
                and hasattr(stream.origin, "set_epoch")
                and not self._early
            ):
                stream.origin.set_epoch(current.position.began)

    def _following(self) -> Position:
        position = self.current.position
        return Position(position.epoch + 1, position.epoch + 1, opening=position.closing)

    def windows(self) -> list[Window]:
        """What the workers should work on, opened if need be."""
        current, options = self.current, self.pipeline.options
        if current.failure is not None:
            return []
        runs = [] if current.ended else [current]
        if options.prefetch_next_epoch and options.workers:
            self._early = self._early or Pass(self._following())
            runs.append(self._early)
        windows = []
        for run in runs:
            run.window = run.window or self.pipeline.open(run)
            windows.append(run.window)
        return windows

    @property
    def open_windows(self) -> list[Window]:
        return [run.window for run in (self.current, self._early) if run and run.window]

    def shed(self) -> None:
        """Free whatever can be fetched again."""
        for run in (self.current, self._early):
            if run is not None and (self.pipeline.refetches or run.ended):
                run.window = None

    def resize(self, batch_size: int | None) -> None:
        current, pipeline = self.current, self.pipeline
        options = pipeline.options.resized(batch_size)
        under_way = not current.ended and current.failure is None
        if under_way and current.position.step and options.per_rank and not options.interleaves:
            raise ValueError(
                "with shard and ordered=False, the ranks are at different places in the epoch, so "
                "batch_size cannot change in the middle of it; assign it between epochs"
            )
        goes_on = under_way or (not current.ended and isinstance(options.source, Fetcher))
        if not current.position.step and not options.reads_once:
            current.window = None
        if goes_on and current.window is not None and not pipeline.refetches:
            pipeline.recut(current.window, options)
        pipeline.options = options
        self.shed()
        if not pipeline.refetches:
            self._early = None

    def set_workers(self, count: int) -> None:
        pipeline, window = self.pipeline, self.current.window
        pipeline.options = dataclasses.replace(pipeline.options, workers=count)
        pipeline.make_room_for(count)
        if window is not None and isinstance(window.supply, FetcherSupply):
            window.supply.workers = count

    def position(self) -> Position:
        """A copy of where a resumed run would start."""
        return self._following() if self.current.ended else self.current.position.copy()

    def parse(self, state: Any) -> Pass:
        """The pass that `state` describes. Changes nothing, so a bad state does no harm."""
        pipeline = self.pipeline
        run = Pass(state_format.load(pipeline, state))
        stream = pipeline.stream
        if stream is not None and stream.used_up and run.position.bookmark is None:
            raise StateError(
                f"the {stream.role} is an iterator that has already been read from, so it cannot "
                "be replayed; load the state before the loader starts, with a fresh iterator"
            )
        if not run.position.opening.states:  # it was saved before its stream was ever read
            run.position.opening = self._first_opening
        pipeline.check(run)
        return run

    def resume(self, run: Pass) -> None:
        previous, self.current, self._early = self.current, run, None
        previous.window = previous.order = None

    def after_fork(self) -> Epochs:
        """The same position for a child process, without the work that its parent has in flight."""
        options, stream = self.pipeline.options, self.pipeline.stream
        if isinstance(options.source, Stream):
            options = dataclasses.replace(options, source=Stream(options.source.origin))
        child = Epochs(options)
        child.current = dataclasses.replace(self.current, window=None, order=None)
        if stream is not None and stream.used_up:
            error = RuntimeError(
                f"the {stream.role} is an iterator that the parent process was reading when it "
                "forked; make the loader in the child, or pass something that can be read again"
            )
            child.current = Pass(self.current.position, failure=Failure(error, None, "a fork"))
        return child
