"""Runs a graph, on two rows if it can, to see which values are views and how the rest are laid out.

A plan keeps those layouts, because the order in which NumPy adds floats depends on them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.strides import copy_with_strides
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.functions import Array, Shape
from dataworkers.nets.tracing.graph import Graph, last_uses
from dataworkers.nets.tracing.inference import shapes_through


class Fact(NamedTuple):
    """How NumPy stores one value of a graph."""

    shape: Shape
    dtype: np.dtype[Any]
    axes: tuple[int, ...]  # Their order in memory, from the outermost.
    contiguous: bool
    root: str  # The value that this one is a view of, or else its own name.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def is_like(self, other: Fact) -> bool:
        """Whether an array that was made for one of the two can hold the other."""
        return (self.shape, self.dtype, self.axes) == (other.shape, other.dtype, other.axes)


Facts = dict[str, Fact]


def find_facts(graph: Graph, arrays: Sequence[Array]) -> Facts:
    """Find how NumPy stores each value of the graph, for inputs like these."""
    input_shapes = {name: array.shape for name, array in zip(graph.inputs, arrays, strict=True)}
    shapes = shapes_through(graph.ops, input_shapes)
    kinds = graph.inputs.values()
    two_rows = [a[:2] if kind.varying else a for a, kind in zip(arrays, kinds, strict=True)]
    if _keeps_rows_first(graph):
        with contextlib.suppress(IndexError):  # The graph may ask for a later row.
            facts = _observe(graph, two_rows, shapes)
            if all(facts[name].axes[0] == 0 for name, kind in graph.types.items() if kind.varying):
                return facts
    return _observe(graph, arrays, shapes)


def _keeps_rows_first(graph: Graph) -> bool:
    """Whether the batch is whole and on axis 0 throughout, so that two rows can stand for all."""
    types = graph.types
    return all(kind.batch_major for kind in types.values() if kind.varying) and all(
        functions.by_axis(op.options["index"], types[name].ndim)[0] == functions.WHOLE
        for op in graph.ops
        for name in op.inputs[:1]
        if "index" in op.options and types[name].varying
    )


def _observe(graph: Graph, arrays: Sequence[Array], shapes: dict[str, Shape]) -> Facts:
    if graph.has_writes:  # The user's inputs must not be changed by this extra run.
        arrays = [copy_with_strides(a, a.strides) if a.size else a.copy() for a in arrays]
    values = dict(zip(graph.inputs, arrays, strict=True))
    facts = {name: _fact(array, shapes[name], name) for name, array in values.items()}
    with np.errstate(all="ignore"):
        for op, finished in zip(graph.ops, last_uses(graph.ops, ()), strict=True):
            results = op.run(*[values[name] for name in op.inputs])
            for name, result in zip(op.outputs, results, strict=True):
                bases = (facts[n].root for n in op.inputs if np.may_share_memory(values[n], result))
                values[name], facts[name] = result, _fact(result, shapes[name], next(bases, name))
            for name in finished:
                del values[name]
    return facts


def _fact(array: Array, shape: Shape, root: str) -> Fact:
    contiguous = array.flags.c_contiguous
    axes = list(range(array.ndim))
    if not contiguous:
        axes.sort(key=lambda axis: -abs(array.strides[axis]))
    return Fact(shape, array.dtype, tuple(axes), contiguous, root)
