"""What `Lanes` and `Pack` share: samples as sequences of one length, written into a grid."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import Column, is_empty_list
from dataworkers.assembly.samples import columns_of
from dataworkers.batching import fields
from dataworkers.core.results import Block, Coverage, Digest
from dataworkers.errors import BatchError
from dataworkers.work.collators import Collator
from dataworkers.work.samples import Samples


class Measured(NamedTuple):
    """A sample, and the length that all its sequences have."""

    place: int
    item: int
    structure: nest.Structure
    values: Sequence[Any]
    timed: Container[int]  # the numbers of the fields that are sequences
    length: int
    traits: traits.Traits
    digest: Digest | None
    start: int = 0  # The steps that are wanted are the `length` from here on.
    cut: int = 0  # This many further steps are left out.

    def cover(self, coverage: Coverage, whole: bool = True) -> None:
        if whole:
            coverage.spans.append((self.place, self.place + 1))
        coverage.add_digest(self.digest)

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


class MeasuringCollator(Collator):
    """A worker measures the samples, since taking one apart may run the code of its class."""

    def __init__(self, axes: Axes, named: Sequence[fields.Field] | None, value: Any) -> None:
        """`named` are the fields that are sequences, if not all arrays are. `value` pads them."""
        super().__init__(axes)
        self.named = named
        self.value = value
        self.time_axis = fields.TimeAxisCheck()

    def prepare(self, block: Samples) -> Samples:
        values = [self._measure_or_error(block, row) for row in range(block.rows)]
        return block._replace(values=values)

    def _measure_or_error(self, block: Samples, row: int) -> Measured | BatchError:
        """An error is returned, so that it is raised only once the sample's turn has come."""
        try:
            return self.measure(
                block.values[row], block.indices[row], block.place + row, block.digest_at(row)
            )
        except BatchError as error:
            return error

    def measure(
        self, sample: Any, item: int, place: int = 0, digest: Digest | None = None
    ) -> Measured:
        structure = nest.structure_of(sample)
        values = structure.fields(sample)
        if any(map(tables.is_table, values)):
            sample = fields.with_arrays(sample, self.named, "fields")
            structure = nest.structure_of(sample)
            values = structure.fields(sample)
        lengths = _lengths(structure, values, item, self.named)
        if not lengths:
            raise BatchError(fields.no_sequence(item, sample))
        length, own = max(lengths.values()), traits.traits_of(sample)
        self.time_axis.note(length)
        return Measured(place, item, structure, values, lengths, length, own, digest)


def measured_in(block: Block, start: int, stop: int) -> Iterator[Measured]:
    assert isinstance(block, Samples)
    for sequence in block.values[start:stop]:
        if isinstance(sequence, BatchError):
            raise sequence
        yield sequence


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
    stretches: Sequence[tuple[Measured, int, int]],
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
