"""The consumer of a loader that is one of several ranks."""

from __future__ import annotations

import threading

from dataworkers.core.callers import call_site
from dataworkers.core.position import Position
from dataworkers.core.results import Batch
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.engine.epochs import EpochRun
from dataworkers.environment.group import Vote
from dataworkers.environment.launcher import group_shard
from dataworkers.errors import FetchTimeout
from dataworkers.hazards.agreement import Agreement
from dataworkers.hazards.ranks import check_not_divided_again


def consumer_for(controller: Controller, key: str) -> Consumer:
    """Choose a loader's consumer. Ranks need no vote to end together if their rows are known."""
    options = controller.options
    if options.world_size == 1:
        return Consumer(controller)
    must_vote = options.ends_together or (options.even and not controller.pipeline.shares_steps)
    return (EvenConsumer if must_vote else RankConsumer)(controller, key)


class RankConsumer(Consumer):
    """Compares its loader with the other ranks' as each epoch begins, and as a stream is read."""

    def __init__(self, controller: Controller, key: str) -> None:
        super().__init__(controller)
        self._agreement = Agreement(controller.name, key, controller.options.shard)
        self._lock = threading.RLock()  # Of several threads that read, only one compares.
        self._checked: tuple[EpochRun, bool] | None = None  # with whether that was in a `for` loop
        self._looped_epoch: int | None = None  # of the latest such loop
        self._refusal: ValueError | None = None  # It holds for the rest of that epoch.
        self._has_stepped = self._was_loaded = self._may_be_apart = False

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        run = loop or self.controller.epochs.current
        self._check(run, loop is not None)
        batch = super().read(loop, timeout)
        if batch is None:  # Only now may a stream's length be known.
            self._check(run, loop is not None)
        return batch

    def _check(self, run: EpochRun, in_loop: bool) -> None:
        stream, began = self.controller.pipeline.stream, run.rest.began
        check = stream and stream.checks.get(began)
        if self._checked != (run, in_loop) or (check and check.taken):
            with self._lock:
                try:
                    if self._checked != (run, in_loop):
                        self._begin(run.position, in_loop)
                    while check and check.taken:
                        count, fingerprint = check.taken.popleft()
                        stage = f"{self._may_be_apart and began}.{count}"
                        self._agreement.go_on(stage, fingerprint)
                except ValueError as error:
                    self._refusal = error
                self._checked = run, in_loop
        if self._refusal is not None:
            raise self._refusal.with_traceback(None)

    def _begin(self, position: Position, in_loop: bool) -> None:
        source, options = self.controller.pipeline, self.controller.options
        self._refusal = None
        check_not_divided_again(options.name)
        self._was_loaded |= position.is_loaded
        if in_loop and self._looped_epoch == position.epoch and position.step:
            return  # One rank may go on after a timeout while the others are in their first loop.
        self._looped_epoch = position.epoch if in_loop else self._looped_epoch
        in_step = source.has_equal_steps or options.even or options.ends_together
        # Ranks with unequal steps may be in different epochs after `steps`, or after a resume.
        self._may_be_apart = not in_step and (self._has_stepped or self._was_loaded)
        point = str(call_site()) if in_loop or not self._has_stepped else f"epoch {position.epoch}"
        self._has_stepped |= not in_loop
        # A rank takes its part of a stream before it shuffles that.
        is_shuffled = options.shuffle and not (source.stream and source.stream.role == "source")
        values = {
            "length": source.length(),
            "shuffle": options.shuffle,
            "seed": options.seed if is_shuffled else None,
            "splits": options.splits or 0,
            "batch_size": options.batch_size if source.shares_steps else None,
            "epoch": position.epoch if is_shuffled and not self._may_be_apart else None,
            "step": self._steps_given(position) if in_step else None,
        }
        self._agreement.begin(point, values, source.dataset_check.now())

    def _steps_given(self, position: Position) -> int:
        return position.step


class EvenConsumer(RankConsumer):
    """At each step the ranks say whether they have rows, so that they end at the same one.

    With `last="even"` the source gives filler without end, and they go on while any has rows.
    """

    def __init__(self, controller: Controller, key: str) -> None:
        super().__init__(controller, key)
        group, world_size = group_shard(), controller.options.world_size
        if group is None or group[1] < world_size:
            found = "neither is initialised" if group is None else f"its group has {group[1]}"
            raise ValueError(
                f'with last="even", the {world_size} ranks agree on the end through '
                f"torch.distributed or jax.distributed, but {found}; initialise it before you make "
                "the loader"
            )
        self._undecided: tuple[EpochRun, Batch | None, Vote] | None = None

    def _steps_given(self, position: Position) -> int:
        """Leave out a batch whose vote has timed out, which is taken but not yet given."""
        run, batch, _ = self._undecided or (None, None, None)
        return position.step - (
            run is not None and run.rest.closing is position.closing and batch is not None
        )

    def read(self, loop: EpochRun | None, timeout: float | None = None) -> Batch | None:
        controller, options = self.controller, self.controller.options
        run = loop or controller.epochs.current
        timeout = options.timeout if timeout is None else timeout
        if self._undecided is None or self._undecided[0] is not run:
            has_ended, batch = run.ended, super().read(loop, timeout)
            if has_ended:
                return batch
            has_rows = batch is not None and batch.rows > 0
            self._undecided = run, batch, Vote(has_rows, options.shard.members)
        else:
            self._check(run, loop is not None)
        _, batch, vote = self._undecided
        try:
            share = vote.share(timeout)
        except TimeoutError:
            raise FetchTimeout(
                f'{controller.name}: with last="even", every rank must read each step, but some '
                f"have not within {timeout:g} s. Nothing is lost: read again, or raise the timeout"
            ) from None
        self._undecided = None
        if batch is None or (share == 1 if options.ends_together else share > 0):
            return batch
        controller.end_instead(run)
        return None
