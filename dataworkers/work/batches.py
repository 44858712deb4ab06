"""The base of all tasks that make batches, and what a schedule gives the engine."""

from __future__ import annotations

import abc
import copy
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.sizes import size_of
from dataworkers.core.limits import Limits
from dataworkers.core.position import Position, Progress
from dataworkers.core.results import Abandoned, Batch, Ending, Failure, Notes
from dataworkers.core.scope import Scope, Stage, Subject, name_items
from dataworkers.core.state_format import Json
from dataworkers.options import Options
from dataworkers.work.tasks import Phase, Pool, Result, Task
from dataworkers.work.user_code import UserCode

# Batches may turn out far slower or larger than those before. Past these, the rest wait for room.
_MOST_SECONDS, _MOST_BYTES = 0.05, 2**23


@dataclass(slots=True)
class Batches(Result):
    made: list[Batch]
    rows: int = 0
    nbytes: int = 0
    ending: Ending | None = None  # a failure that stands after them
    rest: Task | None = None  # makes those that it did not get to

    def fail(self, error: BaseException, where: str) -> None:
        self.ending = Ending(Notes(), Failure.caught(error, where))


@dataclass(kw_only=True)
class MakeBatches(Task):
    """Makes `count` consecutive batches, since handing over a cheap one costs more than it does."""

    count: int = 1
    first: int = 0
    # On a thread, the consumer takes from this if a later batch blocks.
    made: list[Batch] = field(default_factory=list)
    calls_users: bool = True  # If not, it runs locally, and leaves `transform` to another task.

    @abc.abstractmethod
    def make(self, code: UserCode, scope: Scope, number: int) -> Batch | Ending:
        """Make one batch, all but its `transform`, and leave `scope` ready for that."""

    def stays_local(self, code: UserCode) -> bool:
        return not self.calls_users

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        result, deadline = Batches(made := self.made), time.perf_counter() + _MOST_SECONDS
        is_left = not self.calls_users and (code.transform is not None or code.mover is not None)
        unfinished = _FinishBatches(result, [], []) if is_left else None
        for number in range(self.first, self.count):
            try:
                if type(batch := self.make(code, scope, number)) is not Batch:
                    result.ending = batch  # type: ignore[assignment]
                    break
                if unfinished is not None:
                    unfinished.add(batch, scope.subject)
                    continue
                if code.transform is not None:
                    code.apply_transform(scope, batch)
                result.nbytes += batch.nbytes or size_of(batch.value)
            except (Abandoned, KeyboardInterrupt):
                raise
            except BaseException as error:
                result.fail(error, scope.describe())
                break
            made.append(batch)
            result.rows += batch.rows
            is_over = result.nbytes > _MOST_BYTES or time.perf_counter() > deadline
            # The rest would go to a worker, and all may be blocked while these rows are at hand.
            if is_over and self.calls_users and number + 1 < self.count:
                result.rest = rest = copy.copy(self)
                rest.first, rest.made = number + 1, []
                break
        return result if unfinished is None else unfinished


@dataclass
class _FinishBatches(MakeBatches):
    """Takes batches that were joined in the loader's process to a worker."""

    joined: Batches
    batches: list[Batch]
    subjects: list[Subject]
    phase = Phase.ASSEMBLE

    def add(self, batch: Batch, subject: Subject) -> None:
        self.batches.append(batch)
        self.subjects.append(subject)

    def stays_local(self, code: UserCode) -> bool:
        return code.transform is None

    def describe(self) -> tuple[str, str]:
        if not self.subjects:
            return super().describe()
        noun, indices = self.subjects[0].noun, self.subjects[0].indices
        return noun, name_items(noun, indices) if len(indices) else "a batch"

    def run(self, code: UserCode, scope: Scope) -> Result | Task | Awaitable[Task]:
        self.count = len(self.batches) + (self.joined.ending is not None)
        return super().run(code, scope)

    def make(self, code: UserCode, scope: Scope, number: int) -> Batch | Ending:
        if number == len(self.batches):
            assert self.joined.ending is not None
            return self.joined.ending
        scope.begin(*self.subjects[number])
        return self.batches[number]


def filled_batch(
    code: UserCode,
    scope: Scope,
    key: int,
    samples: list[Any],
    indices: list[int],
    slots: int | None,
    filler: tuple[int, Any] | None = None,
) -> Batch:
    """Collate samples, with filler in each slot that has the index -1 or is past their end.

    `key` is for the batch's draws. With no `slots`, the one sample is delivered as it is.
    """
    spare = (slots or 1) - len(indices)
    origins, rows = indices, len(indices) - indices.count(-1)
    if spare or rows < len(indices):
        real = [pair for pair in zip(indices, samples, strict=True) if pair[0] >= 0]
        repeats = itertools.cycle([filler] if filler else real)
        indices, samples = indices + [-1] * spare, samples + [None] * spare
        origins = list(indices)
        for row, index in enumerate(indices):
            if index < 0:
                origins[row], original = next(repeats)
                samples[row] = snapshot(original)  # `collate` may change each in place.
    scope.begin(scope.epoch, Stage.COLLATE, (key,), origins)
    if slots is None:
        return Batch(samples[0], rows, 1, indices)
    notes = code.collator.notes(samples, indices)
    return Batch(code.collated(scope, samples, indices), rows, slots, indices, None, notes)


class Work(NamedTuple):
    """The next few batches of an epoch."""

    task: MakeBatches
    # Given the progress before these batches and how many were delivered, the progress after.
    progress: Callable[[Any, int], Progress]
    # Adds to a batch, given its number, what the task did not have to know.
    annotate: Callable[[Batch, int], None] | None = None
    weight: int = 1  # against a stated `buffer_batches`, which counts chunks
    in_order: bool = True  # whether it is delivered before later work that is ready


class Schedule(Protocol):
    """Decides which rows make which batch. It refers to the user's objects only weakly."""

    def batches(
        self, options: Options, start: Position, pool: Pool, limits: Limits
    ) -> Iterator[Work | Ending]:
        """The rest of an epoch, and then its `Ending`. It is stepped only when there is room."""

    def check(self, options: Options) -> None:
        """Refuse options that it cannot honour. It is also asked before a change of batch size."""

    def steps(self, options: Options, position: Position) -> int:
        """The batches of the whole of that epoch on this rank, or else `TypeError`."""

    def identity(self, options: Options) -> dict[str, Json]:
        """What gives its progress a meaning. It is saved in a state, and compared on loading."""

    def save(self, options: Options, position: Position) -> dict[str, Json]:
        """The keys that a state needs for `position.progress`."""

    def load(self, options: Options, state: Mapping[str, Any], position: Position) -> Position:
        """Return `position` with the progress that `save` stored, or raise `StateError`."""
