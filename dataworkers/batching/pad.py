"""`Pad`: a `collate` for samples of different lengths."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from dataworkers.assembly import nest, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import stack
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import columns_of
from dataworkers.batching.fields import (
    NOT_A_SEQUENCE,
    checked_edges,
    lay_out,
    oriented,
    sequences_in,
    time_major,
)
from dataworkers.core.checks import whole_number
from dataworkers.core.scope import Indices, Scope
from dataworkers.errors import BatchError
from dataworkers.work.collators import Collator


class Padded(NamedTuple):
    """One field of a batch. With `batch_axes=1`, `values` and `mask` are [steps, rows, ...]."""

    values: Any
    """[rows, steps, ...]"""
    lengths: Any
    """[rows], int64"""
    mask: Any
    """[rows, steps], true where a value is real."""


class Pad:
    """Makes each of `fields` (keys or positions) a `Padded`, and stacks the others.

    With no field named, every array of one or more dimensions is padded. Each is padded along
    axis 0 with `value`, to its own longest, rounded up to a `multiple`. With `edges`, the first
    such field is padded to the smallest edge that holds it instead.
    """

    def __init__(
        self,
        *fields: str | int,
        value: Any = 0,
        multiple: int = 1,
        edges: Iterable[int] | None = None,
    ) -> None:
        if not all(isinstance(field, (str, int)) for field in fields):
            raise TypeError(f'name fields by key or position, as in Pad("text", 1), not {fields!r}')
        if not isinstance(value, (*nest.NUMBERS, str, bytes)):
            raise TypeError(f"Pad's value must be one number, not {value!r}")
        self.fields = fields
        self.value = value
        self.multiple = whole_number("multiple", multiple, 1)
        self.edges = checked_edges(edges)

    def __call__(self, samples: Sequence[Any]) -> Any:
        """The batch-major batch, for use outside a loader or within a `collate` of your own."""
        return pad_samples(self, samples, range(len(samples)), 0)

    def __repr__(self) -> str:
        named = "".join(f"{field!r}, " for field in self.fields)
        return f"Pad({named}value={self.value!r}, multiple={self.multiple}, edges={self.edges})"


def padded_width(pad: Pad, longest: int, first: bool = True) -> int:
    if first and pad.edges and longest <= pad.edges[-1]:
        return pad.edges[bisect.bisect_left(pad.edges, longest)]
    return -(-longest // pad.multiple) * pad.multiple


def named_fields(pad: Pad, structure: nest.Structure) -> list[int]:
    """The numbers of the fields that were named, or of all if none was."""
    paths = structure.paths()
    if not pad.fields or (structure.kind is None and pad.fields == (0,)):
        return list(range(len(paths)))
    keys = structure.keys
    numbers = []
    for field in pad.fields:
        by_position = isinstance(field, int) and -len(keys) <= field < len(keys)
        if field not in keys and not by_position:
            raise BatchError(
                f"Pad names the field {field!r}, but a sample is {structure.outline()}; name "
                "one of its fields, or none"
            )
        key = field if field in keys else keys[int(field)]
        numbers += [number for number, path in enumerate(paths) if path[0] == key]
    return numbers


def pad_samples(
    pad: Pad, samples: Sequence[Any], indices: Indices, axes: Axes, strict: bool = True
) -> Any:
    """Unless `strict`, a sequence may be longer than the last edge."""
    structure, columns = columns_of(samples, indices)
    field_axes = axis_per_field(axes, structure)
    padded: dict[int, Padded] = {}
    origins = traits.traits_of_rows(samples)
    for number in dict.fromkeys(named_fields(pad, structure)):
        path = columns[number].path
        arrays = sequences_in(columns[number], pad.value)
        if arrays is None:
            if pad.fields and len(path) < 2:
                raise BatchError(
                    f"Pad names {nest.name_field(path)}, which is of type "
                    f"{type(columns[number].values[0]).__name__}; {NOT_A_SEQUENCE}"
                )
            continue
        lengths = np.array([len(array) for array in arrays], np.int64)
        longest = int(lengths.max())
        if strict and not padded and pad.edges and longest > pad.edges[-1]:
            raise BatchError(
                f"item {indices[int(lengths.argmax())]} has length {longest}, but the last of "
                f"Pad's edges is {pad.edges[-1]}; add a longer edge, or cut it in map"
            )
        shape = (len(arrays), padded_width(pad, longest, not padded))
        swapped = time_major(field_axes[number], path)
        starts = [(row, 0) for row in range(len(arrays))]
        values = lay_out(arrays, starts, shape, swapped, pad.value, path)
        mask = oriented(np.arange(shape[1]) < lengths[:, None], swapped, values)
        values = traits.as_rows_were(values, origins, path)
        padded[number] = Padded(values, oriented(lengths, False, values), mask)
    fields = [
        padded[number] if number in padded else stack(column, field_axes[number])
        for number, column in enumerate(columns)
    ]
    return traits.build(structure, fields, origins)


class PaddingCollator(Collator):
    def __init__(self, pad: Pad, axes: Axes) -> None:
        super().__init__(axes)
        self._pad = pad

    def join(self, samples: list[Any], scope: Scope, memory: Recycler) -> Any:
        return pad_samples(self._pad, samples, scope.indices, self.axes)


def pads_by_itself(collate: object) -> TypeGuard[Pad]:
    """Whether it is a `Pad` with no `__call__` of the user's, which would have to be called."""
    return isinstance(collate, Pad) and type(collate).__call__ is Pad.__call__
