"""Runs a graph by plans: one for each shape of input, on scratch memory that each thread has."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from dataworkers.assembly.memory import Recycler, aligned_empty
from dataworkers.nets.optimizer.facts import Fact
from dataworkers.nets.optimizer.layout import in_output_layout
from dataworkers.nets.optimizer.plan import MemoryPlan, make_plan
from dataworkers.nets.optimizer.verify import verify
from dataworkers.nets.optimizer.writer import LARGE, Writer
from dataworkers.nets.tracing.functions import Array, Shape
from dataworkers.nets.tracing.graph import Compiled, Graph, define
from dataworkers.nets.tracing.rewriting import inlined

_MOST_PLANS, _MOST_SHAPES = 32, 4096

_InputsKey = tuple[object, ...]  # The shape, strides and dtype of each input.


class _Scratch(threading.local):
    """One thread's scratch memory, and its functions, which hold views of that memory."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.functions: dict[_InputsKey, Compiled] = {}


class Program:
    """Runs a graph by the plan that fits its inputs, which it makes on first use.

    Threads share the compiled plans, and each binds them to its own scratch memory.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._rewritten = in_output_layout(inlined(graph))
        self._scratch = _Scratch()
        self._outputs = Recycler(exact=True)
        self._written: dict[_InputsKey, tuple[int, Writer, CodeType]] = {}

    def __reduce__(self) -> tuple[type[Program], tuple[Graph]]:
        return Program, (self.graph,)

    def plan(self, arrays: Sequence[Array]) -> MemoryPlan:
        plan = make_plan(self._rewritten, arrays)
        verify(plan)
        return plan

    def known(self, arrays: Sequence[object]) -> Compiled | None:
        """The function for inputs like ones that this thread has run, and so checked, before."""
        key = [type(a) is np.ndarray and (a.shape, a.strides, a.dtype) for a in arrays]
        return self._scratch.functions.get(tuple(key))

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Run the graph on inputs that the caller has checked."""
        if not all(array.size for array in arrays):
            return self.graph.run(arrays)
        return (self.known(arrays) or self._prepare(arrays))(*arrays)

    def _prepare(self, arrays: Sequence[Array]) -> Compiled:
        """Make this thread's function for inputs like these, and their plan if there is none."""
        key, scratch = tuple((a.shape, a.strides, a.dtype) for a in arrays), self._scratch
        if len(scratch.functions) >= _MOST_SHAPES:
            scratch.functions.clear()
        if (written := self._written.get(key)) is None:
            if len(self._written) >= _MOST_PLANS:
                # Shapes keep changing, so a plan for small inputs would not pay for itself.
                if sum(array.nbytes for array in arrays) < LARGE:
                    return scratch.functions.setdefault(key, self.graph.function)
                self._written, scratch.functions = {}, {}
            plan = self.plan(arrays)
            writer = Writer(plan)
            code = compile(writer.source(), "<dataworkers plan>", "exec")
            written = self._written[key] = (plan.scratch_bytes, writer, code)
        size, writer, code = written
        if size > len(scratch.memory):
            scratch.functions.clear()
            scratch.memory = aligned_empty((size,), np.dtype(np.uint8))
        outputs = self._outputs  # If `allocate` held `self`, that would make a cycle.

        def allocate(fact: Fact) -> Array:
            return _laid_out(fact, fact.shape, outputs.empty if fact.nbytes >= LARGE else np.empty)

        variables = {**writer.constants, "allocate": allocate}
        for variable, (allocation, shape) in writer.scratch.items():
            view = functools.partial[Array](np.ndarray, buffer=scratch.memory[allocation.offset :])
            variables[variable] = _laid_out(allocation.fact, shape, view)
        function = scratch.functions[key] = define(code, "run", variables)
        return function


def _laid_out(fact: Fact, shape: Shape, make: Callable[[Shape, np.dtype[Any]], Array]) -> Array:
    """An array from `make`, whose axes lie in memory in the order that `fact` gives."""
    if fact.contiguous:
        return make(shape, fact.dtype)
    array = make(tuple(shape[axis] for axis in fact.axes), fact.dtype)
    return array.transpose([fact.axes.index(axis) for axis in range(len(shape))])
