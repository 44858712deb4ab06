"""Joins the records of a file by the rules that `tables.batch_of_table` has for its columns."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataworkers.assembly import tables
from dataworkers.assembly.column import Column, numbers_to_array, stack
from dataworkers.assembly.nest import Path
from dataworkers.core.scope import Indices

if TYPE_CHECKING:
    from pyarrow import Table

_BOOLEANS = {bool, np.bool_}


def batch_of_records(records: Sequence[Any], indices: Indices, path: Path = ()) -> Any:
    """Return a column for each key that any of these dicts has, or the values as one column."""
    kinds, present = set(map(type, records)), records
    if type(None) in kinds:
        kinds, present = kinds - {type(None)}, [value for value in records if value is not None]
    if kinds == {dict}:
        dicts = records if present is records else [record or {} for record in records]
        return {
            key: batch_of_records(
                list(map(dict.get, dicts, itertools.repeat(key))), indices, (*path, key)
            )
            for key in dict.fromkeys(itertools.chain.from_iterable(present))
        }
    if kinds and all(issubclass(kind, (int, float, np.number, np.bool_)) for kind in kinds):
        if len(present) == len(records):
            return numbers_to_array(records, path)
        if not kinds <= _BOOLEANS:
            return numbers_to_array([math.nan if n is None else n for n in records], path)
    elif kinds == {list} and _is_of_numbers(present):
        return _of_lists(records, path)
    elif kinds == {np.ndarray}:
        is_even = len(present) == len(records) and len({row.shape for row in present}) == 1
        return np.stack(present) if is_even else [r if r is None else r.copy() for r in records]
    elif len(kinds) > 1 and not kinds <= {list, np.ndarray}:
        own = [index for index, value in zip(indices, records, strict=True) if value is not None]
        stack(Column(path, present, own), 0)  # It refuses such a mixture as text and numbers.
    return list(records)


def _is_of_numbers(lists: Sequence[Any]) -> bool:
    while (kinds := set(map(type, lists)) - {type(None)}) == {list}:
        lists = list(itertools.chain.from_iterable(filter(None, lists)))
    return kinds <= {bool, int, float} and (bool(kinds) or not lists)


def _of_lists(rows: Sequence[list[Any] | None], path: Path) -> Any:
    members = list(itertools.chain.from_iterable(filter(None, rows)))
    values = batch_of_records(members, (), path) if members else np.zeros(0)
    if type(values) is list:  # The inner lists differ, though perhaps not within each row.
        return [row and batch_of_records(row, (), path) for row in rows]
    lengths = [None if row is None else len(row) for row in rows]
    if len(set(lengths)) == 1:
        return values.reshape(len(rows), len(members) // len(rows), *values.shape[1:])
    end = 0
    return [None if length is None else values[end : (end := end + length)] for length in lengths]


def samples_of_rows(table: Table) -> list[dict[str, Any]]:
    """Return `tables.samples_of_table`, but with integers kept beside other rows' nulls."""
    gaps = {}
    for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if column.null_count and sys.modules["pyarrow"].types.is_integer(column.type):
            gaps[name] = np.flatnonzero(column.is_null()).tolist()
            table = table.set_column(number, name, column.fill_null(0))
    samples = tables.samples_of_table(table)
    for name, rows in gaps.items():
        for row in rows:
            samples[row][name] = math.nan
    return samples
