"""Checks an op against its operands' types, and works out its results'."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.functions import Array, Shape
from dataworkers.nets.tracing.graph import PROBES, Constant, Graph, Op, Operand, Type


def operand_shape(operand: Operand, shapes: Mapping[str, Shape]) -> Shape:
    if isinstance(operand, str):
        return shapes[operand]
    return operand.array.shape if isinstance(operand, Constant) else ()


def result_shape(op: Op, shapes: Mapping[str, Shape]) -> Shape:
    """The shape of an op's result. If its operands' do not fit, this raises what NumPy would."""
    given = [operand_shape(operand, shapes) for operand in op.operands]
    shape = functions.FUNCTIONS[op.function].shape(given, op.options)
    if op.writes_in_place and shape != given[0]:
        raise ValueError(f"a result of shape {shape} cannot be written into shape {given[0]}")
    return tuple(map(int, shape))


def shapes_through(ops: Sequence[Op], inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of every value, given those of the inputs."""
    shapes = dict(inputs)
    for op in ops:
        if op.graph is None:
            results = [result_shape(op, shapes)][: len(op.outputs)]
        else:
            given = [operand_shape(operand, shapes) for operand in op.operands]
            inner = shapes_through(op.graph.ops, dict(zip(op.graph.inputs, given, strict=True)))
            results = [inner[name] for name in op.graph.outputs]
        shapes.update(zip(op.outputs, results, strict=True))
    return shapes


def typed(op: Op, types: Mapping[str, Type]) -> Op:
    """`op` with the types of its results."""
    at_probes = [{name: types[name].shapes[n] for name in op.inputs} for n in range(len(PROBES))]
    if op.graph is not None:
        for shapes in at_probes:
            check_call(op, op.graph, types, shapes)
        dtypes = [op.graph.types[name].dtype for name in op.graph.outputs]
    else:
        dtypes = [_dtype(op, types)][: len(op.outputs)]
    found = [shapes_through([op], shapes) for shapes in at_probes]
    pairs = zip(op.outputs, dtypes, strict=True)
    return replace(op, types=tuple(Type(d, tuple(own[name] for own in found)) for name, d in pairs))


def _dtype(op: Op, types: Mapping[str, Type]) -> np.dtype[Any]:
    """The dtype of an op's result. An op from a file may be anything, so this checks it first."""
    name, operands, in_place = op.function, op.operands, op.writes_in_place
    function = checked_function(op)
    if len(op.outputs) > (name != "setitem") or (
        in_place and not functions.can_write_in_place(name)
    ):
        raise ValueError(f"{name} cannot have {len(op.outputs)} outputs")
    if not op.outputs and not isinstance(operands[0], str):
        raise ValueError("only a traced array can be written into")
    subject = operands[in_place]
    if not isinstance(subject, (str, Constant)) and name not in (*functions.UFUNCS, "pow", "where"):
        raise ValueError(f"{name} needs an array, not {subject!r}")
    if not any(isinstance(operand, (str, Constant)) for operand in operands):
        raise ValueError(f"{name} needs an array")
    if None in operands and name != "clip":
        raise ValueError(f"{name} cannot take None")
    samples = [_sample(operand, types) for operand in operands]
    if name == "take" and np.asarray(samples[1]).dtype.kind not in "iub":
        raise ValueError("take needs whole numbers as indices")
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        result = samples[0] if function.keeps_dtype or in_place else op.apply(samples)[0]
        if in_place:
            op.apply(samples)  # NumPy raises if it does not allow the cast into `out`.
    dtype: np.dtype[Any] = np.asarray(result).dtype
    if dtype.str not in functions.DTYPES:
        raise ValueError(f"{name} gives {dtype}, and a net holds only bools and numbers")
    return dtype


def checked_function(op: Op) -> functions.Function:
    """The op's function. Raises `ValueError` if that cannot take these operands and options."""
    return functions.check(op.function, len(op.operands) - op.writes_in_place, op.options)


def _sample(operand: Operand, types: Mapping[str, Type]) -> Array | Operand:
    """One element of an operand. Before NumPy 2, a scalar's value may decide a dtype."""
    if isinstance(operand, str):
        return np.ones((1,) * types[operand].ndim, types[operand].dtype)
    if isinstance(operand, Constant):
        array = operand.array
        return np.ones((1,) * array.ndim, array.dtype) if array.ndim else array
    return operand


def check_call(
    op: Op, graph: Graph, types: Mapping[str, Type], shapes: Mapping[str, Shape]
) -> None:
    dtypes = [np.asarray(_sample(operand, types)).dtype for operand in op.operands]
    check_inputs(graph, dtypes, [operand_shape(operand, shapes) for operand in op.operands])


def check_inputs(graph: Graph, dtypes: Sequence[np.dtype[Any]], shapes: Sequence[Shape]) -> None:
    rows, first = None, ""
    for (name, kind), dtype, shape in zip(graph.inputs.items(), dtypes, shapes, strict=True):
        axis = next(iter(kind.varying), None)
        if len(shape) != kind.ndim or Type.of(dtype, shape, axis) != kind:
            raise ValueError(
                f"input {name!r} of net {graph.name!r} must be {kind}, not "
                f"{Type.of(dtype, shape)}; convert it, or trace the function with such an example"
            )
        if axis is not None and rows is None:
            rows, first = shape[axis], name
        if axis is not None and shape[axis] != rows:
            raise ValueError(
                f"input {name!r} of net {graph.name!r} has {shape[axis]} rows but {first!r} has "
                f"{rows}; give them the same number"
            )
