"""Sorts the rows of tables into series."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataworkers.assembly import tables
from dataworkers.core.libraries import is_kind_of, require
from dataworkers.formats.csv_layout import is_number_or_gap
from dataworkers.formats.partitions import Partitions, folder_of
from dataworkers.formats.problems import name_of
from dataworkers.formats.tables import read_table, table_of
from dataworkers.sources.corpus import WHOLE
from dataworkers.sources.series import Array, JoinedSeries
from dataworkers.sources.shards import Shards

if TYPE_CHECKING:
    from pyarrow import ChunkedArray, DataType, Table

Names = str | Sequence[str] | None

_is_saved_index = re.compile(r"|Unnamed: 0|__index_level_\d+__").fullmatch  # as pandas names it
_OPTIONS = "SlidingWindows takes such options as dw.Shards(files, partial(dw.formats.csv, ...))"


def _arrow(module: str = "pyarrow") -> Any:
    return require(module, "formats", "SlidingWindows on tables")


def series_of_tables(
    names: Sequence[Any],
    given: Sequence[Any],
    partitions: Partitions,
    by: Names,
    time: str | None,
    columns: Names,
    dtype: np.dtype[Any] | None,
) -> tuple[JoinedSeries, list[str] | None]:
    """The series in frames or files, and the keys of their fields if a window is a dict."""
    ids = _listed(by)
    placing = [*ids, *_listed(time)]
    wanted = list(dict.fromkeys([*placing, *_listed(columns)]))
    parts = [_as_table(each, partitions, None if columns is None else wanted) for each in given]
    if columns is None:
        others = (n for part in parts for n in part.column_names if not _is_saved_index(n))
        wanted = list(dict.fromkeys([*wanted, *others]))
    table = _joined(names, parts, wanted, ids)
    keys = wanted[len(placing) :] if columns is None else _listed(columns)
    if not keys:
        raise ValueError(f"no column is left for the windows; name some of {wanted} in columns")
    _refuse_nulls(table, placing)
    compute = _arrow("pyarrow.compute")
    codes = [np.asarray(compute.index_in(table[n], table[n].unique().sort())) for n in ids]
    codes = codes or [np.repeat(np.arange(len(parts)), list(map(len, parts)))]
    times = [_instants(table[name], name) for name in _listed(time)]
    order = np.lexsort([*times, *reversed(codes)])  # It is stable, so ties keep their order.
    goes_on = np.all([np.diff(own[order]) == 0 for own in codes], 0)
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    if ids:
        found = [table[name].take(order[firsts]).to_pylist() for name in ids]
        names = found[0] if isinstance(by, str) else list(zip(*found, strict=True))
    else:
        names = [name for name, part in zip(names, parts, strict=True) if len(part)]
    for own in (each[order] for each in times):
        if len(repeats := np.flatnonzero(goes_on & (own[1:] == own[:-1]))):
            raise ValueError(
                f"series {names[firsts.searchsorted(repeats[0], 'right') - 1]!r} has several rows "
                f"whose {time!r} is {own[repeats[0]]}. If they are of several series, name their "
                "id in by; otherwise drop the repeats, or leave out time to keep the rows' order"
            )
    fields = [_values(table, key, dtype)[order] for key in keys]
    lengths, is_bare = np.diff(firsts, append=len(order)), isinstance(columns, str)
    if dtype is None or is_bare:
        return JoinedSeries(names, lengths, fields), None if is_bare else keys
    return JoinedSeries(names, lengths, [np.stack(fields, 1)]), None


def tables_of_shards(shards: Shards) -> list[Table]:
    corpus, found = shards.corpus, []
    if corpus.selections or corpus.rows != WHOLE:
        raise ValueError(
            "these Shards are a part of a split; pass the whole, and split the windows"
        )
    for shard, file in enumerate(corpus.files):
        name = name_of(file) if isinstance(file, (str, os.PathLike)) else f"shard {shard}"
        records = corpus.open(shard, None) if corpus.read else shards.read(corpus.address(shard))
        found.append(table_of(name, records))
    return found


def _listed(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _joined(
    names: Sequence[Any], parts: Sequence[Table], wanted: list[str], ids: list[str]
) -> Table:
    if not (named := [(name, part) for name, part in zip(names, parts, strict=True) if len(part)]):
        raise ValueError("the tables have no rows, so there is no window")
    for name, part in named:
        if missing := [n for n in wanted if n not in part.column_names]:
            raise ValueError(
                f"table {name!r} has no column {missing[0]!r}, only {part.column_names}; name in "
                "by, time and columns only what every table has"
            )
    parts = [part.select(wanted) for _, part in named]
    for number, key in enumerate(wanted):
        kinds = {part[key].type: name for name, part in named}
        for old, new in _casts_for(key, kinds, key in ids).items():
            parts = [
                own.set_column(number, key, own[key].cast(new)) if own[key].type == old else own
                for own in parts
            ]
    return tables.joined_by_name(parts)


def _casts_for(key: str, kinds: dict[DataType, Any], is_id: bool) -> dict[DataType, DataType]:
    """The casts that let a column be joined. `kinds` has each of its types, with a table's name."""
    arrow = _arrow()
    casts: dict[DataType, DataType] = {}
    # In a CSV file by itself, times at midnight look like dates, and the id "100" like a number.
    if any(arrow.types.is_timestamp(kind) and kind.tz is None for kind in kinds):
        casts |= dict.fromkeys(filter(arrow.types.is_date, kinds), arrow.timestamp("s"))
    if is_id and any("string" in str(kind) for kind in kinds):
        casts |= dict.fromkeys(filter(arrow.types.is_integer, kinds), arrow.string())
    schemas = [arrow.schema({key: casts.get(kind, kind)}) for kind in kinds]
    try:
        arrow.unify_schemas(schemas, promote_options="permissive")
    except arrow.ArrowException:
        found = " and ".join(f"{kind} in table {name!r}" for kind, name in kinds.items())
        raise ValueError(
            f"column {key!r} cannot be joined, as it is {found}; leave it out of columns, or give "
            f"it one type, for CSV by formats.csv's option types. {_OPTIONS}"
        ) from None
    return casts


def _as_table(frame: Any, partitions: Partitions, wanted: list[str] | None) -> Table:
    """A data frame or a file as a table, with categories as their values."""
    arrow = _arrow()
    if isinstance(frame, (str, os.PathLike)):
        in_folders = partitions.get(folder_of(frame), {})
        try:
            frame = read_table(frame, wanted and [n for n in wanted if n not in in_folders])
        except ValueError as error:
            if "formats.csv" in str(error):
                raise ValueError(f"{error}. {_OPTIONS}") from None
            raise
        for name in [name for name in in_folders if name not in frame.column_names]:
            frame = frame.append_column(name, arrow.repeat(in_folders[name], len(frame)))
    elif is_kind_of(type(frame), "pandas", "DataFrame"):
        frame = arrow.Table.from_pandas(frame, preserve_index=False)
    table = frame.to_arrow() if hasattr(type(frame), "to_arrow") else arrow.table(frame)
    return tables.without_categories(table)


def _refuse_nulls(table: Table, names: list[str]) -> None:
    for name in names:
        count = np.count_nonzero(table[name].is_null(nan_is_null=True))
        if not count and "string" in str(table[name].type):  # A blank cell of CSV is empty text.
            count = np.count_nonzero(_arrow("pyarrow.compute").equal(table[name], ""))
        if count:
            raise ValueError(
                f"column {name!r} is null in {count} rows, which then have no place in a series; "
                "fill it in, or drop those rows"
            )


def _instants(column: ChunkedArray, name: str) -> Array:
    """Values that sort as the times do. Text does not, as "10/1" comes before "9/1"."""
    if "string" not in str(column.type):
        return np.asarray(column)
    try:
        instants = np.array(column.to_pylist(), "datetime64")
        if np.isnat(instants).any():
            raise ValueError("some of it is missing")
    except ValueError as error:
        raise ValueError(
            f"column {name!r} holds text that is no time such as 2024-01-31 12:00 ({error}); "
            "convert it, as with pandas.to_datetime, or leave out time to keep the rows' order"
        ) from None
    return instants


def _values(table: Table, name: str, dtype: np.dtype[Any] | None) -> Array:
    """One column as an array, with NaN for a null among numbers."""
    arrow, column = _arrow(), table[name]
    if dtype is not None:
        try:
            if column.null_count and dtype.kind != "f":
                raise arrow.ArrowInvalid("it has nulls, which only floats can hold")
            return np.asarray(column.cast(arrow.from_numpy_dtype(dtype), safe=dtype.kind != "f"))
        except arrow.ArrowException as error:
            # One mark for a gap keeps a column text, and pyarrow may then blame a decimal comma.
            texts = column.drop_null().unique().to_pylist() if "string" in str(column.type) else []
            odd = (
                f"{text!r} is no number" for text in texts if not is_number_or_gap(text.encode())
            )
            raise TypeError(
                f"column {name!r} of {column.type} cannot become {dtype} ({next(odd, error)}); "
                "make any gaps empty cells, leave it out of columns, or leave out dtype to get a "
                "dict of columns"
            ) from None
    if not (arrow.types.is_nested(column.type) or arrow.types.is_integer(column.type)):
        return tables.exact_array(column, (name,))
    values = tables.batch_of_table(table.select([name]))[name]
    if not isinstance(values, np.ndarray):
        raise TypeError(
            f"column {name!r} of {column.type} has no one shape for all steps; leave it out of "
            "columns"
        )
    return values
