"""What `Lanes` and `Pack` share: samples as strands of one length, woven into a grid of rows."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from dataworkers.assembly import nest, traits
from dataworkers.assembly.axes import axis_per_field
from dataworkers.assembly.column import Column, is_empty_list
from dataworkers.assembly.samples import columns_of
from dataworkers.batching import fields
from dataworkers.batching.fixed import Piece, Samples
from dataworkers.core.results import Coverage
from dataworkers.errors import BatchError


class Strand(NamedTuple):
    """A sample, and the length that all its sequences have."""

    place: int
    item: int
    structure: nest.Structure
    values: Sequence[Any]
    timed: Container[int]  # the numbers of the fields that are sequences
    length: int
    traits: traits.Traits
    digest: tuple[int, int] | None

    def cover(self, coverage: Coverage, whole: bool = True) -> None:
        if whole:
            coverage.spans.append((self.place, self.place + 1))
        if self.digest is not None:
            coverage.digest = max(self.digest, coverage.digest or self.digest)

    def stretch(self, start: int, stop: int) -> Any:
        """The sample with only some steps of its sequences."""
        fields = [v[start:stop] if n in self.timed else v for n, v in enumerate(self.values)]
        return traits.build(self.structure, fields, [self.traits])


def measured(block: Samples) -> Samples:
    """The block with a `Strand`, or the `BatchError` that says why not, in each sample's place.

    A worker does this, since taking a sample apart may run the code of its class.
    """
    strands: list[Strand | BatchError] = []
    for row, (item, sample) in enumerate(zip(block.indices, block.values, strict=True)):
        structure = nest.structure_of(sample)
        values = structure.fields(sample)
        try:
            lengths = _lengths(structure, values, item)
        except BatchError as error:
            strands.append(error)
            continue
        length, own = max(lengths.values()), traits.traits_of(sample)
        digest = block.digest_at(row)
        strands.append(
            Strand(block.place + row, item, structure, values, lengths, length, own, digest)
        )
    return block._replace(values=strands)


def strands_of(piece: Piece) -> Iterator[Strand]:
    block, start, stop = piece
    for strand in block.values[start:stop]:
        if isinstance(strand, BatchError):
            raise strand
        yield strand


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


class Woven(NamedTuple):
    values: Any
    first: Any  # the first field that holds sequences
    swapped: bool  # whether that is time-major


def weave(
    samples: Sequence[Any],
    items: Sequence[int],
    starts: Sequence[tuple[int, int]],
    shape: tuple[int, int],
    axes: Any,
    others: Callable[[Column], Any],
) -> Woven:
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
    return Woven(traits.build(structure, values, traits.traits_of_rows(samples)), *leads[0])
