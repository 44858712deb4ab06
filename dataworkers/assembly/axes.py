"""Matches `batch_axes` to the fields of a batch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

from dataworkers.assembly.nest import Structure, name_field
from dataworkers.errors import BatchError

Axes = int | Sequence["Axes"] | Mapping[Hashable, "Axes"]  # one for all fields, or a nest of them


def axis_per_field(axes: Axes, structure: Structure) -> list[int]:
    """One axis for each field. An int stands for all the fields below it."""
    count = len(structure.paths())
    if isinstance(axes, int):
        return [axes] * count
    if isinstance(axes, Mapping):
        if axes.keys() == set(structure.keys):
            return axis_per_field([axes[key] for key in structure.keys], structure)
    elif len(axes) == len(structure.children):
        return [
            axis
            for inner, child in zip(axes, structure.children, strict=True)
            for axis in axis_per_field(inner, child)
        ]
    elif len(axes) == count and all(isinstance(axis, int) for axis in axes):
        return cast("list[int]", list(axes))
    raise BatchError(
        f"batch_axes gives {len(axes)} axes, {axes!r}, but the data is {structure.outline()}; "
        "give one axis for each field, or one int for all"
    )


def checked_axis(axis: int, ndim: int, path: tuple[Any, ...]) -> int:
    """`axis`, counted from the front, in a batch of `ndim` dimensions."""
    if not -ndim <= axis < ndim:
        raise BatchError(
            f"batch axis {axis} is out of range for {name_field(path)}, which has {ndim} "
            f"dimension{'' if ndim == 1 else 's'} in a batch; give that field its own entry in "
            "batch_axes"
        )
    return axis % ndim


def stacking_axis(axis: int, sample_ndim: int, path: tuple[Any, ...]) -> int:
    """Where stacked samples get their batch axis.

    A scalar beside time-major data, such as a label, has only one place for it.
    """
    if axis == 1 and sample_ndim == 0:
        return 0
    return checked_axis(axis, sample_ndim + 1, path)
