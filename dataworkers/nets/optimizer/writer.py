"""Writes a plan as one straight Python function, so that a small batch pays for no interpreter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dataworkers.nets.optimizer.facts import Fact
from dataworkers.nets.optimizer.layout import is_exact
from dataworkers.nets.optimizer.plan import Allocation, MemoryPlan
from dataworkers.nets.optimizer.tiles import FILLED_BY_ASSIGNMENT, Segment, can_fill
from dataworkers.nets.tracing.functions import Array, Shape
from dataworkers.nets.tracing.graph import Constant, Op, Operand, last_uses

LARGE = 2**20  # Below this many bytes, NumPy allocates an output sooner than it can be recycled.
_LONG_LOOP = 512  # A constant is repeated until NumPy's inner loop has this many elements.
_SMALL_ARRAY = 2**15  # A constant is repeated to at most this many elements.


class Writer:
    """Writes the source of the function that runs a plan.

    The function's globals are `constants`, `allocate`, and an array for each of `scratch`.
    """

    def __init__(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._numbers = {name: number for number, name in enumerate(plan.facts)}
        self._firsts: dict[Allocation, str] = {}
        for name, allocation in plan.allocations.items():
            self._firsts.setdefault(allocation, name)
        self._finished = last_uses(plan.ops, plan.graph.outputs)
        self.constants: dict[str, object] = {}
        self.scratch: dict[str, tuple[Allocation, Shape]] = {}

    def source(self) -> str:
        plan = self._plan
        lines: list[str] = []
        for segment in plan.segments:
            lines += self._tiled(segment) if segment.rows else self._whole(segment)
        lines.append(f"return [{', '.join(map(self._variable, plan.graph.outputs))}]")
        head = f"def run({', '.join(map(self._variable, plan.graph.inputs))}):"
        return "\n    ".join([head, *lines])

    def _variable(self, name: str, rows: int | None = None) -> str:
        """The variable that holds a whole value, or a tile of `rows` rows of it."""
        allocation = self._plan.allocations.get(name)
        rows = rows if self._plan.graph.types[name].varying else None
        number = self._numbers[self._firsts[allocation] if allocation else name]
        variable = f"v{number}_{rows}" if rows else f"v{number}"
        if (
            allocation
            and allocation.offset is not None
            and bool(rows) == bool(allocation.tile_rows)
        ):
            shape = allocation.fact.shape
            self.scratch[variable] = (allocation, (rows or shape[0], *shape[1:]))
        return variable

    def _constant(self, value: Array | Fact) -> str:
        self.constants[f"c{len(self.constants)}"] = value
        return f"c{len(self.constants) - 1}"

    def _allocate(self, name: str) -> Iterator[str]:
        allocation = self._plan.allocations.get(name)
        if (
            allocation is not None
            and allocation.offset is None
            and self._firsts[allocation] == name
        ):
            yield f"{self._variable(name)} = allocate({self._constant(allocation.fact)})"

    def _whole(self, segment: Segment) -> Iterator[str]:
        for number in range(segment.first, segment.stop):
            op = self._plan.ops[number]
            allocating = [line for name in op.outputs for line in self._allocate(name)]
            small = bool(allocating) and self._plan.facts[op.outputs[0]].nbytes < LARGE
            if not small:
                yield from allocating
            yield self._statement(op, None, fill=not small)
            yield from self._release(self._finished[number], None)

    def _tiled(self, segment: Segment) -> Iterator[str]:
        plan, ops = self._plan, self._plan.ops[segment.first : segment.stop]
        made = [name for op in ops for name in op.outputs]
        used = [name for op in ops for name in op.inputs]
        outside = [name for name in used if name not in made and plan.graph.types[name].varying]
        whole = [
            name
            for name in made
            if name in plan.allocations and not plan.allocations[name].tile_rows
        ]
        for name in whole:
            yield from self._allocate(name)
        total, size = plan.facts[(outside + whole + made)[0]].shape[0], segment.rows or 1
        rest = total % size
        for rows, starts in (
            (size, f"range(0, {total - rest}, {size})"),
            (rest, f"[{total - rest}]"),
        ):
            if not rows:
                continue
            yield f"for start in {starts}:"
            pairs = {self._variable(name, rows): self._variable(name) for name in outside + whole}
            for tile, source in pairs.items():
                yield f"    {tile} = {source}[start : start + {rows}]"
            for op, finished in zip(ops, last_uses(ops, ()), strict=True):
                yield f"    {self._statement(op, rows)}"
                yield from (f"    {line}" for line in self._release(finished, rows))
            yield from self._release(list(dict.fromkeys(outside)), rows)
        views = [op for op in ops for name in op.outputs if plan.facts[name].root != name]
        for op in views:  # Later ops need these views of all the rows, not of the last tile.
            root = plan.facts[op.outputs[0]].root
            if root in whole or root not in made:
                yield self._statement(op, None)
        finished = [
            name for names in self._finished[segment.first : segment.stop] for name in names
        ]
        yield from self._release([name for name in finished if name not in made], None)

    def _release(self, names: list[str], rows: int | None) -> Iterator[str]:
        if unplanned := [name for name in names if name not in self._plan.allocations]:
            yield f"del {', '.join(self._variable(name, rows) for name in unplanned)}"

    def _statement(self, op: Op, rows: int | None, fill: bool = True) -> str:
        def text_of(operand: Operand) -> str:
            if isinstance(operand, Constant):
                return self._constant(operand.array)
            return self._variable(str(operand), rows)

        if not op.outputs:
            return op.source(text_of)
        (name,), op = op.outputs, self._with_quicker_constants(op, rows)
        target = self._variable(name, rows)
        if not fill or name not in self._plan.allocations:
            return f"{target} = {op.source(text_of)}"
        if not can_fill(op):
            return f"{target}[...] = {op.source(text_of)}"
        if op.function in FILLED_BY_ASSIGNMENT:
            operand = text_of(op.operands[0])
            shaped = target if op.function == "astype" else f"{target}.reshape({operand}.shape)"
            return f"{shaped}[...] = {operand}"
        return op.source(text_of, target)

    def _with_quicker_constants(self, op: Op, rows: int | None) -> Op:
        """The same numbers, in a form that NumPy need not convert or broadcast."""
        facts, result = self._plan.facts, self._plan.facts[op.outputs[0]]
        arrays = [facts[name] for name in op.inputs]
        alike = result.contiguous and all(
            fact.contiguous and (fact.shape, fact.dtype) == (result.shape, result.dtype)
            for fact in arrays
        )
        has_elements = bool(arrays and result.shape and result.nbytes)
        if not (alike and has_elements and is_exact(op, self._plan.graph.types)):
            return op
        shape = (rows or result.shape[0], *result.shape[1:])
        converts_numbers = result.dtype.kind == "f" and "dtype" not in op.options

        def quicker(operand: Operand) -> Operand:
            if converts_numbers and type(operand) in (int, float):
                with np.errstate(all="ignore"):
                    return Constant(np.array(operand, result.dtype))
            if isinstance(operand, Constant) and operand.array.ndim:
                return Constant(_repeated(operand.array, shape))
            return operand

        return replace(op, operands=tuple(map(quicker, op.operands)))


def _repeated(array: Array, shape: Shape) -> Array:
    """A constant, broadcast as far towards `shape` as makes NumPy's loop quicker."""
    if math.prod(shape) <= _SMALL_ARRAY:  # With equal shapes, NumPy needs no iterator.
        return np.broadcast_to(array, shape)
    sizes = list((1,) * (len(shape) - array.ndim) + array.shape)
    if sizes[-1] != 1:  # NumPy already has a quick loop for one number.
        for axis in range(len(shape) - 1, 0, -1):
            loop_is_short = math.prod(shape[axis + 1 :]) < _LONG_LOOP
            if loop_is_short and math.prod(sizes) * shape[axis] <= _SMALL_ARRAY:
                sizes[axis] = shape[axis]
    return np.broadcast_to(array, sizes)
