"""The ops that a net cannot see into: the queue op, and calls of any function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dataworkers.assembly import nest
from dataworkers.errors import BatchError


class BatchQueue(Protocol):
    @property
    def name(self) -> str: ...

    def get(self) -> Any: ...


@dataclass(frozen=True)
class Dequeue:
    """The queue op. It takes one whole batch, so the batch's fields can never drift apart."""

    queue: BatchQueue
    keys: tuple[str, ...]  # The names of the outputs, without their name scope.
    outputs: tuple[str, ...]  # If there is one more of these, it is for the batch's info.
    inputs: tuple[str, ...] = ()

    @property
    def action(self) -> object:
        return self.queue

    def run(self) -> Sequence[Any]:
        if len(self.outputs) == len(self.keys):
            return self._fields(self.queue.get())
        batch, info = self.queue.__dataworkers_get_with_info__()  # type: ignore[attr-defined]
        return [*self._fields(batch), info]

    def _fields(self, batch: Any) -> Sequence[Any]:
        keys, values = nest.members(batch) or ((0,), (batch,))
        if set(keys) == set(self.keys):
            by_key = dict(zip(keys, values, strict=True))
            return [by_key[key] for key in self.keys]
        # Otherwise fields are matched by position, unless one would get the name of another.
        if len(values) == len(self.keys) and all(
            key == name or key not in self.keys for key, name in zip(keys, self.keys, strict=True)
        ):
            return values
        raise BatchError(
            f"{self.queue.name}: the queue op has {len(self.keys)} names, {list(self.keys)}, but "
            f"the batch is {nest.structure_of(batch).outline()}; give one name for each field"
        )

    def __str__(self) -> str:
        return f"{', '.join(self.outputs)} = dequeue({self.queue.name!r})"


@dataclass(frozen=True)
class Call:
    """An op that calls any function on its inputs."""

    fn: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def action(self) -> object:
        return self.fn

    def run(self, *arguments: Any) -> Sequence[Any]:
        result = self.fn(*arguments)
        if len(self.outputs) < 2:
            return (result,) * len(self.outputs)
        if isinstance(result, (tuple, list)) and len(result) == len(self.outputs):
            return result
        found = f"{len(result)} values" if isinstance(result, (tuple, list)) else "one value"
        raise ValueError(f"`{self}` returned {found}; return a tuple with one for each output")

    def __str__(self) -> str:
        name = getattr(self.fn, "__name__", getattr(self.fn, "name", type(self.fn).__name__))
        call = f"{name}({', '.join(self.inputs)})"
        return f"{', '.join(self.outputs)} = {call}" if self.outputs else call
