"""`Pad`: a `collate` for samples of different lengths."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import stack
from dataworkers.assembly.memory import Recycler
from dataworkers.assembly.samples import columns_of
from dataworkers.batching.collators import Collator
from dataworkers.batching.fields import (
    NOT_A_SEQUENCE,
    TimeAxisCheck,
    checked_edges,
    checked_value,
    fills_of,
    lay_out,
    numbers_of,
    oriented,
    sequences_in,
    time_major,
    with_arrays,
)
from dataworkers.core.checks import check_choice, whole_number
from dataworkers.core.scope import Indices, Scope
from dataworkers.errors import BatchError


class Padded(NamedTuple):
    """One field of a batch. With `batch_axes=1`, `values` and `mask` are [steps, rows, ...]."""

    values: Any
    """[rows, steps, ...]"""
    lengths: Any
    """[rows], int64. Filler has its full length, since `pack_padded_sequence` refuses 0."""
    mask: Any
    """[rows, steps], true where a value is real: neither padding nor in a row of filler."""


class Pad:
    """Makes each of `fields` (keys or positions) a `Padded`, and stacks the others.

    With no field named, every array of one or more dimensions is padded. Each is padded along
    axis 0 with `value`, to its own longest, rounded up to a `multiple`. With `edges`, the first
    such field is padded to the smallest edge that holds it instead. `value` may be a dict by
    field, and `side="left"` puts the padding before the values.
    """

    def __init__(
        self,
        *fields: str | int,
        value: Any = 0,
        multiple: int = 1,
        edges: Iterable[int] | None = None,
        side: Literal["right", "left"] = "right",
    ) -> None:
        if not all(isinstance(field, (str, int)) for field in fields):
            raise TypeError(f'name fields by key or position, as in Pad("text", 1), not {fields!r}')
        check_choice("side", side, "right", "left")
        self.fields = fields
        self.value = checked_value(value, "Pad")
        self.side = side
        self.multiple = whole_number("multiple", multiple, 1)
        self.edges = checked_edges(edges)

    def __call__(self, samples: Sequence[Any]) -> Any:
        """Make a batch-major batch, for use outside a loader or within a `collate` of your own."""
        return pad_samples(self, samples, range(len(samples)), 0)

    def __repr__(self) -> str:
        named = "".join(f"{field!r}, " for field in self.fields)
        options = f"value={self.value!r}, multiple={self.multiple}, edges={self.edges}"
        side = ", side='left'" if self.side == "left" else ""
        return f"Pad({named}{options}{side})"


def padded_width(pad: Pad, longest: int, first: bool = True) -> int:
    """Return the length to which a field is padded. Only the `first` field goes by the edges."""
    if first and pad.edges and longest <= pad.edges[-1]:
        return pad.edges[bisect.bisect_left(pad.edges, longest)]
    return -(-longest // pad.multiple) * pad.multiple


def pad_samples(
    pad: Pad, samples: Sequence[Any], indices: Indices, axes: Axes, strict: bool = True
) -> Any:
    """Join samples into a padded batch.

    Rows with the index -1 are filler. Unless `strict`, a row may exceed the last edge.
    """
    structure, columns = columns_of(samples, indices)
    if any(tables.is_table(column.values[0]) for column in columns):
        samples = [with_arrays(sample, pad.fields, "Pad") for sample in samples]
        structure, columns = columns_of(samples, indices)
    field_axes = axis_per_field(axes, structure)
    padded: dict[int, Padded] = {}
    origins, fills = traits.traits_of_rows(samples), fills_of(pad.value, structure, "Pad")
    for number in dict.fromkeys(numbers_of(pad.fields, structure, "Pad")):
        path = columns[number].path
        arrays = sequences_in(columns[number], fills[number])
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
        steps, firsts = np.arange(shape[1]), [0] * len(arrays)
        if pad.side == "left":
            steps, firsts = steps[::-1], (shape[1] - lengths).tolist()
        values = lay_out(arrays, enumerate(firsts), shape, swapped, fills[number], path)
        real = np.where(np.asarray(indices) < 0, 0, lengths)
        mask = oriented(steps < real[:, None], swapped, values)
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
        self._time_axis = TimeAxisCheck()

    def join(self, samples: list[Any], scope: Scope, memory: Recycler, indices: Indices) -> Any:
        self._time_axis.apply(samples, self._pad.fields, "Pad")
        return pad_samples(self._pad, samples, indices, self.axes)


def pads_by_itself(collate: object) -> TypeGuard[Pad]:
    """Whether `collate` is a `Pad` with no `__call__` of the user's, which would have to run."""
    return isinstance(collate, Pad) and type(collate).__call__ is Pad.__call__
