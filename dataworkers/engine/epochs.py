"""Which epoch a loader is in, and what becomes of the work in flight when that changes."""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass

from dataworkers.core.position import Edge, Position
from dataworkers.core.results import Failure
from dataworkers.engine import state
from dataworkers.engine.prefetch import Prefetcher
from dataworkers.errors import StateError
from dataworkers.sources.pipeline import Pipeline
from dataworkers.streams.log import StreamLog


@dataclass(slots=True, eq=False, weakref_slot=True)
class EpochRun:
    """One run through an epoch. Workers never refer to it."""

    rest: Position  # where it stands while it has no prefetcher
    prefetcher: Prefetcher | None = None
    opened: bool = False  # whether it has ever had one
    claimed: bool = False  # by a loop, so that the next loop moves on
    loop: weakref.ref[object] | None = None  # that loop, which is gone after a `break`
    ended: bool = False
    failure: Failure | None = None

    @property
    def position(self) -> Position:
        return self.rest if (prefetcher := self.prefetcher) is None else prefetcher.position

    @property
    def under_way(self) -> bool:
        return not self.ended and self.failure is None

    def pause(self) -> None:
        """Drop all that is not delivered."""
        if (prefetcher := self.prefetcher) is not None:
            self.rest, self.prefetcher = prefetcher.close(), None


class Epochs:
    """Holds the current epoch, and moves on to others. The controller's lock guards it."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.current = EpochRun(Position.first())
        self.early: Prefetcher | None = None  # of an epoch that has ended, as it reads the next
        # The latest place at which it left the run of whole epochs at one batch size, since a load.
        self.changed_at: Position | None = None
        self._first_opening = self.current.rest.opening
        self._pipeline = pipeline

    @property
    def over(self) -> bool:
        """Whether the next loop begins another epoch."""
        current, pipeline = self.current, self._pipeline
        if current.failure is not None:
            return pipeline.drop_failure is not None or not pipeline.goes_on_after_break
        return current.ended or (current.claimed and not pipeline.goes_on_after_break)

    @property
    def upcoming(self) -> int:
        return self.current.position.epoch + self.over

    def pause(self) -> None:
        self.current.pause()
        if (early := self.early) is not None:
            early.close()
            self.early = None

    def move_to(self, epoch: int) -> None:
        current, pipeline, early = self.current, self._pipeline, self.early
        start = early and early.next_epoch
        if early and start and start.epoch == epoch and start.length == pipeline.length():
            early.enter_next_epoch()
            self.current, self.early = EpochRun(start, early, opened=True), None
            return
        self.pause()
        position = current.rest
        if not (pipeline.goes_on_after_break and current.opened and not current.ended):
            # After a whole epoch a stream goes on from its end, and otherwise from its start.
            edge = position.closing if current.ended else position.opening
            self.current = EpochRun(position.start_of(epoch, edge))
            if not current.ended or epoch != position.epoch + 1:
                self.changed_at = self.current.rest
        elif pipeline.drop_failure is None:
            # What was read cannot be had again, so the same rows go on under a new number.
            current.rest = position._replace(epoch=epoch)
        else:
            start = position.start_of(epoch, Edge())
            self.current = EpochRun(
                start._replace(closing=position.closing, progress=position.progress), opened=True
            )

    def start(self) -> Position:
        """Where the current epoch began."""
        if self._pipeline.goes_on_after_break:
            raise ValueError(
                "rewind needs a source that can be read again from its start, which a Fetcher or "
                "a one-shot iterator cannot; pass a generator function or dw.Chunks"
            )
        position = self.current.position
        return position.start_of(position.epoch, position.opening)._replace(
            earlier_steps=position.earlier_steps
        )

    def steps(self) -> int:
        """The batches of the epoch under way, or else of the next."""
        current, pipeline = self.current, self._pipeline
        position, steps = current.position, pipeline.schedule.steps
        looping = current.loop is not None and current.loop() is not None
        if not self.over or (looping and current.under_way):
            return steps(pipeline.options, position)
        try:
            return steps(
                pipeline.options, (self.early and self.early.next_epoch) or position.following()
            )
        finally:
            stream = pipeline.stream
            if not current.ended and stream is not None and stream.role != "source":
                stream.epochs.set(position.began)  # `get` may still go on with the epoch.

    def position(self) -> Position:
        """Where a resumed run would start."""
        position = self.current.position
        if self.current.ended:
            return position.following()
        if isinstance(log := self._pipeline.code.logs.get(position.closing), StreamLog):
            return position._replace(bookmarks=log.bookmarks.copy())
        return position

    def parse(self, stored: object) -> Position:
        """The position that a state describes. It changes nothing, so a bad state does no harm."""
        position = state.load(self._pipeline, stored)
        if (role := self._pipeline.used_up) is not None and not position.bookmarks:
            raise StateError(
                f"the {role} is an iterator that has already been read from, so it cannot be "
                "replayed; load the state before the loader starts, with a fresh iterator"
            )
        if not position.opening.states:  # It was saved before its stream was ever read.
            return position._replace(opening=self._first_opening)
        return position

    def run_after_fork(self) -> EpochRun:
        """Return the current run for a child process, without its parent's work in flight."""
        position = self.current.position
        if (role := self._pipeline.used_up) is None:
            if self._pipeline.code.stateful:
                position = position._replace(progress=None)
            return dataclasses.replace(self.current, rest=position, prefetcher=None, opened=False)
        error = RuntimeError(
            f"the {role} is an iterator that the parent process was reading when it forked; make "
            "the loader in the child, or pass something that can be read again"
        )
        return EpochRun(position, failure=Failure(error, None, "a fork"))
