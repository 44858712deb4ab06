"""What `Lanes` and `Pack` share: samples as sequences of one length, written into a grid."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from dataworkers.assembly import nest, traits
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

    def cover(self, coverage: Coverage, whole: bool = True) -> None:
        if whole:
            coverage.spans.append((self.place, self.place + 1))
        coverage.add_digest(self.digest)

    def stretch(self, start: int, stop: int) -> Any:
        """The sample with only some steps of its sequences."""
        fields = [v[start:stop] if n in self.timed else v for n, v in enumerate(self.values)]
        return traits.build(self.structure, fields, [self.traits])


class MeasuringCollator(Collator):
    """A worker measures the samples, since taking one apart may run the code of its class."""

    def prepare(self, block: Samples) -> Samples:
        return block._replace(values=[_measure(block, row) for row in range(block.rows)])


def _measure(block: Samples, row: int) -> Measured | BatchError:
    """An error is returned, so that it is raised only once the sample's turn has come."""
    item, sample = block.indices[row], block.values[row]
    structure = nest.structure_of(sample)
    values = structure.fields(sample)
    try:
        lengths = _lengths(structure, values, item)
    except BatchError as error:
        return error
    length, own, digest = max(lengths.values()), traits.traits_of(sample), block.digest_at(row)
    return Measured(block.place + row, item, structure, values, lengths, length, own, digest)


def measured_in(block: Block, start: int, stop: int) -> Iterator[Measured]:
    assert isinstance(block, Samples)
    for sequence in block.values[start:stop]:
        if isinstance(sequence, BatchError):
            raise sequence
        yield sequence


def _lengths(structure: nest.Structure, values: Sequence[Any], item: int) -> dict[int, int]:
    lengths = {n: len(value) for n, value in enumerate(values) if fields.is_sequence(value)}
    if any(lengths.values()):  # then an empty list is another field, such as one of tags
        lengths = {n: length for n, length in lengths.items() if not is_empty_list(values[n])}
    if not lengths:
        raise BatchError(f"item {item} holds no sequence; {fields.NOT_A_SEQUENCE}")
    if len(set(lengths.values())) > 1:
        paths = structure.paths()
        listed = " and ".join(f"{nest.name_field(paths[n])} {size}" for n, size in lengths.items())
        raise BatchError(
            f"the arrays of item {item} differ in length: {listed}; Lanes and Pack need them "
            "equally long, so look anything else up through info.indices"
        )
    return lengths


class Grid(NamedTuple):
    values: Any
    first: Any  # the first field that holds sequences
    swapped: bool  # whether that is time-major


def fill_grid(
    samples: Sequence[Any],
    items: Sequence[int],
    starts: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    axes: Axes,
    others: Callable[[Column], Any],
) -> Grid:
    """Write each sample's sequences from its (row, step) on. `others` joins the other fields."""
    structure, columns = columns_of(samples, items)
    values, leads = [], []
    blank = [all(map(is_empty_list, column.values)) for column in columns]
    has_steps = any(fields.is_sequence(v) and len(v) for column in columns for v in column.values)
    for column, axis, empty in zip(columns, axis_per_field(axes, structure), blank, strict=True):
        arrays = None if empty and has_steps else fields.sequences_in(column)
        if arrays is None:
            values.append(others(column))
        else:
            swapped = fields.time_major(axis, column.path)
            values.append(fields.lay_out(arrays, starts, shape, swapped, 0, column.path))
            leads.append((values[-1], swapped))
    return Grid(traits.build(structure, values, traits.traits_of_rows(samples)), *leads[0])
