"""Turns samples into a batch of the same structure: the default `collate`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataworkers.assembly import nest, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import UNEVEN_LISTS, Column, stack
from dataworkers.core.scope import Indices
from dataworkers.errors import BatchError


def columns_of(samples: Sequence[Any], indices: Indices) -> tuple[nest.Structure, list[Column]]:
    """The structure that the samples share, and each of its fields across them."""
    structure = nest.structure_of(samples[0])
    rows = []
    for row, sample in enumerate(samples):
        try:
            rows.append(structure.fields(sample))
        except nest.Mismatch as mismatch:
            lists = mismatch.expected.startswith("a list") or mismatch.found.startswith("a list")
            fix = (
                UNEVEN_LISTS
                if lists
                else "give every item the same fields, or pass your own collate"
            )
            raise BatchError(
                f"{nest.name_field(mismatch.path)} is {mismatch.expected} in item {indices[0]} "
                f"but {mismatch.found} in item {indices[row]}; {fix}"
            ) from None
    return structure, [
        Column(path, values, indices)
        for path, values in zip(structure.paths(), zip(*rows, strict=True), strict=True)
    ]


def stack_samples(samples: Sequence[Any], indices: Indices, axes: Axes) -> Any:
    """A batch of samples that nobody will change meanwhile."""
    structure, columns = columns_of(samples, indices)
    field_axes = axis_per_field(axes, structure)
    fields = [stack(*pair) for pair in zip(columns, field_axes, strict=True)]
    return traits.build(structure, fields, traits.traits_of_rows(samples))
