"""What `Lanes` and `Pack` share: samples as sequences of one length, written into a grid."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import Column, is_empty_list
from dataworkers.assembly.samples import columns_of
from dataworkers.batching import fields
from dataworkers.batching.collators import Collator, Sized
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.errors import BatchError


class Measured(NamedTuple):
    """A sample, taken apart, and the length that all its sequences have."""

    item: int
    structure: nest.Structure
    values: Sequence[Any]
    timed: Container[int]  # the numbers of the fields that are sequences
    length: int
    traits: traits.Traits

    def stretch(self, start: int, stop: int) -> Any:
        """The sample with only some steps of its sequences."""
        fields = [v[start:stop] if n in self.timed else v for n, v in enumerate(self.values)]
        return traits.build(self.structure, fields, [self.traits])

    def emptied(self) -> Measured:
        """The sample with no steps. A list becomes an array, as an empty list has no dtype."""
        values = [
            np.asarray(value) if number in self.timed and type(value) is list and value else value
            for number, value in enumerate(self.values)
        ]
        values = [v[:0] if number in self.timed else v for number, v in enumerate(values)]
        return self._replace(values=values, length=0)


class Stretch(NamedTuple):
    """Some steps of a sequence."""

    sequence: Measured
    start: int
    stop: int


class MeasuringCollator(Collator):
    """A worker measures the samples, since taking one apart may run the code of its class."""

    def __init__(self, axes: Axes, batching: Lanes | Pack) -> None:
        super().__init__(axes)
        self._pack = batching if isinstance(batching, Pack) else None
        self.named = batching.fields  # the sequences, if not all arrays are
        self.value = self._pack.value if self._pack else 0
        self.time_axis = fields.TimeAxisCheck()

    def measure(self, sample: Any, index: int) -> Sized | None:
        structure = nest.structure_of(sample)
        values = structure.fields(sample)
        if any(map(tables.is_table, values)):
            sample = fields.with_arrays(sample, self.named, "fields")
            structure = nest.structure_of(sample)
            values = structure.fields(sample)
        lengths = _lengths(structure, values, index, self.named)
        if not lengths:
            raise BatchError(fields.no_sequence(index, sample))
        length, pack = max(lengths.values()), self._pack
        self.time_axis.note(length)
        if pack is not None and length > pack.length:
            if pack.too_long == "error":
                raise fields.too_long_error(index, length, pack.length, "Pack's length", "split")
            if pack.too_long == "skip":
                return None
        measured = Measured(index, structure, values, lengths, length, traits.traits_of(sample))
        return Sized(measured, length)


def _lengths(
    structure: nest.Structure,
    values: Sequence[Any],
    item: int,
    named: Sequence[fields.Field] | None,
) -> dict[int, int]:
    lengths = {n: len(value) for n, value in enumerate(values) if fields.is_sequence(value)}
    if named is not None:
        numbers = fields.numbers_of(named, structure, "fields")
        for number in set(numbers) - set(lengths):
            raise BatchError(
                f"fields names {nest.name_field(structure.paths()[number])}, which in item {item} "
                f"is of type {type(values[number]).__name__}; {fields.NOT_A_SEQUENCE}"
            )
        lengths = {number: lengths[number] for number in numbers}
    elif any(lengths.values()):  # then an empty list is another field, such as one of tags
        lengths = {n: length for n, length in lengths.items() if not is_empty_list(values[n])}
    if len(set(lengths.values())) > 1:
        paths = structure.paths()
        listed = " and ".join(f"{nest.name_field(paths[n])} {size}" for n, size in lengths.items())
        raise BatchError(
            f"the arrays of item {item} differ in length: {listed}; Lanes and Pack need them "
            "equally long, so name the sequences in fields=, or look anything else up through "
            "info.indices"
        )
    return lengths


class Grid(NamedTuple):
    values: Any
    first: Any  # the first field that holds sequences
    swapped: bool  # whether that is time-major


def fill_grid(
    stretches: Sequence[Stretch],
    starts: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    collator: Collator,
    others: Callable[[Column], Any],
) -> Grid:
    """Write each sample's steps, from start to stop, at its (row, step).

    `others` joins the fields that are not sequences.
    """
    assert isinstance(collator, MeasuringCollator)
    samples = [sequence.stretch(start, stop) for sequence, start, stop in stretches]
    # Another process may have measured them, and a stretch may be one step of a longer sequence.
    collator.time_axis.note(max(sequence.length for sequence, _, _ in stretches))
    collator.time_axis.apply(samples, collator.named, "fields")
    structure, columns = columns_of(samples, [sequence.item for sequence, _, _ in stretches])
    fills = fields.fills_of(collator.value, structure, "Pack")
    values, sequences = [], []
    blank = [all(map(is_empty_list, column.values)) for column in columns]
    has_steps = any(fields.is_sequence(v) and len(v) for column in columns for v in column.values)
    timed = [not (empty and has_steps) for empty in blank]
    if collator.named is not None:
        numbers = fields.numbers_of(collator.named, structure, "fields")
        timed = [number in numbers for number in range(len(columns))]
    axes = axis_per_field(collator.axes, structure)
    for column, axis, is_timed, fill in zip(columns, axes, timed, fills, strict=True):
        arrays = fields.sequences_in(column, fill) if is_timed else None
        if arrays is None:
            values.append(others(column))
        else:
            swapped = fields.time_major(axis, column.path)
            values.append(fields.lay_out(arrays, starts, shape, swapped, fill, column.path))
            sequences.append((values[-1], swapped))
    return Grid(traits.build(structure, values, traits.traits_of_rows(samples)), *sequences[0])
