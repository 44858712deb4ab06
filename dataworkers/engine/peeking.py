"""Looks up the batch of any step, and leaves the loader as it is."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from dataworkers.core.position import Position
from dataworkers.core.results import Batch
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.errors import EndOfData
from dataworkers.indexed.schedule import IndexSchedule
from dataworkers.options import Options


def peek(controller: Controller, given: Options, step: int | None) -> Batch:
    """`given` are the options that the loader was made with."""
    pipeline, options = controller.pipeline, controller.options
    now = controller.epochs.current.position.total_step
    if pipeline.stream is not None or pipeline.code.stateful:
        if step not in (None, now):
            raise ValueError(
                "a stream, sampler or Fetcher has only one place, so peek can give only the next "
                "step; for another, read on in a second loader"
            )
        return _next_in_queue(controller)
    workers = 0 if pipeline.shares_steps and not options.calls else given.workers
    changes = {"workers": workers, "tuned": False, "ordered": True, "prefetch_next_epoch": False}
    twin = Controller(
        controller.make_pipeline,
        dataclasses.replace(given, batch_size=options.batch_size, **changes),  # type: ignore[arg-type]
    )
    try:
        twin.load(controller.save())
        if step is not None and step < now:
            _go_back(twin, step)
        return _read_on(twin, now if step is None else step)
    finally:
        twin.halt()
        twin.wait(time.monotonic() + 5)


def _next_in_queue(controller: Controller) -> Batch:
    for _ in range(2):
        run, was_claimed = controller.epochs.current, controller.epochs.current.claimed
        controller.begin_steps()
        run.claimed = was_claimed
        if (batch := Consumer(controller, peeks=True).read(None)) is not None:
            return batch
        controller.end_epoch(controller.epochs.current)
    raise EndOfData(f"{controller.name} has no further batch")


def _go_back(twin: Controller, step: int) -> None:
    """To the start of an epoch that begins at or before that step."""
    start = twin.epochs.start()
    if step < start.earlier_steps:
        position = Position.first()._replace(progress=start.progress and start.progress.in_epoch(0))
        with contextlib.suppress(TypeError):  # Without a length, it cannot be checked.
            end = position
            while end.epoch < start.epoch and end.earlier_steps <= start.earlier_steps:
                end = end._replace(step=twin.pipeline.schedule.steps(twin.options, end)).following()
            if end.earlier_steps != start.earlier_steps:
                raise ValueError(
                    f"step {step} was in an earlier epoch, and those did not all run whole, in "
                    "turn and at this batch_size; load a state from before that step, and peek"
                )
        start = position
    twin.resume(start)


def _read_on(twin: Controller, step: int) -> Batch:
    schedule, consumer, empty_epochs = twin.pipeline.schedule, Consumer(twin), 0
    while empty_epochs < 2:
        position = twin.epochs.current.position
        if isinstance(schedule, IndexSchedule) and not twin.epochs.current.opened:
            position = position._replace(length=twin.pipeline.length())
            twin.resume(schedule.skip(twin.options, position, step - position.total_step))
        if (batch := consumer.read(None)) is None:
            empty_epochs += not twin.epochs.current.position.step
            twin.end_epoch(twin.epochs.current)
        elif twin.options.even and not batch.rows and not twin.pipeline.shares_steps:
            raise ValueError(f'with last="even", the other ranks decide what comes at step {step}')
        elif batch.total_step >= step:
            return batch
    raise EndOfData(f"{twin.name} has no batch at step {step}")
