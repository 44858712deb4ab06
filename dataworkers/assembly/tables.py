"""Lists, series and data frames as arrays of rows, with every value unchanged."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest
from dataworkers.assembly.column import EXACT_IN_FLOAT64, refuse_masked, refuse_rounding
from dataworkers.assembly.kinds import is_arrow, warn_once
from dataworkers.assembly.nest import Path
from dataworkers.assembly.table_rows import TableRows
from dataworkers.core.libraries import is_kind_of
from dataworkers.errors import BatchError

if TYPE_CHECKING:
    from pyarrow import Array, ChunkedArray, DataType, RecordBatch, Table

_FRAMES = (("pandas", "DataFrame"), ("pyarrow", "Table", "RecordBatch"), ("polars", "DataFrame"))
_SERIES = (
    ("pandas", "Series", "Index"),
    ("pandas.api.extensions", "ExtensionArray"),
    ("pyarrow", "Array", "ChunkedArray"),
    ("polars", "Series"),
)


def is_frame(value: Any) -> bool:
    return _dimensions(cast("type", type(value))) == 2


def is_series(value: Any) -> bool:
    return _dimensions(cast("type", type(value))) == 1


def is_table(value: Any) -> bool:
    """Whether it is a data frame or a series."""
    return _dimensions(cast("type", type(value))) > 0


@functools.lru_cache(maxsize=256)
def _dimensions(kind: type) -> int:
    """2 for a class of data frames, 1 for one of series, and otherwise 0."""
    if any(is_kind_of(kind, *classes) for classes in _FRAMES):
        return 2
    return any(is_kind_of(kind, *classes) for classes in _SERIES)


def columns_of_frame(frame: Any) -> dict[Any, NDArray[Any]]:
    return {name: exact_array(frame[name], (name,)) for name in _column_names(frame)}


def _column_names(frame: Any) -> list[Any]:
    has_schema = hasattr(type(frame), "column_names") or type(frame) is TableRows
    names = list(frame.schema.names if has_schema else frame.columns)
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise BatchError(f"the data frame has several columns named {repeated!r}; rename them")
    return names


def batch_of_table(table: Table | RecordBatch | TableRows) -> dict[str, Any]:
    """Return Arrow columns as a batch that shares no memory with them.

    Numbers keep their dtype, and other values come in lists. A struct is a dict of columns. Lists
    of numbers make one array if all rows have one shape, and otherwise an array for each row.
    A null is NaN among numbers, and None elsewhere. `BatchError` is raised if that would round.
    """
    return _converted_columns(table, copy=True)


def joined_by_name(parts: list[Table]) -> Table:
    """Return one table of rows whose columns differ, with nulls where a part lacks one."""
    arrow = sys.modules["pyarrow"]
    try:
        return arrow.concat_tables(map(without_categories, parts), promote_options="permissive")
    except arrow.ArrowException as error:
        raise BatchError(
            f"two tables give a column types that cannot be joined ({error}); give it one type, "
            "for CSV by formats.csv's option types, or leave it out of columns"
        ) from None


def without_categories(table: Table) -> Table:
    """Return the table with the values of its categories in place of their codes."""
    for number, kind in enumerate(table.schema.types):
        if sys.modules["pyarrow"].types.is_dictionary(kind):
            name = table.field(number).name
            table = table.set_column(number, name, table[number].cast(kind.value_type))
    return table


def samples_of_table(table: Table | RecordBatch) -> list[dict[str, Any]]:
    """Return the rows of `batch_of_table(table)`. Their arrays may be read-only views of it."""
    return _rows(_converted_columns(table, copy=False), len(table))


def _rows(columns: dict[str, Any], count: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        values = _rows(column, count) if isinstance(column, dict) else column
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _converted_columns(table: Table | RecordBatch | TableRows, copy: bool) -> dict[str, Any]:
    named = zip(_column_names(table), table.columns, strict=True)
    return {name: _converted(column, (name,), copy) for name, column in named}


def _converted(column: Array | ChunkedArray, path: Path, copy: bool) -> Any:
    """Return an Arrow column as an array, a list of its rows, or a dict of such columns."""
    if type(column) is np.ndarray:
        return column.copy() if copy else column
    arrow = sys.modules["pyarrow"]
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, (arrow.IntegerArray, arrow.FloatingPointArray)):
        becomes_float = column.null_count and isinstance(column, arrow.IntegerArray)
        if becomes_float and _may_be_rounded(column.drop_null()):
            _refuse_missing(path)
        numbers = column.to_numpy(zero_copy_only=False)
        return numbers.copy() if copy else numbers
    if isinstance(column, arrow.BooleanArray) and not column.null_count:
        return column.to_numpy(zero_copy_only=False)  # Unpacking the bits makes a copy.
    if isinstance(column, arrow.DictionaryArray):
        return _converted(column.dictionary_decode(), path, copy)
    if isinstance(column, arrow.ExtensionArray) and column.storage.type.num_fields:
        return _converted(column.storage, path, copy)
    if isinstance(column, arrow.StructArray):
        fields = zip(column.type, column.flatten(), strict=True)
        return {field.name: _converted(part, (*path, field.name), copy) for field, part in fields}
    if hasattr(column, "value_lengths") and _is_of_numbers(column.type):
        return _converted_lists(column, path, copy)
    return column.to_pylist()


def _is_of_numbers(kind: DataType) -> bool:
    """Whether it is a type of numbers or booleans, or of lists of them at any depth."""
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    types = sys.modules["pyarrow"].types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _converted_lists(column: Array, path: Path, copy: bool) -> NDArray[Any] | list[Any]:
    values = _converted(column.flatten(), path, copy)
    if isinstance(values, list):  # The inner lists differ, though perhaps not within each row.
        return [_converted(row.values, path, copy) if row.is_valid else None for row in column]
    lengths = column.value_lengths().to_pylist()
    if len(set(lengths)) == 1 and not column.null_count:
        return cast("NDArray[Any]", values.reshape(len(column), lengths[0], *values.shape[1:]))
    end = 0
    return [None if length is None else values[end : (end := end + length)] for length in lengths]


def rows_of_frame(frame: Any) -> Iterator[dict[Any, Any]]:
    columns = columns_of_frame(frame)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def exact_array(rows: Any, path: Path) -> NDArray[Any]:
    """`np.asarray(rows)`, unless that would round, cut, unmask or reinterpret a value."""
    refuse_masked(rows, path)
    if is_frame(rows):
        columns = list(columns_of_frame(rows).values())
        array = np.stack(columns, 1) if is_arrow(type(rows)) else np.asarray(rows)
        return _checked_against_list(columns, array, path)
    if is_arrow(type(rows)):
        rows = _checked_arrow(rows, path)
    elif is_series(rows) and hasattr(rows.dtype, "pyarrow_dtype"):
        # This is a pandas series around Arrow data.
        _checked_arrow(getattr(rows, "array", rows).__arrow_array__(), path)
    elif is_series(rows) and getattr(rows.dtype, "time_zone", None):
        # This is a polars series, whose time zone NumPy would drop.
        rows = np.fromiter(rows, object)
    try:
        array = np.asarray(rows)
    except ValueError as error:
        raise BatchError(
            f"the rows of {nest.name_field(path)} differ in shape; pass a list of samples as the "
            "source, with collate=dw.Pad()"
        ) from error
    if isinstance(rows, (list, tuple)):
        return _checked_against_list(rows, array, path)
    if is_series(rows) and array.dtype.kind == "f" and _holds_integers(rows):
        if _may_be_rounded(array):
            _refuse_missing(path)
        warn_once(
            f"{nest.name_field(path)} holds nulls, so its integers become floats with NaN, which "
            "cannot be joined with a chunk that has no nulls; fill them in, as with fillna(-1) or "
            "fill_null(-1), or cast the column to floats"
        )
    return array


def _may_be_rounded(integers: Any) -> bool:
    return bool((np.abs(np.asarray(integers, np.float64)) >= EXACT_IN_FLOAT64).any())


def _refuse_missing(path: Path) -> NoReturn:
    raise BatchError(
        f"{nest.name_field(path)} holds missing values beside integers that float64 would round; "
        "fill the missing ones in, as with fillna(-1) or fill_null(-1)"
    )


def _holds_integers(series: Any) -> bool:
    dtype = series.type if is_arrow(type(series)) else series.dtype
    categories = getattr(dtype, "categories", None)
    name = str(getattr(categories, "dtype", dtype)).lower()
    return "int" in name and "float" not in name and "double" not in name


def _checked_arrow(column: Any, path: Path) -> Any:
    """The column in a form that NumPy reads rightly, at every depth of its lists and structs."""
    types = sys.modules["pyarrow"].types
    if types.is_dictionary(column.type) and column.null_count:
        column = column.cast(column.type.value_type)  # Otherwise each null would become some label.
    leaves = [leaf for part in getattr(column, "chunks", [column]) for leaf in _leaves(part)]
    # One null turns the integers of all the column's chunks into floats.
    with_nulls = {place for place, leaf in leaves if leaf.null_count}
    for place, leaf in leaves:
        becomes_float = place in with_nulls and types.is_integer(leaf.type)
        if becomes_float and _may_be_rounded(leaf.drop_null()):
            _refuse_missing((*path, *place))
    if any(getattr(leaf.type, "tz", None) for _, leaf in leaves):
        return np.fromiter(column.to_pylist(), object)  # datetime64 cannot hold a time zone.
    return column


def _leaves(array: Any, place: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The flat arrays within an Arrow array, each with the names of the fields that lead to it."""
    kind = type(array)
    if is_kind_of(kind, "pyarrow", "StructArray"):
        for number, field in enumerate(array.type):
            yield from _leaves(array.field(number), (*place, field.name))
    elif hasattr(kind, "dictionary_decode"):
        yield from _leaves(
            array.dictionary_decode() if array.null_count else array.dictionary, place
        )
    elif hasattr(kind, "storage"):
        yield from _leaves(array.storage, place)
    elif hasattr(kind, "values"):
        yield from _leaves(array.values, place)
    else:
        yield place, array


def _checked_against_list(rows: Any, array: NDArray[Any], path: Path) -> NDArray[Any]:
    """Return `array`, or a more exact one, or refuse `rows` if NumPy has changed their values."""
    code = array.dtype.kind
    for leaves in _levels(rows):
        kinds = set(map(type, leaves))
        if any(issubclass(kind, np.ndarray) and kind is not np.ndarray for kind in kinds):
            for leaf in leaves:
                refuse_masked(leaf, path)
        if code in "US" and not _all_strings_survive(leaves, code):
            return np.array(rows, object)
        if code in "fc" and kinds != {float}:
            if kinds == {int} and min(leaves) >= 0 and len(leaves) == array.size:
                # NumPy chooses floats for integers beyond the range of int64.
                return np.array(rows, np.uint64)
            refuse_rounding(list(_large_integers(leaves)), path)
        if code in "mM" and any(np.asarray(leaf).dtype.kind != code for leaf in leaves):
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
    """Whether an array of strings would hold these values unchanged.

    NumPy turns other values into text, and takes a final NUL for padding.
    """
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
