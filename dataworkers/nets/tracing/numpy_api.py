"""NumPy's functions in terms of ops. Each handler gets a tracer, and then NumPy's arguments."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from dataworkers.nets.tracing import functions
from dataworkers.nets.tracing.tracer import HANDLERS, Tracer

__all__ = ["HANDLERS"]

Handler = TypeVar("Handler", bound=Callable[..., Any])


def _handles(*names: str) -> Callable[[Handler], Handler]:
    """Register a handler for those of `names` that this NumPy has.

    A call with arguments that the handler does not take is refused as unsupported.
    """

    def register(handler: Handler) -> Handler:
        signature = inspect.signature(handler)

        def checked(tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
            try:
                signature.bind(tracer, *args, **kwargs)
            except TypeError:
                tracer.unsupported(names[0])
            return handler(tracer, *args, **kwargs)

        HANDLERS.update({getattr(np, name): checked for name in names if hasattr(np, name)})
        return handler

    return register


def _axes(axis: Any) -> int | tuple[int, ...] | None:
    if isinstance(axis, (tuple, list)):
        return tuple(map(operator.index, axis))
    return None if axis is None else operator.index(axis)


def _positive(axis: Any, ndim: int) -> list[int]:
    return [range(ndim)[each] for each in np.atleast_1d(axis).tolist()]


def _array(value: object) -> Tracer | functions.Array:
    return value if isinstance(value, Tracer) else np.asarray(value)


def _reduce(
    name: str, t: Tracer, a: Any, axis: Any = None, dtype: DTypeLike | None = None, **options: Any
) -> Tracer:
    if options.get("out") is not None:
        t.unsupported(f"{name} with out")
    return t.record(name, a, axis=_axes(axis), dtype=dtype, **options)


for _name in functions.REDUCTIONS:
    _aliases = [f"a{_name}"] if _name in ("min", "max") else []
    _handles(_name, *_aliases)(functools.partial(_reduce, _name))
for _name in ("shape", "ndim", "size", "real", "imag"):
    _handles(_name)(functools.partial(lambda name, t, a: getattr(a, name), _name))


@_handles("astype")
def _astype(t: Tracer, x: Tracer, dtype: DTypeLike, *, copy: bool = True) -> Tracer:
    return x.astype(dtype, copy=copy)


@_handles("copy")
def _copy(t: Tracer, a: Tracer, order: str = "K") -> Tracer:
    return a.copy(order)


@_handles("ascontiguousarray")
def _contiguous(t: Tracer, a: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    if dtype is not None and np.dtype(dtype) != a.dtype:
        a = a.astype(dtype, "C")
    return t.record("contiguous", a)


@_handles("asarray", "asanyarray")
def _asarray(t: Tracer, a: Tracer, dtype: DTypeLike | None = None, order: Any = None) -> Tracer:
    if order not in (None, "K", "C"):
        t.unsupported("asarray")
    a = a if dtype is None else a.astype(dtype, copy=False)
    return t.record("contiguous", a) if order == "C" and a.ndim else a


@_handles("array")
def _new_array(
    t: Tracer, a: Tracer, dtype: DTypeLike | None = None, *, copy: Any = True, order: str = "K"
) -> Tracer:
    if copy:
        return a.astype(a.dtype if dtype is None else dtype, order)
    return _asarray(t, a, dtype, order)


@_handles("reshape")
def _reshape(t: Tracer, a: Tracer, shape: Any) -> Tracer:
    return a.reshape(shape)


@_handles("ravel")
def _ravel(t: Tracer, a: Tracer) -> Tracer:
    return t.record("contiguous", a).reshape(-1)


@_handles("transpose", "permute_dims")
def _transpose(t: Tracer, a: Tracer, axes: Any = None) -> Tracer:
    return a.transpose(axes)


@_handles("swapaxes")
def _swapaxes(t: Tracer, a: Tracer, axis1: int, axis2: int) -> Tracer:
    axes = list(range(a.ndim))
    axes[axis1], axes[axis2] = axes[axis2], axes[axis1]
    return a.transpose(axes)


@_handles("moveaxis")
def _moveaxis(t: Tracer, a: Tracer, source: Any, destination: Any) -> Tracer:
    numbered = np.broadcast_to(0, range(a.ndim))  # The size of each axis is its number.
    return a.transpose(np.moveaxis(numbered, source, destination).shape)


@_handles("flip")
def _flip(t: Tracer, m: Tracer, axis: Any = None) -> Tracer:
    axes = range(m.ndim) if axis is None else _positive(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if n in axes else None) for n in range(m.ndim))]


@_handles("expand_dims")
def _expand_dims(t: Tracer, a: Tracer, axis: Any) -> Tracer:
    ndim = a.ndim + np.size(axis)
    return a[tuple(None if n in _positive(axis, ndim) else slice(None) for n in range(ndim))]


@_handles("squeeze")
def _squeeze(t: Tracer, a: Tracer, axis: Any = None) -> Tracer:
    units = [n for n, size in enumerate(a.type.shape) if size == 1]
    axes = units if axis is None else _positive(axis, a.ndim)
    if any(a.shape[n] != 1 for n in axes):
        raise ValueError("only an axis of size 1 can be squeezed")
    return a[(*(0 if n in axes else slice(None) for n in range(a.ndim)), ...)]


@_handles("split")
def _split(t: Tracer, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    edges = indices_or_sections
    if not np.ndim(edges):
        parts = np.split(np.arange(operator.index(ary.shape[axis])), edges)
        edges = np.cumsum(list(map(len, parts[:-1])), dtype=int)
    before = (slice(None),) * range(ary.ndim)[axis]
    return [ary[(*before, slice(*ends))] for ends in itertools.pairwise([None, *edges, None])]


@_handles("take")
def _take(t: Tracer, a: Any, indices: Any, axis: Any = None) -> Tracer:
    return t.record("take", _array(a), indices, axis=_axes(axis))


@_handles("concatenate", "concat")
def _concatenate(t: Tracer, arrays: Any, axis: Any = 0) -> Tracer:
    if axis is None:
        arrays, axis = [np.ravel(array) for array in arrays], 0
    return t.record("concatenate", *map(_array, arrays), axis=_axes(axis))


@_handles("stack")
def _stack(t: Tracer, arrays: Any, axis: int = 0) -> Tracer:
    return t.record("stack", *map(_array, arrays), axis=_axes(axis))


@_handles("pad")
def _pad(
    t: Tracer, array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0
) -> Tracer:
    widths = tuple(map(tuple, np.broadcast_to(pad_width, (array.ndim, 2)).tolist()))
    if mode != "constant":
        return t.record("pad", array, pad_width=widths, mode=mode)
    return t.record("pad_with", array, constant_values, pad_width=widths)


@_handles("clip")
def _clip(
    t: Tracer,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tracer:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return t.record("clip", _array(a), low, high, out=out)


@_handles("where")
def _where(t: Tracer, condition: Any, x: Any, y: Any) -> Tracer:
    return t.record("where", condition, x, y)


@_handles("round", "around")
def _round(t: Tracer, a: Tracer, decimals: int = 0) -> Tracer:
    return t.record("round", a, decimals=operator.index(decimals))


@_handles("full_like")
def _full_like(t: Tracer, a: Any, fill_value: Any, dtype: DTypeLike | None = None) -> Tracer:
    return t.record("full_like", a, fill_value, dtype=a.dtype if dtype is None else dtype)


@_handles("zeros_like", "empty_like")
def _zeros_like(t: Tracer, a: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    return _full_like(t, a, 0, dtype)


@_handles("ones_like")
def _ones_like(t: Tracer, a: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    return _full_like(t, a, 1, dtype)
