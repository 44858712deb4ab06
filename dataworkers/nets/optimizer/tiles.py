"""Finds the runs of ops that can be done a few rows at a time, while those are in the cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dataworkers.nets.optimizer.layout import is_exact
from dataworkers.nets.optimizer.rehearsal import Fact, Facts
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Constant, Graph, Op, target_of

FILLED_BY_ASSIGNMENT = ("astype", "contiguous", "reshape")  # `out[...] = operand` does these.
TILE_BYTES = 2**17
_FOR_SLOW_CALLS = 16  # times larger, as mean, pad and their like spend microseconds in Python


class Segment(NamedTuple):
    first: int
    stop: int
    rows: int | None  # in a tile; None if it is not tiled


def can_fill(op: Op) -> bool:
    """Whether it can write its result into a given array."""
    return functions.takes_out(op.function) or op.function in FILLED_BY_ASSIGNMENT


class Tiling:
    """Which values and ops keep each row to itself."""

    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._graph, self._facts = graph, facts
        sizes = [facts[n].shape[axis] for n, kind in graph.inputs.items() for axis in kind.varying]
        self._batch_size = sizes[0] if sizes else None
        # Row r of these is in row r of their root.
        self.aligned = {name for name, fact in facts.items() if fact.root == name}
        for op in graph.ops:
            if op.outputs and self._keeps_rows(op) and self.aligned.issuperset(op.inputs):
                self.aligned.update(op.outputs)
        self.tangled = {fact.root for name, fact in facts.items() if name not in self.aligned}

    def can_tile(self, op: Op) -> bool:
        if not op.outputs:
            root = self._facts[op.inputs[0]].root
            if root in self.tangled or root in self._graph.inputs:
                return False
        return self._keeps_rows(op) and self._keeps_bits(op)

    def _keeps_rows(self, op: Op) -> bool:
        types, facts = self._graph.types, self._facts
        subject = target_of(op)
        varying = [name for name in (subject, *op.inputs) if types[name].varying]
        if subject not in varying or not all(
            types[name].batch_major and self._rows_are_outermost(facts[name]) for name in varying
        ):
            return False
        if "index" in op.options:
            index, ndim = op.options["index"], types[op.inputs[0]].ndim
            return functions.by_axis(index, ndim)[:1] == [functions.WHOLE]
        if op.function == "take":
            return len(varying) == 2
        return op.function != "matmul"  # BLAS adds in another order for another size

    def _rows_are_outermost(self, fact: Fact) -> bool:
        return fact.axes[0] == 0 and fact.shape[0] == self._batch_size and fact.nbytes > 0

    def _keeps_bits(self, op: Op) -> bool:
        facts, name = self._facts, op.function
        result = facts[target_of(op)]
        if name in functions.REDUCTIONS:
            operand = facts[op.inputs[0]]
            return result.dtype.kind in "biu" or (
                operand.contiguous and operand.dtype == result.dtype
            )
        if is_exact(op, self._graph.types) or (name != "pow" and name not in functions.UFUNCS):
            return True
        arrays = [facts[name] for name in op.inputs if facts[name].shape]
        tables = any(isinstance(o, Constant) and o.array.ndim for o in op.operands)
        return not tables and all(f.contiguous and f.shape == result.shape for f in arrays)

    def runs(self, ops: Sequence[Op]) -> list[Segment]:
        types, facts = self._graph.types, self._facts
        runs: list[Segment] = []
        for tileable, group in itertools.groupby(ops, self.can_tile):
            own, first, rows = list(group), runs[-1].stop if runs else 0, None
            working = [op for op in own if all(facts[name].root == name for name in op.outputs)]
            if tileable and len(working) > 1:
                names = [n for op in working for n in (*op.inputs, *op.outputs) if types[n].varying]
                widest = max((facts[name] for name in names), key=lambda fact: fact.nbytes)
                slow = not all(can_fill(op) or not op.outputs for op in working)
                size, fewest = (TILE_BYTES * _FOR_SLOW_CALLS, 4) if slow else (TILE_BYTES, 2)
                rows = max(1, size * widest.shape[0] // widest.nbytes)
                rows = rows if widest.shape[0] >= fewest * rows else None
            runs.append(Segment(first, first + len(own), rows))
        return runs
