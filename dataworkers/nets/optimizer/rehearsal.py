"""Runs a graph, on two rows if it can, to see which values are views and how the rest are laid out.

A plan keeps those layouts, because the order in which NumPy adds floats depends on them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly.strides import byte_span
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Graph, last_uses
from dataworkers.nets.tracing.inference import shapes_through


class Fact(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: tuple[int, ...]  # from the outermost in memory
    contiguous: bool
    root: str  # the value whose memory it is in

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Facts = dict[str, Fact]


def rehearse(graph: Graph, arrays: Sequence[Any]) -> Facts:
    shapes = shapes_through(
        graph.ops, {n: a.shape for n, a in zip(graph.inputs, arrays, strict=True)}
    )
    kinds = graph.inputs.values()
    few = [a[:2] if kind.varying else a for a, kind in zip(arrays, kinds, strict=True)]
    if _keeps_rows_first(graph):
        with contextlib.suppress(IndexError):  # it takes rows that these lack
            facts = _observe(graph, few, shapes)
            if all(facts[name].axes[0] == 0 for name, kind in graph.types.items() if kind.varying):
                return facts
    return _observe(graph, arrays, shapes)


def _keeps_rows_first(graph: Graph) -> bool:
    """Only then, and if they are outermost in memory, do two rows show what any number would."""
    types = graph.types
    return all(kind.batch_major for kind in types.values() if kind.varying) and all(
        functions.by_axis(op.options["index"], types[name].ndim)[0] == functions.WHOLE
        for op in graph.ops
        for name in op.inputs[:1]
        if "index" in op.options and types[name].varying
    )


def _observe(graph: Graph, arrays: Sequence[Any], shapes: dict[str, tuple[int, ...]]) -> Facts:
    if graph.has_writes:  # it may write into its inputs
        arrays = list(map(_double, arrays))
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


def _fact(array: Any, shape: tuple[int, ...], root: str) -> Fact:
    contiguous = array.flags.c_contiguous
    axes = sorted(
        range(array.ndim), key=lambda axis: 0 if contiguous else -abs(array.strides[axis])
    )
    return Fact(shape, array.dtype, tuple(axes), contiguous, root)


def _double(array: Any) -> Any:
    """A copy with the same strides."""
    if not array.size:
        return array.copy()
    size, start = byte_span(array)
    copy = np.ndarray(array.shape, array.dtype, np.empty(size, np.uint8), start, array.strides)
    copy[...] = array
    return copy
