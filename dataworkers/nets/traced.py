"""A net's traced ops as one step: it checks the inputs, and runs them plainly or by a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dataworkers.nets.optimizer.plan import Memory
from dataworkers.nets.optimizer.program import Program
from dataworkers.nets.tracing import functions, structures
from dataworkers.nets.tracing.functions import Array
from dataworkers.nets.tracing.graph import Graph
from dataworkers.nets.tracing.inference import check_inputs
from dataworkers.nets.tracing.tracer import Tracer


class Traced:
    """Runs a whole graph as one step of a net."""

    def __init__(self, graph: Graph, optimised: bool) -> None:
        self.inputs, self.outputs = tuple(graph.inputs), graph.outputs
        self._graph = graph
        self._program = Program(graph) if optimised else None
        # How many arguments it takes, if each is one array. Such a call needs no flattening.
        self._bare_arguments = len(self.inputs) if graph.takes.flat else None

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """Run the graph on arguments nested like the function's, and nest the results alike."""
        graph, program = self._graph, self._program
        arrays: Sequence[Any] = arguments
        if len(arguments) != self._bare_arguments:
            arrays = self._flatten(arguments, graph.name)
        results = ((program and program.known(arrays)) or self.run)(*arrays)
        return results[0] if graph.gives.kind is None else graph.gives.build(results)

    def _flatten(self, arguments: Sequence[Any], name: str) -> list[Any]:
        # As a `transform`, a function of several arguments gets them in one tuple.
        several = len(self._graph.takes.keys) > 1 and len(arguments) == 1
        if several and isinstance(arguments[0], (tuple, list)):
            arguments = arguments[0]
        return structures.flatten(self._graph.takes, arguments, f"net {name!r}")

    def run(self, *arrays: Any) -> Sequence[Array | Tracer]:
        """Run the graph on one array for each input. Inside another trace, record the call."""
        for array in arrays:
            if isinstance(array, Tracer):
                return array.call(self._graph, arrays)
        return (self._program or self._graph).run(self._checked(arrays))

    def memory(self, arguments: Sequence[Any], name: str) -> Memory:
        assert self._program is not None
        return self._program.plan(self._checked(self._flatten(arguments, name))).memory

    def _checked(self, given: Sequence[object]) -> list[Array]:
        for name, array in zip(self.inputs, given, strict=True):
            if not functions.is_plain_array(array):
                raise TypeError(
                    f"input {name!r} of net {self._graph.name!r} must be a NumPy array, "
                    f"{self._graph.inputs[name]}, not a {type(array).__name__}"
                )
        arrays = list(map(np.asarray, given))
        check_inputs(self._graph, [a.dtype for a in arrays], [a.shape for a in arrays])
        return arrays

    def __str__(self) -> str:
        return f"{self._graph.name}({', '.join(self.inputs)})"
