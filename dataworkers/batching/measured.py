"""What `Lanes` and `Pack` share: samples as sequences of one length, written into a grid."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataworkers.assembly import nest, tables, traits
from dataworkers.assembly.axes import Axes, axis_per_field
from dataworkers.assembly.column import Column, is_empty_list
from dataworkers.assembly.samples import columns_of
from dataworkers.batching import fields
from dataworkers.batching.collators import Collator, Sized, plain_lengths
from dataworkers.batching.lanes import Lanes
from dataworkers.batching.pack import Pack
from dataworkers.errors import BatchError


class Stretch(Protocol):
    """A sample whose sequences have `length` steps, of which those from `start` to `stop` count."""

    @property
    def value(self) -> Any: ...
    @property
    def length(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...


class WithLayout(NamedTuple):
    """A sample with its structure, which is slow to find again if it has a long list."""

    sample: Any
    structure: nest.Structure
    timed: Container[int]  # the numbers of the fields that are sequences
    traits: traits.Traits


class MeasuringCollator(Collator):
    """Finds the one length that all the sequences of a sample have."""

    def __init__(self, axes: Axes, batching: Lanes | Pack) -> None:
        super().__init__(axes)
        self._pack = batching if isinstance(batching, Pack) else None
        self.named = batching.fields  # This names the sequences, if not all arrays are.
        self.value = self._pack.value if self._pack else 0
        self.time_axis = fields.TimeAxisCheck()

    def measure(self, sample: Any, index: int) -> Sized | None:
        lengths = plain_lengths(sample) if self.named is None else None
        if not lengths or min(lengths) != max(lengths):
            if any(map(tables.is_table, nest.structure_of(sample).fields(sample))):
                sample = fields.with_arrays(sample, self.named, "fields")
            structure = nest.structure_of(sample)
            if not (timed := _lengths(structure, structure.fields(sample), index, self.named)):
                raise BatchError(fields.no_sequence(index, sample))
            sample = WithLayout(sample, structure, timed, traits.traits_of(sample))
            lengths = list(timed.values())
        length, pack = lengths[0], self._pack
        self.time_axis.note(length)
        if pack is not None and length > pack.length:
            if pack.too_long == "error":
                raise fields.too_long_error(index, length, pack.length, "Pack's length", "split")
            if pack.too_long == "skip":
                return None
        return Sized(sample, length)


def _lengths(
    structure: nest.Structure,
    values: Sequence[Any],
    item: int,
    named: Sequence[fields.Field] | None,
) -> dict[int, int]:
    """Return the length of each of a sample's sequences by field, and refuse unequal ones."""
    lengths = {n: len(value) for n, value in enumerate(values) if fields.is_sequence(value)}
    if named is not None:
        numbers = fields.numbers_of(named, structure, "fields")
        for number in set(numbers) - set(lengths):
            raise BatchError(
                f"fields names {nest.name_field(structure.paths()[number])}, which in item {item} "
                f"is of type {type(values[number]).__name__}; {fields.NOT_A_SEQUENCE}"
            )
        lengths = {number: lengths[number] for number in numbers}
    elif any(lengths.values()):  # An empty list is then another field, such as one of tags.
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
    items: Sequence[int],
    starts: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    collator: Collator,
    others: Callable[[Column], Any],
) -> Grid:
    """Write each sample's steps, from start to stop, at its (row, step).

    `others` joins the fields that are not sequences.
    """
    assert isinstance(collator, MeasuringCollator)
    samples = list(map(_cut, stretches))
    # Another process may have measured them, and a stretch may be one step of a longer sequence.
    collator.time_axis.note(max(stretch.length for stretch in stretches))
    collator.time_axis.apply(samples, collator.named, "fields")
    structure, columns = columns_of(samples, items)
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


def _cut(stretch: Stretch) -> Any:
    """Return the stretch's sample, with its sequences cut to the steps from start to stop."""
    known = stretch.value
    if stretch.stop - stretch.start == stretch.length:
        return known.sample if type(known) is WithLayout else known
    if type(known) is not WithLayout:
        structure = nest.structure_of(known)
        timed = [n for n, own in enumerate(structure.fields(known)) if type(own) is np.ndarray]
        known = WithLayout(known, structure, timed, {})
    values = list(known.structure.fields(known.sample))
    for number, value in enumerate(values):
        if number in known.timed:
            # Filler has no steps, and an empty list would have no dtype.
            is_filler = type(value) is list and not stretch.stop
            sequence = np.asarray(value) if is_filler else value
            values[number] = sequence[stretch.start : stretch.stop]
    return traits.build(known.structure, values, [known.traits])
