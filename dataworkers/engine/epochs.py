"""Which epoch a loader is in, and what becomes of the work in flight when that changes."""

from __future__ import annotations

import dataclasses

from dataworkers.core.limits import Limits
from dataworkers.core.position import Edge, Position
from dataworkers.core.protocols import Pipeline
from dataworkers.core.results import Failure
from dataworkers.engine import state
from dataworkers.engine.buffer import EpochBuffer
from dataworkers.engine.records import EpochRun
from dataworkers.engine.scheduler import Scheduler
from dataworkers.errors import StateError, WorkerError
from dataworkers.options import Options
from dataworkers.sources.source import AfterBreak, Source


class Epochs:
    """The controller's lock guards it, and no consumer can read while it is changed."""

    def __init__(self, source: Source, scheduler: Scheduler, limits: Limits) -> None:
        self.current = EpochRun(Position(0, 0))
        self._early: EpochRun | None = None  # the next epoch, with prefetch_next_epoch
        self._first_opening = self.current.position.opening
        self._source = source
        self._scheduler = scheduler
        self._limits = limits

    @property
    def over(self) -> bool:
        """Whether the next loop begins another epoch."""
        current, after_break = self.current, self._source.after_break
        if current.failure is not None:
            return after_break is not AfterBreak.SAME_ITERATOR
        return current.ended or (current.claimed and after_break is AfterBreak.NEXT_EPOCH)

    @property
    def upcoming(self) -> int:
        return self.current.position.epoch + self.over

    def move_to(self, epoch: int) -> None:
        current, early, source = self.current, self._early, self._source
        self._early = None
        if source.after_break is not AfterBreak.NEXT_EPOCH and current.opened and not current.ended:
            # What was fetched cannot be had again, so the same rows go on under a new number.
            if source.after_break is AfterBreak.SAME_ITERATOR or current.buffer is None:
                current.position.epoch = epoch
                return
            self.current = EpochRun(current.position.start_of(epoch, Edge()), current.buffer, True)
            self._scheduler.continue_in(current.buffer, self.current.position)
        elif (
            early is not None
            and early.position.epoch == epoch
            and early.position.length in (None, source.length())
            and (current.ended or source.refetches)
        ):
            early.position.earlier_steps = current.position.total_step
            self.current = early
        else:
            # After a whole epoch a stream goes on from its end, and otherwise from its start.
            edge = current.position.closing if current.ended else current.position.opening
            self.current = EpochRun(current.position.start_of(epoch, edge))
        current.buffer = None

    def start(self) -> Position:
        """Where the current epoch began."""
        if self._source.after_break is not AfterBreak.NEXT_EPOCH:
            raise ValueError(
                "rewind needs a source that can be read again from its start, which a Fetcher or "
                "a one-shot iterator cannot; pass a generator function or dw.Chunks"
            )
        position = self.current.position
        start = position.start_of(position.epoch, position.opening)
        start.earlier_steps = position.earlier_steps
        return start

    def steps(self) -> int:
        """The batches of the epoch under way, or else of the next."""
        current, early = self.current, self._early
        looping = current.loop is not None and current.loop() is not None
        if not self.over or (looping and current.under_way):
            return self._source.steps(current.position)
        try:
            return self._source.steps(early.position if early else self._following())
        finally:
            if not current.ended and not early:  # `get` may still go on with the epoch
                self._source.return_to(current.position)

    def _following(self) -> Position:
        position = self.current.position
        return position.start_of(position.epoch + 1, position.closing)

    def open(self) -> list[EpochBuffer]:
        """What the workers should work on."""
        current, options = self.current, self._source.options
        if current.failure is not None:
            return []
        runs = [] if current.ended else [current]
        if options.prefetch_next_epoch and options.workers:
            self._early = self._early or EpochRun(self._following())
            runs.append(self._early)
        for run in runs:
            if run.buffer is None:
                self._fill(run, self._source.open(run.position, self._limits))
        return [run.buffer for run in runs if run.buffer is not None]

    def _fill(self, run: EpochRun, pipeline: Pipeline) -> None:
        max_skips, doubts = self._source.options.max_skips, self._scheduler.doubts
        run.buffer = EpochBuffer(pipeline, run.position, self._limits, max_skips, doubts)
        run.opened = True

    @property
    def open_buffers(self) -> list[EpochBuffer]:
        return [run.buffer for run in (self.current, self._early) if run and run.buffer]

    def drop_refetchable(self) -> None:
        for run in (self.current, self._early):
            if run is not None and (self._source.refetches or run.ended):
                run.buffer = None

    def take_back(self) -> None:
        """Drop all that is not delivered, so that it is made again."""
        self.drop_refetchable()
        for run in (self.current, self._early):
            if run is not None and run.buffer is not None:
                self._fill(run, self._source.reopen(run.position, self._limits, run.buffer.reader))

    def recover_from_interrupt(self) -> None:
        """With no workers, Ctrl-C may leave the buffer, or a sample in `map`, half changed."""
        current, source = self.current, self._source
        if not source.reopens or not self.open_buffers:
            return
        current.buffer, source.turn.taken, self._early = None, False, None
        if not source.refetches and (role := source.used_up()) is not None:
            error = WorkerError(
                f"Ctrl-C interrupted the work on the {role}, and an iterator cannot be read "
                "again; load this loader's state into one with a fresh iterator"
            )
            current.failure = Failure(error, None, "an interrupt")

    def resize(self, options: Options) -> None:
        current, source = self.current, self._source
        is_apart = options.world_size > 1 and source.shares_steps and not options.ordered
        if is_apart and current.under_way and current.position.step:
            raise ValueError(
                "with shard and ordered=False, the ranks are at different places in the epoch, so "
                "batch_size cannot change in the middle of it; assign it between epochs"
            )
        if not current.position.step and source.after_break is AfterBreak.NEXT_EPOCH:
            current.buffer = None
        outlives_failure = source.after_break is AfterBreak.MORE_ROWS and not current.ended
        if current.buffer and not source.refetches and (current.under_way or outlives_failure):
            self._scheduler.resize(current.buffer, options.batch_size)
        source.options = options
        self.drop_refetchable()
        if not source.refetches:
            self._early = None

    def position(self) -> Position:
        """A copy of where a resumed run would start."""
        position = self._scheduler.copy_of(self.current.position)
        return self._following() if self.current.ended else position

    def parse(self, stored: object) -> Position:
        """The position that a state describes. It changes nothing, so a bad state does no harm."""
        position = state.load(self._source, stored)
        if (role := self._source.used_up()) is not None and position.bookmark is None:
            raise StateError(
                f"the {role} is an iterator that has already been read from, so it cannot be "
                "replayed; load the state before the loader starts, with a fresh iterator"
            )
        if not position.opening.states:  # it was saved before its stream was ever read
            position.opening = self._first_opening
        self._source.check_position(position)
        return position

    def resume(self, position: Position) -> None:
        previous, self.current, self._early = self.current, EpochRun(position), None
        previous.buffer = None

    def run_after_fork(self) -> EpochRun:
        """The same position for a child process, without the work that its parent has in flight."""
        if (role := self._source.used_up()) is None:
            return dataclasses.replace(self.current, buffer=None, opened=False)
        error = RuntimeError(
            f"the {role} is an iterator that the parent process was reading when it forked; make "
            "the loader in the child, or pass something that can be read again"
        )
        return EpochRun(self.current.position, failure=Failure(error, None, "a fork"))
