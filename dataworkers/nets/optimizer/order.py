"""Chooses an order of ops that keeps few bytes alive."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from dataworkers.nets.optimizer.ranges import Lifetime, peak
from dataworkers.nets.optimizer.rehearsal import Facts
from dataworkers.nets.tracing.graph import Graph, Op
from dataworkers.nets.tracing.rewriting import depth_first


def lives(ops: Sequence[Op], outputs: Sequence[str], facts: Facts) -> dict[str, Lifetime]:
    """Of each value that an op allocates. Its views keep it alive, and outputs never die."""
    last = {facts[name].root: n for n, op in enumerate(ops) for name in (*op.inputs, *op.outputs)}
    last |= {facts[name].root: len(ops) for name in outputs}
    return {
        name: Lifetime(number, last[name], facts[name].nbytes)
        for number, op in enumerate(ops)
        for name in op.outputs
        if facts[name].root == name
    }


def _prerequisites(graph: Graph, facts: Facts) -> dict[Op, set[Op]]:
    """A write keeps its place among the uses of its memory. Inputs may all share theirs."""
    maker = {name: op for op in graph.ops for name in op.outputs}
    last_write: dict[str | None, Op] = {}
    reads: dict[str | None, list[Op]] = collections.defaultdict(list)  # since that write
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
    """Always the op that adds the least, counting what it frees."""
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
        op = min(reversed(ready), key=growth)  # of equals, the one that goes on with the last op
        ready.remove(op)
        order.append(op)
        users.subtract(roots[op])
        for follower in followers[op]:
            needs[follower].remove(op)
            if not needs[follower]:
                ready.append(follower)
    return order


def schedule(graph: Graph, facts: Facts) -> list[Op]:
    orders = [list(graph.ops), _greedy(graph, facts)]
    if not graph.has_writes:
        orders.append(depth_first(graph.ops, graph.outputs))
    return min(orders, key=lambda ops: peak(list(lives(ops, graph.outputs, facts).values())))
