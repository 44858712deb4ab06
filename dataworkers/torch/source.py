"""A DataLoader's batches as a source of the engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dataworkers.assembly.sizes import size_of
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position
from dataworkers.core.protocols import Pipeline
from dataworkers.core.results import Planned
from dataworkers.core.scope import Scope, Stage
from dataworkers.environment.settings import Isolation
from dataworkers.options import Options
from dataworkers.sources.batchers import pipeline_of_batches, queue_for
from dataworkers.sources.iteration import Iteration
from dataworkers.sources.plan_reader import Hints, Plan, PlanReader
from dataworkers.sources.source import ReadBy, Source
from dataworkers.torch.fetch import DatasetCode, FetchKeys


@dataclass(slots=True)
class NextPass:
    """The DataLoader begins each pass on the caller's thread, as that is where samplers draw."""

    tasks: Iterator[FetchKeys] | None = None
    number: int = -1


class TorchSource(Source):
    kind = "torch DataLoader"
    reopens = False

    def __init__(self, options: Options, work: DatasetCode, next_pass: NextPass) -> None:
        super().__init__(options, work)
        self.code.seeded = False  # the tasks seed the generators themselves, for each batch
        self.read_by = ReadBy.suiting(options)
        if work.is_iterable:
            self.advice = "An IterableDataset is read by one thread."
        self._work = work
        self._next_pass = next_pass
        self._in_a_pass = False

    def used_up(self) -> str | None:
        return "DataLoader's pass" if self._in_a_pass else None

    def open(self, position: Position, limits: Limits) -> Pipeline:
        given = self._next_pass
        self._in_a_pass = True
        isolation = Isolation(own_variables=self.options.workers > 0)
        plan = _TaskPlan(given.tasks or iter(()), given.number, isolation, self._work.is_iterable)
        reader = PlanReader(plan, queue_for(self.options), position, limits, turn=self.turn)
        return pipeline_of_batches(reader, self.options)

    def parallel_code(self) -> dict[str, object]:
        return self._work.parts()


class _TaskPlan(Plan):
    runs_user_code = True

    def __init__(
        self, tasks: Iterator[FetchKeys], number: int, isolation: Isolation, has_samples: bool
    ) -> None:
        self._iteration = Iteration(tasks, isolation)
        self._number = number
        self._isolation = isolation
        self._has_samples = has_samples
        self._reads = 0

    def read(self, scope: Scope, hints: Hints) -> Planned:
        scope.begin(self._number, Stage.FETCH, (self._reads,), (self._reads,))
        self._reads += 1
        task = self._isolation.run(next, self._iteration.iterator, None)
        if task is None:
            return Planned([], True)
        return Planned([task], False, 1, size_of(task.content) if self._has_samples else 0)

    def close(self) -> None:
        self._iteration.close(even_if_shared=True)
