"""Writes a plan as one straight Python function, so that a small batch pays for no interpreter."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dataworkers.nets.optimizer.layout import is_exact
from dataworkers.nets.optimizer.plan import Home, MemoryPlan
from dataworkers.nets.optimizer.tiles import FILLED_BY_ASSIGNMENT, Segment, can_fill
from dataworkers.nets.tracing.graph import Constant, Op, Operand, last_uses

LARGE = 2**20  # bytes; below this, NumPy allocates an output sooner than it can be recycled
_LONG_LOOP = 512  # elements; a constant is repeated until NumPy's inner loop is this long
_SMALL_ARRAY = 2**15  # elements; up to here, to the whole shape, which spares NumPy an iterator


class Writer:
    """The function's globals are `constants`, `allocate`, and an array for each of `scratch`."""

    def __init__(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._numbers = {name: number for number, name in enumerate(plan.facts)}
        self._firsts: dict[Home, str] = {}
        for name, home in plan.homes.items():
            self._firsts.setdefault(home, name)
        self._finished = last_uses(plan.ops, plan.graph.outputs)
        self.constants: dict[str, object] = {}
        self.scratch: dict[str, tuple[Home, tuple[int, ...]]] = {}

    def source(self) -> str:
        plan = self._plan
        lines = [
            line for run in plan.runs for line in (self._tiled if run.rows else self._whole)(run)
        ]
        lines.append(f"return [{', '.join(map(self._variable, plan.graph.outputs))}]")
        head = f"def run({', '.join(map(self._variable, plan.graph.inputs))}):"
        return "\n    ".join([head, *lines])

    def _variable(self, name: str, rows: int | None = None) -> str:
        """Of a whole value, or of `rows` rows of it."""
        home, plan = self._plan.homes.get(name), self._plan
        rows = rows if plan.graph.types[name].varying else None
        variable = f"v{self._numbers[self._firsts[home] if home else name]}" + (
            f"_{rows}" if rows else ""
        )
        if home is not None and home.offset is not None and bool(rows) == bool(home.tile_rows):
            self.scratch[variable] = (home, (rows or home.fact.shape[0], *home.fact.shape[1:]))
        return variable

    def _constant(self, value: Any) -> str:
        self.constants[f"c{len(self.constants)}"] = value
        return f"c{len(self.constants) - 1}"

    def _allocation(self, name: str) -> Iterator[str]:
        home = self._plan.homes.get(name)
        if home is not None and home.offset is None and self._firsts[home] == name:
            yield f"{self._variable(name)} = allocate({self._constant(home.fact)})"

    def _whole(self, run: Segment) -> Iterator[str]:
        for number in range(run.first, run.stop):
            op = self._plan.ops[number]
            allocation = [line for name in op.outputs for line in self._allocation(name)]
            small = bool(allocation) and self._plan.facts[op.outputs[0]].nbytes < LARGE
            yield from [] if small else allocation
            yield self._statement(op, None, fill=not small)
            yield from self._release(self._finished[number], None)

    def _tiled(self, run: Segment) -> Iterator[str]:
        plan, ops = self._plan, self._plan.ops[run.first : run.stop]
        made = [name for op in ops for name in op.outputs]
        outside = [
            n for op in ops for n in op.inputs if n not in made and plan.graph.types[n].varying
        ]
        whole = [name for name in made if name in plan.homes and not plan.homes[name].tile_rows]
        for name in whole:
            yield from self._allocation(name)
        total, size = plan.facts[(outside + whole + made)[0]].shape[0], run.rows or 1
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
        for op in views:  # once more, of all the rows, for what follows
            root = plan.facts[op.outputs[0]].root
            if root in whole or root not in made:
                yield self._statement(op, None)
        finished = [name for names in self._finished[run.first : run.stop] for name in names]
        yield from self._release([name for name in finished if name not in made], None)

    def _release(self, names: list[str], rows: int | None) -> Iterator[str]:
        if loose := [name for name in names if name not in self._plan.homes]:
            yield f"del {', '.join(self._variable(name, rows) for name in loose)}"

    def _statement(self, op: Op, rows: int | None, fill: bool = True) -> str:
        def text_of(operand: Operand) -> str:
            if isinstance(operand, Constant):
                return self._constant(operand.array)
            return self._variable(str(operand), rows)

        if not op.outputs:
            return op.source(text_of)
        (name,), op = op.outputs, self._with_quicker_constants(op, rows)
        target = self._variable(name, rows)
        if not fill or name not in self._plan.homes:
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
        alike = all(f.contiguous and f[:2] == result[:2] for f in arrays) and result.contiguous
        if not (
            alike
            and arrays
            and result.shape
            and result.nbytes
            and is_exact(op, self._plan.graph.types)
        ):
            return op
        shape = (rows or result.shape[0], *result.shape[1:])

        def quicker(operand: Operand) -> Operand:
            if (
                type(operand) in (int, float)
                and result.dtype.kind == "f"
                and "dtype" not in op.options
            ):
                with np.errstate(all="ignore"):
                    return Constant(np.array(operand, result.dtype))
            if not isinstance(operand, Constant) or not (array := operand.array).ndim:
                return operand
            if math.prod(shape) <= _SMALL_ARRAY:
                return Constant(np.broadcast_to(array, shape))
            sizes = list((1,) * (len(shape) - array.ndim) + array.shape)
            for axis in range(len(shape) - 1, 0, -1):
                if sizes[-1] == 1 and axis == len(shape) - 1:
                    break  # NumPy has a quick loop for one number
                if (
                    math.prod(shape[axis + 1 :]) < _LONG_LOOP
                    and math.prod(sizes) * shape[axis] <= _SMALL_ARRAY
                ):
                    sizes[axis] = shape[axis]
            return Constant(np.broadcast_to(array, sizes))

        return replace(op, operands=tuple(map(quicker, op.operands)))
