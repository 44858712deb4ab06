"""The stand-in for an array, which records what is done to it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from dataworkers.assembly import nest
from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.graph import Graph, Operand, Type
from dataworkers.nets.tracing.recorder import BATCH_AS_CONSTANT, Recorder

# What to do in place of each NumPy function. numpy_api.py fills it in.
HANDLERS: dict[object, Callable[..., Any]] = {}


class Size:
    """A size that depends on the batch size. It may be multiplied, and passed to reshape."""

    __array_ufunc__ = None

    def __init__(self, recorder: Recorder, sizes: Sequence[int]) -> None:
        self._recorder = recorder
        self.sizes = tuple(sizes)

    def __mul__(self, other: object) -> Size:
        if not isinstance(other, (int, np.integer)):
            self._refuse()
        return Size(self._recorder, [size * int(other) for size in self.sizes])

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._recorder.refuse(BATCH_AS_CONSTANT)

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Size) and self.sizes == other.sizes) or self._refuse()

    def __repr__(self) -> str:
        return str(Type(np.dtype(int), tuple((size,) for size in self.sizes[:-1])).shape[0])

    __rmul__ = __mul__
    __index__ = __int__ = __float__ = __bool__ = __array__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __pow__ = __neg__ = _refuse


class Tracer(nest.StandIn, np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for one value of the graph, and records each use of it as an op."""

    __slots__ = ("name", "recorder")

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder = recorder
        self.name = name

    # Recording

    def operand(self, value: object) -> Operand:
        if isinstance(value, Tracer):
            if value.recorder is not self.recorder:
                self.recorder.refuse("this array belongs to another trace; pass it as an argument")
            return value.name
        return self.recorder.constant(value)

    def record(
        self, function: str, *operands: object, out: object = None, **options: Any
    ) -> Tracer:
        """Add an op, and return the tracer of its result, which is `out` if that is given."""
        if "dtype" in options:
            dtype = options.pop("dtype")
            options |= {} if dtype is None else {"dtype": np.dtype(dtype).str}
        if out is None:
            (name,) = self.recorder.add(function, list(map(self.operand, operands)), options)
            return Tracer(self.recorder, name)
        if not isinstance(out, Tracer):
            self.recorder.refuse(
                "this writes into an array from outside the net; write `a = a + b` for `a += b`"
            )
        self.recorder.add(function, list(map(self.operand, (out, *operands))), options, 0)
        return out

    def call(self, graph: Graph, arrays: Sequence[Any]) -> list[Tracer]:
        operands = [self.operand(a if isinstance(a, Tracer) else np.asarray(a)) for a in arrays]
        names = self.recorder.add("net", operands, {}, len(graph.outputs), graph)
        return [Tracer(self.recorder, name) for name in names]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Tracer:
        name = ufunc.__name__
        (out,) = options.pop("out", (None,))[:1]
        known = functions.UFUNCS.get(name) is ufunc or name == "clip"
        if method != "__call__" or not (known or (ufunc is np.matmul and out is None)):
            self.unsupported(name if method == "__call__" else f"{name}.{method}")
        return self.record(name, *inputs, out=out, **options)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, kwargs: Any
    ) -> Any:
        if function not in HANDLERS:
            self.unsupported(function.__name__)
        return HANDLERS[function](self, *args, **kwargs)

    def unsupported(self, name: str) -> NoReturn:
        self.recorder.refuse(
            f"{name} is not supported in this form; docs/reference/tracing.md lists what is. "
            "Rewrite it with those, or do it before or after the net"
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Supply the methods that are also functions of NumPy, with the same arguments."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if name in ("item", "tolist"):
            self._refuse_data()
        function = getattr(np, name, None)
        if function not in HANDLERS:
            self.unsupported(name)
        return lambda *args, **kwargs: HANDLERS[function](self, self, *args, **kwargs)

    # What is known

    @property
    def type(self) -> Type:
        return self.recorder.types[self.name]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(map(self._size, zip(*self._shapes, strict=True)))

    @property
    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes at the probes and with one row. Only the last shows that `x[:32]` varies."""
        return (*self.type.shapes, self.recorder.least_shapes.get(self.name, self.type.shapes[0]))

    @property
    def size(self) -> int | Size:
        return self._size([math.prod(shape) for shape in self._shapes])

    def _size(self, sizes: Sequence[int]) -> int | Size:
        return sizes[0] if len(set(sizes)) == 1 else Size(self.recorder, sizes)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of an array with no dimensions")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def _refuse_data(self, *_: object, **__: object) -> NoReturn:
        self.recorder.refuse(
            "this needs an array's values, which a trace does not have. Use np.where for a branch, "
            "np.take for a lookup, and astype for a cast"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = _refuse_data
    __contains__ = __round__ = _refuse_data

    # Methods and operators that have no function of the same form

    @property
    def T(self) -> Tracer:
        return self.transpose()

    @property
    def real(self) -> Tracer:
        return self.record("real", self)

    @property
    def imag(self) -> Tracer:
        return self.record("imag", self)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Tracer:
        np.zeros(0, self.dtype).astype(dtype, casting=casting)  # It raises if `casting` forbids it.
        if not copy and order == "K" and np.dtype(dtype) == self.dtype:
            return self
        return self.record("astype", self, dtype=np.dtype(dtype), order=order)

    def copy(self, order: str = "C") -> Tracer:
        return self.astype(self.dtype, order)

    def flatten(self) -> Tracer:
        return self.copy().reshape(-1)

    def transpose(self, *axes: Any) -> Tracer:
        given = axes[0] if len(axes) == 1 and not hasattr(axes[0], "__index__") else axes
        given = given or range(self.ndim)[::-1]
        return self.record("transpose", self, axes=tuple(range(self.ndim)[axis] for axis in given))

    def reshape(self, *shape: Any) -> Tracer:
        """Record a reshape, with -1 for the size that depends on the batch size."""
        in_one_argument = len(shape) == 1 and isinstance(shape[0], (tuple, list, np.ndarray))
        sizes = shape[0] if in_one_argument else shape
        fixed = tuple(-1 if isinstance(size, Size) else operator.index(size) for size in sizes)
        symbolic = any(isinstance(size, Size) for size in sizes)
        if symbolic:
            if any(isinstance(size, Size) and size.sizes[0] == size.sizes[1] for size in sizes):
                self.recorder.refuse("this size comes from a slice of the batch; write -1 for it")
            found = [
                array.reshape([s.sizes[n] if isinstance(s, Size) else s for s in sizes]).shape
                for n, array in enumerate(map(functions.array_of_shape, self.type.shapes))
            ]
            fixed = tuple(own[0] if len(set(own)) == 1 else -1 for own in zip(*found, strict=True))
        if symbolic and fixed.count(-1) > 1:
            self.recorder.refuse("only one size in a reshape may depend on the batch size")
        result = self.record("reshape", self, shape=fixed)
        before, after = self.type.varying, result.type.varying
        if before and after and not symbolic:
            # A call such as reshape(64, -1) would still run on other batch sizes, but mix rows.
            outer = math.prod(self.type.shapes[0][: before[0]])
            one_row = self.recorder.rows == 1 and after[0] > before[0]
            if one_row or math.prod(fixed[: after[0]]) > outer:
                self.recorder.refuse(BATCH_AS_CONSTANT)
        return result

    def _index(self, given: Any) -> functions.Index:
        def entry(key: Any) -> functions.IndexEntry:
            if key is None or key is ...:
                return None if key is None else "..."
            if isinstance(key, slice):
                ends = (key.start, key.stop, key.step)
                return ("slice", *(end if end is None else operator.index(end) for end in ends))
            keys = None if isinstance(key, Tracer) else np.asarray(key)
            if keys is None or keys.dtype.kind not in "iu" or keys.ndim > 1:
                self.recorder.refuse(
                    "an index may hold only numbers, slices and one list of numbers; use np.where "
                    "for a mask, and np.take for other indices"
                )
            return ("list", *keys.tolist()) if keys.ndim else int(keys)

        index = tuple(map(entry, given if type(given) is tuple else (given,)))
        try:
            functions.check_index(index)
        except ValueError as error:
            self.recorder.refuse(str(error))
        for axis, key in enumerate(functions.by_axis(index, self.ndim)):
            if axis in self.type.varying and type(key) is tuple and key[0] == "slice":
                _, start, stop, _ = key
                if not start and stop == self.recorder.rows:
                    self.recorder.refuse(BATCH_AS_CONSTANT)
        return index

    def __getitem__(self, index: Any) -> Tracer:
        return self.record("getitem", self, index=self._index(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.record("setitem", value, out=self, index=self._index(index))

    def __pow__(self, other: Any) -> Tracer:
        # Every NumPy uses these ufuncs here, and unlike `**` they can write into a given buffer.
        has_ufunc = self.ndim and self.dtype.kind == "f"
        if has_ufunc and (type(other), other) in ((int, 2), (float, 0.5)):
            return self.record("square" if other == 2 else "sqrt", self)
        return self.record("pow", self, other)

    def __rpow__(self, other: Any) -> Tracer:
        return self.record("pow", other, self)

    def __ipow__(self, other: Any) -> Tracer:
        result = self**other
        return self.record("positive", result, out=self) if self.ndim else result


def _in_place(name: str) -> Callable[[Tracer, Any], Any]:
    """Make the in-place operator of this name.

    A result with no dimensions is a NumPy scalar, which `+=` replaces rather than changes.
    """
    changing = getattr(np.lib.mixins.NDArrayOperatorsMixin, f"__i{name}__")
    return lambda self, other: changing(self, other) if self.ndim else NotImplemented


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor"):
    setattr(Tracer, f"__i{_name}__", _in_place(_name))
