"""Collects the ops of one run of a function, and reports what cannot be traced."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from dataworkers.errors import TraceError
from dataworkers.nets.tracing import functions, inference
from dataworkers.nets.tracing.functions import Shape
from dataworkers.nets.tracing.graph import PROBES, Constant, Graph, Op, Operand, Type
from dataworkers.nets.tracing.rewriting import UniqueNames

_LIBRARIES = tuple(
    folder + os.sep
    for package in ("numpy", "dataworkers")
    for folder in sys.modules[package].__path__
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

BATCH_AS_CONSTANT = (
    "the batch size is used as a constant, so the net would fit no other; use -1 or x.shape[0] in "
    "reshape, np.zeros_like for new arrays, and reductions such as mean"
)


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs code other than NumPy's, ours or the standard library's."""
    path = frame.f_code.co_filename
    standard = path.startswith(_STANDARD_LIBRARY) and "-packages" not in path
    return not (standard or path.startswith((*_LIBRARIES, "<frozen", "<__array", "<dataworkers")))


def users_line(frame: FrameType | None = None, number: int | None = None) -> str:
    """The place and text of the innermost line of the user's code that is running."""
    frame = frame or sys._getframe()
    while not is_users(frame) and frame.f_back is not None:
        frame = frame.f_back
    path, number = frame.f_code.co_filename, number or frame.f_lineno
    return f"{path}, line {number}: {linecache.getline(path, number).strip()}".rstrip(": ")


class Recorder:
    """Checks, types and keeps each op that one run of a function makes."""

    def __init__(self, rows: int | None) -> None:
        self.rows = rows  # The batch size of the examples.
        self.names = UniqueNames()
        self.types: dict[str, Type] = {}
        self.shapes: dict[str, Shape] = {}  # The values' shapes with the examples.
        self.least_shapes: dict[str, Shape] = {}  # Their shapes with one row, where that works.
        self.ops: list[Op] = []
        self.lines: list[str] = []  # For each op, the user's line that made it.
        self.refusal: TraceError | None = None
        self.open = True

    def refuse(self, reason: str, line: str | None = None) -> NoReturn:
        """Raise `TraceError`, and keep it too, as NumPy or the function may swallow it."""
        error = TraceError(f"cannot trace {line or users_line()}\n  {reason}")
        self.refusal = self.refusal or error
        raise error

    def constant(self, value: object) -> Operand:
        if value is None or functions.is_number(value):
            return value
        array = np.asarray(value)
        if array.dtype.str not in functions.DTYPES or isinstance(value, np.ma.MaskedArray):
            self.refuse(f"a net holds only arrays of bools and numbers, not {value!r}")
        return Constant(array)

    def add(
        self,
        function: str,
        operands: Sequence[Operand],
        options: dict[str, Any],
        outputs: int = 1,
        graph: Graph | None = None,
    ) -> tuple[str, ...]:
        if not self.open:
            self.refuse("this array is left over from a trace that has ended; do not keep it")
        names = tuple(self.names.fresh(graph.name if graph else function) for _ in range(outputs))
        op = Op(function, tuple(operands), options, names, (), graph)
        try:
            if graph is None:
                inference.checked_function(op)
        except ValueError as error:
            self.refuse(f"{error} in a net")
        # An error with the examples is the function's own, as it would be without tracing.
        given = {name: self.shapes[name] for name in op.inputs}
        if graph is not None:
            inference.check_call(op, graph, self.types, given)
        self.shapes |= inference.shapes_through([op], given)
        try:
            for probe in range(len(PROBES)):
                inference.shapes_through([op], {n: self.types[n].shapes[probe] for n in op.inputs})
        except (ValueError, IndexError):
            self.refuse(
                f"{BATCH_AS_CONSTANT}. If an input has no batch axis, or another than axis 0, pass "
                "batch_axes to dw.trace"
            )
        with contextlib.suppress(LookupError, ValueError):
            least = {name: self.least_shapes[name] for name in op.inputs}
            self.least_shapes |= inference.shapes_through([op], least)
        op = inference.typed(op, self.types)
        self.types.update(zip(names, op.types, strict=True))
        self.ops.append(op)
        self.lines.append(users_line())
        return names
