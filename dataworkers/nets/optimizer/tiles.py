"""Finds the ops that can run on a tile, which is a few rows, while that is in the cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from dataworkers.nets.optimizer.facts import Fact, Facts
from dataworkers.nets.optimizer.layout import is_exact
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Constant, Graph, Op, target_of

FILLED_BY_ASSIGNMENT = ("astype", "contiguous", "reshape")  # `out[...] = operand` does these.
TILE_BYTES = 2**17
# Functions such as mean and pad spend microseconds in Python, so their tiles are this much larger.
_FOR_SLOW_CALLS = 16


class Segment(NamedTuple):
    """The consecutive ops `first:stop`, which run on the same rows at a time."""

    first: int
    stop: int
    rows: int | None  # The rows in a tile, or None if the segment is not tiled.


def can_fill(op: Op) -> bool:
    """Whether an op can write its result into a given array."""
    return functions.takes_out(op.function) or op.function in FILLED_BY_ASSIGNMENT


class Tiling:
    """Knows which ops compute each row from that row alone, and so can be tiled."""

    def __init__(self, graph: Graph, facts: Facts) -> None:
        self._graph, self._facts = graph, facts
        sizes = [facts[n].shape[axis] for n, kind in graph.inputs.items() for axis in kind.varying]
        self._batch_size = sizes[0] if sizes else None
        # A value is aligned if each of its rows lies in the same row of its root.
        self.aligned = {name for name, fact in facts.items() if fact.root == name}
        for op in graph.ops:
            if op.outputs and self._keeps_rows(op) and self.aligned.issuperset(op.inputs):
                self.aligned.update(op.outputs)
        self.roots_with_mixed_rows = {
            fact.root for name, fact in facts.items() if name not in self.aligned
        }

    def can_tile(self, op: Op) -> bool:
        if not op.outputs:
            root = self._facts[op.inputs[0]].root
            if root in self.roots_with_mixed_rows or root in self._graph.inputs:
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
        return op.function != "matmul"  # BLAS adds in another order for another size.

    def _rows_are_outermost(self, fact: Fact) -> bool:
        return fact.axes[0] == 0 and fact.shape[0] == self._batch_size and fact.nbytes > 0

    def _keeps_bits(self, op: Op) -> bool:
        """Whether an op rounds floats in a tile exactly as it does in the whole array."""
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

    def segments(self, ops: Sequence[Op]) -> list[Segment]:
        segments, first = [], 0
        for tileable, group in itertools.groupby(ops, self.can_tile):
            own = list(group)
            rows = self._tile_rows(own) if tileable else None
            segments.append(Segment(first, first + len(own), rows))
            first += len(own)
        return segments

    def _tile_rows(self, ops: Sequence[Op]) -> int | None:
        """Choose the rows in a tile for these ops.

        It returns None if tiles would not pay, as only one op does any work or the rows are too
        few.
        """
        types, facts = self._graph.types, self._facts
        working = [op for op in ops if all(facts[name].root == name for name in op.outputs)]
        if len(working) < 2:
            return None
        names = [n for op in working for n in (*op.inputs, *op.outputs) if types[n].varying]
        widest = max((facts[name] for name in names), key=lambda fact: fact.nbytes)
        slow = not all(can_fill(op) or not op.outputs for op in working)
        size, fewest_tiles = (TILE_BYTES * _FOR_SLOW_CALLS, 4) if slow else (TILE_BYTES, 2)
        rows = max(1, size * widest.shape[0] // widest.nbytes)
        return rows if widest.shape[0] >= fewest_tiles * rows else None
