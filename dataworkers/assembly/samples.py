"""Turns samples into a batch of the same structure: the default `collate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataworkers.assembly import nest
from dataworkers.assembly.axes import axis_per_field, stacking_axis
from dataworkers.assembly.column import Column, stack
from dataworkers.errors import BatchError
from dataworkers.scope import Indices


def columns_of(samples: Sequence[Any], indices: Indices) -> tuple[nest.Structure, list[Column]]:
    """The structure that the samples share, and each of its fields across them."""
    structure = nest.structure_of(samples[0])
    rows = []
    for row, sample in enumerate(samples):
        try:
            rows.append(structure.fields(sample))
        except nest.Mismatch as mismatch:
            raise BatchError(
                f"{nest.name_field(mismatch.path)} is {mismatch.expected} in item {indices[0]} "
                f"but {mismatch.found} in item {indices[row]}; give every item the same fields, "
                "or pass your own collate"
            ) from None
    return structure, [
        Column(path, values, indices)
        for path, values in zip(structure.paths(), zip(*rows, strict=True), strict=True)
    ]


def stack_samples(samples: Sequence[Any], indices: Indices, axes: Any) -> Any:
    """A batch of samples that nobody will change meanwhile."""
    structure, columns = columns_of(samples, indices)
    field_axes = axis_per_field(axes, structure)
    return structure.build([stack(*pair) for pair in zip(columns, field_axes, strict=True)])


def stack_as_they_come(samples: Iterator[Any], indices: Indices, axes: Any) -> Any:
    """The same batch as `stack_samples`, with each array copied once, before the next sample.

    So a source may refill its buffer, and a large sample is still in the cache when it is copied.
    """
    first = next(samples)
    structure = nest.structure_of(first)
    paths = structure.paths()
    field_axes = axis_per_field(axes, structure)
    batch: list[Any] = []
    direct = []  # arrays, written straight into the batch
    gathered: list[tuple[int, list[Any]]] = []  # the rest, stacked at the end
    for field, value in enumerate(structure.fields(first)):
        if type(value) is np.ndarray and value.dtype.kind not in "OUS":
            axis = stacking_axis(field_axes[field], value.ndim, paths[field])
            shape = value.shape
            out = np.empty((*shape[:axis], len(indices), *shape[axis:]), value.dtype)
            rows = np.moveaxis(out, axis, 0) if axis else out
            rows[0] = value
            direct.append((field, rows, shape, value.dtype))
            batch.append(out)
        else:
            gathered.append((field, [nest.snapshot(value)]))
            batch.append(None)

    for row, sample in enumerate(samples, 1):
        if not _write(structure, sample, row, direct, gathered):
            # The general path decides whether the odd sample can join, and words the error.
            written: dict[int, Any] = {field: rows for field, rows, _, _ in direct}
            written.update(gathered)
            earlier = [
                structure.build([written[field][before] for field in range(len(paths))])
                for before in range(row)
            ]
            rest = [nest.snapshot(sample), *map(nest.snapshot, samples)]
            return stack_samples(earlier + rest, indices, axes)
    for field, values in gathered:
        batch[field] = stack(Column(paths[field], values, indices), field_axes[field])
    return structure.build(batch)


def _write(
    structure: nest.Structure,
    sample: Any,
    row: int,
    direct: list[Any],
    gathered: list[tuple[int, list[Any]]],
) -> bool:
    try:
        values = structure.fields(sample)
    except nest.Mismatch:
        return False
    for field, rows, shape, dtype in direct:
        value = values[field]
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            return False
        rows[row] = value
    for field, column in gathered:
        column.append(nest.snapshot(values[field]))
    return True
