"""One field across several rows: the rules by which its values may be joined."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest
from dataworkers.assembly.axes import stacking_axis
from dataworkers.assembly.kinds import TEXT, is_dense
from dataworkers.assembly.memory import LARGE, aligned_empty
from dataworkers.core.libraries import is_kind_of
from dataworkers.core.scope import Indices
from dataworkers.errors import BatchError

EXACT_IN_FLOAT64 = 2**53
UNEVEN_LISTS = (
    "a list of arrays is several fields, so make it one array with np.array and pad that with "
    "collate=dw.Pad(), or pass your own collate"
)


class Column(NamedTuple):
    """A field's value in each row, and enough about them to word an error."""

    path: tuple[Any, ...]
    values: Sequence[Any]
    indices: Indices

    def refuse(self, rows: tuple[int, int], one: str, other: str, fix: str) -> NoReturn:
        raise BatchError(
            f"{nest.name_field(self.path)} {one} in item {self.indices[rows[0]]} but {other} in "
            f"item {self.indices[rows[1]]}; {fix}"
        )


def numbers_to_array(numbers: Sequence[Any], path: tuple[Any, ...]) -> NDArray[Any]:
    """Python numbers as bool, int64, float64 or complex128, refusing to round any of them."""
    kinds = set(map(type, numbers))
    if len(kinds) == 1 and issubclass(next(iter(kinds)), np.generic):
        return np.array(numbers)
    if np.timedelta64 in kinds:  # NumPy counts it among the integers.
        raise BatchError(
            f"{nest.name_field(path)} mixes timedelta64 with numbers that have no unit; make them "
            "all timedelta64, or all numbers"
        )
    if any(issubclass(kind, (complex, np.complexfloating)) for kind in kinds):
        dtype: Any = np.complex128
    elif not kinds or any(issubclass(kind, (float, np.floating)) for kind in kinds):
        dtype = np.float64
    else:
        dtype = np.bool_ if kinds <= {bool, np.bool_} else np.int64
    if kinds != {int} and not kinds <= {bool, float}:
        numbers = [int(n) if isinstance(n, np.integer) else n for n in numbers]
        if dtype is not np.int64:
            refuse_rounding(numbers, path)
    try:
        return np.array(numbers, dtype)
    except OverflowError:
        raise BatchError(
            f"{nest.name_field(path)} holds {max(numbers, key=abs)}, which does not fit int64; "
            "return it as a NumPy value of a dtype that holds it, or as a string"
        ) from None


def refuse_rounding(numbers: Sequence[Any], path: tuple[Any, ...]) -> None:
    for number in numbers:
        large = isinstance(number, int) and abs(number) > EXACT_IN_FLOAT64
        if large and (number.bit_length() > 1023 or int(float(number)) != number):
            raise BatchError(
                f"{nest.name_field(path)} mixes floats with {number}, which float64 would round; "
                "return one type of number in this field"
            )


def widens(one: Any, other: Any) -> bool:
    """Whether two dtypes are strings that differ only in width."""
    kind = getattr(one, "kind", None)
    return kind in ("U", "S") and kind == getattr(other, "kind", None)


def widest_dtype(arrays: Sequence[Any]) -> Any:
    """Return the dtype in which to join arrays. NumPy's own choice would change the byte order."""
    first = arrays[0].dtype
    if first.kind not in "US":
        return first
    return max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)


def refuse_masked(value: Any, path: tuple[Any, ...]) -> None:
    if type(value) is not np.ndarray and is_kind_of(type(value), "numpy.ma", "MaskedArray"):
        raise BatchError(
            f"{nest.name_field(path)} is a masked array, and joining would drop its mask; "
            "return its data and its mask as two fields"
        )


def refuse_sparse(value: Any, path: tuple[Any, ...]) -> None:
    if nest.is_tensor(value) and not is_dense(value):
        form = "nested" if value.is_nested else "sparse"
        raise BatchError(
            f"{nest.name_field(path)} is a {form} tensor ({value.layout}), whose rows cannot be "
            "cut or joined here; make it dense, or give single samples to your own collate"
        )


def _kind(value: Any) -> str:
    if isinstance(value, (str, bytes)):
        return "an object"
    if isinstance(value, (np.ndarray, np.generic, *nest.NUMBERS)):
        return "an array"
    if type(value) is list and nest.holds_numbers(value):
        return "an array"
    if nest.is_tensor(value):
        return "a tensor"
    return "an object" if nest.members(value) is None else "a nest"


def _in_words(value: Any) -> str:
    kind = "a number" if isinstance(value, nest.NUMBERS) else _kind(value)
    return f"{kind} ({type(value).__name__})"


def is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


def as_arrays(column: Column) -> list[Any] | None:
    """The values as arrays (or tensors) that agree in dtype, or None if they are objects."""
    values = column.values
    if values and TEXT.issuperset(map(type, values)):
        return None
    # An empty list has no dtype of its own, so it takes that of the other rows.
    typed_rows = [row for row, value in enumerate(values) if not is_empty_list(value)]
    if not typed_rows:
        return [np.zeros(0) for _ in values]
    first = typed_rows[0]
    kind = _kind(values[first])
    for row in typed_rows:
        if _kind(values[row]) != kind:
            fix = "return the same kind of value in every item"
            if values[first] is None or values[row] is None:
                fix = "replace the None, as the option fill of dw.Shards does for a file's nulls"
            column.refuse(
                (first, row),
                f"is {_in_words(values[first])}",
                _in_words(values[row]),
                f"{fix}, or pass your own collate",
            )
    if kind == "a nest":
        # The structure came from row 0, so that row is an empty list, which counted as a field.
        outline = nest.structure_of(values[first]).outline()
        column.refuse((0, first), "is an empty list", outline, UNEVEN_LISTS)
    if kind == "an object":
        return None
    arrays = list(values) if kind == "a tensor" else _convert(column)
    model = arrays[first]
    for row in typed_rows:
        dtype = arrays[row].dtype
        if dtype != model.dtype and not widens(dtype, model.dtype):
            column.refuse(
                (first, row), f"has dtype {model.dtype}", str(dtype), "cast it to one dtype"
            )
    if len(typed_rows) < len(values):
        shape = (0, *model.shape[1:])
        empty = model.new_zeros(shape) if kind == "a tensor" else np.zeros(shape, model.dtype)
        arrays = [empty if is_empty_list(v) else a for v, a in zip(values, arrays, strict=True)]
    return arrays


def _convert(column: Column) -> list[Any]:
    """Turn each of a column's values into an array. Its Python numbers are promoted together."""
    numbers: list[Any] = []
    for value in column.values:
        if type(value) is list:
            numbers += value
        elif not isinstance(value, (np.ndarray, np.generic)):
            numbers.append(value)
    promoted = numbers_to_array(numbers, column.path)
    arrays = []
    used = 0
    for value in column.values:
        if type(value) is list:
            arrays.append(promoted[used : used + len(value)])
            used += len(value)
        elif isinstance(value, (np.ndarray, np.generic)):
            refuse_masked(value, column.path)
            arrays.append(np.asarray(value))
        else:
            arrays.append(promoted[used, ...])
            used += 1
    return arrays


def stack(column: Column, axis: int) -> Any:
    """Stack the values along a new batch axis, in fresh memory. Objects are put in a list."""
    values = column.values
    kinds = set(map(type, values))
    if kinds <= nest.PLAIN_NUMBERS or (len(kinds) == 1 and isinstance(values[0], np.number)):
        stacking_axis(axis, 0, column.path)
        return numbers_to_array(values, column.path)
    if kinds == {np.ndarray} and len({value.dtype for value in values}) == 1:
        arrays: Sequence[Any] | None = values
    else:
        arrays = as_arrays(column)
    if arrays is None:
        return list(values)
    if nest.is_tensor(arrays[0]) and not all(tensor.is_sparse for tensor in arrays):
        for tensor in arrays:
            refuse_sparse(tensor, column.path)
    shape = arrays[0].shape
    for row, array in enumerate(arrays):
        if array.shape != shape:
            column.refuse(
                (0, row),
                f"has shape {tuple(shape)}",
                str(tuple(array.shape)),
                "give every item the same shape, or pad this field with collate=dw.Pad()",
            )
    axis = stacking_axis(axis, len(shape), column.path)
    if not isinstance(arrays[0], np.ndarray):
        stacked = sys.modules["torch"].stack(list(arrays), axis)
        return stacked if stacked.is_sparse else stacked.contiguous()
    dtype = widest_dtype(arrays)
    if axis == 0 and dtype.kind != "O" and arrays[0].nbytes * len(arrays) < LARGE:
        # This is several times faster than np.stack.
        return np.array(list(arrays), dtype, order="C")
    return np.stack(arrays, axis, aligned_empty((*shape[:axis], len(arrays), *shape[axis:]), dtype))
