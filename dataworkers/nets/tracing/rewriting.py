"""Flattening nested graphs, and comparing graphs without their names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeGuard

from dataworkers.nets.tracing import structures
from dataworkers.nets.tracing.graph import Constant, Graph, NetStep, Op, Operand
from dataworkers.nets.tracing.inference import typed


class OpaqueOp(NetStep, Protocol):
    """An op that was not traced. Two of them do the same if their actions are equal."""

    @property
    def action(self) -> object: ...


class UniqueNames:
    """Gives out names that differ from each other and from those `taken`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            count = self._counts[stem] = self._counts.get(stem, 1) + 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


def renamed(op: Op, names: Mapping[str, Any]) -> Op:
    """`op` with other names. An input may also be replaced by a constant."""
    return replace(
        op,
        operands=tuple(names.get(o, o) if isinstance(o, str) else o for o in op.operands),
        outputs=tuple(names.get(name, name) for name in op.outputs),
    )


def spliced(
    graph: Graph, operands: Sequence[Operand], outputs: Sequence[str], names: UniqueNames
) -> Iterator[Op]:
    """The ops that do what a call of `graph` does. An output may have the name of an operand."""
    graph = inlined(graph)
    own: dict[str, Any] = {}
    for name, operand in zip(graph.inputs, operands, strict=True):
        own[name] = operand
        if operand in outputs:
            own[name] = names.fresh(name)
            yield Op("alias", (operand,), {}, (own[name],), (graph.inputs[name],))
    for inner, outer in zip(graph.outputs, outputs, strict=True):
        own.setdefault(inner, outer)
    for op in graph.ops:
        own |= {name: names.fresh(name) for name in op.outputs if name not in own}
        yield renamed(op, own)
    for inner, outer in zip(graph.outputs, outputs, strict=True):
        if own[inner] != outer:
            yield Op("alias", (own[inner],), {}, (outer,), (graph.types[inner],))


def inlined(graph: Graph) -> Graph:
    if all(op.graph is None for op in graph.ops):
        return graph
    names, ops = UniqueNames(graph.types), list[Op]()
    for op in graph.ops:
        ops += [op] if op.graph is None else spliced(op.graph, op.operands, op.outputs, names)
    return retyped(replace(graph, ops=tuple(ops)))


def retyped(graph: Graph) -> Graph:
    types, ops = dict(graph.inputs), []
    for op in graph.ops:
        ops.append(typed(op, types))
        types.update(zip(op.outputs, ops[-1].types, strict=True))
    return replace(graph, ops=tuple(ops))


def is_pure(op: Op | OpaqueOp) -> TypeGuard[Op]:
    """Whether an op only computes its outputs, so that it may be moved or left out."""
    if not isinstance(op, Op):
        return False
    return bool(op.outputs) if op.graph is None else all(map(is_pure, op.graph.ops))


def depth_first(ops: Sequence[Op], outputs: Sequence[str]) -> list[Op]:
    """The pure ops that the outputs need, each as late as it can be."""
    maker = {name: op for op in ops for name in op.outputs}
    done: dict[Op, None] = {}
    stack = [(maker[name], False) for name in reversed(outputs) if name in maker]
    while stack:
        op, ready = stack.pop()
        if ready:
            done[op] = None
        elif op not in done:
            stack.append((op, True))
            stack += [(maker[name], False) for name in reversed(op.inputs) if name in maker]
    return list(done)


def canonical(
    inputs: Iterable[str], ops: Sequence[Op | OpaqueOp], outputs: Sequence[str]
) -> list[object]:
    """The ops with numbers in place of names, so that `==` can compare two nets.

    The order of the ops counts only if some have side effects.
    """
    made = [name for op in ops for name in op.outputs]
    pure = list(filter(is_pure, ops))
    if len(pure) == len(ops) and len(set(made)) == len(made):
        ops = depth_first(pure, outputs)
    numbers: dict[str, object] = {name: ("input", n) for n, name in enumerate(inputs)}
    form: list[object] = []
    for op in ops:
        if not isinstance(op, Op):
            form.append((op.action, [numbers[name] for name in op.inputs], len(op.outputs)))
        else:
            operands = [
                numbers[o] if isinstance(o, str) else o if isinstance(o, Constant) else repr(o)
                for o in op.operands
            ]
            if op.function == "alias":
                numbers[op.outputs[0]] = operands[0]
                continue
            inner = op.graph and canonical_graph(op.graph)
            form.append((op.function, operands, op.options, len(op.outputs), inner))
        numbers |= {name: (len(form), n) for n, name in enumerate(op.outputs)}
    return [*form, [numbers[name] for name in outputs]]


def signature(graph: Graph) -> list[object]:
    return [list(graph.inputs.values()), *map(structures.describe, (graph.takes, graph.gives))]


def canonical_graph(graph: Graph) -> list[object]:
    return [signature(graph), canonical(graph.inputs, graph.ops, graph.outputs)]
