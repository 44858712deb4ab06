"""Chunks: checking what a source returned, and cutting and joining it along the batch axes."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field, checked_axis
from dataworkers.assembly.column import (
    numbers_to_array,
    refuse_masked,
    refuse_sparse,
    widens,
    widest_dtype,
)
from dataworkers.assembly.copies import snapshot
from dataworkers.assembly.memory import LARGE, aligned_empty
from dataworkers.assembly.sizes import size_of
from dataworkers.errors import BatchError

_ALL = slice(None)


class FieldType(NamedTuple):
    """What must stay the same in a field from chunk to chunk."""

    axis: int
    before: tuple[int, ...]  # the shape on either side of the batch axis
    after: tuple[int, ...]
    dtype: Any  # a dtype, "numbers" for a list of Python numbers, or "objects" for any other list

    def shape(self) -> str:
        return "(" + ", ".join(map(str, (*self.before, "rows", *self.after))) + ")"


class Layout(NamedTuple):
    """The structure of a chunk, and the type of each of its fields."""

    structure: nest.Structure
    types: tuple[FieldType, ...]
    # Rows come first, and every field is an array of numbers, whose dtype `np.concatenate` keeps.
    plain: bool


@dataclass(slots=True, eq=False)
class Chunk:
    """Rows with a known layout."""

    layout: Layout
    fields: list[Any]
    rows: int
    nbytes: int
    traits: Sequence[traits.Traits] = ()  # of each chunk that its rows come from, if any has some
    label: int | str = 0  # its index in the source, or its worker in words
    is_view: bool = False  # whether it shares memory with rows that are not its own

    def __len__(self) -> int:
        return self.rows

    def slice(self, start: int, stop: int) -> Chunk:
        rows = slice(start, stop)
        fields = [
            field[(_ALL,) * kind.axis + (rows,)] if kind.axis else field[rows]
            for field, kind in zip(self.fields, self.layout.types)  # noqa: B905
        ]
        return self._with(fields, stop - start, True)

    def take(self, rows: NDArray[np.int64]) -> Chunk:
        """The given rows, in fresh memory."""
        taken: list[Any] = []
        for field, kind in zip(self.fields, self.layout.types, strict=True):
            if type(field) is np.ndarray:
                taken.append(np.ascontiguousarray(field[(_ALL,) * kind.axis + (rows,)]))
            elif type(field) is list:
                taken.append([field[row] for row in rows.tolist()])
            else:
                taken.append(field[(_ALL,) * kind.axis + (rows.tolist(),)].contiguous())
        return self._with(taken, len(rows), False)

    def _with(self, fields: list[Any], rows: int, is_view: bool) -> Chunk:
        nbytes = self.nbytes * rows // self.rows
        return Chunk(self.layout, fields, rows, nbytes, self.traits, self.label, is_view)

    @property
    def is_deliverable(self) -> bool:
        """Whether its fields can be handed over as they are."""
        return all(
            type(field) is np.ndarray and field.flags.c_contiguous and field.flags.writeable
            for field in self.fields
        )

    def build(self) -> Any:
        """Return the rows as a batch.

        Lists of numbers become arrays only now, so that each batch promotes its own.
        """
        structure, types, plain = self.layout
        fields = list(self.fields)
        for number, kind in enumerate(() if plain else types):
            if type(fields[number]) is list and kind.dtype == "numbers":
                fields[number] = numbers_to_array(fields[number], structure.paths()[number])
        return traits.build(structure, fields, self.traits)


def read_chunk(value: Any, axes: Axes, copy: bool, likely: Layout | None) -> Chunk | None:
    """Check `value` and, with `copy`, detach it from its source. None if it has no rows.

    `likely` is the layout of an earlier chunk; arrays that match it need no further look.
    """
    if likely is None:
        return _read_any(value, axes, copy)
    kind, keys, _, flat = likely[0]
    if flat and type(value) is kind and (kind is tuple or kind is list) and len(value) == len(keys):
        values = value
    elif flat and type(value) is kind is dict and tuple(value) == keys:
        values = value.values()
    elif nest.structure_of(value) == likely[0] and not traits.traits_of(value):
        values = likely[0].fields(value)
    else:
        return _read_any(value, axes, copy)
    rows = nbytes = 0
    fields = []
    for field, (axis, before, after, dtype) in zip(values, likely[1]):  # noqa: B905
        if type(field) is not np.ndarray or field.dtype is not dtype:
            return _read_any(value, axes, copy)
        shape = field.shape
        if not rows and len(shape) > axis:
            rows = shape[axis]
        if not rows or shape != before + (rows,) + after or dtype.hasobject:  # noqa: RUF005
            return _read_any(value, axes, copy)
        nbytes += field.nbytes
        fields.append(field.copy() if copy else field)
    return Chunk(likely, fields, rows, nbytes)


def _read_any(value: Any, axes: Axes, copy: bool) -> Chunk | None:
    if tables.is_frame(value):
        value = tables.columns_of_frame(value)
    _refuse_list_columns(value)
    structure = nest.structure_of(value)
    paths = structure.paths()
    fields = [
        tables.exact_array(field, path)
        if type(field) is not np.ndarray and tables.is_series(field)
        else field
        for field, path in zip(structure.fields(value), paths, strict=True)
    ]
    for field, path in zip(fields, paths, strict=True):
        refuse_masked(field, path)
        refuse_sparse(field, path)
        if type(field) is not list and not (nest.is_array(field) and field.ndim):
            raise BatchError(
                f"{nest.name_field(path)} is a single {type(field).__name__}, which has no rows; "
                "every field of a chunk must be an array, a tensor or a list with one entry per "
                "row (batch_size=None passes anything through)"
            )
    if all(_shape(field) == (0,) for field in fields):
        return None  # A chunk such as np.array([]) says nothing about axes or dtypes.
    types = []
    counts = []
    for field, axis, path in zip(fields, axis_per_field(axes, structure), paths, strict=True):
        shape = _shape(field)
        if type(field) is not list:
            dtype = field.dtype
        else:
            dtype = "numbers" if nest.holds_numbers(field) else "objects"
        axis = 0 if type(field) is list and axis == 1 else checked_axis(axis, len(shape), path)
        types.append(FieldType(axis, shape[:axis], shape[axis + 1 :], dtype))
        counts.append(shape[axis])
        if counts[-1] != counts[0]:
            raise BatchError(
                f"{nest.name_field(path)} has {counts[-1]} rows along axis {axis} but "
                f"{nest.name_field(paths[0])} has {counts[0]} along axis {types[0].axis}; give "
                "every field the same number of rows, and check batch_axes"
            )
    if not counts[0]:
        return None
    fields = [np.asarray(f) if isinstance(f, np.ndarray) else f for f in fields]
    if copy:
        fields = [snapshot(field) for field in fields]
    rows_first = not any(kind.axis for kind in types)
    plain = all(
        type(f) is np.ndarray and f.dtype.kind in "biufc" and f.dtype.isnative for f in fields
    )
    layout = Layout(structure, tuple(types), rows_first and plain)
    own = traits.traits_of(value)
    return Chunk(layout, fields, counts[0], size_of(fields), [own] if own else ())


def _refuse_list_columns(value: Any) -> None:
    """Refuse a column that is a list of lists or dicts.

    Such a list is a nest of fields, so the column would be read across its rows.
    """
    for name, column in value.items() if isinstance(value, Mapping) else ():
        if type(column) is list and nest.members(column) and {list, dict} & set(map(type, column)):
            raise BatchError(
                f"field {name!r} of a chunk is a list of lists or dicts, which may be a column or "
                "several fields. For a column, as from to_pydict(), return the table itself or an "
                "array, of dtype object if its rows differ in length; for fields, use a tuple"
            )


def _shape(field: Any) -> tuple[int, ...]:
    return (len(field),) if type(field) is list else tuple(field.shape)


def count_rows(value: Any, axes: Axes) -> int:
    """The rows of a chunk that passes through unchecked: its first field along its batch axis."""
    if tables.is_frame(value):
        return len(value)
    while (inside := nest.members(value)) is not None and inside[1]:
        value = inside[1][0]
        if isinstance(axes, dict):
            axes = axes.get(inside[0][0], 0)
        elif not isinstance(axes, int):
            axes = axes[0]
    if type(value) is list:
        return len(value)
    in_range = nest.is_array(value) and isinstance(axes, int) and -value.ndim <= axes < value.ndim
    return int(value.shape[axes]) if in_range else 1


class LayoutCheck:
    """Holds every chunk of an epoch to the first one's layout, wherever batches' edges fall."""

    _first: tuple[Layout, int | str] | None = None  # with its label

    def apply(self, chunk: Chunk) -> None:
        if self._first is None:
            self._first = chunk.layout, chunk.label
        elif chunk.layout is not self._first[0]:
            _conform(chunk, *self._first)


def _conform(chunk: Chunk, layout: Layout, first_label: int | str) -> None:
    """Give `chunk` the `layout` of the first chunk, or say how the two differ."""

    def refuse(path: Sequence[Any], one: str, other: str, fix: str) -> NoReturn:
        raise BatchError(
            f"{nest.name_field(path)} {one} in {_name(first_label)} but {other} in "
            f"{_name(chunk.label)}; {fix}"
        )

    if chunk.layout != layout:
        if (unlike := layout.structure.difference(chunk.layout.structure)) is not None:
            refuse(unlike[0], f"is {unlike[1].outline()}", unlike[2].outline(), "keep the fields")
        # The keys of a dict may come in another order.
        numbers = {path: number for number, path in enumerate(chunk.layout.structure.paths())}
        order = [numbers[path] for path in layout.structure.paths()]
        for path, field, wanted in zip(layout.structure.paths(), order, layout.types, strict=True):
            found = chunk.layout.types[field]
            if found[:3] != wanted[:3]:
                fix = "only the batch axis may vary, so pad the others or check batch_axes"
                refuse(path, f"has shape {wanted.shape()}", found.shape(), fix)
            if str(found.dtype) != str(wanted.dtype) and not widens(found.dtype, wanted.dtype):
                refuse(path, f"has dtype {wanted.dtype}", str(found.dtype), "cast it to one dtype")
        chunk.fields = [chunk.fields[field] for field in order]
    chunk.layout = layout


def _name(label: int | str) -> str:
    return f"chunk {label}" if isinstance(label, int) else f"a chunk of {label}"


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Put chunks of one layout end to end, in fresh memory."""
    first = chunks[0]
    rows, nbytes = sum(chunk.rows for chunk in chunks), sum(chunk.nbytes for chunk in chunks)
    columns = zip(*[chunk.fields for chunk in chunks], strict=True)
    if first.layout.plain and nbytes < LARGE:  # This is the commonest case.
        fields = list(map(np.concatenate, columns))
    else:
        fields = list(map(_join_field, columns, first.layout.types))
    own = [each for chunk in chunks for each in chunk.traits or [{}]] if first.traits else ()
    return Chunk(first.layout, fields, rows, nbytes, own, first.label)


def _join_field(parts: Sequence[Any], kind: FieldType) -> Any:
    if type(parts[0]) is list:
        return [row for part in parts for row in part]
    if type(parts[0]) is not np.ndarray:
        return sys.modules["torch"].cat(parts, kind.axis).contiguous()
    shape = (*kind.before, sum(part.shape[kind.axis] for part in parts), *kind.after)
    return np.concatenate(parts, kind.axis, aligned_empty(shape, widest_dtype(parts)))
