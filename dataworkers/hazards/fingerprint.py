"""Tells whether two datasets hold the same rows in the same order, without running their code.

It compares a few cells of each *column*: a field of a list, array or table that has an entry for
each row. A seed, a rank or a folder is no column, so ranks may differ in those.
docs/reference/ranks.md states its limits.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest, tables
from dataworkers.assembly.checksums import checksum
from dataworkers.assembly.kinds import attributes, is_arrow
from dataworkers.core.libraries import is_kind_of, is_users_module
from dataworkers.errors import StateError
from dataworkers.hazards.reach import CONTAINERS, Reach, attributes_of, unwrapped

_PLACES = 8  # The rows at so many places are read, each with its neighbour.
_MOST_COLUMNS, _MOST_FIELDS = 32, 16
_FEWEST_ROWS = 5  # A shorter list could be as long as the dataset by chance.
_WRAPPED = re.compile(r"\.(dataset|datasets\[\d+\])$")  # as in Subset and ConcatDataset

# What it means when a column is the same in two datasets, or is not.
ORDER = "order"  # It is a permutation of the rows, so it must be the same.
KEY = "key"  # It tells rows apart, so if it is the same, other columns may differ, as by noise.
VALUE = "value"  # It may differ only if a key is the same.
HINT = "hint"  # It counts as a key if it is the same, and is ignored otherwise.


class ColumnDigest(NamedTuple):
    rows: int
    checksum: int
    role: str
    part: str = ""  # the path of the inner dataset whose rows it describes, if it is in one


Fingerprint = Mapping[str, Sequence[Any]]  # A `ColumnDigest` for each path, or its form in JSON.


def difference(one: Fingerprint, other: Fingerprint) -> str | None:
    """The path of a column which shows that their rows differ."""
    pairs = {
        path: (ColumnDigest(*one[path]), ColumnDigest(*other[path]))
        for path in one
        if path in other
    }
    same = {path: own for path, (own, its) in pairs.items() if own[:3] == its[:3]}
    confirmed = {(own.part, own.rows) for own in same.values() if own.role in (KEY, HINT)}
    for path, (own, its) in pairs.items():
        roles = {own.role, its.role}
        may_be_noise = ORDER not in roles and (own.part, own.rows) in confirmed
        if path not in same and HINT not in roles and not may_be_noise:
            return path
    return None


class DatasetCheck:
    """Takes the fingerprints of one dataset."""

    def __init__(self, dataset: Any, length: int | None) -> None:
        self._dataset, self._length = dataset, length
        self._first = _of_dataset(dataset, length)

    def now(self) -> Fingerprint:
        """Take one of the columns that it had at first. Any later one is a cache or a log."""
        found = _of_dataset(self._dataset, self._length) if self._first else {}
        return {path: column for path, column in found.items() if path in self._first}

    def for_state(self) -> list[Fingerprint]:
        """Return the first fingerprint, and the present one if that differs.

        A loop may reorder the data, and a resumed program may do so before it loads or after.
        """
        now = self.now()
        return [self._first] if now == self._first else [self._first, now]

    def check_state(self, saved: Sequence[Fingerprint]) -> None:
        """Raise `StateError` unless a state with these fingerprints is of this dataset."""
        paths = [difference(each, own) for own in self.for_state() for each in saved]
        if paths and all(paths):
            raise StateError(
                f"the state was saved from other rows, or from another order of them: {paths[0]} "
                "differs. Build the dataset as it was then, and seed any split or shuffle of it"
            )


class StreamCheck:
    """Takes fingerprints of one pass over a stream or sampler, at ever longer intervals."""

    def __init__(self, role: str) -> None:
        self.taken: deque[tuple[int, Fingerprint]] = deque()  # each with the items read by then
        self._role = role
        self._rows: list[dict[str, _CellDigest]] = []
        self._count, self._stride, self._stop = 0, 1, 2 * _PLACES

    def add(self, item: Any) -> None:
        self._count += 1
        if self._count % self._stride == 0:
            self._rows.append(_cells_of(item, self._role))
            if self._count == self._stop:
                self._take()
                self._stride, self._stop = self._stop, self._stop * 2 * _PLACES

    def end(self) -> None:
        """The pass has no more items. Each rank must have found as many."""
        self._take()
        self.taken.append((-1, {f"the {self._role}'s length": ColumnDigest(self._count, 0, ORDER)}))

    def _take(self) -> None:
        columns, rows, self._rows = {}, self._rows, []
        for path, cells in _varying(rows).items():
            # A stream may add noise to an array, so only numbers and text can speak against it.
            is_name = self._role != "source" or all(cell.is_name for cell in cells)
            columns[path] = ColumnDigest(0, _checksum_of(cells), KEY if is_name else HINT)
        self.taken.append((self._count, columns))


class _CellDigest(NamedTuple):
    checksum: int
    number: int | None  # if it is a whole one
    is_name: bool  # whether it is that, or text


def _of_dataset(dataset: Any, length: int | None) -> dict[str, ColumnDigest]:
    reach = Reach({"dataset": dataset}, every_attribute=True)
    sequences, lengths = {"dataset": dataset}, {length}
    parts = {"": length}  # by path, the length of each dataset whose rows are its own
    columns: dict[str, ColumnDigest] = {}
    inner: tuple[str, ...] = ()  # The paths within those that were read begin with these.
    for path, value, *_ in reach.parts:
        if hasattr(type(value), "__dataworkers_digest__"):  # It covers all its private attributes.
            columns[path] = ColumnDigest(len(value), value.__dataworkers_digest__, ORDER)
            inner += (f"{path}._",)
            lengths.add(len(whole) if _is_sequence(whole := unwrapped(value)) else length)
        if is_kind_of(type(value), "dataworkers", "Shards"):
            names = [_cell_of(file) for file in value.files[:: len(value.files) // 64 + 1]]
            columns[f"{path}.files"] = ColumnDigest(len(value.files), _checksum_of(names), ORDER)
        sequences[path] = value
        sequences |= {f"{path}.{n}": v for n, v in attributes_of(value).items() if type(v) is range}
        is_wrapped = _is_sequence(value) and _WRAPPED.search(path)
        if value is not dataset and (is_wrapped or _is_dataset(value)):
            with contextlib.suppress(Exception):
                if len(value) != parts[_part_around(path, parts)]:
                    parts[path] = len(value)
    lengths.update(parts.values())
    for path, value in sequences.items():
        if len(columns) < _MOST_COLUMNS and _is_sequence(value) and not path.startswith(inner):
            with contextlib.suppress(Exception):  # It has no length, or no data that can be read.
                if len(value) in lengths and len(value) >= _FEWEST_ROWS:
                    columns |= _of_sequence(value, path, _part_around(path, parts))
                    inner += (f"{path}[", f"{path}.")
    return columns


def _part_around(path: str, parts: Container[str]) -> str:
    """The longest of these paths that leads to `path`."""
    ends = [step.start() for step in re.finditer(r"\W|$", path)]
    return next((path[:end] for end in reversed(ends) if path[:end] in parts), "")


def _is_array(value: Any) -> bool:
    """Whether it is an array or a tensor.

    This asks the type, as `isinstance` would run the code of a proxy such as NumPy's BagObj.
    """
    return issubclass(type(value), np.ndarray) or is_kind_of(type(value), "torch", "Tensor")


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple, range) or _is_array(value) or tables.is_table(value)


def _is_dataset(value: Any) -> bool:
    kind = type(value)
    is_other = _is_sequence(value) or issubclass(kind, (*CONTAINERS, Mapping)) or callable(value)
    return not is_other and hasattr(kind, "__getitem__") and hasattr(kind, "__len__")


def _of_sequence(sequence: Any, path: str, part: str) -> dict[str, ColumnDigest]:
    count = len(sequence)
    places = sorted({(count - 1) * n // _PLACES + m for n in range(_PLACES) for m in (0, 1)})
    columns = {}
    for name, cells in _varying([_cells_of(_row(sequence, at), path) for at in places]).items():
        role, numbers = VALUE, [cell.number for cell in cells]
        if len(set(cells)) == len(cells):
            is_index = all(number is not None and 0 <= number < count for number in numbers)
            role = ORDER if is_index and numbers != places else KEY
        columns[name] = ColumnDigest(count, _checksum_of(cells), role, part)
    return columns


def _row(sequence: Any, place: int) -> Any:
    if is_arrow(type(sequence)):
        return sequence.slice(place, 1).to_pylist()[0]
    if is_kind_of(type(sequence), "pandas", "DataFrame"):
        return sequence.iloc[place : place + 1, :_MOST_FIELDS].to_dict("records")[0]
    if is_kind_of(type(sequence), "polars", "DataFrame"):
        return sequence.row(place, named=True)
    return getattr(sequence, "iloc", sequence)[place]


def _cells_of(row: Any, path: str) -> dict[str, _CellDigest]:
    """Digest the first fields of a row, by their paths."""
    fields = [(path, row)]
    for _ in range(2):
        fields = [inner for field in fields for inner in _members(*field)][:_MOST_FIELDS]
    return {name: _cell_of(value) for name, value in fields}


def _members(path: str, value: Any) -> list[tuple[str, Any]]:
    is_record = is_users_module(type(value).__module__) and attributes(value)
    inside = nest.members(value) or nest.members(is_record or None)
    if inside is None:
        return [(path, value)]
    return [(f"{path}[{key!r}]", member) for key, member in zip(*inside, strict=True)]


def _cell_of(value: Any) -> _CellDigest:
    if (_is_array(value) or issubclass(type(value), np.generic)) and not value.ndim:
        value = value.item()
    if issubclass(type(value), (str, os.PathLike)):
        # A file is the same in any folder, however its address is signed.
        value = str(value).partition("?")[0].rpartition("/")[2] if "/" in str(value) else str(value)
    number = value if type(value) is int else None
    return _CellDigest(checksum(value, within=1), number, type(value) in (int, str, bytes))


def _varying(rows: Sequence[Mapping[str, _CellDigest]]) -> dict[str, list[_CellDigest]]:
    """The cells of each field that all rows have, unless they are all alike."""
    shared = [path for path in (rows[0] if rows else ()) if all(path in row for row in rows)]
    fields = {path: [row[path] for row in rows] for path in shared}
    return {path: cells for path, cells in fields.items() if len(set(cells)) > 1}


def _checksum_of(cells: Sequence[_CellDigest]) -> int:
    return checksum([cell.checksum for cell in cells])
