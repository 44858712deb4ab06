"""Chooses an order of ops that keeps few bytes alive."""

from __future__ import annotations

import collections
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


def _prerequisites(graph: Graph, facts: Facts) -> dict[Op, set[Op]]:
    """For each op, those that must run before it.

    A write keeps its place among the other uses of the same memory. All inputs count as one
    memory, None, because the caller may pass views of one array.
    """
    maker = {name: op for op in graph.ops for name in op.outputs}
    last_write: dict[str | None, Op] = {}
    reads: dict[str | None, list[Op]] = collections.defaultdict(list)  # Those since the last write.
    needs = {}
    for op in graph.ops:
        memories = [None if (root := facts[n].root) in graph.inputs else root for n in op.inputs]
        needs[op] = {maker[name] for name in op.inputs if name in maker}
        needs[op].update(last_write[memory] for memory in memories if memory in last_write)
        if not op.outputs:
            needs[op].update(reads.pop(memories[0], ()))
            last_write[memories[0]] = op
        for memory in memories:
            reads[memory].append(op)
    return needs


def _greedy(graph: Graph, facts: Facts) -> list[Op]:
    """The order that always takes the op which adds the fewest bytes, less those that it frees."""
    needs = _prerequisites(graph, facts)
    roots = {op: {facts[name].root for name in op.inputs} for op in graph.ops}
    users = collections.Counter(root for own in roots.values() for root in own)
    users.update([*graph.inputs, *(facts[name].root for name in graph.outputs)])
    followers = collections.defaultdict(list)
    for op in graph.ops:
        for need in needs[op]:
            followers[need].append(op)

    def growth(op: Op) -> int:
        made = sum(facts[name].nbytes for name in op.outputs if facts[name].root == name)
        return made - sum(facts[root].nbytes for root in roots[op] if users[root] == 1)

    ready, order = [op for op in graph.ops if not needs[op]], []
    while ready:
        # A tie goes to the op that became ready last, which continues the current chain.
        op = min(reversed(ready), key=growth)
        ready.remove(op)
        order.append(op)
        users.subtract(roots[op])
        for follower in followers[op]:
            needs[follower].remove(op)
            if not needs[follower]:
                ready.append(follower)
    return order


def schedule(graph: Graph, facts: Facts) -> list[Op]:
    """Of a few candidate orders, the one with the lowest peak of memory."""
    orders = [list(graph.ops), _greedy(graph, facts)]
    if not graph.has_writes:
        orders.append(depth_first(graph.ops, graph.outputs))
    return min(orders, key=lambda ops: peak(list(lifetimes(ops, graph.outputs, facts).values())))
