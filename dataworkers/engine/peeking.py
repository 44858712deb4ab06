"""Looks up the batch of any step, and leaves the loader as it is."""

from __future__ import annotations

import contextlib
import dataclasses
import time

from dataworkers.core.position import Edge, Position
from dataworkers.core.results import Batch
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.controller import Controller
from dataworkers.errors import EndOfData
from dataworkers.indexed.schedule import IndexSchedule
from dataworkers.options import Options


def peek(controller: Controller, given: Options, step: int | None) -> Batch:
    """Return the batch of `step`, or the next. `given` are the loader's original options."""
    pipeline, options = controller.pipeline, controller.options
    now = controller.epochs.current.position.total_step
    if pipeline.stream is not None or pipeline.code.stateful:
        if step not in (None, now):
            raise ValueError(
                "a stream, sampler or Fetcher has only one place, so peek can give only the next "
                "step; for another, read on in a second loader"
            )
        is_stopped = controller.stops and not controller.running
        try:
            return _next_in_queue(controller)
        finally:
            if is_stopped:
                controller.halt()
    workers = 0 if pipeline.shares_steps and not options.calls else given.workers
    changes = {"workers": workers, "tuned": False, "ordered": True, "prefetch_next_epoch": False}
    twin = Controller(
        controller.make_pipeline,
        dataclasses.replace(given, batch_size=options.batch_size, **changes),  # type: ignore[arg-type]
    )
    try:
        twin.load(controller.save())
        if step is not None and step < now:
            twin.resume(_start_before(step, twin, controller.epochs.changed_at))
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


def _start_before(step: int, twin: Controller, changed_at: Position | None) -> Position:
    """A place from which the loader got to that step. What came before a load is only checked."""
    start, now = twin.epochs.start(), twin.epochs.current.position
    schedule, options = twin.pipeline.schedule, twin.options
    if changed_at is not None:
        is_known = step >= changed_at.total_step
        if not changed_at.total_step <= start.total_step <= step:
            start = changed_at._replace(closing=Edge())
    else:
        is_known = not isinstance(schedule, IndexSchedule) or schedule.is_regular(options, now)
        if step < start.total_step:
            first = Position.first()._replace(
                progress=start.progress and start.progress.in_epoch(0)
            )
            start, end, wanted = first, first, start
            with contextlib.suppress(TypeError):  # It has no length.
                while end.epoch < wanted.epoch and end.total_step <= wanted.total_step:
                    end = end._replace(step=schedule.steps(options, end)).following()
                is_known = end.total_step == wanted.total_step
    if not is_known:
        raise ValueError(
            f"since step {step}, the batch size has changed or the epochs did not all run whole "
            "and in turn; load a state from before that step, and then peek"
        )
    return start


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
