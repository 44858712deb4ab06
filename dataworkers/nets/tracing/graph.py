"""What a traced net holds: typed inputs, ops over named values, and outputs."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataworkers.assembly.nest import Structure
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.functions import Array, Shape

# Every shape is worked out for these batch sizes. They are primes, so that a reshape which needs
# a particular batch size fails.
PROBES = (1009, 4099, 1_000_003)


class Type(NamedTuple):
    """A value's dtype, and its shape at each of the batch sizes in `PROBES`."""

    dtype: np.dtype[Any]
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, dtype: np.dtype[Any], shape: Shape, batch_axis: int | None = None) -> Type:
        if batch_axis is None:
            return cls(dtype, (shape,) * len(PROBES))
        before, after = shape[:batch_axis], shape[batch_axis + 1 :]
        return cls(dtype, tuple((*before, size, *after) for size in PROBES))

    @property
    def ndim(self) -> int:
        return len(self.shapes[0])

    @property
    def varying(self) -> list[int]:
        """The axes whose size depends on the batch size."""
        return [n for n, sizes in enumerate(zip(*self.shapes, strict=True)) if len(set(sizes)) > 1]

    @property
    def batch_major(self) -> bool:
        """Whether axis 0 is exactly the batch, and no other axis depends on it."""
        return self.varying == [0] and tuple(shape[0] for shape in self.shapes) == PROBES

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(map(_size_in_words, zip(*self.shapes, strict=True)))

    @property
    def fixed_sizes(self) -> tuple[int | None, ...]:
        """The shape, with None for each size that depends on the batch size."""
        return tuple(None if isinstance(size, str) else size for size in self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _size_in_words(sizes: tuple[int, ...]) -> int | str:
    """A number if the size is the same at all the probes, or else words such as "2*batch+1"."""
    factor = (sizes[1] - sizes[0]) // (PROBES[1] - PROBES[0])
    rest = sizes[0] - factor * PROBES[0]
    if sizes != tuple(factor * probe + rest for probe in PROBES):
        return "?"
    words = ("batch" if factor == 1 else f"{factor}*batch") + (f"{rest:+}" if rest else "")
    return words if factor else rest


class Value(NamedTuple):
    """A net's input or output. Only a traced net knows dtypes and shapes."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str, ...] | None = None
    """With words such as "batch" for a size that depends on the batch size."""


class Constant:
    """An array that the function held when it was traced. Equal if the bytes are."""

    def __init__(self, array: Array) -> None:
        fortran = all(array.strides) and array.copy("K").flags.fnc
        self.array = np.array(array, order="F" if fortran else "C")
        self.array.flags.writeable = False
        digest = hashlib.sha256(self.array.ravel("K").data).digest()
        self.key = (array.dtype.str, array.shape, fortran, digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return f"<{Type.of(self.array.dtype, self.array.shape)}>"


Operand = str | Constant | bool | int | float | complex | None  # A string is the name of a value.
Compiled = Callable[..., Sequence[Array]]  # Generated code, which takes arrays and gives arrays.


@dataclass(frozen=True, eq=False)
class Op:
    """One NumPy call. With no outputs, it writes into its first operand."""

    function: str
    operands: tuple[Operand, ...]
    options: dict[str, Any]
    outputs: tuple[str, ...]
    types: tuple[Type, ...]
    graph: Graph | None = None  # The net that it calls, if the function is "net".

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, str))

    @property
    def writes_in_place(self) -> bool:
        """Whether the first operand is the function's `out`, and so not one of its arguments.

        `setitem` has no outputs either, but the array that it changes is an ordinary argument.
        """
        return not self.outputs and self.function != "setitem"

    @property
    def results(self) -> tuple[Value, ...]:
        pairs = zip(self.outputs, self.types, strict=True)
        return tuple(Value(name, kind.dtype, kind.shape) for name, kind in pairs)

    def source(self, text_of: Callable[[str | Constant], str], out: str | None = None) -> str:
        """The call as Python source. `text_of` gives the source of a name or a constant."""
        texts = [
            text_of(operand) if isinstance(operand, (str, Constant)) else functions.literal(operand)
            for operand in self.operands
        ]
        if self.graph is not None:
            return f"{self.graph.name}({', '.join(texts)})"
        if self.writes_in_place:
            out, *texts = texts
        return functions.source(self.function, texts, self.options, out)

    def run(self, *arrays: Array) -> Sequence[Array]:
        """Compute the results, given an array for each of `inputs`."""
        given = iter(arrays)
        return self.apply([next(given) if isinstance(o, str) else _bare(o) for o in self.operands])

    def apply(self, operands: list[Any]) -> Sequence[Array]:
        """Compute the results, given an array or a number for each of `operands`."""
        if self.graph is not None:
            return self.graph.run(operands)
        return _compiled(self._text)(*operands)

    @functools.cached_property
    def _text(self) -> str:
        names = tuple(f"a{number}" for number in range(len(self.operands)))
        call = Op(self.function, names, self.options, self.outputs, ()).source(str)
        body = f"return {call}," if self.outputs else f"{call}; return ()"
        return f"def op({', '.join(names)}): {body}"

    def __str__(self) -> str:
        results = ", ".join(map("{}: {}".format, self.outputs, self.types))
        return f"{results} = {self.source(str)}" if results else self.source(str)


def target_of(op: Op) -> str:
    """The name of the value that an op makes, or else of the one that it writes into."""
    return (op.outputs or op.inputs)[0]


def _bare(operand: Operand) -> Array | Operand:
    return operand.array if isinstance(operand, Constant) else operand


def define(source: CodeType, name: str, variables: Mapping[str, object]) -> Compiled:
    """The function `name` that `source` defines, with `np` and `variables` as its globals."""
    namespace: dict[str, Any] = {"np": np, **variables}
    exec(source, namespace)
    # Taking it out of its own globals avoids a cycle, which would keep large arrays alive.
    function: Compiled = namespace.pop(name)
    return function


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Compiled:
    return define(compile(text, "<dataworkers op>", "exec"), "op", {})


@dataclass(frozen=True, eq=False)
class Graph:
    """The ops of a traced function, with its typed inputs and its outputs.

    Each name is given a value once, though ops may then write into that value.
    """

    name: str
    inputs: dict[str, Type]
    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    takes: Structure  # The nest of arguments, always a tuple, whose fields are the inputs.
    gives: Structure  # The nest of results, whose fields are the outputs.

    @functools.cached_property
    def types(self) -> dict[str, Type]:
        types = dict(self.inputs)
        for op in self.ops:
            types.update(zip(op.outputs, op.types, strict=True))
        return types

    @property
    def has_writes(self) -> bool:
        """Whether some op changes an existing array, so that the order of the ops matters."""
        return not all(op.outputs for op in self.ops)

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self.function(*arrays)

    @functools.cached_property
    def function(self) -> Compiled:
        """The ops as one Python function, in which NumPy allocates every result."""
        numbers = {name: number for number, name in enumerate(self.types)}
        constants: dict[str, object] = {}

        def text_of(value: Operand | Compiled) -> str:
            if isinstance(value, str):
                return f"v{numbers[value]}"
            variable = f"c{len(constants)}"
            constants[variable] = value.array if isinstance(value, Constant) else value
            return variable

        def listed(values: Iterable[Operand]) -> str:
            return ", ".join(map(text_of, values))

        lines = [f"def run({listed(self.inputs)}):"]
        for op, finished in zip(self.ops, last_uses(self.ops, self.outputs), strict=True):
            if op.graph is not None:
                call = f"{text_of(op.graph.function)}({listed(op.operands)})"
                lines.append(f"[{listed(op.outputs)}] = {call}")
            else:
                lines.append(" = ".join([*map(text_of, op.outputs), op.source(text_of)]))
            if finished:
                lines.append(f"del {listed(finished)}")
        text = "\n    ".join([*lines, f"return [{listed(self.outputs)}]"])
        return define(compile(text, "<dataworkers net>", "exec"), "run", constants)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the generated code, which cannot be pickled and is made again on first use."""
        return {name: value for name, value in vars(self).items() if name != "function"}


class NetStep(Protocol):
    """Whatever a net runs: a traced op, an added op, or a whole graph."""

    @property
    def inputs(self) -> tuple[str, ...]: ...

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def run(self) -> Callable[..., Sequence[Any]]:
        """Takes a value for each input, and gives one for each output."""


def last_uses(ops: Sequence[NetStep], kept: Sequence[str]) -> list[list[str]]:
    """For each op, the names that were made by an op, and that nothing after this one needs."""
    made = {name for op in ops for name in op.outputs}.difference(kept)
    last = {name: number for number, op in enumerate(ops) for name in (*op.inputs, *op.outputs)}
    finished: list[list[str]] = [[] for _ in ops]
    for name, number in last.items():
        if name in made:
            finished[number].append(name)
    return finished
