"""Failures that may be due to a worker process, and not to the data."""

from __future__ import annotations

from dataclasses import dataclass, field

from dataworkers.core.results import Failure
from dataworkers.errors import WorkerError

ON_THREADS = 'pass backend="thread" if the code is safe on threads'
ON_COPIES = f'{ON_THREADS}, or backend="fork" if it may work on copies'
IN_CONTEXT = f"have each worker open its own in worker_context, or {ON_THREADS}"


class WorkerUnfit(WorkerError):
    """The user's code cannot run in a process. Its arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class WorkerChanged(WorkerUnfit):
    """The code has changed its objects, which it may do only on their first use."""


def unfit(cause: str, remedy: str, where: str, kind: type[WorkerUnfit] = WorkerUnfit) -> Failure:
    return Failure(kind(cause, remedy), None, where, in_process=True)


@dataclass
class Doubts:
    """Which failures the loop's thread must have too, before they are believed."""

    is_on: bool = False
    real_errors: set[type] = field(default_factory=set)  # which it has had

    def of_failure(self, failure: Failure) -> bool:
        return self.is_on and failure.in_process

    def of_skip(self, failure: Failure) -> bool:
        """Whether the loop's thread must try a skipped item again.

        One of each class is tried again, or every bad item would start the workers anew.
        """
        return self.of_failure(failure) and type(failure.error) not in self.real_errors
