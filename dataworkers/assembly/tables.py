"""Lists, series and data frames as arrays of rows, with every value unchanged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest
from dataworkers.assembly.column import EXACT_IN_FLOAT64, refuse_masked, refuse_rounding
from dataworkers.assembly.kinds import is_kind_of
from dataworkers.errors import BatchError

Path = tuple[Any, ...]


def is_frame(value: Any) -> bool:
    kind = type(value)
    return (
        is_kind_of(kind, "pandas", "DataFrame")
        or is_kind_of(kind, "pyarrow", "Table", "RecordBatch")
        or is_kind_of(kind, "polars", "DataFrame")
    )


def is_series(value: Any) -> bool:
    kind = type(value)
    return (
        is_kind_of(kind, "pandas", "Series", "Index")
        or is_kind_of(kind, "pyarrow", "Array", "ChunkedArray")
        or is_kind_of(kind, "polars", "Series")
    )


def columns_of_frame(frame: Any) -> dict[Any, NDArray[Any]]:
    names = list(frame.schema.names if hasattr(type(frame), "column_names") else frame.columns)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise BatchError(f"the data frame has several columns named {repeated!r}; rename them")
    return {name: exact_array(frame[name], (name,)) for name in names}


def has_one_dtype(frame: Any) -> bool:
    return len({column.dtype for column in columns_of_frame(frame).values()}) == 1


def exact_array(rows: Any, path: Path) -> NDArray[Any]:
    """`np.asarray(rows)`, unless that would round, cut, unmask or reinterpret a value."""
    refuse_masked(rows, path)
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise BatchError(
            f"the rows of {nest.name_field(path)} differ in shape; pass a list of samples as the "
            "source, with collate=dw.Pad()"
        ) from error
    if isinstance(rows, (list, tuple)):
        return _checked_against_list(rows, array, path)
    if is_frame(rows):
        return _checked_against_list(list(columns_of_frame(rows).values()), array, path)
    made_floats = is_series(rows) and array.dtype.kind == "f" and _holds_integers(rows)
    if made_floats and (np.abs(array) >= EXACT_IN_FLOAT64).any():
        raise BatchError(
            f"{nest.name_field(path)} holds missing values beside integers that float64 would "
            "round; fill the missing ones in, as with fillna(-1)"
        )
    return array


def _holds_integers(series: Any) -> bool:
    return "int" in str(series.type if hasattr(type(series), "type") else series.dtype).lower()


def _checked_against_list(rows: Any, array: NDArray[Any], path: Path) -> NDArray[Any]:
    for leaves in _levels(rows):
        kinds = set(map(type, leaves))
        if any(issubclass(kind, np.ndarray) and kind is not np.ndarray for kind in kinds):
            for leaf in leaves:
                refuse_masked(leaf, path)
        if array.dtype.kind in "US" and not _all_strings_survive(leaves, array.dtype.kind):
            return np.array(rows, object)
        if array.dtype.kind in "fc" and kinds != {float}:
            if kinds == {int} and min(leaves) >= 0 and len(leaves) == array.size:
                return np.array(rows, np.uint64)  # NumPy takes a float beyond int64's range
            refuse_rounding(list(_large_integers(leaves)), path)
        if array.dtype.kind in "mM" and {np.asarray(v).dtype.kind for v in leaves} - {
            array.dtype.kind
        }:
            raise BatchError(
                f"{nest.name_field(path)} mixes times with other values, which would be read as "
                f"{array.dtype}; give them all one type"
            )
    return array


def _levels(rows: Any) -> Iterator[list[Any]]:
    """What is not a list, at each depth of nested lists."""
    while rows:
        if not any(issubclass(kind, (list, tuple)) for kind in set(map(type, rows))):
            yield rows
            return
        yield [row for row in rows if not isinstance(row, (list, tuple))]
        rows = list(itertools.chain(*(row for row in rows if isinstance(row, (list, tuple)))))


def _all_strings_survive(leaves: list[Any], code: str) -> bool:
    """NumPy turns other values into text, and takes a final NUL for padding."""
    kind: Any
    kind, nul = (str, "\0") if code == "U" else (bytes, b"\0")
    return all(
        leaf.dtype.kind == code
        if isinstance(leaf, np.ndarray)
        else isinstance(leaf, kind) and not leaf.endswith(nul)
        for leaf in leaves
    )


def _large_integers(leaves: list[Any]) -> Iterator[int]:
    for leaf in leaves:
        if type(leaf) is int:
            yield leaf
        elif type(leaf) is not float and (part := np.asarray(leaf)).dtype.kind in "iu":
            yield from part[np.abs(part.astype(np.float64)) >= EXACT_IN_FLOAT64].tolist()
