"""Nets: lists of ops over named arrays, and the workspace that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dataworkers.assembly import nest
from dataworkers.errors import BatchError, FetchTimeout, Stopped
from dataworkers.model.names import checked_names, scoped
from dataworkers.sources import check_callable

Names = str | Iterable[str]


class BatchQueue(Protocol):
    @property
    def name(self) -> str: ...

    def get(self) -> Any: ...


@dataclass(frozen=True)
class Dequeue:
    """Takes one whole batch, so its fields can never drift apart."""

    queue: BatchQueue
    keys: tuple[str, ...]  # the outputs without their name scope
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()

    def run(self) -> Sequence[Any]:
        batch = self.queue.get()
        if type(batch) is dict and tuple(batch) == self.keys:
            return list(batch.values())
        keys, values = nest.members(batch) or ((0,), (batch,))
        if set(keys) == set(self.keys):
            by_key = dict(zip(keys, values, strict=True))
            return [by_key[key] for key in self.keys]
        # By position, unless a field would get the name of another.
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
    fn: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def run(self, *arguments: Any) -> Sequence[Any]:
        result = self.fn(*arguments)
        if len(self.outputs) < 2:
            return (result,) * len(self.outputs)
        if isinstance(result, (tuple, list)) and len(result) == len(self.outputs):
            return result
        found = f"{len(result)} values" if isinstance(result, (tuple, list)) else "one value"
        raise ValueError(f"`{self}` returned {found}; return a tuple with one for each output")

    def __str__(self) -> str:
        call = f"{getattr(self.fn, '__name__', type(self.fn).__name__)}({', '.join(self.inputs)})"
        return f"{', '.join(self.outputs)} = {call}" if self.outputs else call


class Net:
    """A list of ops over named arrays. A `Workspace` runs it."""

    def __init__(self, name: str = "net") -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a net's name must be a string that is not empty, not {name!r}")
        self.name = name
        self._ops: list[Dequeue | Call] = []

    @property
    def ops(self) -> tuple[Dequeue | Call, ...]:
        return tuple(self._ops)

    def dequeue(self, loader: BatchQueue, names: Names) -> None:
        """Add the queue op, which takes one batch of `loader` and gives its fields these names.

        Fields that have the same names are matched by name, and others by position.
        """
        if not hasattr(loader, "get") or isinstance(loader, Mapping):
            raise TypeError(f"dequeue needs a dw.Loader, not {type(loader).__name__}")
        keys = checked_names("names", names)
        if not keys:
            raise ValueError("dequeue needs a name for each field of the batch, and got none")
        self._ops.append(Dequeue(loader, keys, scoped(keys)))

    def call(self, fn: Callable[..., Any], inputs: Names, outputs: Names) -> None:
        """Add `outputs = fn(*inputs)`. With several outputs, `fn` returns a tuple."""
        inputs = checked_names("inputs", inputs, distinct=False)
        check_callable("fn", fn, *inputs)
        self._ops.append(Call(fn, scoped(inputs), scoped(checked_names("outputs", outputs))))

    def __str__(self) -> str:
        return "\n  ".join([f"net {self.name}:", *map(str, self._ops)])

    def __repr__(self) -> str:
        return f"<Net {self.name!r} with {len(self._ops)} ops>"


class Workspace(MutableMapping[str, Any]):
    """Maps names to arrays, and runs nets on them."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._interrupted: dict[Net, tuple[int, dict[str, Any]]] = {}  # the op, and values so far

    def run(self, net: Net) -> None:
        """Run each op once, in order. A missing input is reported before any batch is taken.

        If a queue op times out or is stopped or interrupted, the next run goes on from that op,
        so the batches that earlier ones took are not lost.
        """
        if not isinstance(net, Net):
            raise TypeError(f"a workspace runs a dw.Net, not {type(net).__name__}")
        first, made = self._interrupted.pop(net, (0, {}))
        values, ops = self._values, net.ops[first:]
        values.update(made)
        coming: set[str] = set()
        for op in ops:
            for name in op.inputs:
                if name not in values and name not in coming:
                    raise KeyError(
                        f"`{op}` in net {net.name!r} needs {name!r}, which no earlier op makes; "
                        f"set workspace[{name!r}] first"
                    )
            coming.update(op.outputs)
        for number, op in enumerate(ops, first):
            try:
                results = op.run(*[values[name] for name in op.inputs])
            except (FetchTimeout, Stopped, KeyboardInterrupt):
                if isinstance(op, Dequeue):
                    self._interrupted[net] = (number, made)
                raise
            for name, result in zip(op.outputs, results, strict=True):
                values[name] = made[name] = result

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise KeyError(f"the workspace has no {name!r}; it has {list(self._values)}")
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Workspace with {list(self._values)}>"
