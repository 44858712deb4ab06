"""`Net`: a list of ops over named arrays, which are traced from NumPy or added by hand."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataworkers.assembly.sizes import size_of
from dataworkers.core.checks import check_callable
from dataworkers.nets.names import checked_names, scoped
from dataworkers.nets.ops import BatchQueue, Call, Dequeue
from dataworkers.nets.optimizer.plan import Memory
from dataworkers.nets.traced import Traced
from dataworkers.nets.tracing import archive, rewriting
from dataworkers.nets.tracing.export import module_source
from dataworkers.nets.tracing.graph import Graph, NetStep, Op, Value, last_uses

Names = str | Iterable[str]
AnyOp = Op | Dequeue | Call
BatchAxes = int | Sequence[int | None] | None


class Net:
    """A list of ops over named arrays.

    Call it as `net(*arrays)`, or run it in a `Workspace`. `dw.trace` makes one from NumPy.
    """

    def __init__(self, name: str = "net") -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a net's name must be a string that is not empty, not {name!r}")
        self.name = name
        self._graph: Graph | None = None  # The traced ops, which run before the added ones.
        self._added: tuple[AnyOp, ...] = ()
        self._keep: tuple[str, ...] | None = None  # It is None unless the net is optimised.

    @classmethod
    def _of(
        cls,
        name: str,
        graph: Graph | None,
        added: Iterable[AnyOp] = (),
        keep: tuple[str, ...] | None = None,
    ) -> Net:
        net = cls(name)
        net._graph, net._added, net._keep = graph, tuple(added), keep
        return net

    # Building

    @property
    def __dataworkers_calls__(self) -> list[object]:
        """List what the added ops call, so that a loader can tell whether it runs user code."""
        return [op.action for op in self._added if isinstance(op, (Call, Dequeue))]

    def _add(self, op: AnyOp) -> None:
        self._added += (op,)
        for cached in ("_schedule", "_traced"):
            vars(self).pop(cached, None)

    def dequeue(self, loader: BatchQueue, names: Names, info: str | None = None) -> None:
        """Add the queue op, which takes one batch of `loader` and gives its fields these names.

        Fields that have the same names are matched by name, and others by position. With
        `info`, the batch's `Info` is stored under that name.
        """
        if not hasattr(loader, "get") or isinstance(loader, Mapping):
            raise TypeError(f"dequeue needs a dw.Loader, not {type(loader).__name__}")
        keys = checked_names("names", names)
        if not keys:
            raise ValueError("dequeue needs a name for each field of the batch, and got none")
        if info is not None and not hasattr(loader, "__dataworkers_get_with_info__"):
            raise TypeError(f"info needs a dw.Loader, not {type(loader).__name__}")
        outputs = keys if info is None else checked_names("names and info", (*keys, info))
        self._add(Dequeue(loader, keys, scoped(outputs)))

    def call(self, fn: Callable[..., Any], inputs: Names, outputs: Names) -> None:
        """Add `outputs = fn(*inputs)`. With several outputs, `fn` returns a tuple."""
        inputs = checked_names("inputs", inputs, distinct=False)
        check_callable("fn", fn, *inputs)
        self._add(Call(fn, scoped(inputs), scoped(checked_names("outputs", outputs))))

    # Inspecting

    @property
    def ops(self) -> tuple[AnyOp, ...]:
        """The ops, in the order in which they run.

        Each has `inputs` and `outputs`, as names. A traced one has `function` and `results`.
        """
        return (*(self._graph.ops if self._graph else ()), *self._added)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that the net reads before any op makes them."""
        names, made = dict.fromkeys(self._graph.inputs if self._graph else ()), set[str]()
        for op in self.ops:
            names |= dict.fromkeys(name for name in op.inputs if name not in made)
            made.update(op.outputs)
        return tuple(map(self._value, names))

    @property
    def outputs(self) -> tuple[Value, ...]:
        """What the traced function returned, and then the results of added ops that none reads."""
        unread: dict[str, None] = {}
        for op in self._added:
            unread = {name: None for name in unread if name not in op.inputs}
            unread |= dict.fromkeys(op.outputs)
        traced = self._graph.outputs if self._graph else ()
        return tuple(map(self._value, (*traced, *(name for name in unread if name not in traced))))

    def _value(self, name: str) -> Value:
        kind = self._graph.types.get(name) if self._graph else None
        return Value(name) if kind is None else Value(name, kind.dtype, kind.shape)

    def inlined(self) -> Net:
        """An equal net, with the ops of each traced net that it calls in place of the call."""
        graph = self._graph and rewriting.inlined(self._graph)
        used = [name for op in self._added for name in (*op.inputs, *op.outputs)]
        names = rewriting.UniqueNames([*used, *(graph.types if graph else ())])
        added: list[AnyOp] = []
        for op in self._added:
            called = _called_net(op)
            inner = called._graph if called is not None and not called._added else None
            if inner and inner.takes.flat and len(inner.outputs) == len(op.outputs):
                added += rewriting.spliced(inner, op.inputs, op.outputs, names)
            else:
                added.append(op)
        return Net._of(self.name, graph, added, self._keep)

    def __str__(self) -> str:
        graph = self._graph
        typed = [f"{name}: {kind}" for name, kind in graph.inputs.items()] if graph else []
        head = f"net {self.name}({', '.join(typed)}):" if graph else f"net {self.name}:"
        tail = [f"return {', '.join(value.name for value in self.outputs)}"] if graph else []
        return "\n  ".join([head, *map(str, self.ops), *tail])

    def __repr__(self) -> str:
        return f"<Net {self.name!r} with {len(self.ops)} ops>"

    # Running

    def __call__(self, *arguments: Any) -> Any:
        """Run the net on these arguments. Several threads may do so at once.

        A net with added ops takes one argument for each of `inputs`, and returns its `outputs`.
        """
        if self._traced is not None:
            return self._traced.call(arguments)
        values = self._run(arguments)[0]
        results = tuple(values[value.name] for value in self.outputs)
        return results[0] if len(results) == 1 else results

    @functools.cached_property
    def _traced(self) -> Traced | None:
        """The whole net as one step, if it has only traced ops."""
        if self._graph is None or self._added:
            return None
        return Traced(self._graph, optimised=self._keep is not None)

    @functools.cached_property
    def _schedule(self) -> tuple[list[NetStep], list[list[str]]]:
        graph, keep = self._graph, self._keep
        steps: list[NetStep] = [op if keep is None else _optimised(op) for op in self._added]
        kept = [value.name for value in (*self.inputs, *self.outputs)] + list(keep or ())
        if graph is not None:
            # A workspace gets every traced value, unless the net is optimised.
            wanted = {*kept, *(name for op in steps for name in op.inputs)}
            made = (name for name in graph.types if name not in graph.inputs)
            shown = tuple(name for name in made if keep is None or name in wanted)
            steps.insert(0, Traced(replace(graph, outputs=shown), optimised=keep is not None))
        return steps, [[] for _ in steps] if keep is None else last_uses(steps, kept)

    def _run(self, arguments: Sequence[Any]) -> tuple[dict[str, Any], Memory]:
        """Run every step, and return the values that are left and the memory that was taken."""
        names = [value.name for value in self.inputs]
        if len(arguments) != len(names):
            raise TypeError(f"net {self.name!r} takes the arrays {names}, and got {len(arguments)}")
        values = dict(zip(names, arguments, strict=True))
        alive: dict[str, int] = {}
        total = most = 0
        for op, finished in zip(*self._schedule, strict=True):
            values.update(zip(op.outputs, op.run(*[values[n] for n in op.inputs]), strict=True))
            made = {name: size_of(values[name]) for name in op.outputs}
            alive |= made
            total, most = total + sum(made.values()), max(most, sum(alive.values()))
            for name in finished:
                del values[name], alive[name]
        return values, Memory(total, most)

    def optimize(self, keep: Names = ()) -> Net:
        """An equal net that shares buffers among values whose lives do not overlap.

        In a workspace it leaves only its outputs and the names in `keep`.
        """
        keep = checked_names("keep", keep)
        known = [value.name for value in self.inputs]
        known += [name for op in self.ops for name in op.outputs]
        if unknown := [name for name in keep if name not in known]:
            raise ValueError(f"keep names {unknown}, but net {self.name!r} has {known}")
        all_kept = tuple(dict.fromkeys((*(self._keep or ()), *keep)))
        return Net._of(self.name, self._graph, self._added, all_kept)

    def memory(self, *examples: Any) -> Memory:
        """The bytes that a run on such inputs takes, with and without `optimize`.

        Ops that were added with `call` are run, as nothing else tells what they make.
        """
        net = self.optimize()
        if queue := next((op for op in self._added if isinstance(op, Dequeue)), None):
            raise TypeError(f"`{queue}` would take a batch; measure a net that has no queue op")
        if self._graph is None or self._added:
            return net._run(examples)[1]
        (traced,), _ = net._schedule
        assert isinstance(traced, Traced)
        return traced.memory(examples, self.name)

    # Storing

    def save(self, file: archive.File) -> None:
        """Write the net to a path, atomically, or to a binary file. `dw.load` reads it back."""
        archive.save(self._whole_graph("saved"), self._keep, file)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Python module whose `forward(*arrays)` does the same, and needs only NumPy."""
        source = module_source(self._whole_graph("exported"))
        with archive.replacing(path) as file:
            file.write(source.encode())

    def _whole_graph(self, verb: str) -> Graph:
        if self._graph is None or self._added:
            opaque = [op for op in self._added if not isinstance(op, Op)] or self._added
            found = f"has the op `{opaque[0]}`, which is not traced" if opaque else "has no ops"
            raise ValueError(
                f"net {self.name!r} {found}, so it cannot be {verb}; make it with dw.trace, from "
                "one function that does all of its NumPy work"
            )
        return replace(self._graph, name=self.name)


def _called_net(op: AnyOp) -> Net | None:
    return op.fn if isinstance(op, Call) and isinstance(op.fn, Net) else None


def _optimised(op: AnyOp) -> AnyOp:
    called = _called_net(op)
    return op if called is None else Call(called.optimize(), op.inputs, op.outputs)


def schedule_of(net: Net) -> tuple[list[NetStep], list[list[str]]]:
    """The steps that run `net`, and for each step the names that can be dropped after it."""
    return net._schedule


def trace(fn: Callable[..., Any], *examples: Any, batch_axes: BatchAxes = 0) -> Net:
    """Record a NumPy function as a net, which then takes any batch size.

    Each example is an array or a nest of arrays. `batch_axes` is one axis, for every array that is
    as long there as the first, or else an axis or None for each array. `fn` runs three times.
    What cannot be recorded raises `TraceError`, with the line.
    """
    # This is imported late because it imports np.random, which is slow.
    from dataworkers.nets.tracing.trace import trace_graph

    check_callable("fn", fn, *["example"] * len(examples))
    graph = trace_graph(fn, examples, batch_axes)
    return Net._of(graph.name, graph)


def load(file: archive.File) -> Net:
    """Read a net that `Net.save` wrote.

    No code from the file runs. A damaged file raises `ValueError`.
    """
    graph, keep = archive.load(file)
    return Net._of(graph.name, graph, (), keep)


def same_graph(a: Net, b: Net) -> bool:
    """Whether two nets have the same ops, edges, types and constants, whatever their names."""

    def form(net: Net) -> object:
        if not isinstance(net, Net):
            raise TypeError(f"same_graph compares two dw.Net, not {type(net).__name__}")
        inputs, outputs = ([value.name for value in own] for own in (net.inputs, net.outputs))
        signature = net._graph and rewriting.signature(net._graph)
        return signature, rewriting.canonical(inputs, net.ops, outputs)

    return form(a) == form(b)
