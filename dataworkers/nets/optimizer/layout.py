"""Moves a final transpose to the front, so that the arithmetic runs in the output's layout."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Constant, Graph, Op, Operand, Type
from dataworkers.nets.tracing.rewriting import UniqueNames, retyped

# IEEE 754 fixes every bit of these functions' results. The others may round differently in
# another layout, for which NumPy picks another loop.
_EXACT = frozenset(
    """astype add subtract multiply divide negative positive absolute square sqrt reciprocal floor
    ceil rint trunc sign equal not_equal less less_equal greater greater_equal isnan isinf
    isfinite""".split()  # noqa: SIM905
)
_LONG_ENOUGH = 32  # With fewer elements in NumPy's inner loop, the move would not pay.


def is_exact(op: Op, types: Mapping[str, Type]) -> bool:
    """Whether an op works on each element alone, and gives the same bits in any layout."""
    if op.function != "astype" and op.function not in functions.UFUNCS:
        return False
    kinds = {types[name].dtype.kind for name in (*op.inputs, *op.outputs)}
    kinds |= {o.array.dtype.kind for o in op.operands if isinstance(o, Constant)}
    return "c" not in kinds and (op.function in _EXACT or "f" not in kinds)


def in_output_layout(graph: Graph) -> Graph:
    """Return an equal graph, with each transpose moved to the front where that pays."""
    if graph.has_writes:
        return graph
    for name in [op.outputs[0] for op in graph.ops if op.function == "transpose"]:
        graph = _moved_to_front(graph, next(op for op in graph.ops if op.outputs == (name,)))
    return graph


def _moved_to_front(graph: Graph, transpose: Op) -> Graph:
    """`graph` with `transpose` applied to the operands of the exact ops that lead only to it."""
    users: dict[str, list[Op | None]] = collections.defaultdict(list)  # None is the caller.
    for op in graph.ops:
        for name in op.inputs:
            users[name].append(op)
    for name in graph.outputs:
        users[name].append(None)
    axes, types = transpose.options["axes"], graph.types
    sizes = transpose.types[0].shapes[0]
    if (
        not sizes
        or sizes[-1] < _LONG_ENOUGH
        or not all(map(_fixes_layout, users[transpose.outputs[0]]))
    ):
        return graph
    chain = {transpose}
    for op in reversed(graph.ops):
        inside = all(user in chain for user in users[op.outputs[0]])
        if inside and is_exact(op, types) and op.types[0].ndim == len(axes):
            chain.add(op)
    if len(chain) == 1:
        return graph
    names, transposed = UniqueNames(types), {name for op in chain for name in op.outputs}

    def rewritten(op: Op) -> Iterator[Op]:
        operands: list[Operand] = []
        for operand in op.operands:
            if isinstance(operand, Constant) and (array := operand.array).ndim:
                wide = array.reshape((1,) * (len(axes) - array.ndim) + array.shape)
                operand = Constant(np.ascontiguousarray(wide.transpose(axes)))
            elif isinstance(operand, str) and operand not in transposed and types[operand].ndim:
                index = (*[None] * (len(axes) - types[operand].ndim), "...")
                widened, result = names.fresh(operand), names.fresh(operand)
                yield Op("getitem", (operand,), {"index": index}, (widened,), ())
                yield Op("transpose", (widened,), {"axes": axes}, (result,), ())
                operand = result
            operands.append(operand)
        if op is transpose:
            yield replace(op, function="alias", options={})
        else:
            yield replace(op, operands=tuple(operands), options=op.options | {"order": "C"})

    ops = [new for op in graph.ops for new in (rewritten(op) if op in chain else [op])]
    return retyped(replace(graph, ops=tuple(ops)))


def _fixes_layout(op: Op | None) -> bool:
    """Whether an op's result has the same layout, whatever its operand's."""
    if op is None:
        return False
    return op.function == "contiguous" or (op.function == "astype" and op.options["order"] == "C")
