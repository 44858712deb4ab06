"""Turns a function and its examples into a graph, or refuses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.errors import TraceError
from dataworkers.nets.tracing import functions, rewriting
from dataworkers.nets.tracing.functions import Array
from dataworkers.nets.tracing.graph import Graph, Type
from dataworkers.nets.tracing.recorder import Recorder
from dataworkers.nets.tracing.tracer import Tracer
from dataworkers.nets.tracing.watch import RANDOM, Detail, Watch


def trace_graph(fn: Callable[..., Any], examples: tuple[Any, ...], batch_axes: object) -> Graph:
    """Record `fn` as a graph, or raise `TraceError`.

    The function runs twice on tracers and once on copies of the examples, and all must agree.
    """
    takes = nest.structure_of(examples)
    names = _input_names(fn, takes)
    arrays = [_example(*pair) for pair in zip(names, takes.fields(examples), strict=True)]
    axes = _batch_axes(batch_axes, names, arrays)
    record = functools.partial(_record, fn, takes, dict(zip(names, arrays, strict=True)), axes)
    # A draw in the first run alone belongs to the function's setup, so only the second counts.
    (graph, recorder, _), (again, other, watch) = record(Detail.RUN), record(Detail.RUN)
    if watch.moved and (draw := _line_of_draw(record)) is not None:
        recorder.refuse(RANDOM, draw)
    if rewriting.canonical_graph(graph) != rewriting.canonical_graph(again):
        pairs = zip(recorder.ops, other.ops, recorder.lines, strict=False)
        lines = (line for a, b, line in pairs if (a.operands, str(a)) != (b.operands, str(b)))
        recorder.refuse(
            "two runs recorded different things here, as from a random draw, a clock or a counter; "
            "pass whatever changes as an input",
            next(lines, _definition(fn)),
        )
    with np.errstate(all="ignore"):
        expected = fn(*takes.build([array.copy("K") for array in arrays]))
        found = graph.run([array.copy("K") for array in arrays])
    if nest.structure_of(expected) != graph.gives or not all(
        map(_equal, graph.gives.fields(expected), found)
    ):
        recorder.refuse(
            "on the examples, the net's result differs from the function's, so that does something "
            "which a trace cannot see, such as checking for np.ndarray; leave that out. If it "
            "multiplies by a strided constant, pass that through np.ascontiguousarray",
            _definition(fn),
        )
    return graph


def _line_of_draw(record: Callable[[Detail], tuple[Graph, Recorder, Watch]]) -> str | None:
    """Run the function again, more closely watched, to find where it moves a generator."""
    for detail in (Detail.NEW_LINES, Detail.EVERY_LINE):
        watch = record(detail)[2]
        if not watch.moved:
            break
        # A line must be seen twice, as once it may have been another thread that drew.
        if watch.draw is not None and watch.draw == record(detail)[2].draw:
            return watch.draw
    return None


def _equal(one: Any, other: Any) -> bool:
    one, other = np.asarray(one), np.asarray(other)
    return one.dtype == other.dtype and np.array_equal(one, other, one.dtype.kind in "fc")


def _definition(fn: Callable[..., Any]) -> str:
    code = getattr(fn, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}: {fn.__name__}" if code else repr(fn)


def _input_names(fn: Callable[..., Any], takes: nest.Structure) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):
        parameters = []
    names = rewriting.UniqueNames()
    stems = [*parameters, *(parameters[-1:] or ["input"]) * len(takes.keys)]
    return [names.fresh(_name(stems[path[0]], path[1:])) for path in takes.paths()]


def _name(stem: str, path: Sequence[object]) -> str:
    """Name a field by its path. One of a dict or record goes by its key, as in the queue op."""
    if path and isinstance(path[0], str) and path[0]:
        return "_".join(map(str, path))
    return "_".join(map(str, (stem, *path)))


def _example(name: str, value: Any) -> Array:
    is_array = functions.is_plain_array(value)
    if not is_array or value.dtype.str not in functions.DTYPES:
        found = getattr(value, "dtype", "") if is_array else type(value).__name__
        raise TraceError(
            f"the example for {name!r} must be a NumPy array of bools or numbers, not {found}; "
            "keep other fields out of the net, and bind settings with functools.partial"
        )
    return np.asarray(value)


def _batch_axes(given: Any, names: list[str], arrays: list[Array]) -> list[int | None]:
    if not arrays:
        raise TraceError("dw.trace needs an example array for each of the function's arguments")
    if type(given) is int:  # It applies to each input with as many rows there as the first.
        sizes = [
            array.shape[given] if -array.ndim <= given < array.ndim else None for array in arrays
        ]
        rows = next((size for size in sizes if size is not None), -1)
        given = [given if size == rows else None for size in sizes]
    given = [None] * len(arrays) if given is None else given
    if (
        not isinstance(given, (tuple, list))
        or len(given) != len(arrays)
        or not all(
            axis is None or (type(axis) is int and -array.ndim <= axis < array.ndim)
            for axis, array in zip(given, arrays, strict=True)
        )
    ):
        raise ValueError(
            f"batch_axes must be an axis, or an axis or None for each of {names}, not {given!r}"
        )
    pairs = list(zip(given, arrays, strict=True))
    if len({array.shape[axis] for axis, array in pairs if axis is not None}) > 1:
        raise ValueError(f"the examples differ in size along batch_axes={given!r}; make them agree")
    return [axis if axis is None else axis % array.ndim for axis, array in pairs]


def _record(
    fn: Callable[..., Any],
    takes: nest.Structure,
    arrays: dict[str, Array],
    axes: list[int | None],
    detail: Detail,
) -> tuple[Graph, Recorder, Watch]:
    """Run the function once on tracers."""
    pairs = zip(arrays.values(), axes, strict=True)
    recorder = Recorder(next((a.shape[axis] for a, axis in pairs if axis is not None), None))
    for (name, array), axis in zip(arrays.items(), axes, strict=True):
        recorder.names.fresh(name)
        recorder.types[name] = Type.of(array.dtype, array.shape, axis)
        recorder.shapes[name] = array.shape
        recorder.least_shapes[name] = tuple(
            1 if n == axis else s for n, s in enumerate(array.shape)
        )
    tracers, watch = [Tracer(recorder, name) for name in arrays], Watch(fn, recorder, detail)
    try:
        with watch.watching():
            result = fn(*takes.build(tracers))
        gives = nest.structure_of(result)
        outputs = [_output(field, tracers[0], fn) for field in gives.fields(result)]
    except Exception as error:
        if recorder.refusal is None or error is recorder.refusal:
            raise
    finally:
        recorder.open = False
    if recorder.refusal is not None:
        raise recorder.refusal

    new_names: dict[str, str] = {}  # The outputs are named after their places in the result.
    for name, path in zip(outputs, gives.paths(), strict=True):
        if name not in arrays and name not in new_names:
            new_names[name] = recorder.names.fresh(_name("output", path))
    ops = recorder.ops
    if all(map(rewriting.is_pure, ops)):
        needed = set(rewriting.depth_first(ops, outputs))
        ops = [op for op in ops if op in needed]
    name = getattr(fn, "__name__", "").strip("<>") or "net"
    graph = Graph(
        name,
        {name: recorder.types[name] for name in arrays},
        tuple(rewriting.renamed(op, new_names) for op in ops),
        tuple(new_names.get(name, name) for name in outputs),
        takes,
        gives,
    )
    return graph, recorder, watch


def _output(field: Any, tracer: Tracer, fn: Callable[..., Any]) -> str:
    if isinstance(field, (np.ndarray, np.generic)):
        # A constant output is copied by an op, so that each call of the net gets its own.
        field = tracer.record("astype", field, dtype=field.dtype, order="K")
    if not isinstance(field, Tracer):
        tracer.recorder.refuse(
            f"it returned a {type(field).__name__}; return arrays, or a nest of them",
            _definition(fn),
        )
    return str(tracer.operand(field))
