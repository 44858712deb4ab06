"""The iterators over a loader. They are no generators, which would end at the first timeout."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from dataworkers.core.results import Batch
from dataworkers.engine.consumer import Consumer
from dataworkers.engine.epochs import EpochRun
from dataworkers.errors import EndOfData, FetchTimeout, Stopped

Describe = Callable[[Batch], object]  # if given, each value comes in a pair with its result


class EpochLoop(Iterator[Any]):
    def __init__(self, consumer: Consumer, describe: Describe | None = None) -> None:
        self._consumer = consumer
        self._describe = describe
        self._run: EpochRun | None = None

    def __len__(self) -> int:
        return self._consumer.controller.epochs.steps()

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        run = self._run
        if run is None:
            run = self._begin()
        elif run.ended:
            raise StopIteration
        try:
            batch = self._consumer.read(run)
        except (FetchTimeout, Stopped, KeyboardInterrupt):
            run.claimed = False  # This was no `break`, so another loop takes up the same epoch.
            raise
        run.claimed = True
        if batch is None:
            raise StopIteration
        return batch.value if self._describe is None else (batch.value, self._describe(batch))

    def _begin(self) -> EpochRun:
        controller = self._consumer.controller
        try:
            self._run = controller.begin_loop(self)
        except KeyboardInterrupt:
            run = controller.epochs.current
            if run.loop is not None and run.loop() is self:
                run.claimed = False
            raise
        return self._run


class StepLoop(Iterator[Any]):
    def __init__(self, consumer: Consumer, count: int | None, describe: Describe | None) -> None:
        self._consumer = consumer
        self._left = math.inf if count is None else count
        self._describe = describe
        self._begun = False

    def __len__(self) -> int:
        if self._left == math.inf:
            raise TypeError("steps() has no len() without a number of steps")
        return int(self._left)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        controller = self._consumer.controller
        if not self._left:
            raise StopIteration
        if not self._begun:
            controller.begin_steps()
            self._begun = True
        moved_on = False
        while True:
            run = controller.epochs.current
            if (batch := self._consumer.read(None)) is not None:
                break
            progress = run.position.progress
            is_empty = not run.position.step and not (progress and progress.has_head_start)
            if moved_on and run.ended and is_empty:
                raise EndOfData(
                    f"{controller.name} has no batch in epoch {run.position.epoch}, so steps() "
                    'cannot go on; give every rank some rows, and a whole batch if last="drop"'
                )
            controller.end_epoch(run)
            moved_on = True
        self._left -= 1
        return batch.value if self._describe is None else (batch.value, self._describe(batch))
