"""Chooses an order of ops that keeps few bytes alive."""

from __future__ import annotations

from collections.abc import Sequence

from dataworkers.nets.optimizer.facts import Facts
from dataworkers.nets.optimizer.ranges import Lifetime, peak
from dataworkers.nets.tracing.graph import Graph, Op
from dataworkers.nets.tracing.rewriting import depth_first


def lifetimes(ops: Sequence[Op], outputs: Sequence[str], facts: Facts) -> dict[str, Lifetime]:
    """The lifetime of each value that an op allocates.

    A value is needed for as long as any view of it is, and an output beyond the last op.
    """
    last = {facts[name].root: n for n, op in enumerate(ops) for name in (*op.inputs, *op.outputs)}
    last |= {facts[name].root: len(ops) for name in outputs}
    return {
        name: Lifetime(number, last[name], facts[name].nbytes)
        for number, op in enumerate(ops)
        for name in op.outputs
        if facts[name].root == name
    }


def schedule(graph: Graph, facts: Facts) -> list[Op]:
    """The traced order or the one that makes each value last, whichever needs less memory."""
    orders = [list(graph.ops)]
    if not graph.has_writes:  # A write must keep its place among the other ops.
        orders.append(depth_first(graph.ops, graph.outputs))
    return min(orders, key=lambda ops: peak(list(lifetimes(ops, graph.outputs, facts).values())))
