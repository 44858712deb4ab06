"""A graph as a Python module that needs only NumPy."""

from __future__ import annotations

import base64
import builtins
import keyword
import re
import textwrap
from collections.abc import Iterator

import numpy as np

from dataworkers.assembly.nest import Structure
from dataworkers.nets.tracing import structures
from dataworkers.nets.tracing.graph import Constant, Graph, last_uses
from dataworkers.nets.tracing.rewriting import UniqueNames, inlined

_PRELUDE = '''\
"""Exported by dataworkers. Call forward(...); it needs only NumPy."""

import base64
import collections

import numpy as np

NAME = {name!a}


def _constant(dtype, shape, order, data):
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape, order=order)


def _numbers(values, dtype):
    array = np.array(values, dtype)
    array.flags.writeable = False
    return array


def _record(fields, *values):
    return collections.namedtuple("Record", fields)(*values)


def _check(*inputs):
    """None in a shape is the batch size, which all the inputs share."""
    rows = None
    for name, array, dtype, shape in inputs:
        found = np.shape(array)
        if rows is None and None in shape and len(found) == len(shape):
            rows = found[shape.index(None)]
        wanted = tuple(rows if size is None else size for size in shape)
        kind = getattr(array, "dtype", type(array).__name__)
        if not isinstance(array, (np.ndarray, np.generic)) or (kind, found) != (dtype, wanted):
            right, wrong = f"{{np.dtype(dtype)}}{{list(wanted)}}", f"{{kind}}{{list(found)}}"
            raise ValueError(f"input {{name!r}} must be {{right}}, not {{wrong}}")

'''
_RESERVED = (*keyword.kwlist, *vars(builtins), "np", "base64", "collections", "forward", "NAME")


def module_source(graph: Graph) -> str:
    """Write a graph as the source of a module.

    Identifiers are made of letters, digits and _ alone. Any other text is a string literal.
    """
    graph = inlined(graph)
    names, identifiers = UniqueNames(_RESERVED), dict[str | Constant, str]()

    def identifier(value: str | Constant) -> str:
        if value not in identifiers:
            text = "CONSTANT" if isinstance(value, Constant) else value
            stem = re.sub(r"\W", "_", text, flags=re.ASCII)[:40]
            identifiers[value] = names.fresh(stem if stem[:1].isalpha() else f"v{stem}")
        return identifiers[value]

    inputs, parameters, body = iter(graph.inputs), [], []
    for child in graph.takes.children:
        if child.kind is None:
            parameters.append(identifier(next(inputs)))
        else:
            parameters.append(batch := names.fresh("batch"))
            body += [f"{identifier(next(inputs))} = {path}" for path in _paths(child, batch)]
    body.append("_check(")
    for name, kind in graph.inputs.items():
        body.append(f"    ({name!a}, {identifier(name)}, {kind.dtype.str!a}, {kind.fixed_sizes}),")
    body.append(")")
    for op, finished in zip(graph.ops, last_uses(graph.ops, graph.outputs), strict=True):
        line = op.source(identifier)
        if op.outputs:
            line = f"{identifier(op.outputs[0])} = {line}  # {op.types[0]}"
        body.append(line)
        if finished:
            body.append(f"del {', '.join(map(identifier, finished))}")
    body.append(f"return {_nest(graph.gives, map(identifier, graph.outputs))}")
    constants = [
        f"{text} = {_constant(value)}"
        for value, text in identifiers.items()
        if isinstance(value, Constant)
    ]
    function = f"def forward({', '.join(parameters)}):\n" + textwrap.indent("\n".join(body), "    ")
    parts = [_PRELUDE.format(name=graph.name), function, "", "", *constants]
    return "\n".join(parts).rstrip() + "\n"


def _paths(structure: Structure, text: str) -> Iterator[str]:
    if structure.kind is None:
        yield text
    for key, child in zip(structure.keys, structure.children, strict=True):
        by_name = structures.form(structure) == "record"
        yield from _paths(child, f"getattr({text}, {key!a})" if by_name else f"{text}[{key!a}]")


def _nest(structure: Structure, fields: Iterator[str]) -> str:
    if structure.kind is None:
        return next(fields)
    members = [_nest(child, fields) for child in structure.children]
    listed = ", ".join(members)
    return {
        "tuple": f"({listed}{',' * (len(members) == 1)})",
        "list": f"[{listed}]",
        "dict": "{" + ", ".join(map("{!a}: {}".format, structure.keys, members)) + "}",
        "record": f"_record({list(structure.keys)!a}, {listed})",
    }[structures.form(structure)]


def _constant(constant: Constant) -> str:
    """Source that makes the array: as readable numbers if it is small, and else as base64."""
    array, (dtype, shape, fortran, _) = constant.array, constant.key
    has_literals = array.dtype.kind != "c" and not fortran
    if has_literals and 0 < array.size <= 64 and np.isfinite(array).all():
        return f"_numbers({array.tolist()}, {dtype!a})"
    data = base64.b64encode(array.tobytes("A")).decode()
    lines = "".join(f'\n    "{data[at : at + 92]}"' for at in range(0, len(data) or 1, 92))
    return f"_constant({dtype!a}, {shape}, {'F' if fortran else 'C'!a},{lines}\n)"
