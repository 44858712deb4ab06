"""Turns samples into a batch of the same structure: the default `collate`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from dataworkers.assembly import nest, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import UNEVEN_LISTS, Column, stack
from dataworkers.core.scope import Indices
from dataworkers.errors import BatchError

_UNEVEN_FIELDS = "give every item the same fields, or pass your own collate"


def columns_of(samples: Sequence[Any], indices: Indices) -> tuple[nest.Structure, list[Column]]:
    """The structure that the samples share, and each of its fields across them."""
    structure = nest.structure_of(samples[0])
    if (fields := _of_flat_dicts(structure, samples)) is None:
        fields = zip(*_rows_of(structure, samples, indices), strict=True)
    pairs = zip(structure.paths(), fields, strict=True)
    return structure, [Column(path, values, indices) for path, values in pairs]


def _of_flat_dicts(
    structure: nest.Structure, samples: Sequence[Any]
) -> Iterable[Sequence[Any]] | None:
    """The fields of flat dicts, taken with no Python call for each row, or None for other rows."""
    if not (structure.flat and set(map(type, samples)) == {dict}):
        return None
    if set(map(len, samples)) != {len(structure.keys)}:
        return None
    try:
        return [tuple(map(itemgetter(key), samples)) for key in structure.keys]
    except KeyError:
        return None


def _rows_of(
    structure: nest.Structure, samples: Sequence[Any], indices: Indices
) -> list[Sequence[Any]]:
    rows = []
    for row, sample in enumerate(samples):
        try:
            rows.append(structure.fields(sample))
        except nest.Mismatch as mismatch:
            lists = mismatch.expected.startswith("a list") or mismatch.found.startswith("a list")
            fix = UNEVEN_LISTS if lists else _UNEVEN_FIELDS
            raise BatchError(
                f"{nest.name_field(mismatch.path)} is {mismatch.expected} in item {indices[0]} "
                f"but {mismatch.found} in item {indices[row]}; {fix}"
            ) from None
    return rows


def stack_samples(samples: Sequence[Any], indices: Indices, axes: Axes) -> Any:
    """Stack samples into a batch. The caller must see that nothing changes them meanwhile."""
    structure, columns = columns_of(samples, indices)
    field_axes = axis_per_field(axes, structure)
    fields = [stack(*pair) for pair in zip(columns, field_axes, strict=True)]
    return traits.build(structure, fields, traits.traits_of_rows(samples))
